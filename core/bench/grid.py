"""One item of a sweep as a grid: its lists, ranges and `SAME_AS_` links."""

import graphlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.grids import Axis, Grid, Listed, Progression
from mpconsole.core.quantities import number

_RANGE_KEYS = ("start", "end", "multiplier", "increase_by")
_LARGEST = 2**63

Parameters = dict[str, Any]

_LINK = "SAME_AS_"


def axis(value: object, name: str) -> Axis:
    """A list is an axis, a mapping is a range, and anything else is a constant."""
    if isinstance(value, Mapping):
        return _range(value, name)
    if not isinstance(value, list):
        return constant(value)
    if not value:
        raise InputError(f"{name} is an empty list, which gives no cases")
    return Listed(tuple(map(_plain, value)))


def constant(value: object) -> Listed:
    return Listed((_plain(value),))


def _plain(value: object) -> object:
    """YAML makes a float of 1e6, where people mean a count. Small floats such as 1.0 stay."""
    if isinstance(value, float) and value.is_integer() and 1000 <= abs(value) < _LARGEST:
        return int(value)
    return value


def _range(fields: Mapping[str, object], name: str) -> Progression:
    for key in fields:
        if key not in _RANGE_KEYS:
            raise InputError(f"{name}: {unknown('range key', str(key), _RANGE_KEYS)}")
    given = {key: _exact(v, f"{name}.{key}") for key, v in fields.items() if v is not None}
    if "start" not in given or "end" not in given:
        raise InputError(f"{name}: a range needs both start and end")
    start, end = given["start"], given["end"]
    if start > end:
        raise InputError(f"{name}: start is above end, which gives no cases; swap them")
    if multiplier := given.get("multiplier"):
        if multiplier <= 1:
            raise InputError(f"{name} never ends: multiplier must be above 1")
        if start <= 0:
            raise InputError(f"{name} never ends: with a multiplier, start must be above 0")
        return Progression(start, end, multiplier, multiplies=True)
    if (step := given.get("increase_by", 0)) <= 0:
        raise InputError(f"{name} never ends: give multiplier above 1 or increase_by above 0")
    return Progression(start, end, Fraction(step), multiplies=False)


def _exact(value: object, name: str) -> Fraction:
    """The decimal that was typed, so that 0.1 three times reaches an end of 0.3."""
    whole = isinstance(value, int) and not isinstance(value, bool)
    exact = Fraction(str(value if whole else number(value, name)))
    if abs(exact) >= _LARGEST or 0 < abs(exact) < 1 / _LARGEST:
        raise InputError(f"{name} is out of range: keep it between 2^-63 and 2^63")
    return exact


class CaseGrid(Grid):
    """A value may be a link to another axis."""

    def at(self, index: int) -> Parameters:
        chosen = super().at(index)
        return {name: _followed(chosen, name) for name in chosen}

    def values_to_check(self) -> dict[str, list[Any]]:
        """By key, with links followed. Refuses a broken link or a cycle."""
        own = {name: _values_to_check(values) for name, values in self.axes.items()}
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


def literal_case(item: Mapping[str, object], defaults: Mapping[str, object]) -> CaseGrid:
    """An item of `benchmark_params`: one case, whose lists and mappings are just values."""
    return _with_defaults({key: constant(value) for key, value in item.items()}, defaults)


def swept_cases(item: Mapping[str, object], defaults: Mapping[str, object]) -> CaseGrid:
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


def _with_defaults(axes: dict[str, Axis], defaults: Mapping[str, object]) -> CaseGrid:
    missing = {name: constant(value) for name, value in defaults.items() if name not in axes}
    return CaseGrid({**axes, **missing})


def _values_to_check(values: Axis) -> Sequence[Any]:
    """Those that, if valid, show that all are."""
    if isinstance(values, Listed):
        return values.values
    return values.at(0), values.at(min(1, values.count - 1)), values.at(values.count - 1)


def _target(value: object) -> str:
    return value[len(_LINK) :] if isinstance(value, str) and value.startswith(_LINK) else ""


def _followed(case: Parameters, name: str) -> Any:
    while target := _target(case[name]):
        name = target
    return case[name]
