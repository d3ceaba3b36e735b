"""Whether a device's readings can be true.

Some bounds hold for any model. Within them, the forecast decides: a fault is suspected when it
explains the readings far better than any curve does.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from mpconsole.core.measure.figures import Reading, metric_step
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.strategies.base import SearchStrategy
from mpconsole.core.search.strategies.forecast import log_evidence

# Baselines, over the figure's top. The lowest real TOP1 that we know of is 68.75 %.
_LOW_BASELINE = 0.5
_IMPOSSIBLE_TOP1 = 0.2
_IMPOSSIBLE_OWN_FIGURE = 0.02  # a hard task's score may be low

_WIDEST_TOLERANCE = 5.0  # points
_USUAL_LOSS = 0.05  # of the baseline, where the goal sets no threshold
# How much better a fault must explain the readings to be checked. A false alarm costs two trials
# for a stray reading, and one for a drift.
_STRAY_ODDS = 10.0
_DRIFT_ODDS = 3.0
_DRIFTS = (-8.0, -4.0, -2.0, 2.0, 4.0, 8.0)  # points a trial


class Plausibility:
    """Of the readings that a strategy holds now, for a figure of any range and direction."""

    def __init__(self, strategy: SearchStrategy) -> None:
        self._strategy, self._figure = strategy, strategy.goal.figure

    @staticmethod
    def of(strategy: SearchStrategy) -> "Plausibility":
        return (_OfPercentage if strategy.goal.has_curve else Plausibility)(strategy)

    def agree(self, one: float, other: float) -> bool:
        """Within half the loss that the goal allows, or a quarter of their own."""
        baseline, threshold = self._strategy.baseline, self._strategy.threshold
        start = one if baseline is None else baseline
        allowed = _USUAL_LOSS * abs(start) if threshold is None else abs(start - threshold)
        return abs(one - other) <= max(allowed / 2, min(abs(one - start), abs(other - start)) / 4)

    def odd_baseline(self, reading: Reading) -> bool:
        """Every verdict rests on the baseline, so one that is unusual is measured again."""
        return reading.accuracy < _LOW_BASELINE * (self._figure.top or -math.inf)

    def impossible_baseline(self, reading: Reading) -> bool:
        return reading.accuracy < _IMPOSSIBLE_TOP1 * (self._figure.top or -math.inf)

    def extreme(self, accuracy: float) -> bool:
        """What a broken device prints: next to nothing, or better than the baseline."""
        if (baseline := self._strategy.baseline) is None:
            return False
        better = self._figure.sign * (accuracy - baseline) > 0 and not self.agree(
            accuracy, baseline
        )
        return better or self.collapsed(accuracy)

    def collapsed(self, accuracy: float) -> bool:
        bounded = self._figure.top is not None or self._strategy.goal.has_curve
        return bounded and accuracy < _IMPOSSIBLE_TOP1 * (self._strategy.baseline or -math.inf)

    def most_surprising(self, points: Iterable[LadderPoint]) -> LadderPoint | None:
        """The one, if any, whose reading a random figure explains far better than the others do."""
        return None

    def drifting(self, trial_numbers: Mapping[int, int]) -> bool:
        """Whether a steady slide explains the readings better. The numbers are by step."""
        return False


class _OfPercentage(Plausibility):
    """Or of a fraction. The forecast knows how those fall."""

    def __init__(self, strategy: SearchStrategy) -> None:
        super().__init__(strategy)
        self._scale = strategy.scale
        self._points = strategy.points
        readings = map(self._scale.points, strategy.measured.values())
        self._resolution = metric_step(readings, strategy.spec.scored_tokens)

    @cached_property
    def _tolerance(self) -> float:
        """In points: half the loss that the goal allows, but never less than two tokens."""
        baseline, threshold = self._strategy.baseline, self._strategy.threshold
        if baseline is None or threshold is None:
            return _WIDEST_TOLERANCE
        allowed = abs(self._scale.points(baseline) - self._scale.points(threshold))
        return min(max(allowed / 2, 2.1 * self._resolution, 0.5), _WIDEST_TOLERANCE)

    def agree(self, one: float, other: float) -> bool:
        near = abs(self._scale.points(one) - self._scale.points(other)) <= self._tolerance
        return near and self._perfect(one) == self._perfect(other)

    def odd_baseline(self, reading: Reading) -> bool:
        threshold = self._strategy.goal.threshold(None) or 0
        far_short = self._scale.points(threshold) - self._scale.points(reading.accuracy) > 10
        return self._height(reading) < _LOW_BASELINE or far_short or self._perfect(reading.accuracy)

    def impossible_baseline(self, reading: Reading) -> bool:
        floor = _IMPOSSIBLE_OWN_FIGURE if self._figure.top is None else _IMPOSSIBLE_TOP1
        return self._height(reading) < floor

    def extreme(self, accuracy: float) -> bool:
        if self._strategy.baseline is None:
            return accuracy < _IMPOSSIBLE_TOP1 * self._scale.top or self._perfect(accuracy)
        return super().extreme(accuracy)

    def most_surprising(self, points: Iterable[LadderPoint]) -> LadderPoint | None:
        steps = {p.step: p for p in points if not p.extra and p.step in self._points}
        if not steps or len(self._points) < 2:
            return None
        without = {
            step: self._evidence({s: value for s, value in self._points.items() if s != step})
            for step in steps
        }
        step = max(without, key=without.__getitem__)
        return steps[step] if self._better(without[step] - math.log(100), _STRAY_ODDS) else None

    def drifting(self, trial_numbers: Mapping[int, int]) -> bool:
        if len(self._points) < 3:
            return False
        undone = (
            {step: value - drift * trial_numbers[step] for step, value in self._points.items()}
            for drift in _DRIFTS
        )
        return self._better(max(map(self._evidence, undone)), _DRIFT_ODDS)

    def _better(self, evidence: float, odds: float) -> bool:
        return evidence - self._evidence(self._points) > math.log(odds)

    def _perfect(self, accuracy: float) -> bool:
        """As a test that compares the reference with itself would be. TOP5 often is."""
        metric = self._figure.name
        return accuracy >= self._scale.top and not ("top5" in metric or "max" in metric)

    def _height(self, reading: Reading) -> float:
        """One unlucky user can have a low minimum on a sound device."""
        unlucky = self._figure.name.endswith("min")
        figure = reading.figures.get("top1_p5", reading.accuracy) if unlucky else reading.accuracy
        return figure / self._scale.top

    def _evidence(self, points: Mapping[int, float]) -> float:
        return log_evidence(self._strategy.ladder, points, self._resolution)
