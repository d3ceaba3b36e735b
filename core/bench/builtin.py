"""The built-in benchmarks by name, and the problem that a case of one poses."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgspec

from mpconsole.core.bench.definitions import (
    REPEATS,
    ColumnSet,
    Definition,
    definitions,
    parameter_value,
)
from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.problems import FAMILIES, Problem
from mpconsole.core.errors import InputError, unknown

Dialect = Literal["legacy", "current"]


@dataclass(frozen=True)
class Builtin:
    definition: Definition

    @property
    def columns(self) -> ColumnSet:
        return definitions().columns[self.definition.columns]

    @property
    def takes(self) -> list[str]:
        return list(dict.fromkeys([*self.definition.needs, *self.definition.defaults, *REPEATS]))

    def check_names(self, names: Collection[str]) -> None:
        for name in names:
            if name not in (*self.takes, *self.definition.ignores):
                raise unknown("parameter", name, self.takes)
        if missing := [name for name in self.definition.needs if name not in names]:
            raise InputError(f"give a value for {', '.join(missing)}")

    def with_defaults(self, parameters: Parameters) -> Parameters:
        """A case's parameters as written, then those that it left to their defaults."""
        defaults = (definitions().repeats | self.definition.defaults).items()
        used = {k: v for k, v in parameters.items() if k not in self.definition.ignores}
        return used | {k: v for k, v in defaults if k not in parameters and v is not None}

    def arguments(self, parameters: Parameters) -> dict[str, Any]:
        return {k: parameter_value(k, v) for k, v in self.with_defaults(parameters).items()}

    def runs(self, parameters: Parameters) -> int:
        arguments = self.arguments(parameters)
        return int(arguments.get("n_repeats", arguments["num_runs"]))

    def uses_all_devices(self, parameters: Parameters) -> bool:
        return self.definition.all_devices and "mesh_shape" not in parameters

    def problem(self, parameters: Parameters, devices: int) -> Problem:
        """What the worker is asked to compute. `devices` is what "all devices" means here."""
        settings = self.arguments(parameters) | self.definition.fixed
        if self.definition.all_devices:
            settings["devices"] = devices
        renamed = self.definition.renamed
        settings = {renamed.get(k, k): value for k, value in settings.items() if k not in REPEATS}
        family = FAMILIES[self.definition.family]
        if isinstance(family, type):  # converting also types the nested settings
            return msgspec.convert(settings, family)
        return family(**settings)


@cache
def builtins(dialect: Dialect = "legacy") -> dict[str, Builtin]:
    """By name and by alias. Either dialect has them all, and its own where a name is in both."""
    legacy, current = definitions().legacy, definitions().current
    listed = legacy | current if dialect == "current" else current | legacy
    return {name: Builtin(d) for first, d in listed.items() for name in (first, *d.aliases)}
