"""What a config's own readings show, and how surely.

A verdict is taken at a few *looks*: after so many windows on the emulator, or so many readings on a
device. Each look is a chance to be wrong, so together they may risk no more than `RISK`.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cache

import numpy as np

from mpconsole.core.measure.figures import PLAN_FIGURES, PRINTED_STEP, Figure, metric_step
from mpconsole.core.measure.protocol import WINDOWS_FACTOR
from mpconsole.core.measure.resampling import Array, interval, percentile_level, resampled
from mpconsole.core.search.goal import Requirement
from mpconsole.core.search.options import Options
from mpconsole.core.search.study import Config, Study

RISK = 0.05  # that a requirement which is said to hold does not
EARLY_RISK = 0.004  # at each look but the last, which gets what is left

_WINDOW_LOOKS = (1, 2, WINDOWS_FACTOR)  # times --windows
_SEARCH_LOOKS = (2, 3, 4, 6)  # a search that is still unsure can step back
_UNTIED = 4  # equal readings: fewer than 1 noisy card in 20 gives so many on the wrong side
_GATE_LOOKS = (2, 3, 4, 6, 8, 12, 16, 24)  # a gate cannot


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float = 0.0  # one standard error
    freedom: int = 0  # the degrees of freedom of that

    def allowance(self, risk: float) -> float:
        """How far the truth may lie on one side of the value, but for this risk."""
        if not self.error:
            return 0.0
        return self.error * _student(self.freedom, risk) if self.freedom else math.inf


@dataclass(frozen=True)
class Noise:
    """Of one reading on a device, as all repeats together show it."""

    deviation: float = 0.0
    freedom: int = 0


class Evidence:
    def __init__(self, study: Study, options: Options) -> None:
        self._study, self._options = study, options
        self.margin = cache(self._margin)
        self.noise = cache(self._noise)

    def size(self, config: Config) -> int:
        """Its windows, or its readings."""
        return len(config.windows) if config.windows else len(config.measured)

    def looks(self, config: Config) -> list[int]:
        if config.windows:
            return window_looks(self._options.windows, config.windows.available)
        return list(_GATE_LOOKS if self._options.given else _SEARCH_LOOKS)

    def last_risk(self, config: Config) -> float:
        return RISK - EARLY_RISK * (len(self.looks(config)) - 1)

    def estimate(self, config: Config, figure: Figure) -> Estimate:
        if figure.name in PLAN_FIGURES:
            return Estimate(config.values[figure.name])
        if _is_repeated(config, figure):
            noise, readings = self.noise(figure.name), len(config.repeats(figure.name))
            error = noise.deviation / math.sqrt(readings)
            return Estimate(config.values[figure.name], error, noise.freedom)
        if not _is_sampled(config, figure):
            return Estimate(config.values[figure.name])
        assert config.windows
        count = len(config.windows)
        return _summarised(config, figure, resampled(config.windows, figure.name, count), count)

    def interval(self, config: Config, figure: Figure) -> tuple[float, float] | None:
        """With 95 % confidence. None where nothing has shown the figure to vary."""
        if config.windows and not _is_repeated(config, figure):
            varies = _is_sampled(config, figure) and len(config.windows) > 1
            return interval(config.windows, figure.name) if varies else None
        estimate = self.estimate(config, figure)
        reach = estimate.allowance(RISK / 2)
        least = 0.0 if figure.cost else -math.inf  # a few noisy timings reach far
        return (max(estimate.value - reach, least), estimate.value + reach) if reach else None

    def step(self, figure: Figure) -> float:
        """Between two values that a device can print, unless its noise blurs that."""
        configs = [config for config in self._study.measured if not config.windows]
        values = [value for config in configs for value in config.repeats(figure.name)]
        if figure.cost or self.noise(figure.name).deviation:
            return 0.0
        return metric_step(values, self._options.scored_tokens)

    def may_be_a_tie(self, config: Config, requirement: Requirement) -> bool:
        """Whether a gate's equal readings are too few to tell, a step from the bound.

        A figure that moves in steps can repeat by chance. A search takes that risk, so that a
        steady card pays only one trial; a gate's whole work is that verdict.
        """
        values = config.repeats(requirement.figure.name)
        if config.windows or not (self._options.given and self._options.confirm and values):
            return False
        is_whole = all(value == round(value) for value in values)
        step = self.step(requirement.figure) or (1.0 if is_whole else 0.0)
        return abs(self.margin(config, requirement).value) < step and len(values) < _UNTIED

    def final_allowance(self, config: Config, requirement: Requirement) -> float:
        """The margin that its last look would call for, if its readings went on as they began."""
        margin, last = self.margin(config, requirement), self.looks(config)[-1]
        size = min(self.size(config), last)
        error = margin.error * math.sqrt(size / last)
        return Estimate(0, error, margin.freedom + last - size).allowance(self.last_risk(config))

    def has_shown_its_tail(self, config: Config, requirement: Requirement) -> bool:
        """Whether so few windows miss a percentile's bound that it holds however they are spread.

        A few windows may hold none of a rare kind of text that fares far worse than the rest.
        """
        figure, windows = requirement.figure, config.windows
        column = windows.column(figure.name) if windows else None
        if column is None or column[1] == "mean":
            return True
        values, statistic = column
        bound, count = requirement.bound(self._study.baseline_values), len(values)
        missing = sum(not requirement.allows(value, bound) for value in values)
        level = percentile_level(statistic, count)
        allowed = level if figure.higher else 1 - level
        from scipy.special import bdtr  # the binomial distribution

        return bool(bdtr(missing, count, allowed) <= RISK)

    def _noise(self, figure: str) -> Noise:
        repeats = [config.repeats(figure) for config in self._study.measured]
        repeats = [values for values in repeats if len(values) > 1]
        freedom = sum(len(values) - 1 for values in repeats)
        squares = sum(statistics.variance(values) * (len(values) - 1) for values in repeats)
        return Noise(math.sqrt(squares / freedom), freedom) if freedom else Noise()

    def _margin(self, config: Config, requirement: Requirement) -> Estimate:
        """By how much the figure is on the right side of its bound."""
        figure, baseline = requirement.figure, self._study.baseline
        bound = requirement.bound(self._study.baseline_values)
        if bound is None or figure.name not in config.values:
            return Estimate(-math.inf)
        if _is_sampled(config, figure):
            return self._margin_on_windows(config, requirement)
        own = self.estimate(config, figure)
        if step := self.step(figure):
            bound = float(_between_steps(np.array(bound), requirement, step))
        error = own.error
        if requirement.relative and baseline:
            start = self.estimate(baseline, figure)
            factor = requirement.factor(start.value)
            error = math.hypot(own.error, factor * start.error)
            if config is baseline:
                error = 0.0  # it is its own yardstick, whatever it reads
        return Estimate(figure.sign * (own.value - bound), error, own.freedom)

    def _margin_on_windows(self, config: Config, requirement: Requirement) -> Estimate:
        """Paired with the baseline on the same windows, if the bound is relative."""
        figure, baseline = requirement.figure, self._study.baseline
        assert config.windows
        count, bounds = len(config.windows), np.array(requirement.value)
        # On enough text, a percentile is one window's figure, and so a whole number of tokens.
        step = config.windows.step if config.windows.is_percentile(figure.name) else 0.0
        if requirement.relative:
            assert baseline and baseline.windows
            count = min(count, len(baseline.windows))
            starts = resampled(baseline.windows, figure.name, count)
            bounds = requirement.value * (step * np.round(starts / step) if step else starts)
        if step:
            bounds = _between_steps(bounds, requirement, step)
        own = resampled(config.windows, figure.name, count)
        margin = _summarised(config, figure, figure.sign * (own - bounds), count)
        return Estimate(margin.value) if requirement.relative and config is baseline else margin


def window_looks(windows: int, available: int) -> list[int]:
    return sorted({min(times * windows, available) for times in _WINDOW_LOOKS})


def _is_repeated(config: Config, figure: Figure) -> bool:
    """Whether its uncertainty is that of repeated readings, as a time's is even among windows."""
    return not config.windows or (figure.cost and figure.name in config.figures)


def _is_sampled(config: Config, figure: Figure) -> bool:
    """Not so an estimated speed, nor tt-xla's one window, which is all that its test reads."""
    windows = config.windows
    return bool(windows and windows.column(figure.name) and windows.available > 1)


def _summarised(config: Config, figure: Figure, resamples: Array, count: int) -> Estimate:
    """Windows that all agree do not prove that all do, so the error is never nothing."""
    assert config.windows
    error = float(resamples[1:].std()) * math.sqrt(count / max(count - 1, 1))
    least = 1e-12
    if config.windows.is_percentile(figure.name):
        least = 2 * config.windows.step / math.sqrt(count)  # as if they spread by a token
    elif figure.percent:
        least = config.windows.step / count  # as if one token had gone the other way
    return Estimate(float(resamples.mean()), max(error, least), count - 1)


def _between_steps(bounds: Array, requirement: Requirement, step: float) -> Array:
    """Halfway between the last value that passes and the first that does not."""
    sign = requirement.figure.sign
    # A value that is printed as the bound passes, unless the requirement is strict.
    rounding = -PRINTED_STEP / 2 if "=" in requirement.operator else PRINTED_STEP / 2
    between: Array = sign * step * (np.ceil((sign * bounds + rounding) / step) - 0.5)
    return between


@cache
def _student(freedom: int, risk: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a steady device never needs it

    return float(stdtrit(freedom, 1 - risk))
