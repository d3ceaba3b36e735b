"""Whether a device's readings can be true, by bounds that hold for any model."""

from mpconsole.core.measure.figures import metric_step
from mpconsole.core.search.study import Row, Study

# Baselines, over the figure's top. The lowest real TOP1 that we know of is 68.75 %.
_LOW_BASELINE = 0.5
_COLLAPSED = 0.2  # of the top, or of the baseline: what a card that returns garbage reads
_NEXT_TO_NOTHING = 0.02  # a hard task's score may be low, but not this low, in percent or not

_USUAL_LOSS = 0.05  # of the baseline, where the goal sets no threshold
_WIDEST_TOLERANCE = 0.05  # of the baseline, however loose the goal
_NARROWEST_TOLERANCE = 0.005  # and however tight
_FAR_SHORT = 0.1  # of the threshold


class Plausibility:
    """For a figure of any range and direction. Its name matters only where it tells its top."""

    def __init__(self, study: Study, scored_tokens: int) -> None:
        self._study, self._figure = study, study.figure
        values = (self.value(row) for row in study.standing if row.measured)
        self._step = metric_step(values, scored_tokens)
        self._baseline = self.value(study.baseline.measured[0]) if study.baseline else None

    def value(self, row: Row) -> float:
        return row.reading.figures.get(self._figure.name, 0.0)

    def agree(self, one: Row, other: Row) -> bool:
        """Within half the loss that the goal allows, or a quarter of their own."""
        if not (one.measured and other.measured):
            return False
        if self._figure.cost:  # a test that prints only times gives us nothing to hold it to
            return True
        first, second = self.value(one), self.value(other)
        is_a_token_apart = abs(first - second) < 1.5 * self._step
        if self._is_perfect(first) != self._is_perfect(second) and not is_a_token_apart:
            return False
        start = first if self._baseline is None else self._baseline
        own_loss = min(abs(first - start), abs(second - start))
        return abs(first - second) <= max(self.tolerance(start), own_loss / 4)

    def tolerance(self, start: float) -> float:
        """Never less than two tokens, where the figure moves by whole ones."""
        threshold = self._study.threshold
        allowed = _USUAL_LOSS * abs(start) if threshold is None else abs(start - threshold) / 2
        if self._figure.higher and start > 0:
            allowed = min(allowed, _WIDEST_TOLERANCE * start)
        return max(allowed, _NARROWEST_TOLERANCE * abs(start), 2.1 * self._step)

    def is_odd_baseline(self, row: Row) -> bool:
        """Every verdict rests on the baseline, so one that is unusual is measured again."""
        figure, value = self._figure, self.value(row)
        if figure.cost:
            return False
        threshold = self._study.goal.threshold(None)
        if threshold and figure.sign * (threshold - value) > _FAR_SHORT * abs(threshold):
            return True
        is_low = figure.top is not None and self._height(row) < _LOW_BASELINE * figure.top
        return is_low or self._is_perfect(value) or self.is_impossible_baseline(row)

    def is_impossible_baseline(self, row: Row) -> bool:
        figure = self._figure
        if figure.top is not None:
            return self._height(row) < _COLLAPSED * figure.top
        return figure.higher and 0 <= self.value(row) < _NEXT_TO_NOTHING

    def is_extreme(self, row: Row) -> bool:
        """What a broken device prints: next to nothing, perfection, or far above the baseline."""
        if self._figure.cost:
            return False
        if (baseline := self._study.baseline) is None:
            return self.is_impossible_baseline(row) or self._is_perfect(self.value(row))
        first = baseline.measured[0]
        gain = self._figure.sign * (self.value(row) - self.value(first))
        is_far_better = gain > max(_WIDEST_TOLERANCE * abs(self.value(first)), 2.1 * self._step)
        return (
            is_far_better
            or self.has_collapsed(row)
            or (self.is_broken(row) and not self._is_perfect(self.value(first)))
        )

    def is_broken(self, row: Row) -> bool:
        """What no noise makes of a baseline that was neither."""
        value, start = self.value(row), self._baseline
        is_in_reach = start is not None and abs(value - start) < 1.5 * self._step
        return self.has_collapsed(row) or (self._is_perfect(value) and not is_in_reach)

    def has_collapsed(self, row: Row) -> bool:
        if self._baseline is None or self._baseline <= 0 or not self._figure.higher:
            return False
        return self.value(row) < _COLLAPSED * self._baseline

    def _is_perfect(self, value: float) -> bool:
        """As a test that compares the reference with itself would be. TOP5 often is."""
        name = self._figure.name
        return value == self._figure.top and not ("top5" in name or "max" in name)

    def _height(self, row: Row) -> float:
        """One unlucky user can have a low minimum on a sound device."""
        if self._figure.name.endswith("_min"):
            return row.reading.figures.get("top1_p5", self.value(row))
        return self.value(row)
