"""A ladder as arrays, for a search that chooses each group's level freely.

A config is each group's *depth*: how many of its rungs are taken.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpconsole.core.precision.globs import family
from mpconsole.core.search.ladder import Ladder, LadderPoint, hull_slopes

Array = NDArray[np.float64]
Indices = NDArray[np.int64]

_BISECTIONS = 14


class Moves:
    """Groups are in the order of their names, so that neighbours in the model are neighbours."""

    def __init__(self, ladder: Ladder) -> None:
        chains: dict[str, list[int]] = {}
        for index, rung in enumerate(ladder.rungs):
            chains.setdefault((*rung.weights, rung.group)[0], []).append(index)
        names = sorted(chains, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(8), name))
        self.chains = [chains[name] for name in names]
        self.deepest = np.array([len(chain) for chain in self.chains])
        self.group_of, self.depth_of = np.zeros((2, len(ladder)), dtype=np.int64)
        self._padded = np.full((len(names), self.deepest.max()), len(ladder))
        for group, chain in enumerate(self.chains):
            self.group_of[chain], self.depth_of[chain] = group, range(1, len(chain) + 1)
            self._padded[group, : len(chain)] = chain

        # What groups may have in common, as an id for each: mlp.up_proj, mlp, and layers.3.
        families = [family(name) for name in names]
        self.role = _ids(families)
        self.part = _ids(re.sub(r"(.*\*[._/][^._/]+).*|[._/].*", r"\1", name) for name in families)
        self.layer = _ids(re.sub(r"(\d+)[._/].*", r"\1", name) for name in names)
        self.level = _ids(rung.level for rung in ladder.rungs)  # for each rung

    @property
    def groups(self) -> int:
        return len(self.chains)

    def depths(self, point: LadderPoint) -> Indices:
        return np.bincount(self.group_of[list(point.rungs)], minlength=self.groups)

    def point(self, depths: Indices) -> LadderPoint:
        return LadderPoint.of(np.flatnonzero(self.taken(depths)).tolist())

    def taken(self, depths: Indices) -> Array:
        """1 for each rung that is taken, along the last axis."""
        taken: Array = (depths[..., self.group_of] >= self.depth_of).astype(float)
        return taken

    def order(self, damage: Array, saving: Array) -> Indices:
        """The rungs that save anything, least damage for the saving first."""
        slopes = np.empty(len(damage))
        for chain in self.chains:
            slopes[chain] = hull_slopes(damage[chain].tolist(), saving[chain].tolist())
        order = np.lexsort((self.depth_of, self.group_of, slopes))
        return order[np.isfinite(slopes[order])]

    def most_saving(self, damage: Array, saving: Array, budget: float) -> Array:
        """For each row, the most that can be saved within a budget, if rungs could be split."""
        harm, gain = self._summed(damage), self._summed(saving)
        return _dual(gain, harm, budget)

    def least_damage(self, damage: Array, saving: Array, needed: float) -> Array:
        """Likewise, the least damage at which that much is saved."""
        return -_dual(-self._summed(damage), -self._summed(saving), -needed)

    def _summed(self, values: Array) -> Array:
        """[depth, row, group], from a value for each [row, rung]."""
        padded = np.pad(values, ((0, 0), (0, 1)))[:, self._padded]
        return np.ascontiguousarray(
            np.moveaxis(np.pad(padded.cumsum(-1), ((0, 0), (0, 0), (1, 0))), -1, 0)
        )


def _dual(value: Array, weight: Array, budget: float) -> Array:
    """A knapsack's linear bound, by bisection on the price of weight."""
    low, high = np.full((2, value.shape[1]), [[-12.0], [12.0]])
    best = np.full(value.shape[1], np.inf)

    def bound(log_price: Array) -> Array:
        price = np.exp(log_price)
        total: Array = (value - price[:, None] * weight).max(axis=0).sum(axis=1) + price * budget
        return total

    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        here, above = bound(middle), bound(middle + 1e-4)
        low, high = np.where(above < here, middle, low), np.where(above < here, high, middle)
        best = np.minimum(best, here)
    return best


def _ids(keys: Iterable[Hashable]) -> Indices:
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys])
