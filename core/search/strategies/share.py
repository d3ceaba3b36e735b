"""The opposite question: lower at least this share, and lose least."""

from mpconsole.core.search.ladder import Ladder, Point
from mpconsole.core.search.strategies.base import SearchStrategy

SHARE_SLACK = 1e-9  # sums of shares are not exact


class FixedShare(SearchStrategy):
    def propose(self) -> Point | None:
        point = cheapest_point(self.ladder, self.spec.share or 0.0)
        asked = any(other.rungs == point.rungs for other in (*self.measured, *self.pending))
        return None if asked else point

    @property
    def winner(self) -> Point | None:
        wanted = cheapest_point(self.ladder, self.spec.share or 0.0).rungs
        return next((point for point in self.measured if point.rungs == wanted), None)


def cheapest_point(ladder: Ladder, share: float) -> Point:
    """Climb to just below the share, then add the least damaging group that reaches it."""
    shares = ladder.shares()
    step = next((i for i, s in enumerate(shares) if s >= share - SHARE_SLACK), len(ladder))
    if step == 0 or shares[step] <= share + SHARE_SLACK:
        return Point(step)
    missing = share - SHARE_SLACK - shares[step - 1]
    enough = [i for i in range(step - 1, len(ladder)) if ladder.rungs[i].share >= missing]
    last = min(enough, key=lambda index: ladder.rungs[index].damage)
    return Point(step) if last == step - 1 else Point(step - 1, (last,))
