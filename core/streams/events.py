"""What a device's output can say, and the shape of the code that notices it."""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import ClassVar

import msgspec

_LAST_KEPT = 100
_PROGRESS = re.compile(r"\[progress\] (.+) (\d{1,18})/(\d{1,18})$")


class Event(msgspec.Struct, frozen=True, tag_field="kind"):
    """The base of all events. Each subclass names its `kind` with `tag=`."""

    most_kept: ClassVar[int] = 1000  # of this kind, from the start of one job's output


class KeptEvents:
    """A stream's events in bounded memory.

    Of a kind that floods, these stay: the first ones, the last ones, and one that differs from
    the very first, if any does.
    """

    def __init__(self) -> None:
        self.thinned: set[type[Event]] = set()
        self._places = itertools.count()
        self._first: defaultdict[type[Event], list[tuple[int, Event]]] = defaultdict(list)
        self._last: defaultdict[type[Event], deque[tuple[int, Event]]] = defaultdict(deque)
        self._different: dict[type[Event], tuple[int, Event]] = {}

    def add(self, event: Event) -> None:
        kind = type(event)
        first, last = self._first[kind], self._last[kind]
        (first if len(first) < kind.most_kept else last).append((next(self._places), event))
        if len(last) > _LAST_KEPT:
            self.thinned.add(kind)
            if (dropped := last.popleft())[1] != first[0][1]:
                self._different.setdefault(kind, dropped)

    def in_order(self) -> list[Event]:
        kept = itertools.chain(
            *self._first.values(), *self._last.values(), self._different.values()
        )
        return [event for _, event in sorted(kept)]


class Recogniser:
    """Turns some lines into events. One instance reads one stream, so it may keep state.

    It sees only the lines that hold one of its `triggers`, which keeps parsing fast, and
    every line while it is `hungry`, as in the middle of a table.
    """

    triggers: ClassVar[tuple[bytes, ...]] = ()

    @property
    def hungry(self) -> bool:
        return False

    def feed(self, line: str) -> Iterable[Event]:
        """Read one line: never empty, with no line ending and no terminal escapes."""
        return ()

    def finish(self) -> Iterable[Event]:
        """The stream has ended."""
        return ()


class Progress(Event, frozen=True, tag="progress"):
    label: str
    done: int
    total: int


class ProgressRecogniser(Recogniser):
    triggers = (b"[progress] ",)

    def feed(self, line: str) -> Iterator[Event]:
        if found := _PROGRESS.match(line):
            yield Progress(found[1], int(found[2]), int(found[3]))
