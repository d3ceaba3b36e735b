"""A case's time with its uncertainty, and the range in which a change between two runs lies.

Interference only ever adds time, and it comes in bursts that can outlast a case. So a case is timed
in rounds that lie apart, and its time is taken from the fastest of them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import msgspec

# How far a whole run can be off without its own samples showing it, as a natural logarithm.
CARD_DRIFT = 0.03  # by a card's own clock
HOST_DRIFT = 0.14  # by the clock of a host, whose speed moves with its neighbours' work
RANKS_DRIFT = 2 * HOST_DRIFT  # of a CPU's ranks, whose time goes by how Linux wakes their threads
LONE_DRIFT = 0.29  # of a single reading: a factor of 1.5 between two
_MOST_OF_LOOP = 0.45  # Python's loop feels a shared core more than a kernel does

# One difference d of a normal law, however wide, bounds its mean to within 5 |d| of d at 90 %
# confidence. So two runs that agree closely have shown that neither has drifted far.
_BOUND_FROM_ONE_DIFFERENCE = 5

_AGREEING_ROUNDS = 3
_STEADY_RATIO = 1.1
_TIME_SLICE_MS = 1.0  # a run that took less did not wait for a core
_WIDEST_RATIO = 1000  # of a time to its lower bound, which may be zero


class Probes(msgspec.Struct, frozen=True, array_like=True):
    """Times of fixed work, which tell how fast a host is at that moment.

    A virtual machine's cores can move for minutes. Cores that share a cache hand data over in half
    the time, and may have half the memory bandwidth, so a move speeds some cases and slows others.
    """

    loop_ms: float  # on one core
    handover_ms: float  # of data, from one thread to another
    copy_ms: float  # of as many bytes as the case moves

    @classmethod
    def combined(cls, several: Sequence["Probes"], by: Callable[[Any], float]) -> "Probes":
        return cls(*map(by, zip(*map(msgspec.structs.astuple, several), strict=True)))


class Round(msgspec.Struct, frozen=True, array_like=True):
    """Runs in a row, on inputs that were made for them."""

    ms: float
    least_ms: float  # what that may have been, had no thread waited for a core
    probes: Probes | None = None

    @classmethod
    def of(
        cls, times_ms: Sequence[float], waited: float = 0, probes: Probes | None = None
    ) -> "Round":
        """`waited` is the share of the round's time in which threads waited for a core."""
        ms = sorted(times_ms)[len(times_ms) // 50]
        if ms < _TIME_SLICE_MS:
            return cls(ms, ms, probes)
        return cls(ms, min(ms, fmean(times_ms) * max(0.0, 1 - waited)), probes)


@dataclass(frozen=True)
class Timing:
    """A positive time, between the bounds that its own samples give."""

    value: float
    low: float
    high: float
    drift: float = HOST_DRIFT
    probes: Probes | None = None

    @classmethod
    def lone(cls, value: float) -> "Timing":
        return cls(value, value, value, LONE_DRIFT)

    @classmethod
    def of_rounds(cls, rounds: Sequence[Round], drift: float = HOST_DRIFT) -> "Timing":
        """The middle one of the three fastest, which are its bounds."""
        fastest = sorted(rounds, key=lambda each: each.ms)[:_AGREEING_ROUNDS]
        low = min(fastest[0].ms, max(each.least_ms for each in rounds))
        probed = [each.probes for each in fastest if each.probes]
        probes = Probes.combined(probed, median) if probed else None
        if len(fastest) < _AGREEING_ROUNDS:
            return cls(fastest[0].ms, low, fastest[-1].ms, LONE_DRIFT, probes)
        return cls(fastest[1].ms, low, fastest[2].ms, drift, probes)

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
    host_has_moved: bool = False  # by more than the usual drift

    @classmethod
    def between(cls, before: Timing, after: Timing) -> "Ratio":
        ratio = after.value / before.value
        drift = math.hypot(before.drift, after.drift)
        drift = min(drift, _BOUND_FROM_ONE_DIFFERENCE * abs(math.log(ratio)))
        # A host that has slowed may be the cause of a rise, and one that has sped up may hide one.
        slowed, sped_up = _slowing_by_host(before, after), _slowing_by_host(after, before)
        down = math.hypot(after.below, before.above, drift, slowed)
        up = math.hypot(after.above, before.below, drift, sped_up)
        host_has_moved = max(slowed, sped_up) > HOST_DRIFT
        return cls(ratio, ratio / math.exp(down), ratio * math.exp(up), host_has_moved)


def _slowing_by_host(start: Timing, end: Timing) -> float:
    """How much of a rise from one time to the other the host could explain, as a logarithm."""
    if not (start.probes and end.probes):
        return 0

    def through(first_ms: float, last_ms: float) -> float:
        """Such work is only a part of a case that takes longer than it does."""
        return math.log1p((last_ms - first_ms) / max(first_ms, start.value))

    return max(
        0,
        min(math.log(end.probes.loop_ms / start.probes.loop_ms), _MOST_OF_LOOP),
        through(start.probes.handover_ms, end.probes.handover_ms),
        through(start.probes.copy_ms, end.probes.copy_ms),
    )
