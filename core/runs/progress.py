"""How far a whole run has come, and how long it has left.

A run's *schedule* names its stages in order, each with the seconds that it should take. Whatever
else reports its progress is a part of the stage in hand.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from mpconsole.core.quantities import clock

Schedule = Mapping[str, float]

UNKNOWN = 0.0  # in place of a stage's seconds

# An estimate counts as much as this share of its work, seen to go at the estimated pace.
_TRUST = 0.2
_NEARLY_DONE = 0.99  # where the bar waits, if a run takes longer than it should


@dataclass
class Stage:
    """Some work that counts its steps."""

    label: str
    done: float
    total: float
    updated: float
    first_done: float
    first_seen: float

    @property
    def is_going(self) -> bool:
        return self.done < self.total

    @property
    def share(self) -> float:
        return self.done / self.total if self.is_going else 1.0

    @property
    def seconds(self) -> float:
        """That the steps which were watched have taken."""
        return self.updated - self.first_seen

    @property
    def share_watched(self) -> float:
        return (self.done - self.first_done) / self.total if self.total else 0.0

    def seconds_left(self, expected: float = UNKNOWN) -> float | None:
        """`expected` is for all of it. Without that, nothing is known until a step is done."""
        watched = self.share_watched + (_TRUST if expected else 0)
        if not watched:
            return None
        whole = (self.seconds + _TRUST * expected) / watched
        return max(0.0, whole * (1 - self.share) - (time.time() - self.updated))


@dataclass(frozen=True)
class Progress:
    """Of a whole run."""

    label: str  # the stage in hand, with its place in the schedule
    share: float
    seconds_left: float
    may_be_longer: bool  # if nothing tells yet how long some stage will take

    @property
    def time_left(self) -> str:
        """In words, or nothing if there is none to speak of."""
        if self.seconds_left < 1:
            return ""
        return f"{'over' if self.may_be_longer else 'about'} {clock(self.seconds_left)} left"


def whole_progress(
    schedule: Schedule, stages: Mapping[str, Stage], elapsed: float
) -> Progress | None:
    """`stages` are in the order in which they last moved. None if there is nothing to tell."""
    going = [stage for stage in stages.values() if stage.is_going]
    if schedule:
        return _by_schedule(schedule, stages, going, elapsed)
    if not going:
        return None
    # The count of a sweep's cases outlasts that of one case's own steps.
    longest = max(going, key=lambda stage: stage.seconds_left() or 0)
    return Progress(longest.label, longest.share, longest.seconds_left() or 0, False)


def _by_schedule(
    schedule: Schedule, stages: Mapping[str, Stage], going: list[Stage], elapsed: float
) -> Progress:
    labels, pace = list(schedule), _pace(schedule, stages)
    begun = [label for label in stages if label in schedule]
    current = begun[-1] if begun else labels[0]
    # A stage that never began was cached, and one that is done may be visited again briefly.
    later = [
        label
        for label in labels[labels.index(current) + 1 :]
        if label not in stages or stages[label].is_going
    ]
    expected = pace * schedule[current]
    stage = stages.get(current)
    own = stage.seconds_left(expected) if stage else expected or None
    of_parts = [part.seconds_left() or 0 for part in going if part.label not in schedule]
    left = max([own or 0, *of_parts]) + pace * sum(schedule[label] for label in later)
    is_unknown = own is None or any(schedule[label] == UNKNOWN for label in later)
    place = len(labels) - len(later)
    if is_unknown:
        share = (place - 1 + (stage.share if stage else 0)) / len(labels)
    else:
        share = elapsed / ((elapsed + left) or 1)
    label = f"{current} ({place} of {len(labels)})" if labels[1:] else current
    return Progress(label, min(share, _NEARLY_DONE), left, is_unknown)


def _pace(schedule: Schedule, stages: Mapping[str, Stage]) -> float:
    """The time that the work so far has taken, over that which it should have."""
    timed = [stages[label] for label, seconds in schedule.items() if seconds and label in stages]
    expected = sum(schedule[stage.label] * stage.share_watched for stage in timed)
    trusted = _TRUST * sum(schedule.values()) or 1
    return (sum(stage.seconds for stage in timed) + trusted) / (expected + trusted)
