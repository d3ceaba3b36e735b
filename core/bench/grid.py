"""One item of a sweep: the Cartesian product of its keys, with `SAME_AS_` links."""

import graphlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mpconsole.core.bench.axes import Axis, axis, constant
from mpconsole.core.errors import InputError, unknown

Parameters = dict[str, Any]

_LINK = "SAME_AS_"


@dataclass(frozen=True)
class Grid:
    axes: dict[str, Axis]

    @cached_property
    def count(self) -> int:
        return math.prod(values.count for values in self.axes.values())

    def case(self, index: int) -> Parameters:
        """The last key changes fastest."""
        chosen = {}
        for name, values in reversed(self.axes.items()):
            index, position = divmod(index, values.count)
            chosen[name] = values.at(position)
        return {name: _followed(chosen, name) for name in self.axes}

    def telling_values(self) -> dict[str, list[Any]]:
        """For each key, the values to check, links followed. Refuses a broken link or a cycle."""
        own = {name: values.telling_values() for name, values in self.axes.items()}
        links = {name: {t for v in values if (t := _target(v))} for name, values in own.items()}
        for name, targets in links.items():
            for target in sorted(targets - own.keys()):
                raise InputError(f"{name}: {_LINK}{target}: {unknown('parameter', target, own)}")
        try:
            order = list(graphlib.TopologicalSorter(links).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(reversed(error.args[1]))
            raise InputError(f"{_LINK} links form a cycle ({cycle}); give one a value") from None
        found: dict[str, dict[str, Any]] = {}
        for name in order:
            found[name] = {repr(value): value for value in own[name] if not _target(value)}
            for target in links[name]:
                found[name] |= found[target]
        return {name: list(found[name].values()) for name in own}


def literal_case(item: Mapping[str, object], defaults: Mapping[str, object]) -> Grid:
    """An item of `benchmark_params`: one case, whose lists and mappings are just values."""
    return _with_defaults({key: constant(value) for key, value in item.items()}, defaults)


def swept_cases(item: Mapping[str, object], defaults: Mapping[str, object]) -> Grid:
    """An item of `benchmark_sweep_params`."""
    axes: dict[str, Axis] = {}
    written: dict[str, str] = {}
    for key, value in item.items():
        name = key.removesuffix("_range").removesuffix("_list")
        if name in written:
            raise InputError(f"{written[name]} and {key} both set {name}; keep one")
        written[name] = key
        axes[name] = axis(value, key)
    return _with_defaults(axes, defaults)


def _with_defaults(axes: dict[str, Axis], defaults: Mapping[str, object]) -> Grid:
    missing = {name: constant(value) for name, value in defaults.items() if name not in axes}
    return Grid({**axes, **missing})


def _target(value: object) -> str:
    return value[len(_LINK) :] if isinstance(value, str) and value.startswith(_LINK) else ""


def _followed(case: Parameters, name: str) -> Any:
    while target := _target(case[name]):
        name = target
    return case[name]
