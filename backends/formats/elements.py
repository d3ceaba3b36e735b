"""The values that one element can take, before its block's scale is applied."""

import msgspec
import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000


def binade(values: Tensor) -> Tensor:
    """The largest power of two at or below each float32's magnitude; 0 for a subnormal."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


class Integers(msgspec.Struct, frozen=True):
    """Sign and magnitude."""

    largest: float

    def nearest(self, values: Tensor) -> Tensor:
        """Ties go to even, values out of range saturate, and zero has no sign."""
        return values.round().clamp_(-self.largest, self.largest).add_(0.0)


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
