"""The progress lines of our own workers, as `backends/serving.py` prints them."""

import re
from collections.abc import Iterator

from mpconsole.core.streams.events import Event, Recogniser

_LINE = re.compile(r"\[progress\] (.+) (\d{1,18})/(\d{1,18})$")


class Progress(Event, frozen=True, tag="progress"):
    label: str
    done: int
    total: int


class ProgressRecogniser(Recogniser):
    triggers = (b"[progress] ",)

    def feed(self, line: str) -> Iterator[Event]:
        if found := _LINE.match(line):
            yield Progress(found[1], int(found[2]), int(found[3]))
