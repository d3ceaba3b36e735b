"""What the timings so far say of the configs not yet tried.

It models speed as a share of the shape's best so far, not time: slow configs then all sit near
zero, and the model's effort goes to the differences among the fast ones.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from mpconsole.core.autotune.gaussian_process import Array, GaussianProcess, Indices, Sample
from mpconsole.core.autotune.strategies import TuningSpace
from mpconsole.core.points import Point, Value, is_number, sort_key, varying_names

# Only the nearest measurements are used, so a choice costs the same however long the run.
_NEIGHBOURS = 150
_TYPICAL_SPEED = 0.7
_NEWTON_STEPS = 6
_RIDGE = 0.1
_BOLDNESS = 1.6  # a timing also teaches the other shapes, which expected improvement leaves out

_ALIGNMENT = 16  # Triton compiles other code for sizes that this divides
_MAX_PAIRED = 5
_MAX_CATEGORIES = 16


class Surrogate:
    def __init__(self, space: TuningSpace) -> None:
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


def config_features(configs: Sequence[Point]) -> Array:
    sizes, categories = _columns(configs)
    return _stacked([*map(_scaled, sizes), *categories], len(configs))


def shape_features(shapes: Sequence[Point]) -> Array:
    """Also the products of two sizes, which set the count of tiles, and each size's alignment."""
    sizes, categories = _columns(shapes)
    areas = [a + b for a, b in combinations(sizes[:_MAX_PAIRED], 2)]
    aligned = [
        np.array([_is_aligned(shape.get(name)) for shape in shapes], dtype=float)
        for name in varying_names(list(shapes))
    ]
    return _stacked([*map(_scaled, sizes + areas), *categories, *aligned], len(shapes))


def spread_order(features: Array) -> list[int]:
    """The most central point, and then always the one farthest from all before it."""
    order = [int(((features - features.mean(axis=0)) ** 2).sum(axis=1).argmin())]
    gap = np.full(len(features), np.inf)
    while len(order) < len(features):
        gap = np.minimum(gap, ((features - features[order[-1]]) ** 2).sum(axis=1))
        gap[order[-1]] = -1
        order.append(int(gap.argmax()))
    return order


def _columns(points: Sequence[Point]) -> tuple[list[Array], list[Array]]:
    """Numbers on a log scale, and other values as one column for each."""
    sizes: list[Array] = []
    categories: list[Array] = []
    for name in varying_names(list(points)):
        values = [point.get(name) for point in points]
        if all(map(is_number, values)):
            numbers = np.array(values, dtype=float)
            size = np.log2(numbers) if numbers.min() > 0 else np.arcsinh(numbers)
            if not any(np.allclose(size, other) for other in sizes):
                sizes.append(size)
        else:
            for kind in sorted(set(values), key=sort_key)[:_MAX_CATEGORIES]:
                categories.append(np.array([value == kind for value in values]) / np.sqrt(2))
    return sizes, categories


def _is_aligned(value: Value) -> bool:
    return isinstance(value, int) and value % _ALIGNMENT == 0


def _scaled(column: Array) -> Array:
    """About one unit from end to end, as two categories are one unit apart."""
    return (column - float(column.mean())) / (3 * max(float(column.std()), 1e-6))


def _stacked(columns: list[Array], count: int) -> Array:
    varying = [column for column in columns if column.std() > 1e-3]
    return np.stack(varying, axis=1) if varying else np.zeros((count, 1))
