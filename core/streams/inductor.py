"""The tables that Inductor prints under max-autotune."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpconsole.core.autotune.points import point_of
from mpconsole.core.streams.events import Event, Recogniser
from mpconsole.core.streams.triton import Candidate, Tuning, concluded, rank_of

_MAX_OPEN_TABLES = 1024
_MAX_ROWS = 100_000
_MAX_STRAY_LINES = 200  # in a table that never gets its closing line

_HEADER = re.compile(r"AUTOTUNE ([\w.:]{1,200})(\([^()]*\))")
_ROW = re.compile(
    r"(?:^|\s)([\w.:]{1,200}) (\d{1,9}\.\d+|inf|nan) ?(ms|s) "
    r"(?:[\w.]+%|<DIVIDED BY ZERO ERROR>)(.*)"
)
_FOOTER = re.compile(r"AUTOTUNE (?:benchmarking )?takes (\d{1,9}(?:\.\d+)?) seconds")


@dataclass
class _Table:
    operation: str
    sizes: str
    rows: list[Candidate] = field(default_factory=list)


class InductorRecogniser(Recogniser):
    triggers = (b"AUTOTUNE ",)

    def __init__(self) -> None:
        self._tables: dict[str | None, _Table] = {}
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
            self._tables[rank] = _Table(found[1], found[2])

    def finish(self) -> Iterator[Event]:
        for rank in list(self._tables):
            yield from self._close(rank, None)

    def _close(self, rank: str | None, seconds: float | None) -> Iterator[Event]:
        if (table := self._tables.pop(rank, None)) and table.rows:
            rows = tuple(table.rows)
            tuning = Tuning(table.operation, table.sizes, None, None, seconds, rank, rows)
            yield concluded(tuning, min(rows, key=lambda row: row.ms or math.inf).config)


def _candidate(choice: str, time: str, unit: str, description: str) -> Candidate:
    """`choice` names the implementation: a Triton template, or a library call such as `mm`."""
    config = {"choice": choice, **point_of(description.strip(), "=")}
    ms = float(time) * (1000 if unit == "s" else 1)
    return Candidate(config, ms) if 0 < ms < math.inf else Candidate(config, failure="no timing")
