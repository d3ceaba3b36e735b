"""What a device's output can say, and the shape of the code that notices it."""

import re
from collections.abc import Iterable, Iterator
from typing import ClassVar

import msgspec

_PROGRESS = re.compile(r"\[progress\] (.+) (\d{1,18})/(\d{1,18})$")


class Event(msgspec.Struct, frozen=True, tag_field="kind"):
    """The base of all events. Each subclass names its `kind` with `tag=`."""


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
