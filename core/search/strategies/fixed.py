"""A given share or size: the scores choose the config, and one trial measures it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from mpconsole.core.measure.figures import SIZE
from mpconsole.core.search.goal import SHARE_SLACK
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.strategies.base import SearchStrategy


class FixedSize(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        asked = any(other.rungs == self._wanted.rungs for other in (*self.tried, *self.pending))
        return None if asked else self._wanted

    @property
    def winner(self) -> LadderPoint | None:
        return next((point for point in self.passed if point.rungs == self._wanted.rungs), None)

    @cached_property
    def _wanted(self) -> LadderPoint:
        (requirement,), ladder = self.goal.requirements, self.ladder
        if requirement.figure.name != SIZE:
            return cheapest_point(ladder, requirement.value)
        excess = (ladder.bytes or 0) - requirement.value + (requirement.operator == "<")
        return _cheapest(ladder, [rung.bytes for rung in ladder.rungs], excess)


def cheapest_point(ladder: Ladder, share: float) -> LadderPoint:
    return _cheapest(ladder, [rung.share for rung in ladder.rungs], share - ladder.start_share)


def _cheapest(ladder: Ladder, savings: Sequence[float], needed: float) -> LadderPoint:
    """Climb to just below what is needed, then make the least damaging move that reaches it."""
    saved, rungs = list(accumulate(savings, initial=0.0)), ladder.rungs
    step = next((i for i, s in enumerate(saved) if s >= needed - SHARE_SLACK), len(ladder))
    if step == 0 or saved[step] <= needed + SHARE_SLACK:
        return LadderPoint(step)
    missing = needed - SHARE_SLACK - saved[step - 1]
    next_moves = {rungs[i].group: i for i in reversed(range(step - 1, len(ladder)))}
    enough = sorted(index for index in next_moves.values() if savings[index] >= missing)
    last = min(enough, key=lambda index: rungs[index].damage)
    return LadderPoint(step) if last == step - 1 else LadderPoint(step - 1, (last,))
