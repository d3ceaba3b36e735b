"""Casts to integers, with the scales and zero points that compressed-tensors gives them."""

import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import SMALLEST_NORMAL, by_blocks
from mpconsole.backends.formats.grids import integer_codes
from mpconsole.core.precision.formats import IntegerFormat


def cast_to_integers(
    values: Tensor, integers: IntegerFormat, scale_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """With scales from the values themselves. Groups and rows run along the last axis."""

    def cast(blocks: Tensor) -> Tensor:
        low, high = torch.aminmax(blocks, dim=-1, keepdim=True)
        return cast_within(blocks, low.to(scale_dtype), high.to(scale_dtype), integers)

    if integers.scope == "group":
        return by_blocks(values.float(), integers.group, cast)
    if integers.scope == "row":
        return cast(values.float())
    return cast(values.float().flatten()).reshape(values.shape)


def cast_within(values: Tensor, low: Tensor, high: Tensor, integers: IntegerFormat) -> Tensor:
    """With the scale that spans `low` to `high`, and zero. It is worked out in their dtype."""
    codes, steps = integer_codes(integers.bits), low.new_full((), 2**integers.bits - 1)
    low, high = low.clamp(max=0), high.clamp(min=0)
    if integers.symmetric:
        scale = (torch.maximum(-low, high) / (steps / 2)).clamp_(min=SMALLEST_NORMAL)
        return codes.nearest(values / scale).mul_(scale)
    scale = ((high - low) / steps).clamp_(min=SMALLEST_NORMAL)
    zero_point = codes.nearest(-codes.largest - 1 - low / scale)
    return codes.nearest(values / scale + zero_point).sub_(zero_point).mul_(scale)
