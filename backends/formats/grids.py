"""A matrix as codes and scales: the grids that rounding aims at, and packed checkpoints hold.

The usual scales are compressed-tensors' own, so a recipe gives what a packed checkpoint gives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import (
    E2M1,
    E4M3,
    SHARED_EXPONENT,
    SMALLEST_NORMAL,
    Integers,
    Minifloats,
    SharedExponent,
    constants,
)
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import IntegerFormat, number_format

FP8_TILE = 128
# Low enough to touch only all-zero tensors, high enough that no reciprocal overflows.
SMALLEST_TENSOR_SCALE = 2.0**-120

_SMALLEST_E4M3 = 2.0**-9
_MX_ROUNDS_UP_FROM = 1.75

# A smaller scale clips a block's largest values, and gives all the others a finer step.
_POWERS = (1.0, 0.5, 2.0)
_E4M3_STEPS = tuple(2 ** (step / 8) for step in (0, -1, -2, 1, 2, 3, 4, 5))
# A negative scale gives the lowest code, such as -8, to the positive side.
_INTEGER_FACTORS = tuple(sign * (1 - step / 20) for step in range(8) for sign in (1, -1))
_FP8_FACTORS = tuple(2 ** (step / 4) for step in range(4))


class Quantised(NamedTuple):
    codes: Tensor  # [rows, columns]
    scales: Tensor  # [rows, blocks]

    def values(self, size: int) -> Tensor:
        """`size` is that of a block."""
        return self.codes * spread(self.scales, size, self.codes.shape[1])


@dataclass(frozen=True)
class Grid:
    """Blocks of `size` along each row share a scale."""

    elements: Integers | Minifloats
    size: int
    usual: Callable[[Tensor], Tensor]  # a plain cast's scales, of [rows, blocks, size]
    factors: tuple[float, ...] = (1.0,)  # of the usual scale, for rounding to try
    storable: Callable[[Tensor], Tensor] = torch.clone  # the nearest scales that it can hold

    def blocks(self, matrix: Tensor) -> Tensor:
        """[rows, blocks, size]. A ragged end is padded with zeros."""
        padded = pad(matrix.float(), (0, -matrix.shape[1] % self.size))
        return padded.reshape(len(matrix), padded.shape[1] // self.size, self.size)

    def cast(self, matrix: Tensor) -> Quantised:
        blocks = self.blocks(matrix)
        scales = self.storable(self.usual(blocks))
        codes = self.elements.nearest(blocks / scales).flatten(1)
        return Quantised(codes[:, : matrix.shape[1]], scales[..., 0])

    def best_scales(
        self, blocks: Tensor, importance: Tensor, _units: Tensor | None = None
    ) -> Tensor:
        """[..., 1] for [..., size]: of those that it offers, the ones that lose least."""
        usual, values = self.usual(blocks), blocks[..., None, :]
        tried = self.storable(usual[..., None] * constants(self.factors, usual.device)[:, None])
        errors = values - self.elements.nearest(values / tried).mul_(tried)
        losses = errors.square_().mul_(importance[..., None, :]).sum(-1)
        return tried[..., 0].take_along_dim(losses.argmin(-1, keepdim=True), -1)


def spread(scales: Tensor, size: int, columns: int) -> Tensor:
    """Each element's own."""
    return scales.repeat_interleave(size, 1)[:, :columns]


def exponent_grid(shared: SharedExponent) -> Grid:
    """What lies on it passes through that format's own cast unchanged."""
    return Grid(shared.elements, shared.size, shared.scale, _POWERS)


def spans_matrix(dtype: str) -> bool:
    """Whether one of its scales is for the whole matrix, and for any that are merged with it."""
    return dtype in ("nvfp4", "fp8_tensor")


def tensor_scale(largest: float) -> float:
    """NVFP4's, which puts the largest block scale at the top of E4M3."""
    return max(largest / (E4M3.largest * E2M1.largest), SMALLEST_TENSOR_SCALE)


def integer_codes(bits: int) -> Integers:
    return Integers(2 ** (bits - 1) - 1, twos_complement=True)


def packed_grid(dtype: str, columns: int, largest: float = 0.0) -> Grid:
    """`largest` is the magnitude that a scale of the whole matrix must reach."""
    size = number_format(dtype).block
    match dtype:
        case "nvfp4":
            storable = partial(_e4m3_times, tensor_scale(largest))
            return Grid(E2M1, size, partial(_reaching, E2M1.largest), _E4M3_STEPS, storable)
        case "mxfp4" | "mxfp8":
            shared = SHARED_EXPONENT[dtype]
            return Grid(shared.elements, size, partial(_rounded_up, shared), _POWERS)
        case "fp8_row":
            return Grid(E4M3, columns, partial(_reaching, E4M3.largest), _FP8_FACTORS)
        case "fp8_block":
            return Grid(E4M3, FP8_TILE, _of_tiles)
        case "fp8_tensor":
            return Grid(E4M3, columns, partial(_fixed, largest / E4M3.largest))
    integers = IntegerFormat.parse(dtype)
    if not (integers and integers.symmetric and integers.scope in ("group", "row")):
        raise InputError(f"{dtype} can be measured, but not rounded to or packed")
    codes = integer_codes(integers.bits)
    usual = partial(_reaching, codes.largest + 0.5)
    return Grid(codes, size or columns, usual, _INTEGER_FACTORS, _bfloat16)


def _reaching(code: float, blocks: Tensor) -> Tensor:
    """That make each block's largest magnitude this code."""
    return (blocks.abs().amax(-1, keepdim=True) / code).clamp_(min=SMALLEST_NORMAL)


def _of_tiles(blocks: Tensor) -> Tensor:
    rows = _reaching(E4M3.largest, blocks)
    return torch.cat([tile.amax(0).expand_as(tile) for tile in rows.split(FP8_TILE)])


def _fixed(scale: float, blocks: Tensor) -> Tensor:
    return torch.full_like(blocks[..., :1], max(scale, SMALLEST_NORMAL))


def _rounded_up(shared: SharedExponent, blocks: Tensor) -> Tensor:
    largest = blocks.abs().amax(-1, keepdim=True)
    return shared.scale(largest * 2 / _MX_ROUNDS_UP_FROM)


def _e4m3_times(unit: float, scales: Tensor) -> Tensor:
    return E4M3.nearest(scales / unit).clamp_(min=_SMALLEST_E4M3).mul_(unit)


def _bfloat16(scales: Tensor) -> Tensor:
    return scales.bfloat16().float()
