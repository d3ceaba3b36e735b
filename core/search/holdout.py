"""The winner, measured again on windows that played no part in choosing it."""

import random
import statistics
from collections.abc import Callable, Sequence

import msgspec

from mpconsole.core.emulation.protocol import Measurement

_RESAMPLES = 2000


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
