"""Try the step with the greatest expected gain in share, until little is left to gain."""

import numpy as np

from mpconsole.core.search.forecast import forecast
from mpconsole.core.search.ladder import Point
from mpconsole.core.search.strategies.base import SearchStrategy

# A further trial must be expected to add this much of the share so far, and of the whole.
_RELATIVE_GAIN = 0.016
_ABSOLUTE_GAIN = 0.001
# Past the usual number of trials, each must promise more than the last. Else a noisy metric has
# us try one step after another for a lucky pass, which no other text would repeat.
_USUAL_TRIALS = 5
_RISING_BAR = 8.0
_TRIALS_FOR_THE_CURVE = 3  # an earlier run's trials stand in for these, but not for the last ones


class Guided(SearchStrategy):
    def propose(self) -> Point | None:
        assert self.threshold is not None
        low, _ = self.bracket
        belief = forecast(self.ladder, self.steps, self.spec.scored_tokens)
        chance = belief.chance_to_pass(self.threshold, self.bracket)
        steps, shares = belief.steps, belief.shares
        best = self.ladder.shares()[low]

        # A step gains only where it passes and no pending step above it does.
        floor, rival = np.full(len(steps), best), np.zeros(len(steps))
        for step in sorted(point.step for point in self.pending):
            place = np.searchsorted(steps, step)
            floor[place:] = np.maximum(floor[place:], shares[place])
            rival[:place] = np.maximum(rival[:place], chance[place])
        gain = np.maximum(shares - floor, 0) * np.maximum(chance - rival, 0)
        gain[np.isin(steps, list(self.steps))] = 0

        bar = max(_RELATIVE_GAIN * best, _ABSOLUTE_GAIN)
        if belief.chance_of_cliff(self.bracket) < 0.5:  # at a cliff, no pass is luck
            bar *= _RISING_BAR ** max(self._spent + 1 - _USUAL_TRIALS, 0)
        return Point(int(steps[gain.argmax()])) if gain.max() > bar else None

    def expected_trials(self) -> int:
        return _USUAL_TRIALS

    @property
    def _spent(self) -> int:
        free = max(self.inherited - _TRIALS_FOR_THE_CURVE, 0)
        return len(self.measured) - free + len(self.pending)
