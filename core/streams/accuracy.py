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
_FIRST_USER = re.compile(rf"TOP([15])={_NUMBER}%")  # tt-xla's, before May 2026
_NOT_A_NUMBER = re.compile(r"TOP1\b.*?=\s*-?(nan|inf)\s*%|Top1 Accuracy:\s*-?(nan|inf)", re.I)
_EXPONENT = re.compile(r"[eE][-+]?\d+")


class Accuracy(Event, frozen=True):
    """Percentages over users. A line that gives one figure gives the mean."""

    min: float | None = None
    p5: float | None = None
    median: float | None = None
    mean: float | None = None
    max: float | None = None
    users: int | None = None  # 1 where the line is of one user, whose figure is every statistic


class Top1(Accuracy, frozen=True, tag="top1"):
    pass


class Top5(Accuracy, frozen=True, tag="top5"):
    pass


class Matched(Event, frozen=True, tag="matched"):
    """The figure in a line that matched `--pattern`."""

    value: float


class Unusable(Event, frozen=True, tag="unusable"):
    """A result line with NaN, or the like, for its figure."""

    figure: str


_BY_RANK = {"1": Top1, "5": Top5}


class AccuracyRecogniser(Recogniser):
    triggers = (b"TOP1", b"TOP5", b"Top1", b"Top5")

    def feed(self, line: str) -> Iterator[Event]:
        if broken := _NOT_A_NUMBER.search(line):
            yield Unusable(broken[1] or broken[2])
            return
        if summary := _SUMMARY.search(line):
            figures = {name: float(n) for name, n in _STATISTIC.findall(line, summary.end())}
            if figures and max(figures.values()) <= 100:
                yield _BY_RANK[summary[1]](**figures, users=None)
        for rank, figure in _TT_METAL.findall(line):
            if float(figure) <= 100:
                yield _BY_RANK[rank](mean=float(figure))
        for rank, figure in _FIRST_USER.findall(line) if "Token accuracy:" in line else ():
            if float(figure) <= 100:
                yield _BY_RANK[rank](mean=float(figure), users=1)


class PatternRecogniser(Recogniser):
    """Reads a percentage or a fraction from the first group of the user's regular expression."""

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
        if not (found and found[1]):
            return
        # `[0-9.]+` takes in a sentence's full stop, and stops short of an exponent.
        exponent = _EXPONENT.match(line, found.end(1))
        figure = found[1].rstrip("%. ") + (exponent[0] if exponent else "")
        try:
            value = float(figure)
        except ValueError:
            return
        yield Matched(value) if -1 <= value <= 100 else Unusable(figure)
