"""What the timings so far say of the configs not yet tried.

It models speed as a share of the shape's best so far, not time: slow configs then all sit near
zero, and the model's effort goes to the differences among the fast ones.
"""

import bisect
import math
from itertools import islice

import numpy as np

from mpconsole.core.autotune.features import config_features, shape_features
from mpconsole.core.autotune.gaussian_process import Array, GaussianProcess, Indices, Observations
from mpconsole.core.autotune.strategies import TuningSpace

# A choice uses the nearest measurements of a bounded set of shapes, so it costs the same however
# large the job.
_NEIGHBOURS = 150
_FIRST_SHAPES, _LATEST_SHAPES = 512, 256
_TYPICAL_SPEED = 0.7
_NEWTON_STEPS = 6
_RIDGE = 0.1
_BOLDNESS = 1.6  # a timing also teaches the other shapes, which expected improvement leaves out
_ENOUGH = 12  # timings, before an expected gain means anything


class Surrogate:
    def __init__(self, space: TuningSpace) -> None:
        self.shapes = shape_features(space.shapes)
        self._configs = config_features(space.configs)
        self._process = GaussianProcess(self.shapes, self._configs)
        self._random = np.random.default_rng(0)
        self._ran: dict[int, list[tuple[float, int]]] = {}  # by shape, fastest first
        self._outcomes: dict[int, Indices] = {}  # by shape: rows of it, a config, and 1 if it ran
        self._any_failed = False
        self._visited: list[int] = []
        self._pool = np.empty(0, np.intp)
        self._shape_of: list[int] = []  # each timing's
        for shape, timings in space.reused.items():
            for config, ms in timings.items():
                self.add(shape, config, ms)

    def add(self, shape: int, config: int, ms: float | None) -> None:
        if shape not in self._outcomes:
            self._visit(shape)
        self._outcomes[shape] = np.vstack([self._outcomes[shape], (shape, config, ms is not None)])
        if ms is None:
            self._any_failed = True
        else:
            bisect.insort(self._ran.setdefault(shape, []), (max(ms, 1e-9), config))
            self._shape_of.append(shape)

    def nearest(self, shape: int) -> list[int]:
        """Itself, and then the shapes with timings, by what has been learnt of their likeness."""
        return self._in_order(shape, self._process.distances(shape, self._pool))

    def best_ms(self, shape: int) -> float:
        return self._ran[shape][0][0]

    def has_winner(self, shape: int) -> bool:
        return shape in self._ran

    def can_judge(self, shape: int) -> bool:
        return self.has_winner(shape) and len(self._shape_of) >= _ENOUGH

    def promise(self, shape: int, configs: Indices) -> Array:
        """The expected gain in speed from trying each config; a ranking, if none has run yet."""
        gain: Array
        if not self._ran:
            gain = np.exp(-(self._configs[configs] ** 2).sum(axis=1))  # start from the middle
        else:
            self._learn()
            rival = self._ran[shape][0][1] if self.has_winner(shape) else int(configs[0])
            mean, deviation = self._process.compare(self._near(shape), shape, configs, rival)
            if self.has_winner(shape):
                gain = _expected_improvement(mean, _BOLDNESS * deviation)
            else:
                gain = np.exp(5 * (mean - mean.max()))
        return gain * self._chance_to_run(shape, configs)

    def _learn(self) -> None:
        """Often at first, while each timing still changes the picture."""
        count = len(self._shape_of)
        while self._process.steps < 5 * math.sqrt(count) - _ENOUGH:
            sample = self._near(self._shape_of[self._random.integers(count)])
            self._process.learn(sample, prior_weight=len(sample.values) / count)

    def _visit(self, shape: int) -> None:
        """The first shapes span the grid, and the latest are near in a grid's order."""
        self._visited.append(shape)
        self._outcomes[shape] = np.empty((0, 3), np.intp)
        latest = max(_FIRST_SHAPES, len(self._visited) - _LATEST_SHAPES)
        self._pool = np.sort(self._visited[:_FIRST_SHAPES] + self._visited[latest:])

    def _in_order(self, shape: int, distances: Array) -> list[int]:
        others = self._pool[np.argsort(distances, kind="stable")[:_NEIGHBOURS]]
        return [shape, *others[others != shape].tolist()]

    def _near(self, shape: int) -> Observations:
        speeds = (
            (other, config, self.best_ms(other) / ms)
            for other in self.nearest(shape)
            for ms, config in self._ran.get(other, ())
        )
        shapes, configs, values = map(np.array, zip(*islice(speeds, _NEIGHBOURS), strict=True))
        return Observations(shapes, configs, values - _TYPICAL_SPEED)

    def _chance_to_run(self, shape: int, configs: Indices) -> Array:
        """Configs fail past a limit on a product of sizes, which is a plane on the log scale.

        So fit a logistic regression, and correct it by each config's own record on near shapes.
        """
        if not self._any_failed:
            return np.ones(len(configs))
        distances = ((self.shapes[self._pool] - self.shapes[shape]) ** 2).sum(axis=1)
        near = [other for other in self._in_order(shape, distances) if other in self._outcomes]
        outcomes = np.concatenate([self._outcomes[other] for other in near])
        shapes, tried, ran = outcomes[: 4 * _NEIGHBOURS].T
        offsets = self.shapes[shapes] - self.shapes[shape]
        *slopes, level = _logistic_fit(np.c_[self._configs[tried], offsets], ran)
        trend = _logistic(self._configs[configs] @ slopes[: self._configs.shape[1]] + level)
        nearness, count = np.exp(-2 * (offsets**2).sum(axis=1)), len(self._configs)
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
