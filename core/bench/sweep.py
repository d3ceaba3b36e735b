"""A sweep file, checked whole. Its cases are numbered from 0 and made only when asked for."""

import bisect
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from mpconsole.core.bench.builtin import Builtin, Dialect, builtins
from mpconsole.core.bench.definitions import REPEATS, parameter_value
from mpconsole.core.bench.dialects import CurrentEntry, Folders, Hardware, LegacyEntry, WrittenEntry
from mpconsole.core.bench.grid import CaseGrid, Parameters
from mpconsole.core.bench.spec import SweepFile
from mpconsole.core.bench.work import Unfit
from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert, parse_yaml
from mpconsole.core.quantities import Ranges

MAX_CASES = 1_000_000

_FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_NAME = re.compile(r"\w[\w.-]{0,199}")  # it becomes part of file names


class _WrittenSweep(msgspec.Struct, frozen=True):
    benchmarks: list[dict[str, Any]]
    benchmark_map: dict[str, str] = {}
    shared: dict[str, Any] | None = msgspec.field(default=None, name="global")
    hardware: Hardware | None = None


@dataclass(frozen=True)
class Entry:
    """One item of `benchmarks`. With neither `builtin` nor `function`, its name is unknown."""

    position: int
    first: int  # the number of its first case in the whole sweep
    name: str
    builtin: Builtin | None
    function: str  # the user's own `module.function`
    grids: tuple[CaseGrid, ...]
    folders: Folders
    dialect: Dialect

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(grid.count for grid in self.grids)]

    @property
    def count(self) -> int:
        return self._starts[-1]

    @cached_property
    def error(self) -> str:
        if self.builtin or self.function:
            return ""
        return str(unknown("benchmark", self.name, builtins()))

    def parameters(self, index: int) -> Parameters:
        grid = bisect.bisect_right(self._starts, index) - 1
        return self.grids[grid].at(index - self._starts[grid])


@dataclass(frozen=True)
class SweepCase:
    entry: Entry
    index: int  # within the entry
    parameters: Parameters

    @property
    def number(self) -> int:
        return self.entry.first + self.index


@dataclass(frozen=True)
class Sweep:
    entries: tuple[Entry, ...]
    warnings: tuple[str, ...]
    hardware: Hardware | None

    @property
    def count(self) -> int:
        return self.entries[-1].first + self.entries[-1].count

    def select(self, cases: str | None) -> Ranges:
        """The cases that `--cases` names, or all."""
        if cases is None:
            return Ranges((range(self.count),))
        with located("cases"):
            chosen = Ranges.parse(cases, "case number")
        if not chosen:
            raise InputError(f"cases must look like 3,7-9, not {cases!r}")
        if beyond := Ranges(tuple(span for span in chosen.spans if span.stop > self.count)):
            raise InputError(f"no cases {beyond}: the sweep's are 0 to {self.count - 1}")
        return chosen

    def entry_of(self, number: int) -> Entry:
        return self.entries[bisect.bisect_right(self.entries, number, key=lambda e: e.first) - 1]

    def case(self, number: int) -> SweepCase:
        entry = self.entry_of(number)
        return SweepCase(entry, number - entry.first, entry.parameters(number - entry.first))


@lru_cache(maxsize=8)
def sweep_of(source: SweepFile) -> Sweep:
    document = parse_yaml(source.text, source.name)
    if not isinstance(document, dict) or not document.get("benchmarks"):
        raise InputError(
            f"{source.name}: a sweep needs a `benchmarks:` list with at least one entry"
        )
    whole = convert(document, _WrittenSweep, source.name)
    functions, shared = dict(source.functions) | whole.benchmark_map, whole.shared or {}
    entries: list[Entry] = []
    warnings, total = [], 0
    for position, fields in enumerate(whole.benchmarks):
        place = f"{source.name}, benchmarks[{position}]"
        if any(key.startswith("benchmark_") for key in fields):
            written: WrittenEntry = LegacyEntry(fields, place)
        else:
            written = CurrentEntry(fields, shared, dict(source.tables), place)
        entries.append(entry := _entry(written, position, total, functions, place))
        warnings += [f"{place}: {warning}" for warning in written.warnings]
        total += entry.count
    return Sweep(tuple(entries), tuple(warnings), whole.hardware)


def _entry(
    written: WrittenEntry, position: int, first: int, functions: Mapping[str, str], place: str
) -> Entry:
    with located(place):
        builtin, function = _resolve(written.name, written.dialect, functions)
    grids, total = [], first
    with located(place := f"{place} ({written.name})"):
        items = list(written.items(builtin))
    for within, make in items:
        with located(place + within):
            grids.append(make())
            if (total := total + grids[-1].count) > MAX_CASES:
                raise InputError(
                    f"this takes the sweep past the limit of {MAX_CASES:,} cases; "
                    "narrow its ranges or split the file"
                )
            _check(grids[-1], builtin)
    name, folders, dialect = written.name, written.folders, written.dialect
    return Entry(position, first, name, builtin, function, tuple(grids), folders, dialect)


def _resolve(
    name: str, dialect: Dialect, functions: Mapping[str, str]
) -> tuple[Builtin | None, str]:
    """The user's map comes first, so an unchanged file can run their own version of a built-in."""
    if name in functions:
        if not _NAME.fullmatch(name):
            raise InputError(f"the name {name!r} may hold only letters, digits, _, - and .")
        if not _FUNCTION.fullmatch(functions[name]):
            raise InputError(f"{name} is mapped to {functions[name]!r}, not to a module.function")
        return None, functions[name]
    return (None, name) if _FUNCTION.fullmatch(name) else (builtins(dialect).get(name.lower()), "")


def _check(grid: CaseGrid, builtin: Builtin | None) -> None:
    values = grid.values_to_check()
    if builtin:
        builtin.check_names(values)
    for name in values if builtin else values.keys() & REPEATS:
        for value in values[name]:
            parameter_value(name, value)
    if builtin:
        for index in {0, grid.count - 1}:
            with suppress(Unfit):  # such a case is skipped, and the others run
                builtin.problem(grid.at(index), devices=2).work()
