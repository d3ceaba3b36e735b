"""What each rung saves of a cost: known for bytes, and learnt from the trials for a time.

A time is the baseline's less the savings of the rungs taken. Those start in proportion to bytes
and fidelity phases, and each part, role, level and layer may save more or less than that. This is
a Bayesian linear model, so a config's time is judged by all the trials, and not by its own luck.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from mpconsole.core.search.model import priors
from mpconsole.core.search.model.moves import Array, Moves

_NEGLIGIBLE = 1e-3
_REAL = 2.5  # standard deviations
_OUTLIER = 4.0  # standard deviations from what the other trials predict


@dataclass(frozen=True)
class Savings:
    """In shares of the baseline's cost."""

    mean: Array
    covariance: Array | None = None  # None if they are known
    noise: float = 0.0

    def spread(self, taken: Array) -> Array:
        """Of one measurement of each config."""
        if self.covariance is None:
            return np.zeros(len(taken))
        spread: Array = np.sqrt(((taken @ self.covariance) * taken).sum(axis=1) + self.noise**2)
        return spread

    def is_real(self, taken: Array) -> bool:
        """Whether one config's saving is more than the luckiest of some timings would show."""
        if self.covariance is None:
            return True
        return bool(taken @ self.mean > _REAL * np.sqrt(np.abs(taken @ self.covariance @ taken)))

    def surprise(self, taken: Array) -> Array:
        """How the mean would move, if each config saved one deviation more than expected."""
        if self.covariance is None:
            return np.zeros_like(taken)
        moved: Array = taken @ self.covariance / self.spread(taken)[:, None]
        return moved


class _Fit(NamedTuple):
    log_weight: float
    noise: float
    mean: Array
    prior_covariance: Array
    across: Array  # between the rungs and the trials
    solved: Array


def learn_savings(
    moves: Moves, estimates: Array, taken: Array, times: Array, *, timed: bool = False
) -> Savings:
    """`times` are over the baseline's, for the configs in the rows of `taken`.

    `timed` estimates are savings that were measured type by type, so trials move them less.
    """
    # An estimate can be nothing, as for the KV cache, where a device may still gain.
    prior = np.maximum(estimates, 0.05 * np.abs(estimates).mean() + 1e-30)
    if timed:
        views, doubt = [(estimates, 1.0)], priors.DOUBT_OF_TIMED_SAVINGS
    else:
        prior = prior * priors.USUAL_SAVING / prior.sum()
        views, doubt = list(_views(moves, prior)), 1.0

    def alike(ids: np.ndarray) -> Array:
        same: Array = (ids[:, None] == ids[None, :]).astype(float)
        return same

    part, role, layer = (
        alike(ids[moves.group_of]) for ids in (moves.part, moves.role, moves.layer)
    )
    sharing = (np.ones_like(part), part, role, alike(moves.level))
    shared = np.tensordot(np.square(priors.SHARED_SAVINGS), sharing, axes=1)
    single = alike(moves.group_of) + 0.25 * layer
    fits = []
    for (usual, one), (scatter, other) in product(views, priors.TIMING_SCATTERS.items()):
        # An idle part may still save a little.
        scale = doubt * np.maximum(usual, 0.1 * prior)
        covariance = np.outer(scale, scale) * (shared + scatter**2 * single)
        across, residuals = covariance @ taken.T, 1 - times - taken @ usual
        for noise, third in priors.TIMING_NOISES.items():
            # The constant is the error of the baseline, by which every time was divided.
            among = taken @ across + 0.05**2 + np.diag((noise * times) ** 2)
            among, evidence = _without_outliers(among, residuals)
            solved = np.linalg.solve(among, across.T)
            mean = usual + residuals @ solved
            weight = evidence + np.log(one * other * third)
            fits.append(_Fit(weight, noise, mean, covariance, across, solved))
    weights = np.exp([fit.log_weight - max(each.log_weight for each in fits) for fit in fits])
    weights /= weights.sum()
    mean = weights @ np.array([fit.mean for fit in fits])
    spread = np.zeros_like(shared)
    for weight, fit in zip(weights, fits, strict=True):
        if weight > _NEGLIGIBLE:
            apart = np.outer(fit.mean - mean, fit.mean - mean)
            spread += weight * (fit.prior_covariance - fit.across @ fit.solved + apart)
    return Savings(mean, spread, float(weights @ [fit.noise for fit in fits]))


def _views(moves: Moves, prior: Array) -> Iterator[tuple[Array, float]]:
    """The savings as estimated, and with each large part idle, with prior weights."""
    parts = moves.part[moves.group_of]
    shares = np.bincount(parts, prior) / prior.sum()
    large = np.flatnonzero((shares > 0.15) & (shares < 0.85))
    yield prior, 1 - priors.IDLE
    for part in large:
        yield prior * (parts != part) / (1 - shares[part]), priors.IDLE / len(large)


def _without_outliers(among: Array, residuals: Array) -> tuple[Array, float]:
    """One timing can be far off, on a busy host. Gives the covariance and the log evidence."""
    inverse = np.linalg.inv(among)
    deviations = np.abs(inverse @ residuals) / np.sqrt(np.diag(inverse))
    penalty = 0.0
    if deviations.max() > _OUTLIER:
        among, penalty = among + np.diag(0.3**2 * (deviations == deviations.max())), np.log(50)
    misfit = residuals @ np.linalg.solve(among, residuals) + np.linalg.slogdet(among)[1]
    return among, float(-misfit / 2 - penalty)
