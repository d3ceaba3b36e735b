"""Accuracy lines of tt-xla, tt-metal and our emulator."""

import re
from collections.abc import Iterator

from mpconsole.core.streams.events import Event, Recogniser

STATISTICS = ("min", "p5", "median", "mean", "max")

_NUMBER = r"(\d{1,3}(?:\.\d+)?)"
# The dash after TOP1 comes out as "?" or as mojibake in other locales, so anything may stand there.
_SUMMARY = re.compile(r"TOP([15])\b")
_STATISTIC = re.compile(rf"\b({'|'.join(STATISTICS)})\s*=\s*{_NUMBER}\s*%")
_TT_METAL = re.compile(rf"Top([15]) Accuracy:\s*{_NUMBER}\s*%")
_FIRST_USER = re.compile(rf"TOP([15])={_NUMBER}%")  # tt-xla's, before May 2026
_NOT_A_NUMBER = re.compile(r"TOP1\b.*?=\s*-?(nan|inf)\s*%|Top1 Accuracy:\s*-?(nan|inf)", re.I)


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
