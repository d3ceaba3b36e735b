"""Paired tests of whether a checkpoint loses more than a margin, over the same documents.

Each p-value is twice the one-sided one, as is usual for McNemar's test. So it agrees with a 95 %
interval, and leaves room for the approximations that a margin needs.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

Array = NDArray[np.float64]

_Z = 1.959964  # standard errors to each end of a 95 % interval
_UNSEEN = 3.7  # what none of n documents shows, fewer than 3.7 in n do, with the same confidence
_SIGNS_AT_ONCE = 1 << 22  # bounds the memory of the sign-flip test


@dataclass(frozen=True)
class Loss:
    """The mean loss on a document, which is negative for a gain."""

    mean: float
    low: float
    high: float
    p: float  # the chance of such evidence, were the true loss no more than the margin


def flips_loss(lost: int, won: int, documents: int, margin: float) -> Loss:
    """For answers that are right or wrong: McNemar's exact test, and Tango's score interval."""
    p = float(stats.binom.sf(lost - 1, lost + won, 0.5))
    if margin:
        p = max(p, float(stats.norm.sf(_tango_score(lost, won, documents, margin))))
    low, high = _least_loss(lost, won, documents), -_least_loss(won, lost, documents)
    return Loss((lost - won) / documents, low, high, min(1.0, 2 * p))


def graded_loss(losses: Array, weights: Array, margin: float, draws: int, is_share: bool) -> Loss:
    """For any other score: the sign-flip test, and Student's interval for a ratio of sums.

    A share is a score from 0 to 1, of which a document that we did not see may lose all.
    """
    count, mean = len(losses), float(losses.sum() / weights.sum())
    p = _sign_flip(losses, draws)
    if margin and p < 0.5:
        p = max(p, _sign_flip(losses - margin * weights, draws))
    reach = math.inf
    if count > 1:
        residuals = losses - mean * weights
        error = math.sqrt(count * residuals.var(ddof=1)) / float(weights.sum())
        reach = float(stats.t.ppf(0.975, count - 1)) * error
    if is_share:
        reach = max(reach, _UNSEEN / count)
        return Loss(mean, max(-1.0, mean - reach), min(1.0, mean + reach), min(1.0, 2 * p))
    return Loss(mean, mean - reach, mean + reach, min(1.0, 2 * p))


def holm(p_values: list[float]) -> list[float]:
    """Raised so that the chance of any false alarm among them all is that of one test."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(np.argsort(p_values)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(1.0, highest)
    return adjusted


def _tango_score(lost: int, won: int, documents: int, loss: float) -> float:
    """By how many standard errors the flips exceed this true loss, less half a document."""
    linear = loss * (2 * documents - lost + won) - lost - won
    discriminant = linear**2 + 8 * documents * won * loss * (1 - loss)
    share_won = (math.sqrt(max(0.0, discriminant)) - linear) / (4 * documents)  # the likeliest
    variance = documents * (2 * share_won + loss * (1 - loss))
    return (lost - won - 0.5 - documents * loss) / math.sqrt(max(variance, 1e-12))


def _least_loss(lost: int, won: int, documents: int) -> float:
    if won == documents:
        return -1.0

    def excess(loss: float) -> float:
        return _tango_score(lost, won, documents, loss) - _Z

    return float(optimize.brentq(excess, -1.0, (lost - won) / documents))


def _sign_flip(losses: Array, draws: int) -> float:
    """The chance of so large a sum, were each document's change as likely the other way round.

    Where there are more patterns of signs than `draws`, that many are drawn. Counting the real
    pattern among them keeps the test exact.
    """
    changed = losses[losses != 0]
    count = len(changed)
    # A pattern's sum is no less than the real one if the losses that it flips add up to no more
    # than nothing, give or take rounding.
    nothing = 1e-12 * np.abs(changed).sum()
    if 2**count <= draws:
        flipped = np.arange(2**count)[:, None] >> np.arange(count) & 1
        return float(np.mean(flipped @ changed <= nothing))
    chance, rows = np.random.default_rng(0), max(1, _SIGNS_AT_ONCE // count)
    as_large = 0
    for start in range(0, draws, rows):
        drawn = chance.integers(2, size=(min(rows, draws - start), count), dtype=np.bool_)
        as_large += int(np.count_nonzero(drawn @ changed <= nothing))
    return (1 + as_large) / (1 + draws)
