"""A winner's second opinion on the emulator: on unseen text, and with the device's products."""

import random
import statistics
from collections.abc import Callable, Sequence

import msgspec

from mpconsole.core.measure.figures import emulated_figures
from mpconsole.core.measure.protocol import Measurement

_RESAMPLES = 2000


class Interval(msgspec.Struct, frozen=True):
    """A figure with its 95 % confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Validation(msgspec.Struct, frozen=True):
    accuracy: float  # the goal's figure
    top1_mean: Interval
    top1_p5: Interval
    kl: float
    windows: int
    general_kl: float | None = None  # on the default text, after rounding on the user's own
    # 95 %. Unset, so that the document of a run from before it stays as it was.
    kl_interval: tuple[float, float] | msgspec.UnsetType = msgspec.UNSET

    @property
    def kl_text(self) -> str:
        interval = " ({:.4f} to {:.4f})".format(*self.kl_interval) if self.kl_interval else ""
        return f"{self.kl:.4f}{interval}"


class AsDevice(msgspec.Struct, frozen=True):
    """The winner of a search on exact products, emulated with the products that really run."""

    math: str  # fidelity and flags
    accuracy: float  # the goal's figure
    top1_p5: float
    top1_mean: float
    kl: float
    baseline: float | None = None  # measured this way only if a relative goal is in doubt


def validation(holdout: Measurement, figure: str, general: Measurement | None) -> Validation:
    return Validation(
        accuracy=emulated_figures(holdout)[figure],
        top1_mean=_bootstrap(holdout.window_top1, statistics.fmean),
        top1_p5=_bootstrap(holdout.window_top1, statistics.fmean if holdout.pooled else _p5),
        kl=holdout.kl,
        windows=len(holdout.window_top1),
        general_kl=general.kl if general else None,
        kl_interval=_interval(holdout.window_kl, statistics.fmean)
        if holdout.window_kl
        else msgspec.UNSET,
    )


def _p5(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[0] if values[1:] else values[0]


def _bootstrap(values: Sequence[float], figure: Callable[[Sequence[float]], float]) -> Interval:
    return Interval(*(round(each, 2) for each in (figure(values), *_interval(values, figure))))


def _interval(
    values: Sequence[float], figure: Callable[[Sequence[float]], float]
) -> tuple[float, float]:
    """Whole windows are resampled: the tokens of one are not independent."""
    draw = random.Random(0).choices
    figures = [figure(draw(values, k=len(values))) for _ in range(_RESAMPLES)]
    low, *_, high = statistics.quantiles(figures, n=40)
    return low, high
