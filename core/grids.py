"""Grids: every combination of some named axes, counted and indexed without being listed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Listed:
    values: Sequence[Any]

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, index: int) -> Any:
        return self.values[index]


@dataclass(frozen=True)
class Progression:
    """From `start` up to `end`, adding `step` each time or multiplying by it."""

    start: Fraction
    end: Fraction
    step: Fraction
    multiplies: bool

    @cached_property
    def count(self) -> int:
        if not self.multiplies:
            return (self.end - self.start) // self.step + 1
        ratio = self.end / self.start
        estimate = math.log(ratio) / math.log1p(self.step - 1)
        if estimate > 1000:
            return int(estimate) + 1
        nearest = round(estimate)
        return nearest + 1 if self.step**nearest <= ratio else nearest

    def at(self, index: int) -> int | float:
        if not self.multiplies:
            value = self.start + index * self.step
        elif index < 64 or self.step.denominator == 1:
            value = self.start * self.step**index
        else:  # an exact power would grow without bound
            return float(self.start) * float(self.step) ** index
        return int(value) if value.denominator == 1 else float(value)


Axis = Listed | Progression


@dataclass(frozen=True)
class Grid:
    axes: Mapping[str, Axis]

    @cached_property
    def count(self) -> int:
        return math.prod(axis.count for axis in self.axes.values())

    def at(self, index: int) -> dict[str, Any]:
        """The last axis changes fastest."""
        point = dict.fromkeys(self.axes)
        for name in reversed(point):
            index, position = divmod(index, self.axes[name].count)
            point[name] = self.axes[name].at(position)
        return point
