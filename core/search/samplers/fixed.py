"""Given points: an eval's config, or the one that the scores choose for a share or a size."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import accumulate

from mpconsole.core.measure.figures import SIZE
from mpconsole.core.search.goal import SHARE_SLACK, Requirement
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.samplers.sampler import Sampler
from mpconsole.core.search.study import Config
from mpconsole.core.search.verdicts import Verdicts


class Fixed(Sampler):
    def __init__(self, point: LadderPoint) -> None:
        self._point = point

    def propose(self, verdicts: Verdicts, pending: Collection[LadderPoint]) -> LadderPoint | None:
        asked = any(other.rungs == self._point.rungs for other in pending)
        return None if asked or verdicts.study.config(self._point) else self._point

    def leader(self, verdicts: Verdicts) -> Config | None:
        config = verdicts.study.config(self._point)
        return config if config and config.measured else None

    def expected_trials(self) -> int:
        return 2


def point_that_fits(ladder: Ladder, requirement: Requirement) -> LadderPoint:
    """The least damaging that meets an absolute bound on the size, or on the share."""
    if requirement.figure.name != SIZE:
        return cheapest_point(ladder, requirement.value)
    most = requirement.value - 1 if requirement.operator == "<" else requirement.value
    return _cheapest(ladder, [rung.bytes for rung in ladder.rungs], (ladder.bytes or 0) - most)


def cheapest_point(ladder: Ladder, share: float) -> LadderPoint:
    return _cheapest(ladder, [rung.share for rung in ladder.rungs], share - ladder.start_share)


def _cheapest(ladder: Ladder, savings: Sequence[float], needed: float) -> LadderPoint:
    """Climb to just below what is needed, then make the least damaging move that reaches it.

    Where the next move is far larger than that, as an embedding's is, two other ways may do better:
    to climb on without it, or to make it and give back some of the moves before it.
    """
    saved, rungs = list(accumulate(savings, initial=0.0)), ladder.rungs
    step = next((i for i, s in enumerate(saved) if s >= needed - SHARE_SLACK), len(ladder))
    if step == 0 or saved[step] <= needed + SHARE_SLACK:
        return LadderPoint(step)
    missing = needed - SHARE_SLACK - saved[step - 1]
    next_moves = {rungs[i].group: i for i in reversed(range(step - 1, len(ladder)))}
    enough = sorted(index for index in next_moves.values() if savings[index] >= missing)
    ways = [[*range(step - 1), min(enough, key=lambda index: rungs[index].damage)]]
    if not ladder.has_two_levels:
        ways.append(_giving_back(ladder, savings, list(range(step)), needed))
        others = [i for i in range(step, len(ladder)) if rungs[i].group != rungs[step - 1].group]
        further = list(accumulate(savings[index] for index in others))
        if (count := bisect_left(further, missing) + 1) <= len(others):
            ways.append(_giving_back(ladder, savings, [*range(step - 1), *others[:count]], needed))
    return LadderPoint.of(min(ways, key=lambda way: sum(rungs[index].damage for index in way)))


def _giving_back(
    ladder: Ladder, savings: Sequence[float], taken: list[int], needed: float
) -> list[int]:
    """Less those that can be spared, the most damaging for their saving first."""
    spare = sum(savings[index] for index in taken) - needed
    kept: list[int] = []
    held: set[str] = set()  # groups with a later move that stays, and so needs the earlier ones
    for index in reversed(taken):
        if ladder.rungs[index].group not in held and savings[index] <= spare:
            spare -= savings[index]
        else:
            kept.append(index)
            held.add(ladder.rungs[index].group)
    return kept
