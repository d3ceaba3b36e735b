"""Three baselines, then bisection on the number of groups lowered."""

from itertools import pairwise

from mpconsole.core.search.ladder import Point
from mpconsole.core.search.strategies.base import SearchStrategy


class Bisect(SearchStrategy):
    def propose(self) -> Point | None:
        for point in self._baselines():
            if point not in self.measured and point not in self.pending:
                return point
        low, high = self.bracket
        tried = [p.step for p in self.pending if not p.extra and low < p.step < high]
        gaps = pairwise(sorted({low, high, *tried}))
        below, above = max(gaps, key=lambda gap: gap[1] - gap[0])
        return Point((below + above) // 2) if above - below > 1 else None

    def expected_trials(self) -> int:
        return 1 + len(self._baselines()) + (len(self.ladder) - 1).bit_length()

    def _baselines(self) -> list[Point]:
        if self.spec.skip_baselines:
            return []
        rungs = self.ladder.rungs
        mlp = tuple(i for i, rung in enumerate(rungs) if all("mlp" in n for n in rung.weights))
        everything = Point(len(rungs), role="all")
        return [Point(0, mlp, "mlp"), everything] if 0 < len(mlp) < len(rungs) else [everything]
