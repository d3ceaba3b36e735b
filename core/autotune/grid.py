"""Grids of shapes or of configs: `m=1,2,4`, `n=256..4096*2`, or a YAML file."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_yaml
from mpconsole.core.grids import Grid, Listed, Progression
from mpconsole.core.points import Point, Scalar, as_truth, key_of, scalar_of
from mpconsole.core.quantities import whole_number

MAX_POINTS = 100_000

Axes = dict[str, list[Scalar]]

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NEXT_AXIS = re.compile(r"[\s;,]+(?=[A-Za-z_]\w*=)")
_BOUND = r"[-+]?\d[\d_]*(?:\.\d+)?(?:[eE]\d+)?"
_RANGE = re.compile(rf"({_BOUND})\s*\.\.\s*({_BOUND})(?:\s*([:*])\s*({_BOUND}))?")
_WRITTEN_WHOLE = re.compile(r"[-+]?(\d+(_\d{3})+|\d+(\.\d+)?[eE]\+?\d{1,2})")


def read_grids(items: Sequence[str], option: str, path: Callable[[str], Path]) -> list[Axes]:
    """The sub-grids that an option's values give. Axes typed beside a file override its own."""
    typed: Axes = {}
    from_files: list[Axes] = []
    for item in items:
        if item.lower().endswith((".yaml", ".yml", ".json")) and not re.match(r"\w+=", item):
            from_files += grids_of(read_yaml(path(item)), path(item))
            continue
        for axis in _NEXT_AXIS.split(item.strip()):
            name, equals, values = (part.strip() for part in axis.partition("="))
            if not equals:
                raise InputError(f"{option} takes NAME=1,2,4 or a YAML file, not {axis!r}")
            if name in typed:
                raise InputError(f"{option} sets {name} twice; list its values once")
            typed[name] = _axis(name, values.split(","), option)
    return [axes | typed for axes in from_files or [{}]]


def grids_of(document: object, source: str | Path) -> list[Axes]:
    """A mapping of names to values, or a list of such mappings."""
    grids: list[Axes] = []
    for grid in (document if isinstance(document, list) else [document]) or [None]:
        if not (isinstance(grid, Mapping) and grid):
            raise InputError(f"{source}: a grid maps names to values, such as `m: [1, 2, 4]`")
        grids.append({str(name): _axis(str(name), axis, source) for name, axis in grid.items()})
    return grids


def points_of(grids: Sequence[Axes]) -> list[Point]:
    """Every point of each sub-grid, once."""
    parts = [Grid({name: Listed(values) for name, values in axes.items()}) for axes in grids]
    if (count := sum(part.count for part in parts)) > MAX_POINTS:
        raise InputError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return distinct([part.at(index) for part in parts for index in range(part.count)])


def distinct(points: Sequence[Point]) -> list[Point]:
    return list({key_of(point): point for point in points}.values())


def _axis(name: str, items: object, source: str | Path) -> list[Scalar]:
    if not _NAME.fullmatch(name):
        raise InputError(f"{source}: {name!r} is no name for an axis: use letters, digits and _")
    where = f"{source}: {name}"
    if isinstance(items, str):
        items = items.split(",")
    values: list[Scalar] = []
    for item in items if isinstance(items, list) else [items]:
        values += _values(item, where)
        if len(values) > MAX_POINTS:
            raise InputError(f"{where} has more than {MAX_POINTS:,} values")
    if not values:
        raise InputError(f"{where} has no values")
    return list(dict.fromkeys(values))


def _values(item: object, where: str) -> Sequence[Scalar]:
    if isinstance(item, float):
        if not math.isfinite(item):
            raise InputError(f"{where} must be finite, not {item}")
        return [int(item) if item.is_integer() and abs(item) >= 1000 else item]  # YAML's 1e6
    if item is None or isinstance(item, int):
        return [item]
    if not isinstance(item, str) or "\0" in item:
        raise InputError(f"{where} takes numbers, words and ranges such as 1..8, not {item!r}")
    text = item.strip()
    if found := _RANGE.fullmatch(text):
        start, stop, step = (whole_number(found[n] or 1, f"{where}'s range") for n in (1, 2, 4))
        return _range(start, stop, step, found[3] == "*", f"{where}={text}")
    if re.match(rf"{_BOUND}\s*\.\.", text):
        raise InputError(f"{where}={text} is no range: write 1..8, 16..64:16 or 16..256*2")
    if _WRITTEN_WHOLE.fullmatch(text) and float(text).is_integer():
        return [whole_number(text, where)]
    return [as_truth(scalar_of(text))] if text else []


def _range(start: int, stop: int, step: int, multiply: bool, where: str) -> list[Scalar]:
    if start > stop or step < (2 if multiply else 1) or (multiply and start < 1):
        raise InputError(f"{where} never gets from its start to its end")
    values = Progression(Fraction(start), Fraction(stop), Fraction(step), multiply)
    return [values.at(index) for index in range(min(values.count, MAX_POINTS + 1))]
