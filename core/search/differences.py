"""Whether two runs' figures differ beyond noise. Only this part of `--against` needs NumPy.

A figure is worse if all the range in which its true change may lie is beyond a small tolerance.
The tolerance is for what is real and yet means nothing: two seeds of one quantiser do differ.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from mpconsole.core.measure.figures import GREEDY, KL_P99, Figure, metric_step
from mpconsole.core.measure.reading import Windows
from mpconsole.core.measure.resampling import Array, resampled
from mpconsole.core.measure.validation import Interval
from mpconsole.core.runs.against import Change, Verdict
from mpconsole.core.search.evidence import Estimate

# The usual tolerances.
_LOSS_TOLERANCE = 0.05  # of what a figure lacks of perfection: a KL, or 100 less TOP1
_TOLERANCE = 0.01  # of any other figure
# Another seed draws every rounding error anew, which scatters the windows' changes and moves their
# mean too: by up to about 0.6 of that scatter, among five seeds of GPTQ on SmolLM2-135M. A change
# to a few weights scatters them little. So paired windows set the tolerance, within these factors.
_SHARE_OF_SCATTER = 0.6
_STRICTEST, _MILDEST = 0.4, 2.6
_LEAST_KL = 2e-5  # nats; another CPU's sums move a lossless config's KL by less
_LEAST_LOSS = 1e-4  # of a figure's top: the last digit that a test prints of a PCC or a percentage
_AS_LOSSES = ("kl", KL_P99, GREEDY)  # they move by as large a share as a loss does

# How far a whole night's speed is off, as the standard deviation of its logarithm, however well its
# repeats agree. Two nights then differ by up to about 8 %, and 25 % on a CPU, as in benchmarks.
CARD_NIGHTS, CPU_NIGHTS = 0.025, 0.07
# On a noisier host, nights are taken to differ by this many times as much as its repeats do.
_NIGHTS_OVER_REPEATS = 1.5
_LONE_TIME, _LONE_ACCURACY = 0.1, 0.01  # the noise, as a share, where neither run has a repeat
_ENOUGH_TO_DROP_ONE = 4  # timings

_LEAST_TO_RESAMPLE = 8  # windows; with fewer, resamples do not reach far enough


@dataclass(frozen=True)
class Difference:
    figure: Figure
    before: float
    now: float
    low: float  # the bounds of now less before
    high: float
    step: float = 0.0  # what the figure moves by, if by whole tokens
    scatter: float | None = None  # of one window's change, if they are paired

    @property
    def verdict(self) -> Verdict:
        least_gain, most_gain = sorted(self.figure.sign * bound for bound in (self.low, self.high))
        if most_gain < -self._tolerance:
            return "worse"
        if least_gain > self._tolerance:
            return "better"
        if self._may_hide_a_halving:
            return "unclear"
        return "same" if max(-least_gain, most_gain) <= self._tolerance else "within noise"

    @property
    def _may_hide_a_halving(self) -> bool:
        """Of a speed. A gate on a host as noisy as that guards next to nothing, and must say so."""
        lowest, highest = self.before + self.low, self.before + self.high
        return self.figure.cost and lowest > 0 and highest / lowest > 2**2

    @property
    def _tolerance(self) -> float:
        figure = self.figure
        usual, least = _TOLERANCE * abs(self.before), 0.0
        if figure.top is not None:
            usual = _LOSS_TOLERANCE * abs(figure.top - self.before)
            # Half as much again, so that a value's rounding cannot decide.
            least = 1.5 * max(self.step, _LEAST_LOSS * figure.top)
        elif figure.name in _AS_LOSSES:
            usual, least = _LOSS_TOLERANCE * self.before, _LEAST_KL
        if self.scatter is None:
            return max(usual, least)
        by_chance = min(_SHARE_OF_SCATTER * self.scatter, _MILDEST * usual)
        return max(by_chance, _STRICTEST * usual, least)

    def change(self, note: str = "") -> Change:
        figure, before = self.figure, self.before
        moves = (self.now - before, self.low, self.high)
        percents = [100 * move / abs(before) for move in moves] if before else None
        if figure.percent:
            texts, unit = [f"{move:+.2f}" for move in moves], " points"
        elif percents and figure.top is None:
            texts, unit = [f"{percents[0]:+,.1f}", *(f"{p:+,.0f}" for p in percents[1:])], " %"
        else:
            texts, unit = [f"{move:+.2g}" for move in moves], ""
        between = f"{texts[1]} and {texts[2]}{'' if figure.percent else unit}"
        return Change(
            name=figure.name,
            verdict=self.verdict,
            before=before,
            now=self.now,
            change_percent=percents[0] if percents else None,
            interval_percent=(percents[1], percents[2]) if percents else None,
            note=note,
            label=figure.label,
            before_text=figure_text(figure, before),
            now_text=figure_text(figure, self.now),
            change_text=texts[0] + unit,
            interval_text=between if self.low < self.high else "",
        )


def figure_text(figure: Figure, value: float) -> str:
    """To four digits, but for a figure such as PCC, whose last digits are all that moves."""
    return figure.text(value if figure.top is not None else float(f"{value:.4g}"))


def exact(figure: Figure, before: float, now: float, step: float = 0.0) -> Difference:
    """Of a figure that has no noise, such as a size."""
    return Difference(figure, before, now, now - before, now - before, step)


def paired(figure: Figure, before: Windows, now: Windows, risk: float) -> Difference:
    """On the windows that both have. `risk` is that of each bound.

    The bounds are percentiles of the resamples. A standard error would not do: one window that is
    far worse would widen it so much as to excuse all the others.
    """
    count = min(len(before), len(now))
    old, new = (resampled(windows, figure.name, count) for windows in (before, now))
    step = before.step if before.is_percentile(figure.name) else before.step / count
    step = step if figure.percent else 0.0
    if count == 1:
        return exact(figure, float(old[0]), float(new[0]), step)
    scale = _Scale(figure, step)
    changes = scale.of(new) - scale.of(old)
    # As many standard deviations of the resamples as Student's law calls for with so few windows.
    reach = Estimate(0, math.sqrt(count / (count - 1)), count - 1).allowance(risk)
    if count < _LEAST_TO_RESAMPLE:
        low, high = changes[0] + np.array([-reach, reach]) * changes[1:].std()
    else:
        level = NormalDist().cdf(-reach)
        low, high = np.quantile(changes[1:], [level, 1 - level])
    difference = scale.difference(float(old[0]), float(new[0]), low, high)
    return replace(difference, scatter=float((new - old)[1:].std()) * math.sqrt(count))


def unpaired(figure: Figure, before: float, count: int, now: Windows, risk: float) -> Difference:
    """Beside a run that kept only the figure of its `count` windows. Those are taken to vary as
    ours do."""
    new = resampled(now, figure.name, len(now))
    step = now.step if figure.percent else 0.0
    if len(now) == 1:
        return exact(figure, before, float(new[0]), step)
    scale = _Scale(figure, step if now.is_percentile(figure.name) else step / len(now))
    scaled = scale.of(new)
    error = float(scaled[1:].std()) * math.sqrt((1 + len(now) / count) * len(now) / (len(now) - 1))
    reach = Estimate(0, error, len(now) - 1).allowance(risk)
    change = float(scaled[0] - scale.of(np.array(before)))
    return scale.difference(before, float(new[0]), change - reach, change + reach)


def of_intervals(figure: Figure, before: Interval, now: Interval, risk: float) -> Difference:
    """From two 95 % intervals. The text is the same, so this overstates the noise."""
    widening = NormalDist().inv_cdf(1 - risk) / NormalDist().inv_cdf(0.975)
    change = now.value - before.value
    down = widening * math.hypot(now.value - now.low, before.high - before.value)
    up = widening * math.hypot(now.high - now.value, before.value - before.low)
    return Difference(figure, before.value, now.value, change - down, change + up)


def repeated(
    figure: Figure,
    before: Sequence[float],
    now: Sequence[float],
    risk: float,
    *,
    nights: float = CARD_NIGHTS,
    scored_tokens: int = 64,
) -> Difference:
    """From a device's readings. `nights` is the least by which a whole night's times are off."""
    if not (figure.cost and min(*before, *now) > 0):
        old, new = statistics.mean(before), statistics.mean(now)
        reach = _reach(before, now, risk, 0.0, _LONE_ACCURACY * abs(figure.top or old))
        step = metric_step([*before, *now], scored_tokens) if figure.percent else 0.0
        return Difference(figure, old, new, new - old - reach, new - old + reach, step)
    before, now = (_less_the_slowest(figure, readings) for readings in (before, now))
    logarithms = [list(map(math.log, readings)) for readings in (before, now)]
    factor = math.exp(_reach(logarithms[0], logarithms[1], risk, nights, _LONE_TIME))
    old, new = statistics.mean(before), statistics.mean(now)
    return Difference(figure, old, new, new / factor - old, new * factor - old)


def _less_the_slowest(figure: Figure, readings: Sequence[float]) -> Sequence[float]:
    """One cold start or one busy moment would pass for noise, and hide any change."""
    best_first = sorted(readings, reverse=figure.higher)
    return best_first[:-1] if len(readings) >= _ENOUGH_TO_DROP_ONE else best_first


def _reach(
    before: Sequence[float], now: Sequence[float], risk: float, nights: float, lone: float
) -> float:
    """How far the difference of the two means may be off. `lone` stands in for unknown noise."""
    runs = [readings for readings in (before, now) if len(readings) > 1]
    freedom = sum(len(readings) - 1 for readings in runs)
    normal = NormalDist().inv_cdf(1 - risk)
    if freedom:
        squares = sum(statistics.variance(readings) * (len(readings) - 1) for readings in runs)
        of_one = Estimate(0, math.sqrt(squares / freedom), freedom).allowance(risk)
    else:
        of_one = normal * lone
    of_means = of_one * math.sqrt(1 / len(before) + 1 / len(now))
    return math.hypot(of_means, math.sqrt(2) * max(_NIGHTS_OVER_REPEATS * of_one, normal * nights))


@dataclass(frozen=True)
class _Scale:
    """The logarithm of a figure or, if it has a top, of what it lacks of that.

    A config that is worse is so by a factor, on easy windows and hard ones alike.
    """

    figure: Figure
    step: float

    def of(self, values: Array) -> Array:
        top = self.figure.top
        sizes = values if top is None else top - values
        logarithms: Array = np.log(np.maximum(sizes, 0) + self._offset)
        return logarithms

    def difference(self, before: float, now: float, low: float, high: float) -> Difference:
        """`low` and `high` bound the change on this scale."""
        start = float(np.exp(self.of(np.array(before))))
        sign = 1 if self.figure.top is None else -1
        bounds = sorted(sign * start * math.expm1(bound) for bound in (low, high))
        if self.figure.top is not None:
            bounds = [min(max(bound, -before), self.figure.top - before) for bound in bounds]
        return Difference(self.figure, before, now, bounds[0], bounds[1], self.step)

    @property
    def _offset(self) -> float:
        """So that a perfect figure has a logarithm too."""
        return self.step or _LEAST_KL
