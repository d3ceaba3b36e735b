"""Formats in which a run of neighbours shares one power-of-two scale."""

import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.elements import E2M1, E4M3, Integers, Minifloats, binade

SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal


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
        largest = blocks.abs().amax(-1, keepdim=True)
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
