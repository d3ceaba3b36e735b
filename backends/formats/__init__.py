"""What a device's casts and matmuls do to tensors, computed on any torch device."""

from mpconsole.backends.formats.casts import quantize
from mpconsole.backends.formats.products import matmul

__all__ = ["matmul", "quantize"]
