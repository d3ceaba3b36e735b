"""A CSV of timings: which columns are the shape and the config, and what its numbers mean."""

import math
import re
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from mpconsole.core.autotune.spelling import (
    CONFIG_NAME,
    WITH_A_UNIT,
    clean_config,
    clean_shape,
    field_name,
)
from mpconsole.core.autotune.strategies import TuningSpace
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.tables import is_time, timing_rows
from mpconsole.core.points import Point, Value, is_number, typed_value

_FAILURES = ("", "inf", "+inf", "infinity", "nan", "failed")
_SHAPE_NAME = re.compile(
    r"[bmnk]|dtype|layout|batch(_size)?|(num_)?(tokens|heads|experts)|seq_?len|head_dim"
    r"|hidden(_size)?|in_features|index_size|kernel",
    re.IGNORECASE,
)
_OPTIONAL_NAME = re.compile(r"maxnreg|pre_hook|ir_override", re.IGNORECASE)  # None in Triton
# What a benchmark records beside the time. The first kind is never a field, wherever it stands.
_STATISTIC_NAME = re.compile(
    r"std(_?(dev|err))?|stdev|sem|variance|p\d\d|[tg]flops?(_s)?|gb_?p?s|speedup|\w+_[mu]s|ms_\w+"
)
_REMARK_NAME = re.compile(
    r"min|max|mean|median|avg|sd|err(or)?|status|(note|comment|remark)s?|date|time(stamp)?"
    r"|bandwidth|(n|num)?_?(run|rep|repeat|trial|sample|iter|iteration)s?|(n|num)?_?(regs|spills)"
)

_GROUPED_BY_DOTS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_GROUPED_BY_A_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_WITH_A_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class TimingsFile:
    shapes: list[Point]
    configs: list[Point]
    timings: list[dict[int, float | None]]  # for each shape, ms by config; None if it failed
    ignored: tuple[str, ...] = ()  # columns

    def space(self, tasks: Sequence[int] | None = None) -> TuningSpace:
        offered = [list(row) for row in self.timings]
        return TuningSpace(self.shapes, self.configs, offered, tasks or range(len(offered)))

    def best_ms(self, shape: int) -> float | None:
        return min(filter(None, self.timings[shape].values()), default=None)


def read_timings(path: Path, shape_columns: Sequence[str] = ()) -> TimingsFile:
    """Repeats of one shape and config count as their median."""
    table = _Table(path)
    names = table.field_names(shape_columns)
    of_shape = _shape_names(names, shape_columns, path)
    of_config = [name for name in names if name not in of_shape]
    by_row = (
        zip(*(table.values(name, of_shape=side is of_shape) for name in side), strict=True)
        for side in (of_shape, of_config)
    )
    shapes: dict[tuple[Value, ...], int] = {}
    configs: dict[tuple[Value, ...], int] = {}
    repeats: dict[tuple[int, int], list[float]] = {}
    for shape, config, time in zip(*by_row, table.times(), strict=True):
        pair = shapes.setdefault(shape, len(shapes)), configs.setdefault(config, len(configs))
        repeats.setdefault(pair, []).append(time)

    timings: list[dict[int, float | None]] = [{} for _ in shapes]
    for (shape_number, config_number), times in repeats.items():
        ms = statistics.median([time for time in times if time < math.inf] or [math.inf])
        timings[shape_number][config_number] = ms if ms < math.inf else None
    return TimingsFile(
        [dict(zip(of_shape, shape, strict=True)) for shape in shapes],
        [dict(zip(of_config, config, strict=True)) for config in configs],
        timings,
        tuple(name for name in table.columns if name not in (*names, table.time)),
    )


class _Table:
    """The file's cells, by column."""

    def __init__(self, path: Path) -> None:
        self._path = path
        rows = timing_rows(path)
        header = list(map(field_name, next(rows)[1]))
        if repeated := next((name for name in header if name and header.count(name) > 1), None):
            raise InputError(f"{path}: the column {repeated!r} appears twice; keep one")
        self.time = next(filter(is_time, header))
        self._lines: list[int] = []
        columns: list[list[str]] = [[] for _ in header]
        for line, cells in rows:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} columns"
                )
            self._lines.append(line)
            for column, cell in zip(columns, cells, strict=False):
                column.append(sys.intern(cell))
        if not self._lines:
            raise InputError(f"{path} has a header and no timings")
        self.columns = {name: cells for name, cells in zip(header, columns, strict=True) if name}

    def field_names(self, asked: Sequence[str]) -> list[str]:
        """The columns of the shape and the config. After the times, others are common."""
        wanted, order = {name.lower() for name in asked}, list(self.columns)

        def known(name: str) -> bool:
            return name.lower() in wanted or any(
                usual.fullmatch(name) for usual in (_SHAPE_NAME, CONFIG_NAME, _OPTIONAL_NAME)
            )

        names = [
            name
            for name, cells in self.columns.items()
            if name != self.time
            and (known(name) or (any(cells) and not _STATISTIC_NAME.fullmatch(_plain(name))))
        ]
        place = order.index(self.time) or len(order)  # times that come first say nothing
        later = [name for name in names if order.index(name) > place and not known(name)]
        names = [name for name in names if name not in later or not self._is_remark(name)]
        for name in later:
            if name in names and not (name.isupper() or self._tells_rows_apart(name, names)):
                raise InputError(
                    f"{self._path}: is {name}, after {self.time}, a field of the config? "
                    f"Move it before {self.time} if so, or else remove it"
                )
        return names

    def values(self, name: str, *, of_shape: bool) -> list[Value]:
        read = {cell: self._value(name, cell) for cell in dict.fromkeys(self.columns[name])}
        # A config's numbers may mix with a word such as `auto`, but not with a misspelt number.
        for value in read.values() if any(map(is_number, read.values())) else ():
            if isinstance(value, str) and (of_shape or re.search(r"\d", value)):
                raise InputError(
                    f"{self._path}: {name} holds numbers, and {value!r}: write a plain number"
                )
        check = clean_shape if of_shape else clean_config
        for value in read.values():
            check({name: value}, str(self._path))  # every one may be misspelt, as 4,096 is
        return [read[cell] for cell in self.columns[name]]

    def times(self) -> list[float]:
        return list(map(cache(self._ms), self.columns[self.time]))

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Going by those times that can be read in only one way."""
        marks = set()
        for cell in set(self.columns[self.time]):
            if "," in cell and not _GROUPED_BY_A_COMMA.fullmatch(cell):
                marks.add("," if cell.rfind(",") > cell.rfind(".") else ".")
            elif "." in cell and not _GROUPED_BY_DOTS.fullmatch(cell):
                marks.add(".")
        return marks

    def _number(self, name: str, cell: str) -> str:
        """The cell as Python would write it, if it is a number."""
        grouped, marks = _GROUPED_BY_DOTS.fullmatch(cell), self._decimal_marks
        if marks == {","} and (grouped or _WITH_A_COMMA.fullmatch(cell)):
            return cell.replace(".", "").replace(",", ".")
        size = _SHAPE_NAME.fullmatch(name) or CONFIG_NAME.fullmatch(name)
        whole = marks == {"."} and cell.endswith(".000")
        if grouped and ("," in marks or (size and not whole)):
            cause = f"is the dot in {cell} a decimal point? Write a plain number"
            raise self._error(name, cell, cause)
        return cell

    def _value(self, name: str, cell: str) -> Value:
        """pandas writes 16 as 16.0, and None as a blank, in a column that has both."""
        if not cell:
            if _OPTIONAL_NAME.fullmatch(name):
                return None
            raise self._error(
                name, cell, f"{name} is empty: fill it in, with None if that is meant"
            )
        if CONFIG_NAME.fullmatch(name) and WITH_A_UNIT.fullmatch(cell):
            raise self._error(name, cell, f"{name} is {cell!r}: write a plain number")
        value = typed_value(self._number(name, cell))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _ms(self, cell: str) -> float:
        if cell.lower() in _FAILURES:
            return math.inf
        if _GROUPED_BY_A_COMMA.fullmatch(text := self._number(self.time, cell)):
            raise self._error(self.time, cell, f"is the comma in {cell} a decimal point? Use a dot")
        try:
            ms = float(text.replace(",", "."))
        except ValueError:
            ms = math.nan
        if not ms > 0:
            cause = f"ms must be above 0, or inf if failed, not {cell!r}"
            raise self._error(self.time, cell, cause)
        return ms

    def _is_remark(self, name: str) -> bool:
        cells = set(self.columns[name])
        return bool(_REMARK_NAME.fullmatch(_plain(name))) or any(map(_FRACTION.fullmatch, cells))

    def _tells_rows_apart(self, name: str, names: list[str]) -> bool:
        def distinct(among: list[str]) -> int:
            return len(set(zip(*map(self.columns.__getitem__, among), strict=True)))

        return distinct(names) > distinct([other for other in names if other != name])

    def _error(self, name: str, cell: str, cause: str) -> InputError:
        line = self._lines[self.columns[name].index(cell)]
        return InputError(f"{self._path}, line {line}: {cause}")


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def _shape_names(names: list[str], asked: Sequence[str], path: Path) -> list[str]:
    """Usual names of sizes, and any others that stand before the first usual name of a config."""
    if asked:
        by_lower = {name.lower(): name for name in names}
        if missing := [name for name in asked if name.lower() not in by_lower]:
            raise unknown(f"column of {path.name}", missing[0], names)
        chosen = [by_lower[name.lower()] for name in asked]
    else:
        first = next((place for place, name in enumerate(names) if CONFIG_NAME.fullmatch(name)), 0)
        chosen = names[:first] + list(filter(_SHAPE_NAME.fullmatch, names))
    if not chosen or set(chosen) == set(names):
        raise InputError(
            f"{path}: cannot tell the shape's columns from the config's among "
            f"{', '.join(names)}: name the shape's with --shape-columns"
        )
    return [name for name in names if name in chosen]
