"""A Gaussian process over (shape, config) pairs, which learns which features matter.

    cov = (common + nearby * K(shapes) + own * [same shape]) * (K(configs) + quirk * [same config])
          + LEVEL * (1 + [same shape]) + noise * [same measurement]

K is Matérn 3/2, with a learned scale for each feature.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LEVEL = 0.1
_MIN_NOISE = 1e-5  # keeps the covariance invertible when timings repeat exactly
_START = (0.05, 0.03, 0.003, 0.02, 2e-4)  # common, nearby, own, quirk, noise
_START_SHAPE_SCALE = 0.6
_STEP, _MOMENTUM, _SMOOTHING = 0.08, 0.8, 0.97

Array = NDArray[np.float64]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Observations:
    shapes: Indices
    configs: Indices
    values: Array


class GaussianProcess:
    def __init__(self, shapes: Array, configs: Array) -> None:
        self._shapes, self._configs = shapes, configs
        scales = [_START_SHAPE_SCALE] * shapes.shape[1] + [1.0] * configs.shape[1]
        self._prior: Array = np.log([*_START, *scales])
        self._logs = self._prior.copy()
        self._drift, self._spread = np.zeros_like(self._logs), np.zeros_like(self._logs)
        self.steps = 0
        self._apply()

    def distances(self, shape: int, others: Indices) -> Array:
        """Squared."""
        squared: Array = (self._shapes[others] - self._shapes[shape]) ** 2 @ self._shape_scales**2
        return squared

    def learn(self, sample: Observations, prior_weight: float) -> None:
        """One Adam step up the sample's marginal likelihood."""
        common, nearby, own, quirk, noise = self._weights
        shapes = self._shapes[sample.shapes] * self._shape_scales
        configs = self._configs[sample.configs] * self._config_scales
        k_shapes, decay_shapes = _matern(shapes, shapes)
        k_configs, decay_configs = _matern(configs, configs)
        same_shape = sample.shapes[:, None] == sample.shapes
        same_config = sample.configs[:, None] == sample.configs
        inverse = np.linalg.inv(self._among(sample))
        weights = inverse @ sample.values
        slope = (np.outer(weights, weights) - inverse) / 2
        shape_side = slope * (k_configs + quirk * same_config)
        config_side = slope * (common + nearby * k_shapes + own * same_shape)
        gradient = np.r_[
            common * shape_side.sum(),
            nearby * (shape_side * k_shapes).sum(),
            own * shape_side[same_shape].sum(),
            quirk * config_side[same_config].sum(),
            noise * np.trace(slope),
            _scale_gradient(nearby * shape_side * decay_shapes, shapes),
            _scale_gradient(config_side * decay_configs, configs),
        ] - prior_weight * (self._logs - self._prior)

        self.steps += 1
        self._drift += (1 - _MOMENTUM) * (gradient - self._drift)
        self._spread += (1 - _SMOOTHING) * (gradient**2 - self._spread)
        drift = self._drift / (1 - _MOMENTUM**self.steps)
        spread = self._spread / (1 - _SMOOTHING**self.steps)
        self._logs += _STEP * drift / (np.sqrt(spread) + 1e-8)
        self._apply()

    def compare(
        self, sample: Observations, shape: int, configs: Indices, rival: int
    ) -> tuple[Array, Array]:
        """On one shape: the mean and deviation of each config's value less the rival config's."""
        asked = np.append(configs, rival)
        cross = self._covariance(sample.shapes, sample.configs, np.array([shape]), asked)
        cross = cross[:, :-1] - cross[:, -1:]
        prior = self._covariance(np.array([shape]), asked[-1:], np.array([shape]), asked)[0]
        solved = np.linalg.solve(self._among(sample), cross)
        variance = 2 * (prior[-1] - prior[:-1]) - (solved * cross).sum(axis=0)
        return sample.values @ solved, np.sqrt(np.maximum(variance, 0) + self._weights[-1])

    def _among(self, sample: Observations) -> Array:
        covariance = self._covariance(sample.shapes, sample.configs, sample.shapes, sample.configs)
        covariance[np.diag_indices_from(covariance)] += self._weights[-1] + _MIN_NOISE
        return covariance

    def _covariance(
        self, shapes: Indices, configs: Indices, to_shapes: Indices, to_configs: Indices
    ) -> Array:
        common, nearby, own, quirk, _ = self._weights
        k_shapes = _kernel(self._shapes, self._shape_scales, shapes, to_shapes)
        k_configs = _kernel(self._configs, self._config_scales, configs, to_configs)
        same_shape = shapes[:, None] == to_shapes
        k_configs[configs[:, None] == to_configs] += quirk
        covariance: Array = (common + nearby * k_shapes + own * same_shape) * k_configs
        covariance += _LEVEL * (1 + same_shape)
        return covariance

    def _apply(self) -> None:
        cuts = [len(_START), len(_START) + self._shapes.shape[1]]
        self._weights, self._shape_scales, self._config_scales = np.split(np.exp(self._logs), cuts)


def _kernel(features: Array, scales: Array, rows: Indices, columns: Indices) -> Array:
    """A sample has few distinct shapes and configs, so each pair of those is worked out once."""
    if rows is not columns:
        return _matern(features[rows] * scales, features[columns] * scales)[0]
    distinct, places = np.unique(rows, return_inverse=True)
    points = features[distinct] * scales
    return _matern(points, points)[0][places][:, places]


def _matern(rows: Array, columns: Array) -> tuple[Array, Array]:
    """The kernel, and its decay term, which its gradient needs."""
    squared = (rows**2).sum(axis=1)[:, None] + (columns**2).sum(axis=1) - 2 * rows @ columns.T
    distance = np.sqrt(3 * np.maximum(squared, 0))
    decay = np.exp(-distance)
    return (1 + distance) * decay, decay


def _scale_gradient(slope: Array, points: Array) -> Array:
    """For each feature, -3 times the sum of slope[i, j] * (points[i] - points[j]) ** 2."""
    gradient: Array = -6 * (slope.sum(axis=1) @ points**2 - (points * (slope @ points)).sum(axis=0))
    return gradient
