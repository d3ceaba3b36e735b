"""Bisection on the ladder, after the baselines that tt-xla's script measures."""

from collections.abc import Collection
from itertools import pairwise

from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.samplers.sampler import Sampler, bracket, promising_steps
from mpconsole.core.search.study import Config
from mpconsole.core.search.verdicts import Verdicts


class Bisection(Sampler):
    def __init__(self, ladder: Ladder, *, skip_baselines: bool) -> None:
        self._ladder = ladder
        self._baselines = [] if skip_baselines else _baselines(ladder)

    def propose(self, verdicts: Verdicts, pending: Collection[LadderPoint]) -> LadderPoint | None:
        for point in self._baselines:
            if not (verdicts.study.config(point) or point in pending):
                return point
        low, high = bracket(verdicts)
        under_way = [p.step for p in pending if not p.extra and low < p.step < high]
        gaps = pairwise(sorted({low, high, *under_way}))
        below, above = max(gaps, key=lambda gap: gap[1] - gap[0])
        return LadderPoint((below + above) // 2) if above - below > 1 else None

    def leader(self, verdicts: Verdicts) -> Config | None:
        return max(promising_steps(verdicts), key=lambda config: config.point.step, default=None)

    def expected_trials(self) -> int:
        return 1 + len(self._baselines) + (len(self._ladder) - 1).bit_length()


def _baselines(ladder: Ladder) -> list[LadderPoint]:
    """Every MLP lowered, and then everything."""
    mlp = tuple(
        index
        for index, rung in enumerate(ladder.rungs)
        if rung.weights and all("mlp" in name for name in rung.weights)
    )
    everything = LadderPoint(len(ladder), role="all")
    return [LadderPoint(0, mlp, "mlp"), everything] if 0 < len(mlp) < len(ladder) else [everything]
