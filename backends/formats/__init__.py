"""What a device's cast to a number format does to a tensor, computed on any torch device."""

from mpconsole.backends.formats.casts import quantize

__all__ = ["quantize"]
