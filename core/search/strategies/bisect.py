"""Bisection on the ladder, after the baselines that tt-xla's script measures."""

from itertools import pairwise

from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.strategies.base import SearchStrategy


class Bisect(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        for point in self._baselines():
            if point not in {*self.tried, *self.pending}:
                return point
        low, high = self.bracket
        tried = [p.step for p in self.pending if not p.extra and low < p.step < high]
        gaps = pairwise(sorted({low, high, *tried}))
        below, above = max(gaps, key=lambda gap: gap[1] - gap[0])
        return LadderPoint((below + above) // 2) if above - below > 1 else None

    def expected_trials(self) -> int:
        return 1 + len(self._baselines()) + (len(self.ladder) - 1).bit_length()

    def _baselines(self) -> list[LadderPoint]:
        if self.spec.skip_baselines:
            return []
        rungs = self.ladder.rungs
        mlp = tuple(
            i for i, r in enumerate(rungs) if r.weights and all("mlp" in n for n in r.weights)
        )
        everything = LadderPoint(len(rungs), role="all")
        return (
            [LadderPoint(0, mlp, "mlp"), everything] if 0 < len(mlp) < len(rungs) else [everything]
        )
