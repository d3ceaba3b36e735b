"""llama.cpp's types as grids, with the search for each block's scale.

A value is `scale * code - minimum`, and only Q2_K, Q4_K and Q5_K have minimums. In a simple type,
a block's scale is a float16. In a type with *super-blocks* of 256, it is a small integer times the
super-block's float16 *unit*, and a minimum has a unit of its own.
"""

from dataclasses import dataclass
from functools import cache

import msgspec
import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import constants

SUPER_BLOCK = 256

_SMALLEST_FLOAT16, _LARGEST_FLOAT16 = 2.0**-24, 65504.0
# Where a block's extreme value is tried, in steps beyond the last code. Clipping it a little gives
# all the other values a finer step.
_BEYOND_LOWEST = (-0.9, -0.7, -0.5, -0.3, -0.15, 0.0, 0.15, 0.3, 0.5, 0.7, 0.9, 1.2)
_BEYOND_HIGHEST = (-0.4, 0.0, 0.4, 0.8)
_BEYOND_EITHER = (-0.35, 0.0, 0.3, 0.6)


class Consecutive(msgspec.Struct, frozen=True):
    """The integers from `lowest` to `highest`."""

    lowest: int
    highest: int
    outer_step = 1

    def nearest(self, values: Tensor) -> Tensor:
        return values.round().clamp_(self.lowest, self.highest)

    def places(self, codes: Tensor) -> Tensor:
        """Counted from the lowest."""
        return (codes - self.lowest).to(torch.uint8)


class Codebook(msgspec.Struct, frozen=True):
    """Integers that lie closer together near zero, as weights do."""

    codes: tuple[int, ...]

    @property
    def lowest(self) -> int:
        return self.codes[0]

    @property
    def highest(self) -> int:
        return self.codes[-1]

    @property
    def outer_step(self) -> int:
        return self.codes[1] - self.codes[0]

    def nearest(self, values: Tensor) -> Tensor:
        halves = (values - self.lowest).mul_(2).clamp_(0, 2 * (self.highest - self.lowest))
        table = _nearest_by_halves(self, values.device)
        return table.index_select(0, halves.int().flatten()).view(values.shape)

    def places(self, codes: Tensor) -> Tensor:
        table = constants(self.codes, codes.device)
        return torch.bucketize(codes.contiguous(), table).to(torch.uint8)


@cache
def _nearest_by_halves(codebook: Codebook, device: torch.device) -> Tensor:
    """The midpoint of two integers is a whole number of halves, so one code is nearest to all
    that lies between two such."""
    codes = torch.tensor(codebook.codes, dtype=torch.float32)
    middles = torch.arange(codebook.lowest + 0.25, codebook.highest + 0.5, 0.5)
    return codes[(middles[:, None] - codes).abs().argmin(1)].to(device)


@dataclass(frozen=True)
class GgufGrid:
    """Scales and units come in pairs along a last axis: that of the scale, and of the minimum."""

    elements: Consecutive | Codebook
    size: int  # of a block
    multiples: Consecutive | None = None  # of the unit, in a type with super-blocks

    @property
    def has_minimums(self) -> bool:
        return self.elements.lowest == 0

    def units(self, matrix: Tensor) -> Tensor:
        """[rows, blocks, 2]: each block's super-block's, which just reach its widest block.

        They are fixed before any block is rounded, so that blocks can be rounded in any order.
        """
        blocks: Tensor = matrix.unflatten(1, (-1, self.size))
        if self.multiples is None:
            return blocks.new_ones(*blocks.shape[:2], 2)
        low, high = blocks.amin(-1).clamp_(max=0), blocks.amax(-1).clamp_(min=0)
        if self.has_minimums:
            scales = (high - low) / self.elements.highest
        else:
            scales = torch.maximum(high, -low) / -self.elements.lowest
        each = SUPER_BLOCK // self.size
        widest = torch.stack([scales, -low], -1).unflatten(1, (-1, each)).amax(2)
        return _float16(widest / self.multiples.highest).repeat_interleave(each, 1)

    def best_scales(self, blocks: Tensor, importance: Tensor, units: Tensor | None) -> Tensor:
        """[..., 2] for [..., size]: the scale and minimum with the least weighted squared error.

        Each of a few trial scales gives codes, to which least squares then fits a scale.
        """
        assert units is not None
        # With the blocks along the last axis, every step below is a long vector's.
        values = blocks.reshape(-1, self.size).T.contiguous()[:, None]
        weights = importance.expand_as(blocks).reshape(-1, self.size).T.contiguous()[:, None]
        fit = self._fit_with_minimums if self.has_minimums else self._fit
        scales, minimums, losses = fit(values, weights, *units.reshape(-1, 2).T)
        best = losses.min(0, keepdim=True).indices
        pair = [scales.gather(0, best), minimums.gather(0, best)]
        return torch.stack(pair, -1).view(*blocks.shape[:-1], 2)

    def codes(self, matrix: Tensor, scales: Tensor) -> Tensor:
        """[rows, blocks, size]"""
        blocks = matrix.unflatten(1, (-1, self.size))
        return self.elements.nearest((blocks + scales[..., 1:]) / scales[..., :1])

    def _fit(
        self, values: Tensor, weights: Tensor, unit: Tensor, _: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The codes reach further below zero than above, so a negative scale may suit better."""
        elements, step = self.elements, self.elements.outer_step
        low, high = values.amin(0), values.amax(0)
        extreme = torch.where(high > -low, high, low)
        aims = [elements.lowest - step * beyond for beyond in _BEYOND_LOWEST]
        aims += [elements.highest + step * beyond for beyond in _BEYOND_HIGHEST]
        tried = self._storable(extreme / constants(tuple(aims), values.device)[:, None], unit)
        codes = elements.nearest(values / tried)
        weighted = codes * weights
        squares, products = codes.mul_(weighted).sum(0), weighted.mul_(values).sum(0)
        scales = self._storable(torch.where(squares > 0, products / squares, tried), unit)
        return scales, torch.zeros_like(scales), scales * (scales * squares - 2 * products)

    def _fit_with_minimums(
        self, values: Tensor, weights: Tensor, unit: Tensor, minimum_unit: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert self.multiples
        multiples, top = self.multiples, self.elements.highest

        def storable_minimums(minimums: Tensor) -> Tensor:
            return multiples.nearest(minimums / minimum_unit).mul_(minimum_unit)

        low, high = values.amin(0).clamp_(max=0), values.amax(0)
        either = constants(_BEYOND_EITHER, values.device)
        below, above = torch.cartesian_prod(either, either).T[..., None]
        tried = self._storable((high - low) / (top + below + above), unit)
        codes = self.elements.nearest(
            (values + storable_minimums(-low - below * tried)).div_(tried)
        )
        # About the weighted means, the scale and the minimum are fitted apart.
        weights = weights / weights.sum(0)
        mean = (weights * values).sum(0)
        weighted = codes * weights
        mean_code = weighted.sum(0)
        variance = codes.mul_(weighted).sum(0) - mean_code.square()
        covariance = weighted.mul_(values - mean).sum(0)
        scales = self._storable(torch.where(variance > 1e-3, covariance / variance, tried), unit)
        wanted = scales * mean_code - mean
        minimums = storable_minimums(wanted)
        losses = scales * (scales * variance - 2 * covariance) + (minimums - wanted).square()
        return scales, minimums, losses

    def _storable(self, scales: Tensor, unit: Tensor) -> Tensor:
        """The nearest that the type can hold, but never zero, since values are divided by it."""
        if self.multiples is None:
            return _float16(scales)
        multiples = self.multiples.nearest(scales / unit)
        return multiples.masked_fill_(multiples == 0, 1).mul_(unit)


def _float16(scales: Tensor) -> Tensor:
    magnitudes = scales.abs().clamp_(_SMALLEST_FLOAT16, _LARGEST_FLOAT16)
    return magnitudes.half().float().copysign_(scales)


_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

GGUF_GRIDS = {
    # llama.cpp's kernels negate these codes, so -128 would overflow.
    "q8_0": GgufGrid(Consecutive(-127, 127), 32),
    "q6_k": GgufGrid(Consecutive(-32, 31), 16, Consecutive(-128, 127)),
    "q5_k": GgufGrid(Consecutive(0, 31), 32, Consecutive(0, 63)),
    "q5_0": GgufGrid(Consecutive(-16, 15), 32),
    "q4_k": GgufGrid(Consecutive(0, 15), 32, Consecutive(0, 63)),
    "iq4_nl": GgufGrid(_IQ4, 32),
    "q4_0": GgufGrid(Consecutive(-8, 7), 32),
    "iq4_xs": GgufGrid(_IQ4, 32, Consecutive(-32, 31)),
    "q3_k": GgufGrid(Consecutive(-4, 3), 16, Consecutive(-32, 31)),
    "q2_k": GgufGrid(Consecutive(0, 3), 16, Consecutive(0, 15)),
}
