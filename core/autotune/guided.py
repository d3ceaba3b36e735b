"""Learn from the shapes measured so far which few configs are worth trying on the rest.

A survey visits every shape, far-flung ones first and longest. The rest of the budget then goes,
one measurement at a time, to whichever shape stands to gain most.
"""

import math
from collections import Counter

import numpy as np

from mpconsole.core.autotune.gaussian_process import Indices
from mpconsole.core.autotune.strategies import LOOKAHEAD, Proposal, TuningSpace, TuningStrategy
from mpconsole.core.autotune.surrogate import Surrogate, spread_order

_SURVEY_SHARE = 0.65
_HEAD_START = 6  # the first shape surveyed gets about five times the last one's extra tries
_NEGLIGIBLE_GAIN = 1e-4
_CLOSE_ENOUGH = 0.8  # of the largest gain known, which may be out of date
_SHORTLIST, _SHORTLIST_USES = 192, 8
_MIN_PATIENCE = 32  # failures on a shape where nothing has run, before it is given up


def allowance(configs: int) -> float:
    """Measurements for a shape, on average: a seventh of a small space, far less of a large one."""
    return min(configs, max(2, min(configs / 7, 0.8 * math.sqrt(configs))))


class GuidedTuning(TuningStrategy):
    def __init__(self, space: TuningSpace, share: float | None = None) -> None:
        """`share` of all the measurements replaces the budget that the space's size would give."""
        super().__init__(space)
        self._model = Surrogate(space)
        self._budget = _budget([len(configs) for configs in space.offered], share)
        self._survey = _survey_quotas(spread_order(self._model.shapes), self._budget)
        self._tries: Counter[int] = Counter()
        self._spent = 0
        self._gain = dict.fromkeys(range(len(space.shapes)), math.inf)  # when last looked at
        self._shortlists: dict[int, tuple[int, Indices]] = {}

    @property
    def budget(self) -> int:
        return self._budget

    def _learn(self, shape: int, config: int, ms: float | None) -> None:
        had_winner = self._model.has_winner(shape)
        self._model.add(shape, config, ms)
        self._tries[shape] += 1
        patience = max(_MIN_PATIENCE, allowance(len(self.space.offered[shape])))
        if self._model.has_winner(shape):  # a hopeless shape takes nothing from the others
            self._spent += 1 if had_winner else self._tries[shape]
        elif self._tries[shape] >= patience:
            self._finish(shape)

    def _choose(self) -> Proposal | None:
        return self._next_in_survey() or self._most_promising()

    def _next_in_survey(self) -> Proposal | None:
        for shape, quota in list(self._survey.items()):
            surveyed = self._tries[shape] >= quota and self._model.has_winner(shape)
            if surveyed or shape not in self._open:
                del self._survey[shape]
            elif shape not in self._in_flight:
                return self._best_for(shape)[0]
        return None

    def _most_promising(self) -> Proposal | None:
        while True:
            waiting = [shape for shape in self._open if shape not in self._in_flight]
            waiting.sort(key=self._gain.__getitem__, reverse=True)
            left = max(0, self._budget - self._spent - len(self._in_flight))
            # The budget will run out before it reaches these, so they need not wait for the end.
            for shape in waiting[left:]:
                if not left or self._gain[shape] < math.inf:
                    self._finish(shape)
            if not waiting or not left:
                return None
            proposal, gain = self._best_for(waiting[0])
            self._gain[proposal.shape] = gain
            if gain < _NEGLIGIBLE_GAIN:
                self._finish(proposal.shape)
            elif gain >= _CLOSE_ENOUGH * max(self._gain[shape] for shape in waiting):
                return proposal

    def _best_for(self, shape: int) -> tuple[Proposal, float]:
        """In a large space, look at every config only now and then, and at the best between."""
        untried = self._untried[shape]
        made_at, shortlist = self._shortlists.get(shape, (0, np.empty(0, np.intp)))
        configs = np.array([config for config in shortlist if config in untried], np.intp)
        stale = self._tries[shape] - made_at >= min(_SHORTLIST_USES, made_at)
        if renew := stale or not configs.size:
            configs = np.fromiter(untried, np.intp)
        gains = self._model.promise(shape, configs)
        ranked = configs[np.argsort(-gains, kind="stable")]
        if renew:
            self._shortlists[shape] = self._tries[shape], ranked[:_SHORTLIST]
        config, *following = ranked[:LOOKAHEAD].tolist()
        return Proposal(shape, config, tuple(following)), float(gains.max())


def _budget(sizes: list[int], share: float | None) -> int:
    if share is not None:
        return max(len(sizes), int(share * sum(sizes)))
    # With few shapes there is little to learn from, but the model needs as much to get going.
    to_get_going = max(3 * allowance(max(sizes)), 30 + 2 * len(sizes))
    return int(min(sum(sizes), max(sum(map(allowance, sizes)), to_get_going)))


def _survey_quotas(order: list[int], budget: int) -> dict[int, int]:
    """One measurement for each shape, and the rest of the survey's share weighted to the first."""
    weights = 1 + _HEAD_START / (1.5 + np.arange(len(order)))
    spare = max(0, _SURVEY_SHARE * budget - len(order))
    extra = np.diff(np.round(np.cumsum(weights) / weights.sum() * spare), prepend=0)
    return {shape: 1 + int(count) for shape, count in zip(order, extra, strict=True)}
