"""How a figure would vary on other windows like those that were measured: a bootstrap."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from mpconsole.core.measure.figures import KL_P99, PERPLEXITY, Figure, figure_named
from mpconsole.core.measure.reading import LARGEST_NLL, Windows
from mpconsole.core.measure.validation import Interval, Validation

Array = NDArray[np.float64]

_RESAMPLES = 1000
_FEW = 16  # windows
_SKEWED = 3.0  # standard errors of the skewness, which normal values seldom reach


def resampled(windows: Windows, figure: str, count: int) -> Array:
    """The figure on the first `count` windows, and then on each resample of them.

    Every call resamples alike, so the figures of two configs pair up window by window.
    """
    if figure == KL_P99:
        return _resampled_p99(windows, count)
    column = windows.column(figure)
    assert column is not None
    values, statistic = column
    samples = np.array(values[:count])[_resamples(count)]
    if statistic == "mean":
        means: Array = samples.mean(axis=1)
        return np.exp(means.clip(max=LARGEST_NLL)) if figure == PERPLEXITY else means
    level = percentile_level(statistic, count)
    # On one kind of text, the arcsine of the root of a share of misses is near to normal.
    angles = np.arcsin(np.sqrt((100 - samples + windows.step / 2) / (100 + windows.step)))
    if count == 1 or _has_a_long_tail(angles[0]):
        plain: Array = np.quantile(samples, level, axis=1)
        return plain
    # A percentile from all the windows is far steadier than one from the few in the tail.
    angle = angles.mean(axis=1) - NormalDist().inv_cdf(level) * angles.std(axis=1, ddof=1)
    misses = (100 + windows.step) * np.sin(angle.clip(0, np.pi / 2)) ** 2 - windows.step / 2
    smooth: Array = np.clip(100 - misses, 0, 100)
    return smooth


def percentile_level(statistic: str, count: int) -> float:
    """The share of all such windows that lie below this statistic of so many."""
    return {"min": 1 / (count + 1), "p5": 0.05, "median": 0.5, "max": count / (count + 1)}[
        statistic
    ]


def interval(windows: Windows, figure: str) -> tuple[float, float]:
    """With 95 % confidence. It always holds the figure as it was measured."""
    count, measured = len(windows), windows.figures()[figure]
    resamples = resampled(windows, figure, count)
    low, high = np.percentile(resamples, [2.5, 97.5]).tolist()
    if 1 < count < _FEW and measured > 0:
        from scipy.special import stdtrit  # slow to import, and most runs never need it

        # A bootstrap takes its windows' spread for the truth, where Student's t allows for doubt.
        student = float(stdtrit(count - 1, 0.975)) * math.sqrt(count / (count - 1))
        wider = student / NormalDist().inv_cdf(0.975)
        low = measured * (max(low, 0) / measured) ** wider
        high = min(measured + wider * (high - measured), figure_named(figure).top or math.inf)
    return min(low, measured), max(high, measured)


def validation(windows: Windows, figure: Figure, general_kl: float | None = None) -> Validation:
    figures = windows.figures()

    def percentage(name: str) -> Interval:
        return Interval(*(round(each, 2) for each in (figures[name], *interval(windows, name))))

    return Validation(
        accuracy=figure.printed(figures[figure.name]),
        top1_mean=percentage("top1_mean"),
        top1_p5=percentage("top1_p5"),
        kl=figures["kl"],
        windows=len(windows),
        general_kl=general_kl,
        kl_interval=interval(windows, "kl"),
    )


def _resampled_p99(windows: Windows, count: int) -> Array:
    tokens = [(kl, window) for window, own in enumerate(windows.kl_tails[:count]) for kl in own]
    if not tokens:
        return np.full(_RESAMPLES + 1, min(map(min, filter(None, windows.kl_tails))))
    values, owners = map(np.array, zip(*sorted(tokens, reverse=True), strict=True))
    rank, places = windows.rank_of_p99(count), []
    for drawn in _resamples(count):
        above = np.bincount(drawn, minlength=count)[owners].cumsum()
        places.append(min(int(np.searchsorted(above, rank, "right")), len(values) - 1))
    found: Array = values[places]
    return found


def _has_a_long_tail(values: Array) -> bool:
    """Of high values, and beyond chance, as where a small part of a corpus fares far worse."""
    centred = values - values.mean()
    skewness = (centred**3).mean() / (values.var() ** 1.5 or 1)
    return bool(skewness > _SKEWED * math.sqrt(6 / len(values)))


@lru_cache(maxsize=8)
def _resamples(count: int) -> NDArray[np.int64]:
    """Whole windows are drawn, since the tokens of one are not independent."""
    drawn = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    return np.vstack([np.arange(count), drawn])
