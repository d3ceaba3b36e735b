"""What the autotuners print: Triton's under TRITON_PRINT_AUTOTUNING=1, and Inductor's tables."""

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
from msgspec.structs import asdict, replace

from mpconsole.core.points import Point, point_of
from mpconsole.core.streams.events import Event, Recogniser

_MAX_RANKS = 1024
_MAX_CANDIDATES = 100_000

_TRYING = re.compile(r"Autotuning kernel (\S+) with config (.*)")
_FAILED = re.compile(r"Autotuning failed with ?(.*)")
_FUNCTION = re.compile(r"Triton autotuning for function ([^\s,]+)")
_KEY = re.compile(r"with key as (\(.*\))")
_SECONDS = re.compile(r"finished after (\d{1,9}(?:\.\d+)?)s[,;]")
_WINNER = re.compile(r"best config selected: ([^;]*);")
# How torchrun, vLLM, Ray, mpirun and srun mark a process's lines.
_RANK = re.compile(r"(?i:rank|default)[ _=:]?(\d+)|pid=(\d+)|\[\d+,(\d+)\]<|^\s*\[?(\d+)(?:\]|: )")

_MAX_OPEN_TABLES = 1024
_MAX_ROWS = 100_000
_MAX_STRAY_LINES = 200  # in a table that never gets its closing line

_HEADER = re.compile(r"AUTOTUNE ([\w.:]{1,200})(\([^()]*\))")
_ROW = re.compile(
    r"(?:^|\s)([\w.:]{1,200}) (\d{1,9}\.\d+|inf|nan) ?(ms|s) "
    r"(?:[\w.]+%|<DIVIDED BY ZERO ERROR>)(.*)"
)
_FOOTER = re.compile(r"AUTOTUNE (?:benchmarking )?takes (\d{1,9}(?:\.\d+)?) seconds")


class TriedConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    config: Point
    ms: float | None = None
    failure: str = ""


class Tuning(Event, frozen=True):
    """One kernel, tuned for one key."""

    most_kept: ClassVar[int] = 50_000  # each is a result of its own

    kernel: str
    key: str = ""  # as printed; Triton prints it from 3.4
    config: Point | None = None
    ms: float | None = None
    seconds: float | None = None  # that the tuning took
    rank: str | None = None
    candidates: tuple[TriedConfig, ...] = ()


class Winner(Tuning, frozen=True, tag="autotune"):
    pass


class NoWinner(Tuning, frozen=True, tag="no_winner"):
    """Every candidate failed, though Triton names the first as the best."""


@dataclass
class _RankOutput:
    """What one process has printed of the tuning that it is in."""

    trying: str = ""
    candidates: deque[TriedConfig] = field(default_factory=lambda: deque(maxlen=_MAX_CANDIDATES))
    report: Tuning | None = None  # one print, of up to four lines


class TritonRecogniser(Recogniser):
    triggers = (b"utotuning ", b"with key as (", b"finished after ", b"best config selected")

    def __init__(self) -> None:
        self._processes: dict[str | None, _RankOutput] = {}

    def feed(self, line: str) -> Iterator[Event]:
        patterns = (_TRYING, _FAILED, _FUNCTION, _KEY, _SECONDS, _WINNER)
        matches = [pattern.search(line) for pattern in patterns]
        if not any(matches):
            return
        trying, failed, function, key, seconds, winner = matches
        rank = rank_of(line[: min(found.start() for found in matches if found)])
        if len(self._processes) > _MAX_RANKS:
            del self._processes[next(iter(self._processes))]
        process = self._processes.setdefault(rank, _RankOutput())

        if trying:
            if trying[1] != process.trying:
                process.candidates.clear()
            process.trying = trying[1]
            process.candidates.append(TriedConfig(point_of(trying[2], ": ")))
        elif failed and process.candidates:
            cause = failed[1].strip()[:300] or "failed"
            process.candidates.append(TriedConfig(process.candidates.pop().config, failure=cause))
        elif function:
            tried = tuple(process.candidates) if process.trying == function[1] else ()
            process.candidates.clear()
            process.report = Tuning(function[1], rank=rank, candidates=tried)
        if process.report is None:
            return
        if key:
            process.report = replace(process.report, key=key[1])
        if seconds:
            process.report = replace(process.report, seconds=float(seconds[1]))
        if winner:
            report, process.report = process.report, None
            yield concluded(report, point_of(winner[1], ": "))


def rank_of(prefix: str) -> str | None:
    found = _RANK.search(prefix[-200:])
    return found[found.lastindex or 0] if found else None


def concluded(tuning: Tuning, config: Point) -> Winner | NoWinner:
    """The tuning with the config that was chosen, and its time, unless that config failed."""
    own = [candidate for candidate in tuning.candidates if candidate.config == config]
    if not config or (own and all(candidate.failure for candidate in own)):
        return NoWinner(**asdict(replace(tuning, config=None, ms=None)))
    return Winner(**asdict(replace(tuning, config=config, ms=own[0].ms if own else None)))


@dataclass
class _InductorTable:
    operation: str
    sizes: str
    rows: list[TriedConfig] = field(default_factory=list)


class InductorRecogniser(Recogniser):
    triggers = (b"AUTOTUNE ",)

    def __init__(self) -> None:
        self._tables: dict[str | None, _InductorTable] = {}
        self._strays = 0

    @property
    def hungry(self) -> bool:
        return bool(self._tables)

    def feed(self, line: str) -> Iterator[Event]:
        found = _HEADER.search(line) or _FOOTER.search(line) or _ROW.search(line)
        self._strays = 0 if found else self._strays + 1
        if self._strays > _MAX_STRAY_LINES or len(self._tables) > _MAX_OPEN_TABLES:
            yield from self.finish()
        if not found:
            return
        rank = rank_of(line[: found.start() + 1])
        if found.re is _ROW:
            if (table := self._tables.get(rank)) and len(table.rows) < _MAX_ROWS:
                table.rows.append(_candidate(*found.groups()))
            return
        yield from self._close(rank, float(found[1]) if found.re is _FOOTER else None)
        if found.re is _HEADER:
            self._tables[rank] = _InductorTable(found[1], found[2])

    def finish(self) -> Iterator[Event]:
        for rank in list(self._tables):
            yield from self._close(rank, None)

    def _close(self, rank: str | None, seconds: float | None) -> Iterator[Event]:
        if (table := self._tables.pop(rank, None)) and table.rows:
            rows = tuple(table.rows)
            tuning = Tuning(table.operation, table.sizes, None, None, seconds, rank, rows)
            yield concluded(tuning, min(rows, key=lambda row: row.ms or math.inf).config)


def _candidate(choice: str, time: str, unit: str, description: str) -> TriedConfig:
    """`choice` names the implementation: a Triton template, or a library call such as `mm`."""
    config = {"choice": choice, **point_of(description.strip(), "=")}
    ms = float(time) * (1000 if unit == "s" else 1)
    return (
        TriedConfig(config, ms) if 0 < ms < math.inf else TriedConfig(config, failure="no timing")
    )
