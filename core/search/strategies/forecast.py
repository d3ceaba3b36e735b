"""Accuracy at every step of the ladder, predicted from the scores and corrected by each trial.

Damage adds up across weights, and TOP1 falls with its square root. That gives the curve's shape,
if the scores are true to scale. They may not be, so the forecast weighs many hypotheses about
the curve by how well each explains the trials. A hypothesis is a Gaussian process around one shape,
with one full drop and one level of noise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mpconsole.core.measure.figures import PRINTED_STEP, metric_step
from mpconsole.core.search.ladder import Ladder

Array = NDArray[np.float64]

_POINTS_PER_ROOT_NAT = 63.0  # 100 - TOP1 mean, over the root of KL
_USUAL_DROP = 30.0  # points lost with everything lowered, before anything is known

# Each setting's values, with their prior weights.
# The power of the damage by which accuracy falls, and the baseline's own over the ladder's.
_LAWS = {(0.5, 0.01): 0.47, (0.5, 0.1): 0.28, (1.0, 0.0): 0.18, (2.0, 0.0): 0.07}
_DROPS = {0.1: 0.06, 0.3: 0.12, 0.6: 0.2, 1.0: 0.37, 1.7: 0.17, 3.0: 0.08}  # times the expected
_ROUGHNESS = {0.02: 0.7, 0.15: 0.3}  # single groups that defy their score, over the drop
_NOISE = {0.02: 0.4, 0.8: 0.15, 2.5: 0.25, 6.0: 0.2}  # in points, with everything lowered
_CLIFF = 0.03  # no curve at all: accuracy holds, then falls at one step

_MAX_STEPS = 400
_DRAWS_PER_HYPOTHESIS = 48
_DRAWS_KEPT = 400


@dataclass(frozen=True)
class Forecast:
    steps: NDArray[np.int64]
    shares: Array
    means: Array  # [draw, step]; a stepped metric shows the step at or below this value
    spreads: Array
    trends: Array  # the means, less the luck of single steps
    resolution: float
    measured: Mapping[int, float]
    log_evidence: float

    def accuracy(self) -> Array:
        accuracy: Array = np.clip(self.means.mean(axis=0) - self.resolution / 2, 0, 100)
        return accuracy

    def spread(self) -> Array:
        spread: Array = np.sqrt(self.means.var(axis=0) + (self.spreads**2).mean(axis=0))
        return spread

    def chance_to_pass(self, threshold: float, bracket: tuple[int, int]) -> Array:
        """`bracket` is the highest step that passed, and the first failure above it."""
        needed = self.resolution * math.ceil((threshold - PRINTED_STEP / 2) / self.resolution)
        margins = (self.means - needed) / self.spreads if needed > 0 else np.inf + self.spreads
        on_a_curve = (0.5 + 0.5 * np.tanh(0.85 * margins)).mean(axis=0)  # the normal CDF, nearly

        # Above a failure, a pass that the trend does not bear out is luck, which no other text
        # would repeat.
        low, high = bracket
        on_a_curve *= np.where(self.steps > high, (self.trends >= needed).mean(axis=0), 1)
        at_a_cliff = np.clip((high - self.steps) / (high - low), 0, 1)
        cliff = self.chance_of_cliff(bracket)
        chance: Array = (1 - cliff) * on_a_curve + cliff * at_a_cliff
        return chance

    def chance_of_cliff(self, bracket: tuple[int, int]) -> float:
        """That accuracy is level up to a step within the bracket, and anything beyond it."""
        low, high = bracket
        level = np.array([value for step, value in self.measured.items() if step <= low])
        misfit = float(((level - level[:1]) ** 2).sum()) / (2 * 2.0**2)
        unexplained = len(self.measured) - max(len(level) - 1, 0)
        evidence = (
            math.log(_CLIFF * (high - low) / (self.steps[-1] + 1))
            - max(len(level) - 1, 0) * math.log(2.0 * math.sqrt(2 * math.pi))
            - misfit
            - unexplained * math.log(100)
        )
        return 0.5 + 0.5 * math.tanh((evidence - self.log_evidence) / 2)


def forecast(ladder: Ladder, measured: Mapping[int, float], tokens: int) -> Forecast:
    """`tokens` is how many a device scores for one user, which tells a stepped metric apart."""
    steps = _candidates(len(ladder), list(measured))
    shares = np.array(ladder.shares())[steps]
    hypotheses = _hypotheses(ladder, steps)
    seen = np.searchsorted(steps, list(measured)).astype(np.int64)
    everywhere = np.arange(len(steps))
    resolution = metric_step(measured.values(), tokens)
    among_seen, solved, weights, evidence = _weigh(hypotheses, seen, measured, resolution)

    evenly = (np.arange(_DRAWS_KEPT) + 0.5) / _DRAWS_KEPT * weights.sum()
    hypothesis, draw = np.divmod(np.searchsorted(weights.cumsum(), evenly), _DRAWS_PER_HYPOTHESIS)
    kept = hypotheses.only(hypothesis)
    across = kept.covariance(seen, everywhere)
    means = kept.means + np.einsum("ds,dsk->dk", solved[hypothesis, :, draw], across)
    explained = (across * (np.linalg.inv(among_seen[hypothesis]) @ across)).sum(axis=1)
    spreads = np.sqrt(np.maximum(kept.variance() - explained, 1e-6))
    steady = replace(kept, noise=0 * kept.noise).covariance(seen, everywhere)
    trends = kept.means + np.einsum("ds,dsk->dk", solved[hypothesis, :, draw], steady)
    return Forecast(steps, shares, means, spreads, trends, resolution, measured, evidence)


def log_evidence(ladder: Ladder, measured: Mapping[int, float], resolution: float) -> float:
    """How well any curve explains these readings: the log of their density, in points."""
    steps = np.union1d([len(ladder)], list(measured)).astype(np.int64)
    seen = np.searchsorted(steps, list(measured)).astype(np.int64)
    return _weigh(_hypotheses(ladder, steps), seen, measured, resolution)[-1]


def _weigh(
    hypotheses: "_Hypotheses",
    seen: NDArray[np.int64],
    measured: Mapping[int, float],
    resolution: float,
) -> tuple[Array, Array, Array, float]:
    """The readings' covariance, their residuals solved by it, each draw's weight, the evidence."""
    # An answer only places the true value within one step, so draw from those intervals.
    random = np.random.default_rng(0)
    truths = np.array(list(measured.values()))[:, None] + resolution * random.random(
        (len(seen), _DRAWS_PER_HYPOTHESIS)
    )
    among_seen = hypotheses.covariance(seen, seen)
    residuals = truths - hypotheses.means[:, seen, None]
    solved = np.linalg.solve(among_seen, residuals)
    normaliser = np.linalg.slogdet(2 * np.pi * among_seen)[1]
    log_weights = hypotheses.log_priors[:, None] - 0.5 * (
        (residuals * solved).sum(axis=1) + normaliser[:, None]
    )
    weights = np.exp(log_weights - log_weights.max()).ravel()
    evidence = log_weights.max() + math.log(weights.sum() / _DRAWS_PER_HYPOTHESIS)
    return among_seen, solved, weights, float(evidence)


@dataclass(frozen=True)
class _Hypotheses:
    """One row a hypothesis."""

    shapes: Array  # [hypothesis, step], rising from 0 to 1
    drops: Array
    roughness: Array
    noise: Array
    log_priors: Array

    @property
    def means(self) -> Array:
        return 90.0 - self.drops[:, None] * self.shapes

    def only(self, rows: NDArray[np.int64]) -> "_Hypotheses":
        return _Hypotheses(*(column[rows] for column in vars(self).values()))

    def covariance(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Array:
        same = rows[:, None] == columns[None, :]
        return self._kernel(self.shapes[:, rows, None], self.shapes[:, None, columns], same)

    def variance(self) -> Array:
        return self._kernel(self.shapes[:, None], self.shapes[:, None], np.True_)[:, 0]

    def _kernel(self, one: Array, other: Array, same: NDArray[np.bool_] | np.bool_) -> Array:
        drop, roughness, noise = (
            v[:, None, None] for v in (self.drops, self.roughness, self.noise)
        )
        apart = np.abs(one - other)
        level = 15.0**2
        steepness = one * other * (0.25**2 + 0.15**2 * np.exp(-((apart / 0.4) ** 2)))
        walk = roughness**2 * np.minimum(one, other)
        # Single tokens flip to and fro as the logits wander, the more the further they have gone.
        # So near steps share their luck, and the baseline has little.
        shared = 0.05 * same + 0.95 * np.exp(-np.sqrt(apart / 0.3))
        scatter = noise**2 * np.sqrt((one + 0.1) * (other + 0.1)) * shared + 0.02**2 * same
        kernel: Array = level + drop**2 * (steepness + walk) + scatter
        return kernel


def _hypotheses(ladder: Ladder, steps: NDArray[np.int64]) -> _Hypotheses:
    total = sum(rung.damage for rung in ladder.rungs)
    expected = _POINTS_PER_ROOT_NAT * math.sqrt(total) if ladder.in_nats else _USUAL_DROP
    expected = min(max(expected, 1.0), 80.0)
    shapes = []
    for (damage, weight), ((power, floor), prior) in product(_damage_curves(ladder), _LAWS.items()):
        risen = (floor + damage[steps]) ** power - floor**power
        shapes.append((risen / risen[-1], weight * prior))
    rows = [
        (shape[0], expected * drop[0], rough[0], noise[0], shape[1] * drop[1] * rough[1] * noise[1])
        for shape, drop, rough, noise in product(
            shapes, _DROPS.items(), _ROUGHNESS.items(), _NOISE.items()
        )
    ]
    *settings, priors = (np.array(column) for column in zip(*rows, strict=True))
    return _Hypotheses(*settings, np.log(priors))  # type: ignore[call-arg]


def _damage_curves(ladder: Ladder) -> list[tuple[Array, float]]:
    """Summed damage from 0 to 1, with a prior weight, for each view of what the scores mean."""
    sizes = np.array([rung.share for rung in ladder.rungs])
    scores = np.array([rung.damage for rung in ladder.rungs]) / sizes
    scores = scores / scores.max() if scores.max() > 0 else np.ones(len(sizes))
    rank = (sizes.cumsum() - sizes / 2) / sizes.sum()
    odds = rank / (1 - rank)
    trust = 0.8 if ladder.in_nats else 0.45
    views = [
        (scores, trust),  # true to scale
        (odds**0.4, 0.4 * (1 - trust)),  # only an order, with the usual log-logistic spread
        (odds**0.9, 0.3 * (1 - trust)),  # only an order, and a few weights matter most
        (np.ones(len(sizes)), 0.3 * (1 - trust)),  # no help at all
    ]
    curves = [(np.append(0.0, (density * sizes).cumsum()), weight) for density, weight in views]
    return [(curve / curve[-1], weight) for curve, weight in curves]


def _candidates(top: int, measured: list[int]) -> NDArray[np.int64]:
    evenly = np.linspace(0, top, min(top + 1, _MAX_STEPS)).round()
    return np.union1d(evenly, measured).astype(np.int64)
