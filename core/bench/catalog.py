"""The built-in benchmarks: each name is a family with settings, from configs/benchmarks.yaml."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from mpconsole.core.bench.definitions import ColumnSet, Definition, definitions
from mpconsole.core.bench.families import FAMILIES, Problem
from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.parameters import REPEATS, parameter_value
from mpconsole.core.errors import InputError, unknown


@dataclass(frozen=True)
class Builtin:
    definition: Definition

    @property
    def columns(self) -> ColumnSet:
        return definitions().columns[self.definition.columns]

    def check_names(self, names: Collection[str]) -> None:
        known = [*self.definition.needs, *self.definition.defaults, *REPEATS]
        for name in names:
            if name not in known:
                raise unknown("parameter", name, dict.fromkeys(known))
        if missing := [name for name in self.definition.needs if name not in names]:
            raise InputError(f"give a value for {', '.join(missing)}")

    def with_defaults(self, parameters: Parameters) -> Parameters:
        """A case's parameters as written, then those that it left to their defaults."""
        defaults = (definitions().repeats | self.definition.defaults).items()
        return parameters | {k: v for k, v in defaults if k not in parameters and v is not None}

    def arguments(self, parameters: Parameters) -> dict[str, Any]:
        return {k: parameter_value(k, v) for k, v in self.with_defaults(parameters).items()}

    def problem(self, parameters: Parameters, devices: int) -> Problem:
        """What the worker is asked to compute. `devices` is what "all devices" means here."""
        settings = self.arguments(parameters) | self.definition.fixed
        if self.definition.all_devices:
            settings["devices"] = devices
        settings = {name: value for name, value in settings.items() if name not in REPEATS}
        family = FAMILIES[self.definition.family]
        if isinstance(family, type):  # converting also types the nested settings
            return msgspec.convert(settings, family)
        return family(**settings)


@cache
def builtins() -> dict[str, Builtin]:
    """By name and by alias."""
    listed = definitions().benchmarks.items()
    return {name: Builtin(d) for first, d in listed for name in (first, *d.aliases)}
