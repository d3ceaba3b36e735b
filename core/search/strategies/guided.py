"""Up the ladder by the forecast: the step with the greatest expected gain, while that is enough."""

import numpy as np

from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.strategies.base import SearchStrategy, steps_of

# A further trial must be expected to add this much of the share so far.
_RELATIVE_GAIN = {"quick": 0.06, "normal": 0.016, "thorough": 0.002}
_LEAST_SHARE = 0.06  # what counts as the share so far, while that is less
_USUAL_TRIALS = {"quick": 4, "normal": 5, "thorough": 8}


class GuidedSearch(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        assert self.threshold is not None
        low, high = self.bracket
        belief = self.forecast()
        chance = belief.chance_to_pass(self.scale.points(self.threshold), self.bracket)
        steps, shares = belief.steps, belief.shares
        best = self.ladder.share(self.winner or BASELINE)

        # Nothing tells where within the bracket a device starts to crash, a test's own assertion
        # to fail, or a model to fit.
        rejected = [point for point, reading in self.readings.items() if reading.rejected]
        crashes = high in steps_of([*self.failed, *rejected])
        unfit = bool(self.too_large and not self.winner)
        way = np.clip((steps - low) / (high - low), 0, 1)
        chance = chance * (1 - way if crashes else 1) * (way * (steps < high) if unfit else 1)

        # A step gains only where it passes and no pending step above it does.
        floor, rival = np.full(len(steps), best), np.zeros(len(steps))
        for step in sorted(point.step for point in self.pending):
            place = np.searchsorted(steps, step)
            floor[place:] = np.maximum(floor[place:], shares[place])
            rival[:place] = np.maximum(rival[:place], chance[place])
        gain = np.maximum(shares - floor, 0) * np.maximum(chance - rival, 0)
        gain[np.isin(steps, steps_of(self.tried))] = 0

        bar = _RELATIVE_GAIN[self.spec.effort] * max(best, _LEAST_SHARE)
        return LadderPoint(int(steps[gain.argmax()])) if gain.max() > bar else None

    def expected_trials(self) -> int:
        return _USUAL_TRIALS[self.spec.effort]
