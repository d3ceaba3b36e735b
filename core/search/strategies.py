"""Which config to try next: by the forecast, by bisection, or for a fixed share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from mpconsole.core.measure.figures import Scale, passes
from mpconsole.core.measure.user_test import ran_out_of_memory
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.forecast import Forecast, forecast
from mpconsole.core.search.ladder import BASELINE, SHARE_SLACK, Ladder, LadderPoint
from mpconsole.core.search.spec import SearchSpec

# A further trial must be expected to add this much of the share so far, and of the whole.
_RELATIVE_GAIN = 0.016
_ABSOLUTE_GAIN = 0.001
# Past the usual number of trials, each must promise more than the last. Else a noisy metric has
# us try one step after another for a lucky pass, which no other text would repeat.
_USUAL_TRIALS = 5
_RISING_BAR = 8.0
_TRIALS_FOR_THE_CURVE = 3  # an earlier run's trials stand in for these, but not for the last ones


class SearchStrategy(ABC):
    """Measures the baseline first, and stops there if the threshold is above it."""

    def __init__(self, ladder: Ladder, spec: SearchSpec) -> None:
        self.ladder = ladder
        self.spec = spec
        self.measured: dict[LadderPoint, float] = {}
        self.failed: set[LadderPoint] = set()  # gave no result on a device that works
        self.too_large: set[LadderPoint] = set()  # ran out of memory, as all below them would
        self.pending: set[LadderPoint] = set()
        self.inherited = 0  # trials of an earlier run, which cost this one nothing

    @abstractmethod
    def propose(self) -> LadderPoint | None:
        """The next point beside those `pending`, or None if no other is worth a trial."""

    def expected_trials(self) -> int:
        """How many a search usually takes in all, for the progress bar."""
        return 2

    def trials_left(self) -> int:
        return max(self.expected_trials() - len(self.measured), 1) if self.pending else 0

    def ask(self) -> LadderPoint | None:
        point = self._next()
        if point is not None:
            self.pending.add(point)
        return point

    def tell(self, point: LadderPoint, trial: Trial) -> None:
        self.pending.discard(point)
        if trial.measured:
            self.measured[point] = trial.result["accuracy"]
        elif ran_out_of_memory(trial) and all(p.step > point.step for p in self.measured):
            self.too_large.add(point)
        else:
            self.failed.add(point)

    def believe(self, trials: Iterable[tuple[LadderPoint, Trial]]) -> None:
        """These trials in place of all that it was told."""
        self.measured, self.failed, self.too_large = {}, set(), set()
        for point, trial in sorted(trials, key=lambda told: not told[1].measured):
            self.tell(point, trial)

    @property
    def tried(self) -> set[LadderPoint]:
        return {*self.measured, *self.failed, *self.too_large}

    @property
    def scale(self) -> Scale:
        spec = self.spec
        if spec.is_fraction(self.measured.values()):
            return Scale.of_fraction(spec.threshold or spec.kept)
        return Scale()

    @property
    def points(self) -> dict[int, float]:
        """`steps`, on the forecast's scale."""
        scale = self.scale
        return {step: scale.points(accuracy) for step, accuracy in self.steps.items()}

    def forecast(self) -> Forecast:
        return forecast(self.ladder, self.points, self.spec.scored_tokens)

    @property
    def steps(self) -> dict[int, float]:
        """The accuracy at each measured step of the ladder."""
        return {point.step: value for point, value in self.measured.items() if not point.extra}

    @property
    def baseline(self) -> float | None:
        return self.steps.get(0)

    @property
    def threshold(self) -> float | None:
        return self.spec.threshold_given(self.baseline)

    @property
    def winner(self) -> LadderPoint | None:
        """The highest step that was measured and passed."""
        threshold = self.threshold
        passed = [p for p, value in self.measured.items() if passes(value, threshold)]
        return max((p for p in passed if not p.extra), key=lambda p: p.step, default=None)

    @property
    def bracket(self) -> tuple[int, int]:
        """The highest pass or step too large, and the first failure above, or past the top."""
        low = self.winner.step if self.winner else max(_steps(self.too_large), default=0)
        above = (step for step in (*self.steps, *_steps(self.failed)) if step > low)
        return low, min(above, default=len(self.ladder) + 1)

    def _next(self) -> LadderPoint | None:
        if self.baseline is None:
            if not (self.spec.skip_baselines and self.spec.is_absolute):
                return None if self.pending else BASELINE
        elif self.winner is None and not passes(self.baseline, self.threshold):
            return None
        point = self.propose()
        untried = self.baseline is None and not self.too_large
        if point is None and not self.pending and self.winner is None and untried:
            return BASELINE  # nothing passed, and only a config that passed may be exported
        return point


def _steps(points: Iterable[LadderPoint]) -> list[int]:
    return [point.step for point in points if not point.extra]


class GuidedSearch(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        assert self.threshold is not None
        low, high = self.bracket
        belief = self.forecast()
        chance = belief.chance_to_pass(self.scale.points(self.threshold), self.bracket)
        steps, shares = belief.steps, belief.shares
        best = self.ladder.share(self.winner or BASELINE)

        # Nothing tells where within the bracket a device starts to crash, or a model to fit.
        crashes, unfit = high in _steps(self.failed), bool(self.too_large and not self.winner)
        way = np.clip((steps - low) / (high - low), 0, 1)
        chance = chance * (1 - way if crashes else 1) * (way * (steps < high) if unfit else 1)

        # A step gains only where it passes and no pending step above it does.
        floor, rival = np.full(len(steps), best), np.zeros(len(steps))
        for step in sorted(point.step for point in self.pending):
            place = np.searchsorted(steps, step)
            floor[place:] = np.maximum(floor[place:], shares[place])
            rival[:place] = np.maximum(rival[:place], chance[place])
        gain = np.maximum(shares - floor, 0) * np.maximum(chance - rival, 0)
        gain[np.isin(steps, _steps(self.tried))] = 0

        bar = max(_RELATIVE_GAIN * best, _ABSOLUTE_GAIN)
        at_a_cliff = crashes or unfit or belief.chance_of_cliff(self.bracket) >= 0.5
        if not at_a_cliff:  # there, no pass is luck
            bar *= _RISING_BAR ** max(self._spent + 1 - _USUAL_TRIALS, 0)
        return LadderPoint(int(steps[gain.argmax()])) if gain.max() > bar else None

    def expected_trials(self) -> int:
        return _USUAL_TRIALS

    @property
    def _spent(self) -> int:
        free = max(self.inherited - _TRIALS_FOR_THE_CURVE, 0)
        return len(self.measured) - free + len(self.pending)


class Bisect(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        for point in self._baselines():
            if point not in self.tried | self.pending:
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
        mlp = tuple(i for i, rung in enumerate(rungs) if all("mlp" in n for n in rung.weights))
        everything = LadderPoint(len(rungs), role="all")
        return (
            [LadderPoint(0, mlp, "mlp"), everything] if 0 < len(mlp) < len(rungs) else [everything]
        )


class FixedShare(SearchStrategy):
    def propose(self) -> LadderPoint | None:
        point = cheapest_point(self.ladder, self.spec.share or 0.0)
        asked = any(other.rungs == point.rungs for other in self.tried | self.pending)
        return None if asked else point

    @property
    def winner(self) -> LadderPoint | None:
        wanted = cheapest_point(self.ladder, self.spec.share or 0.0).rungs
        return next((point for point in self.measured if point.rungs == wanted), None)


def cheapest_point(ladder: Ladder, share: float) -> LadderPoint:
    """Climb to just below the share, then add the least damaging group that reaches it."""
    shares = ladder.shares()
    step = next((i for i, s in enumerate(shares) if s >= share - SHARE_SLACK), len(ladder))
    if step == 0 or shares[step] <= share + SHARE_SLACK:
        return LadderPoint(step)
    missing = share - SHARE_SLACK - shares[step - 1]
    enough = [i for i in range(step - 1, len(ladder)) if ladder.rungs[i].share >= missing]
    last = min(enough, key=lambda index: ladder.rungs[index].damage)
    return LadderPoint(step) if last == step - 1 else LadderPoint(step - 1, (last,))


_STRATEGIES: dict[str, type[SearchStrategy]] = {"guided": GuidedSearch, "bisect": Bisect}


def strategy_for(ladder: Ladder, spec: SearchSpec) -> SearchStrategy:
    chosen = FixedShare if spec.share is not None else _STRATEGIES[spec.strategy]
    return chosen(ladder, spec)
