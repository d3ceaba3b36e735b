"""Recorded timings: a CSV with a row for each shape and config."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpconsole.core.autotune.points import Point, Value, is_number, value_of
from mpconsole.core.autotune.timing_csv import is_time, timing_rows
from mpconsole.core.errors import InputError, unknown

_FAILURES = ("", "inf", "+inf", "infinity", "nan", "failed")
_SHAPE_NAME = re.compile(
    r"[bmnk]|dtype|layout|batch(_size)?|(num_)?(tokens|heads|experts)|seq_?len|head_dim"
    r"|hidden(_size)?|in_features|index_size|kernel",
    re.IGNORECASE,
)
_CONFIG_NAME = re.compile(
    r"(block|tile|group|split|unroll).*|b[mnk]|(num_)?(warps|stages|ctas)|maxnreg|waves_per_eu"
    r"|matrix_instr_nonkdim|kpack",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Recording:
    shapes: list[Point]
    configs: list[Point]
    timings: list[dict[int, float | None]]  # for each shape, ms by config; None if it failed

    def best_ms(self, shape: int) -> float | None:
        return min(filter(None, self.timings[shape].values()), default=None)


def read_recording(path: Path, shape_columns: Sequence[str] = ()) -> Recording:
    """Repeats of one shape and config count as their median."""
    rows = timing_rows(path)
    _, header = next(rows)
    if repeated := next((name for name in header if header.count(name) > 1), None):
        raise InputError(f"{path}: the column {repeated!r} appears twice; keep one")
    time = next(place for place, name in enumerate(header) if is_time(name))
    names = [name for name in header if name and name != header[time]]
    of_shape = _shape_names(names, shape_columns, path)
    sides = [of_shape, [name for name in names if name not in of_shape]]
    places = [[header.index(name) for name in side] for side in sides]

    read = cache(_cell_value)
    shapes: dict[tuple[Value, ...], int] = {}
    configs: dict[tuple[Value, ...], int] = {}
    repeats: dict[tuple[int, int], list[float]] = {}
    for line, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(header)} columns")
        shape, config = (tuple([read(cells[place]) for place in side]) for side in places)
        pair = shapes.setdefault(shape, len(shapes)), configs.setdefault(config, len(configs))
        repeats.setdefault(pair, []).append(_ms(cells[time], path, line))
    if not repeats:
        raise InputError(f"{path} has a header and no timings")
    for side, points in zip(sides, (shapes, configs), strict=True):
        for name, values in zip(side, zip(*points, strict=True), strict=True):
            _check_column(name, values, path, of_shape=name in of_shape)

    timings: list[dict[int, float | None]] = [{} for _ in shapes]
    for (shape_number, config_number), times in repeats.items():
        ms = statistics.median([time for time in times if time < math.inf] or [math.inf])
        timings[shape_number][config_number] = ms if ms < math.inf else None
    return Recording(
        [dict(zip(sides[0], shape, strict=True)) for shape in shapes],
        [dict(zip(sides[1], config, strict=True)) for config in configs],
        timings,
    )


def _shape_names(names: list[str], asked: Sequence[str], path: Path) -> list[str]:
    """Usual names of sizes, and any others that stand before the first usual name of a config."""
    if asked:
        by_lower = {name.lower(): name for name in names}
        if missing := [name for name in asked if name.lower() not in by_lower]:
            raise unknown(f"column of {path.name}", missing[0], names)
        chosen = [by_lower[name.lower()] for name in asked]
    else:
        first = next((place for place, name in enumerate(names) if _CONFIG_NAME.fullmatch(name)), 0)
        chosen = names[:first] + list(filter(_SHAPE_NAME.fullmatch, names))
    if not chosen or set(chosen) == set(names):
        raise InputError(
            f"{path}: cannot tell the shape's columns from the config's among "
            f"{', '.join(names)}: name the shape's with --shape-columns"
        )
    return [name for name in names if name in chosen]


def _cell_value(cell: str) -> Value:
    """pandas writes 16 as 16.0, and None as a blank, in a column that has both."""
    value = value_of(cell) if cell else None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_column(name: str, values: Sequence[Value], path: Path, *, of_shape: bool) -> None:
    """A config's numbers may mix with a word such as `auto`, but not with a misspelt number."""
    for value in values if any(map(is_number, values)) else ():
        if isinstance(value, str) and (of_shape or re.search(r"\d", value)):
            raise InputError(f"{path}: {name} holds numbers, and {value!r}: write a plain number")


def _ms(cell: str, path: Path, line: int) -> float:
    if cell.lower() in _FAILURES:
        return math.inf
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{path}, line {line}: is the comma in {cell} a decimal point? Use a dot")
    try:
        ms = float(cell.replace(",", "."))
    except ValueError:
        ms = math.nan
    if not ms > 0:
        raise InputError(f"{path}, line {line}: ms must be above 0, or inf if failed, not {cell!r}")
    return ms
