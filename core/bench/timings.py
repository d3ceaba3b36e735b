"""A case's time with its uncertainty, and the range in which a change between two runs lies.

Interference only ever adds time, and it comes in bursts that can outlast a case. So a case is timed
in rounds that lie apart, and its time is taken from the fastest of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import msgspec

# How far a whole run can be off without its own samples showing it, as a natural logarithm.
CARD_DRIFT = 0.03  # by a card's own clock
HOST_DRIFT = 0.14  # by the clock of a host, whose speed moves with its neighbours' work
LONE_DRIFT = 0.29  # of a single reading: a factor of 1.5 between two
_MOST_OF_HOST = 0.45  # a probe is built to feel the host, and a case feels it less

# One difference d of a normal law, however wide, bounds its mean to within 5 |d| of d at 90 %
# confidence. So two runs that agree closely have shown that neither has drifted far.
_BOUND_FROM_ONE_DIFFERENCE = 5

_AGREEING_ROUNDS = 3
_STEADY_RATIO = 1.1
_TIME_SLICE_MS = 1.0  # a run that took less did not wait for a core
_WIDEST_RATIO = 1000  # of a time to its lower bound, which may be zero


class Round(msgspec.Struct, frozen=True, array_like=True):
    """Runs in a row, on inputs that were made for them."""

    ms: float
    least_ms: float  # what that may have been, had no thread waited for a core
    probes_ms: tuple[float, ...] = ()  # of fixed work, which tells how fast the host was then

    @classmethod
    def of(
        cls, times_ms: Sequence[float], waited: float = 0, probes_ms: tuple[float, ...] = ()
    ) -> "Round":
        """`waited` is the share of the round's time in which threads waited for a core."""
        ms = sorted(times_ms)[len(times_ms) // 50]
        if ms < _TIME_SLICE_MS:
            return cls(ms, ms, probes_ms)
        return cls(ms, min(ms, fmean(times_ms) * max(0.0, 1 - waited)), probes_ms)


@dataclass(frozen=True)
class Timing:
    """A positive time, between the bounds that its own samples give."""

    value: float
    low: float
    high: float
    drift: float = HOST_DRIFT
    probes_ms: tuple[float, ...] = ()

    @classmethod
    def lone(cls, value: float) -> "Timing":
        return cls(value, value, value, LONE_DRIFT)

    @classmethod
    def of_rounds(cls, rounds: Sequence[Round], drift: float = HOST_DRIFT) -> "Timing":
        """The middle one of the three fastest, which are its bounds."""
        fastest = sorted(rounds, key=lambda each: each.ms)[:_AGREEING_ROUNDS]
        low = min(fastest[0].ms, max(each.least_ms for each in rounds))
        probes_ms = tuple(map(median, zip(*(each.probes_ms for each in fastest), strict=True)))
        if len(fastest) < _AGREEING_ROUNDS:
            return cls(fastest[0].ms, low, fastest[-1].ms, LONE_DRIFT, probes_ms)
        return cls(fastest[1].ms, low, fastest[2].ms, drift, probes_ms)

    @property
    def is_steady(self) -> bool:
        return self.high <= self.low * _STEADY_RATIO

    @property
    def below(self) -> float:
        return math.log(self.value / max(self.low, self.value / _WIDEST_RATIO))

    @property
    def above(self) -> float:
        return math.log(self.high / self.value)


@dataclass(frozen=True)
class Ratio:
    """Of a later time to an earlier one, between the bounds that the true ratio may have."""

    value: float
    low: float
    high: float

    @classmethod
    def between(cls, before: Timing, after: Timing) -> "Ratio":
        ratio = after.value / before.value
        # A host whose own speed has moved the same way may be the whole cause.
        probes = (new / old for old, new in zip(before.probes_ms, after.probes_ms, strict=False))
        alike = (abs(math.log(probe)) for probe in probes if (probe > 1) == (ratio > 1))
        of_host = min(max(alike, default=0), _MOST_OF_HOST)
        drift = math.hypot(before.drift, after.drift, of_host)
        drift = min(drift, _BOUND_FROM_ONE_DIFFERENCE * abs(math.log(ratio)))
        down = math.hypot(after.below, before.above, drift)
        up = math.hypot(after.above, before.below, drift)
        return cls(ratio, ratio / math.exp(down), ratio * math.exp(up))
