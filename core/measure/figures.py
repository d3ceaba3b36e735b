"""What a trial measured, how finely that tells configs apart, and how sure a hold-out figure is."""

import random
import statistics
from collections.abc import Callable, Iterable, Sequence

import msgspec

from mpconsole.core.measure.protocol import Measurement
from mpconsole.core.streams.accuracy import Accuracy

PRINTED_STEP = 0.01  # devices print two decimals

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


def passes(accuracy: float, threshold: float | None) -> bool:
    """To two decimals, as devices print: 84.375 meets a threshold of 84.38, and the reverse."""
    return threshold is None or round(accuracy, 2) >= round(threshold, 2)


def figures_of(top1: Accuracy | None, top5: Accuracy | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    for prefix, line in (("", top1), ("top5_", top5)):
        named = msgspec.structs.asdict(line) if line else {}
        figures |= {prefix + name: value for name, value in named.items() if value is not None}
    return figures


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


def validation(holdout: Measurement, metric: str, general: Measurement | None) -> Validation:
    rank, _, statistic = metric.rpartition("_")
    return Validation(
        accuracy=round(getattr(holdout.top5 if rank else holdout.top1, statistic), 2),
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
