"""The block-float casts of a Tenstorrent device's packer, which are not those of its host."""

import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import SHARED_EXPONENT, by_blocks, truncated

_BFP8 = SHARED_EXPONENT["bfloat8_b"]
_BFLOAT16_LAST_BIT = 1 << 16


def device_bfp8(values: Tensor) -> Tensor:
    """Ties go away from zero."""
    return _packed(values.bfloat16().float(), dropped_bits=0)


def device_bfp4(values: Tensor) -> Tensor:
    """A bfp8 cast less its four low bits. Truncating nearly doubles the host's error."""
    bits = values.bfloat16().float().view(torch.int32) + _BFLOAT16_LAST_BIT
    # Each value first loses that bit, ties away, which can raise its block's exponent.
    return _packed(truncated(bits.view(torch.float32), fraction_bits=6), dropped_bits=4)


def _packed(values: Tensor, dropped_bits: int) -> Tensor:
    def cast(blocks: Tensor) -> Tensor:
        scale, step = _BFP8.scale(blocks), 2**dropped_bits
        magnitudes = blocks.abs().div_(scale).add_(0.5).clamp_(max=_BFP8.elements.largest)
        kept = magnitudes.div_(step).floor_().mul_(scale * step)
        return kept.copysign_(blocks).add_(0.0)  # zero has no sign

    return by_blocks(values, _BFP8.size, cast)
