"""One line for each stored run, read a few at a time and kept without the run's trials."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.runs import results
from mpconsole.core.runs.folder import RunFolder, all_folders
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console.run_view import is_long

UNREADABLE = "unreadable"
_BEING_READ = "…"


@dataclass(frozen=True)
class RunLine:
    id: int
    status: str
    result: str
    kind: str = ""
    name: str = ""
    title: str = ""
    created: float | None = None
    seconds: int | None = None

    @classmethod
    def of(cls, state: RunState) -> "RunLine":
        summary = "".join(kind_named(state.kind).summary(state)[:1])
        return cls(
            int(state.id),
            state.status,
            summary if state.status == "done" else state.reason or summary,
            state.kind,
            state.folder.name,
            results.title(state),
            state.created,
            round(state.seconds),
        )


def line_of(folder: RunFolder) -> RunLine:
    try:
        return RunLine.of(RunState.load(folder))
    except (InputError, OSError, msgspec.MsgspecError) as error:
        return RunLine(int(folder.id), UNREADABLE, str(error))


class Listing:
    def __init__(self) -> None:
        self._lines: dict[int, RunLine] = {}
        self._stamps: dict[int, tuple[int, int]] = {}
        self._scan: Iterator[None] | None = None
        self._long: list[RunFolder] = []

    @property
    def lines(self) -> list[RunLine]:
        """Newest first."""
        return [self._lines[id] for id in sorted(self._lines, reverse=True)]

    def note(self, state: RunState) -> bool:
        """Take a run's line from a state that is already at hand. True if it changed."""
        line = RunLine.of(state)
        changed = self._lines.get(line.id) != line
        self._lines[line.id] = line
        return changed

    def scan(self, seconds: float) -> bool:
        """Go on looking through the folders for about this long. True while more remain."""
        self._scan = self._scan or self._look_at_all()
        deadline = time.monotonic() + seconds
        for _ in self._scan:
            if time.monotonic() > deadline:
                return True
        self._scan = None
        return False

    def take_long(self) -> list[RunFolder]:
        """Those that the scan left for a thread to read, and `fill_in` to list."""
        long, self._long = self._long, []
        return long

    def fill_in(self, lines: list[RunLine]) -> None:
        self._lines |= {line.id: line for line in lines if line.id in self._lines}

    def _look_at_all(self) -> Iterator[None]:
        folders = {int(folder.id): folder for folder in all_folders()}
        self._lines = {id: line for id, line in self._lines.items() if id in folders}
        for id, folder in folders.items():
            try:
                self._look_at(id, folder)
            except FileNotFoundError:
                self._lines.pop(id, None)
            except OSError as error:
                self._lines[id] = RunLine(id, UNREADABLE, str(error))
            yield

    def _look_at(self, id: int, folder: RunFolder) -> None:
        stamp = (folder.journal.stat().st_size, folder.path.stat().st_mtime_ns)
        known = self._lines.get(id)
        if stamp != self._stamps.get(id) or not known or known.status in ("queued", "running"):
            self._stamps[id] = stamp
            if is_long(folder):
                self._long.append(folder)
                self._lines.setdefault(id, RunLine(id, _BEING_READ, ""))
            else:
                self._lines[id] = line_of(folder)
