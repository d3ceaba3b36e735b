"""Convolutions of signals, and a convolution layer."""

import math

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.work import (
    Unfit,
    Work,
)
from mpconsole.core.errors import InputError


class SignalConvolution(msgspec.Struct, frozen=True, tag=True):
    """A true convolution (the kernel is flipped) in bfloat16, with all sides equal."""

    input_size: int
    kernel_size: int
    padding_mode: str
    dimension: int = 1
    commutes: bool = False  # NumPy slides the shorter operand in every mode; SciPy only in `valid`

    @property
    def sides(self) -> tuple[int, int]:
        """Of the operand that is padded, and of the one that slides over it."""
        sizes = (self.input_size, self.kernel_size)
        return (max(sizes), min(sizes)) if self.commutes or self.padding_mode == "valid" else sizes

    @property
    def padding(self) -> tuple[int, int]:
        slider = self.sides[1]
        modes = {"full": (slider - 1, slider - 1), "same": (slider // 2, (slider - 1) // 2)}
        return modes.get(self.padding_mode, (0, 0))

    def work(self) -> Work:
        signal, slider = self.sides
        padded = signal + sum(self.padding)
        outputs = (padded - slider + 1) ** self.dimension
        stored = signal**self.dimension + slider**self.dimension + outputs
        return Work(
            dtype="bfloat16",
            flops=2 * outputs * self.kernel_size**self.dimension,
            moved=2 * stored,
            # CPU kernels pad the single channel to a vector's width.
            memory=6 * stored + 100 * padded**self.dimension,
        )


class ConvLayer(msgspec.Struct, frozen=True, tag=True):
    batch_size: int
    input_h: int
    input_w: int
    kernel_h: int
    kernel_w: int
    in_channel: int
    out_channel: int
    padding_mode: str
    stride: int
    dilation: int
    dtype: str
    dimension_numbers: tuple[str, str, str]

    def padding(self, size: int, kernel: int) -> tuple[int, int]:
        """Zeros before and after one axis. `same` gives ceil(size / stride) outputs."""
        reach = (kernel - 1) * self.dilation
        if self.padding_mode != "same":
            return (reach, reach) if self.padding_mode == "full" else (0, 0)
        total = max(0, (size - 1) // self.stride * self.stride + reach + 1 - size)
        return total // 2, total - total // 2

    def work(self) -> Work:
        if self.dtype == "float4":
            raise InputError("a convolution layer takes every dtype but float4")
        axes = ((self.input_h, self.kernel_h), (self.input_w, self.kernel_w))
        padded = [size + sum(self.padding(size, kernel)) for size, kernel in axes]
        sides = [
            (size - (kernel - 1) * self.dilation - 1) // self.stride + 1
            for size, (_, kernel) in zip(padded, axes, strict=True)
        ]
        if min(sides) < 1:
            raise Unfit("the dilated kernel is larger than the input")
        taps = self.kernel_h * self.kernel_w * self.in_channel
        pixels = self.batch_size * math.prod(sides)
        stored = self.batch_size * self.input_h * self.input_w * self.in_channel
        stored += (taps + pixels) * self.out_channel
        blocked = self.batch_size * math.prod(padded) * max(16, self.in_channel)
        blocked += (taps + pixels) * max(16, self.out_channel)
        return Work(
            dtype=self.dtype,
            flops=2 * pixels * self.out_channel * taps,
            moved=stored * element_bytes(self.dtype),
            memory=stored * (element_bytes(self.dtype) + 8) + 4 * blocked,
        )
