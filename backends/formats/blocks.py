"""The values that an element can take, and blocks of elements that share a power-of-two scale."""

import math
from collections.abc import Callable
from functools import cache

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import pad

SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal
_EXPONENT_BITS = 0x7F800000
_FRACTION_BITS = 23
_BFLOAT16_FRACTION_BITS = 7
_CACHED_ELEMENTS = 1 << 19


def binade(values: Tensor) -> Tensor:
    """The largest power of two at or below each float32's magnitude; 0 for a subnormal."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def truncated(values: Tensor, fraction_bits: int) -> Tensor:
    """Each float32 or bfloat16 with only its first few fraction bits."""
    if values.dtype == torch.bfloat16:
        mask = -1 << (_BFLOAT16_FRACTION_BITS - fraction_bits)
        return (values.view(torch.int16) & mask).view(torch.bfloat16)
    mask = -1 << (_FRACTION_BITS - fraction_bits)
    return (values.view(torch.int32) & mask).view(torch.float32)


def cached_rows(matrix: Tensor) -> list[slice]:
    """For work of many steps: a CPU takes so few rows at a time that they stay in its cache."""
    step = max(1, _CACHED_ELEMENTS // max(1, matrix.shape[1])) if matrix.is_cpu else len(matrix)
    return [slice(first, first + step) for first in range(0, len(matrix), max(1, step))]


@cache
def constants(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied to the device once, since a GPU waits for each copy. It must not be changed."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


class Integers(msgspec.Struct, frozen=True):
    """Sign and magnitude, or else with one more value below zero."""

    largest: float
    twos_complement: bool = False

    def nearest(self, values: Tensor) -> Tensor:
        """Ties go to even, values out of range saturate, and zero has no sign."""
        return values.round().clamp_(-self.largest - self.twos_complement, self.largest).add_(0.0)


class Minifloats(msgspec.Struct, frozen=True):
    """A small float with subnormals and no infinity."""

    largest: float
    smallest_normal: float
    fraction_bits: int

    def nearest(self, values: Tensor) -> Tensor:
        """Ties go to even, and values out of range saturate."""
        values = values.clamp(-self.largest, self.largest)
        step = binade(values).clamp_(min=self.smallest_normal).mul_(2.0**-self.fraction_bits)
        return values.div_(step).round_().mul_(step)


E4M3 = Minifloats(largest=448.0, smallest_normal=2.0**-6, fraction_bits=3)
E2M1 = Minifloats(largest=6.0, smallest_normal=1.0, fraction_bits=1)


def by_blocks(values: Tensor, size: int, cast: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `cast` to the last axis cut into [..., blocks, size]. A ragged end is zero-padded."""
    length = values.shape[-1]
    padded = pad(values, (0, -length % size)) if length % size else values
    return cast(padded.unflatten(-1, (-1, size))).flatten(-2)[..., :length]


class SharedExponent(msgspec.Struct, frozen=True):
    """The scale puts a block's largest magnitude into the elements' top binade."""

    size: int
    elements: Integers | Minifloats

    def scale(self, blocks: Tensor) -> Tensor:
        top_binade = 2.0 ** math.floor(math.log2(self.elements.largest))
        # Laid out as the blocks are, or else each step on a transposed matrix takes twice as long.
        largest = torch.amax(blocks.abs(), -1, keepdim=True, out=torch.empty_like(blocks[..., :1]))
        return binade(largest).div_(top_binade).clamp_(min=SMALLEST_NORMAL)

    def nearest(self, blocks: Tensor, scale: Tensor) -> Tensor:
        return self.elements.nearest(blocks / scale).mul_(scale)

    def cast(self, values: Tensor) -> Tensor:
        return by_blocks(
            values.float(), self.size, lambda blocks: self.nearest(blocks, self.scale(blocks))
        )


SHARED_EXPONENT = {
    "bfloat8_b": SharedExponent(16, Integers(127)),
    "bfloat4_b": SharedExponent(16, Integers(7)),
    "mxfp8": SharedExponent(32, E4M3),
    "mxfp4": SharedExponent(32, E2M1),
}
