"""What a trial measured, how finely that tells configs apart, and how sure a hold-out figure is."""

import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from mpconsole.core.measure.protocol import Measurement
from mpconsole.core.streams.accuracy import STATISTICS, Accuracy

PRINTED_STEP = 0.01  # devices print percentages with two decimals

_RESAMPLES = 2000


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """A measured trial's result. This is a stored format."""

    accuracy: float  # the search's metric
    figures: dict[str, float]  # all that the device printed, by metric name
    kl: float | None = None  # only the emulator knows it
    lowered_weights: int
    lowered_share: float
    saving: float
    config: str  # a digest of every weight's precision
    applied: bool = False  # whether the log proves that the device loaded that config


def passes(accuracy: float, threshold: float | None) -> bool:
    """As printed. A percentage of 90.62 may be 90.625, so it meets that threshold too."""
    if threshold is None:
        return True
    return accuracy >= round(threshold, 12) or 1 < accuracy == round(threshold, 2)


def figure_text(value: float) -> str:
    """With all the decimals that it was printed or typed with, and at least two."""
    digits = f"{value:.10f}".rstrip("0")
    return f"{value:.2f}" if len(digits.partition(".")[2]) <= 2 else digits


def figures_of(top1: Accuracy | None, top5: Accuracy | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    for prefix, line in (("", top1), ("top5_", top5)):
        for name in STATISTICS if line else ():
            value = line.mean if line and line.users == 1 else getattr(line, name)
            if value is not None:
                figures[prefix + name] = value
    return figures


@dataclass(frozen=True)
class Scale:
    """Between a figure and points of TOP1, in which the forecast and the checks reason."""

    top: float = 100.0
    factor: float = 1.0

    @staticmethod
    def of_fraction(kept: float) -> "Scale":
        """PCC moves far less than TOP1, so the loss that it is allowed counts as ten points."""
        return Scale(1.0, 10 / min(max(1 - kept, 0.01), 0.1))

    def points(self, figure: float) -> float:
        return figure if self.factor == 1 else 100 - (self.top - figure) * self.factor

    def figure(self, points: float) -> float:
        return round(self.top - (100 - points) / self.factor, 2 if self.factor == 1 else 6)


def metric_step(accuracies: Iterable[float], tokens: int) -> float:
    """One token's worth, if all answers are whole numbers of `tokens` or of twice as many."""
    seen = list(accuracies)
    for step in (100 / tokens, 50 / tokens):
        if all(abs(value - step * round(value / step)) < 0.6 * PRINTED_STEP for value in seen):
            return max(step, PRINTED_STEP)
    return PRINTED_STEP


class Estimate(msgspec.Struct, frozen=True):
    """A figure with its 95 % confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Validation(msgspec.Struct, frozen=True):
    accuracy: float  # the search's metric
    top1_mean: Estimate
    top1_p5: Estimate
    kl: float
    windows: int
    general_kl: float | None = None  # on the default text, after rounding on the user's own


class AsDevice(msgspec.Struct, frozen=True):
    """The winner of a search on exact products, emulated with the products that really run."""

    math: str  # fidelity and flags
    accuracy: float  # the search's metric
    top1_p5: float
    top1_mean: float
    kl: float
    baseline: float | None = None  # measured this way only if a relative goal is in doubt


def metric_of(measurement: Measurement, metric: str) -> float:
    rank, _, statistic = metric.rpartition("_")
    value: float = getattr(measurement.top5 if rank else measurement.top1, statistic)
    return round(value, 2)


def validation(holdout: Measurement, metric: str, general: Measurement | None) -> Validation:
    return Validation(
        accuracy=metric_of(holdout, metric),
        top1_mean=_bootstrap(holdout.window_top1, statistics.fmean),
        top1_p5=_bootstrap(holdout.window_top1, _p5),
        kl=holdout.kl,
        windows=len(holdout.window_top1),
        general_kl=general.kl if general else None,
    )


def _p5(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[0] if values[1:] else values[0]


def _bootstrap(values: Sequence[float], figure: Callable[[Sequence[float]], float]) -> Estimate:
    """Whole windows are resampled: the tokens of one are not independent."""
    draw = random.Random(0).choices
    figures = [figure(draw(values, k=len(values))) for _ in range(_RESAMPLES)]
    low, *_, high = statistics.quantiles(figures, n=40)
    return Estimate(round(figure(values), 2), round(low, 2), round(high, 2))
