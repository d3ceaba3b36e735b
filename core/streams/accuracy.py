"""Accuracy lines of tt-xla, tt-metal and our emulator, and lines of the user's own."""

import re
from collections.abc import Iterator

from mpconsole.core.errors import InputError
from mpconsole.core.streams.events import Event, Recogniser

STATISTICS = ("min", "p5", "median", "mean", "max")

_NUMBER = r"(\d{1,3}(?:\.\d+)?)"
# The dash after TOP1 comes out as "?" or as mojibake in other locales, so anything may stand there.
_SUMMARY = re.compile(r"TOP([15])\b")
_STATISTIC = re.compile(rf"\b({'|'.join(STATISTICS)})\s*=\s*{_NUMBER}\s*%")
_TT_METAL = re.compile(rf"Top([15]) Accuracy:\s*{_NUMBER}\s*%")
_OVERRIDES = re.compile(r"Applied (\d{1,9}) weight dtype overrides from (.+)")


class Accuracy(Event, frozen=True):
    """Percentages over users. A line that gives one figure gives the mean."""

    min: float | None = None
    p5: float | None = None
    median: float | None = None
    mean: float | None = None
    max: float | None = None


class Top1(Accuracy, frozen=True, tag="top1"):
    pass


class Top5(Accuracy, frozen=True, tag="top5"):
    pass


class Overrides(Event, frozen=True, tag="overrides"):
    """tt-xla names the config that it loaded."""

    count: int
    source: str


class Matched(Event, frozen=True, tag="matched"):
    """The figure in a line that matched `--pattern`."""

    value: float


_BY_RANK = {"1": Top1, "5": Top5}


class AccuracyRecogniser(Recogniser):
    triggers = (b"TOP1", b"TOP5", b"Top1", b"Top5", b"dtype overrides")

    def feed(self, line: str) -> Iterator[Event]:
        if summary := _SUMMARY.search(line):
            figures = {name: float(n) for name, n in _STATISTIC.findall(line, summary.end())}
            if figures and max(figures.values()) <= 100:
                yield _BY_RANK[summary[1]](**figures)
        for rank, figure in _TT_METAL.findall(line):
            if float(figure) <= 100:
                yield _BY_RANK[rank](mean=float(figure))
        if applied := _OVERRIDES.search(line):
            yield Overrides(int(applied[1]), applied[2].strip())


class PatternRecogniser(Recogniser):
    """Reads a percentage from the first group of the user's regular expression."""

    def __init__(self, pattern: str) -> None:
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise InputError(f"pattern {pattern!r} is not a regular expression: {error}") from None
        if not self._pattern.groups:
            raise InputError(f"pattern {pattern!r} needs a group around the figure: ([0-9.]+)")

    @property
    def hungry(self) -> bool:
        return True

    def feed(self, line: str) -> Iterator[Event]:
        found = self._pattern.search(line)
        try:
            value = float((found[1] or "").rstrip("% ")) if found else None
        except ValueError:
            return
        if value is not None and 0 <= value <= 100:
            yield Matched(value)
