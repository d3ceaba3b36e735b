"""What the timings so far say of the configs not yet tried.

It models speed as a share of the shape's best so far, not time: slow configs then all sit near
zero, and the model's effort goes to the differences among the fast ones.
"""

import math

import numpy as np

from mpconsole.core.autotune.strategies.features import (
    Array,
    Indices,
    config_features,
    shape_features,
)
from mpconsole.core.autotune.strategies.process import GaussianProcess, Sample
from mpconsole.core.autotune.strategies.strategy import Space

# Only the nearest measurements are used, so a choice costs the same however long the run.
_NEIGHBOURS = 150
_TYPICAL_SPEED = 0.7
_NEWTON_STEPS = 6
_RIDGE = 0.1
_BOLDNESS = 1.6  # a timing also teaches the other shapes, which expected improvement leaves out


class Surrogate:
    def __init__(self, space: Space) -> None:
        self.shapes = shape_features(space.shapes)
        self._configs = config_features(space.configs)
        self._process = GaussianProcess(self.shapes, self._configs)
        self._random = np.random.default_rng(0)
        self._shape_of, self._config_of = np.empty(0, np.intp), np.empty(0, np.intp)
        self._ms: Array = np.empty(0)
        self._best_ms = np.full(len(space.shapes), np.inf)
        self._winners: dict[int, int] = {}

    def add(self, shape: int, config: int, ms: float | None) -> None:
        self._shape_of = np.append(self._shape_of, shape)
        self._config_of = np.append(self._config_of, config)
        self._ms = np.append(self._ms, np.inf if ms is None else max(ms, 1e-9))
        if self._ms[-1] < self._best_ms[shape]:
            self._best_ms[shape], self._winners[shape] = self._ms[-1], config

    def has_winner(self, shape: int) -> bool:
        return shape in self._winners

    def promise(self, shape: int, configs: Indices) -> Array:
        """The expected gain in speed from trying each config; a ranking, if none has run yet."""
        gain: Array
        if not self._winners:
            gain = np.exp(-(self._configs[configs] ** 2).sum(axis=1))  # start from the middle
        else:
            self._learn()
            rival = self._winners.get(shape, int(configs[0]))
            mean, deviation = self._process.compare(self._near(shape), shape, configs, rival)
            if self.has_winner(shape):
                gain = _expected_improvement(mean, _BOLDNESS * deviation)
            else:
                gain = np.exp(5 * (mean - mean.max()))
        return gain * self._chance_to_run(shape, configs)

    def _learn(self) -> None:
        """Often at first, while each timing still changes the picture."""
        ran = np.flatnonzero(np.isfinite(self._ms))
        while self._process.steps < 5 * math.sqrt(len(ran)) - 12:
            sample = self._near(int(self._shape_of[self._random.choice(ran)]))
            self._process.learn(sample, prior_weight=len(sample.values) / len(ran))

    def _near(self, shape: int) -> Sample:
        ran = np.flatnonzero(np.isfinite(self._ms))
        distance = self._process.distances(shape)[self._shape_of[ran]]
        chosen = ran[np.lexsort((self._ms[ran], distance))[:_NEIGHBOURS]]
        shapes = self._shape_of[chosen]
        speeds = self._best_ms[shapes] / self._ms[chosen]
        return Sample(shapes, self._config_of[chosen], speeds - _TYPICAL_SPEED)

    def _chance_to_run(self, shape: int, configs: Indices) -> Array:
        """Configs fail past a limit on a product of sizes, which is a plane on the log scale.

        So fit a logistic regression, and correct it by each config's own record on near shapes.
        """
        if np.isfinite(self._ms).all():
            return np.ones(len(configs))
        offsets = self.shapes - self.shapes[shape]
        distance = (offsets**2).sum(axis=1)[self._shape_of]
        near = np.argsort(distance, kind="stable")[: 4 * _NEIGHBOURS]
        tried, ran = self._config_of[near], np.isfinite(self._ms[near])
        terms = np.c_[self._configs[tried], offsets[self._shape_of[near]]]
        *slopes, level = _logistic_fit(terms, ran)
        trend = _logistic(self._configs[configs] @ slopes[: self._configs.shape[1]] + level)
        nearness, count = np.exp(-2 * distance[near]), len(self._configs)
        tries = np.bincount(tried, nearness, count)[configs]
        successes = np.bincount(tried, nearness * ran, count)[configs]
        return (trend + successes) / (1 + tries)


def _logistic_fit(terms: Array, outcomes: Array) -> Array:
    """A slope for each term and then the level, by Newton's method."""
    terms = np.c_[terms, np.ones(len(terms))]
    weights = np.zeros(terms.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = _logistic(terms @ weights)
        curvature = (terms.T * (chance * (1 - chance))) @ terms + _RIDGE * np.eye(len(weights))
        weights += np.linalg.solve(curvature, terms.T @ (outcomes - chance) - _RIDGE * weights)
    return weights


def _expected_improvement(mean: Array, deviation: Array) -> Array:
    """Under a logistic distribution: its long tails suit timings, which jump at tile edges."""
    scale = deviation * math.sqrt(3) / math.pi
    gain: Array = scale * np.logaddexp(0, mean / scale)
    return gain


def _logistic(score: Array) -> Array:
    chance: Array = (1 + np.tanh(score / 2)) / 2
    return chance
