"""Shapes and configs as rows of numbers, made with no regard to what their fields are called."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from mpconsole.core.autotune.gaussian_process import Array
from mpconsole.core.points import Point, Value, is_number, sort_key, varying_names

_ALIGNMENT = 16  # Triton compiles other code for sizes that this divides
_MAX_PAIRED = 5
_MAX_CATEGORIES = 16
_MOST_SPREAD = 512
_SECOND_ORDER = 0.5  # the weight of what is derived from a config's fields, at first


def config_features(configs: Sequence[Point]) -> Array:
    """Also the products of two sizes, such as a tile's area, and which sizes are powers of two."""
    sizes, categories = _columns(configs)
    wide = [size for size in sizes if len(np.unique(size)) > 2]
    areas = [a + b for a, b in combinations(wide[:_MAX_PAIRED], 2)]
    powers = [np.isclose(size, size.round(), rtol=0).astype(float) for size in wide]
    derived = [_SECOND_ORDER * _scaled(column) for column in areas + powers]
    return _stacked([*map(_scaled, sizes), *categories, *derived], len(configs))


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
    """The most central point, then always the one farthest from all before it, then the rest."""
    order = [int(((features - features.mean(axis=0)) ** 2).sum(axis=1).argmin())]
    gap = np.full(len(features), np.inf)
    while len(order) < min(len(features), _MOST_SPREAD):
        gap = np.minimum(gap, ((features - features[order[-1]]) ** 2).sum(axis=1))
        gap[order[-1]] = -1
        order.append(int(gap.argmax()))
    return list(dict.fromkeys([*order, *range(len(features))]))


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
