"""A sweep file, checked whole. Its cases are numbered from 0 and made only when asked for."""

import bisect
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import msgspec

from mpconsole.core.bench.definitions import (
    REPEATS,
    ColumnSet,
    Definition,
    definitions,
    parameter_value,
)
from mpconsole.core.bench.grid import CaseGrid, Parameters, literal_case, swept_cases
from mpconsole.core.bench.problems import FAMILIES, Problem, Unfit
from mpconsole.core.bench.spec import SweepFile
from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert, parse_yaml
from mpconsole.core.quantities import Ranges

MAX_CASES = 1_000_000

_FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_NAME = re.compile(r"\w[\w.-]{0,199}")  # it becomes part of file names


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


class Folders(msgspec.Struct, frozen=True):
    """Where an entry's output goes; None for output that is not wanted."""

    csv_path: str | None = None
    trace_dir: str | None = None
    xlml_metrics_dir: str | None = None
    xla_dump_dir: str | None = None


class _WrittenEntry(Folders, frozen=True, kw_only=True):
    benchmark_name: str
    benchmark_params: list[dict[str, Any]] | None = None
    benchmark_sweep_params: list[dict[str, Any]] | None = None
    num_runs: Any = None
    warmup_tries: Any = None


class _WrittenSweep(msgspec.Struct, frozen=True):
    benchmarks: list[dict[str, Any]]
    benchmark_map: dict[str, str] = {}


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


def parse_sweep(document: object, source: str, functions: Mapping[str, str]) -> Sweep:
    """`functions` gives names to the user's own benchmarks, as the file's `benchmark_map` does."""
    if not isinstance(document, dict) or not document.get("benchmarks"):
        raise InputError(f"{source}: a sweep needs a `benchmarks:` list with at least one entry")
    written = convert(document, _WrittenSweep, source)
    functions = {**functions, **written.benchmark_map}
    entries: list[Entry] = []
    warnings = []
    total = 0
    for position, fields in enumerate(written.benchmarks):
        place = f"{source}, benchmarks[{position}]"
        for key in sorted(fields.keys() - set(_WrittenEntry.__struct_fields__)):
            warnings.append(
                f"{place}: ignored {unknown('key', key, _WrittenEntry.__struct_fields__)}"
            )
        entry = _entry(convert(fields, _WrittenEntry, place), position, total, functions, place)
        entries.append(entry)
        total += entry.count
    return Sweep(tuple(entries), tuple(warnings))


def _entry(
    written: _WrittenEntry, position: int, first: int, functions: Mapping[str, str], place: str
) -> Entry:
    name = written.benchmark_name.strip()
    with located(place):
        builtin, function = _resolve(name, functions)
    place = f"{place} ({name})"
    repeats = {key: getattr(written, key) for key in REPEATS}
    with located(place):
        defaults = {k: parameter_value(k, v) for k, v in repeats.items() if v is not None}
    grids = []
    total = first
    for key, expand in (
        ("benchmark_params", literal_case),
        ("benchmark_sweep_params", swept_cases),
    ):
        items: Sequence[Mapping[str, object]] = getattr(written, key) or ()
        for index, item in enumerate(items):
            with located(f"{place}, {key}[{index}]"):
                grids.append(expand(item, defaults))
                if (total := total + grids[-1].count) > MAX_CASES:
                    raise InputError(
                        f"this takes the sweep past the limit of {MAX_CASES:,} cases; "
                        "narrow its ranges or split the file"
                    )
                _check(grids[-1], builtin)
    if not grids:
        raise InputError(f"{place}: no cases; give benchmark_params or benchmark_sweep_params")
    folders = Folders(*(getattr(written, key) or None for key in Folders.__struct_fields__))
    return Entry(position, first, name, builtin, function, tuple(grids), folders)


def _resolve(name: str, functions: Mapping[str, str]) -> tuple[Builtin | None, str]:
    """The user's map comes first, so an unchanged file can run their own version of a built-in."""
    if name in functions:
        if not _NAME.fullmatch(name):
            raise InputError(f"the name {name!r} may hold only letters, digits, _, - and .")
        if not _FUNCTION.fullmatch(functions[name]):
            raise InputError(f"{name} is mapped to {functions[name]!r}, not to a module.function")
        return None, functions[name]
    return (None, name) if _FUNCTION.fullmatch(name) else (builtins().get(name.lower()), "")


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
                builtin.problem(grid.at(index), devices=1).work()


@lru_cache(maxsize=8)
def sweep_of(source: SweepFile) -> Sweep:
    return parse_sweep(parse_yaml(source.text, source.name), source.name, dict(source.functions))
