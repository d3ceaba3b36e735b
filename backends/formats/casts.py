"""Each number format's cast, by name.

Where scales are floating-point, the order of operations is torchao's, to match its bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import (
    E2M1,
    E4M3,
    SHARED_EXPONENT,
    SMALLEST_NORMAL,
    by_blocks,
)
from mpconsole.backends.formats.gguf_blocks import decode, encode
from mpconsole.backends.formats.grids import FP8_TILE, SMALLEST_TENSOR_SCALE
from mpconsole.backends.formats.integers import cast_to_integers
from mpconsole.backends.formats.packer import device_bfp4, device_bfp8
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.precision.formats import IntegerFormat, number_format

Caster = Literal["host", "device"]

_NVFP4_BLOCK = 16


def quantize(tensor: Tensor, name: str, on: Caster = "host") -> Tensor:
    """The values that `tensor` has after a cast to the format `name` and back.

    Blocks run along the last axis. The result is a new tensor of the same shape, dtype and device.
    `on` matters to bfp8 and bfp4, which a Tenstorrent device casts in another way than its host.
    """
    if on not in get_args(Caster):
        raise unknown("place to cast", str(on), get_args(Caster))
    cast = _cast(number_format(name).name, on)
    if not tensor.is_floating_point():
        raise InputError(f"cannot quantize {tensor.dtype}: give a floating-point tensor")
    if tensor.numel() == 0:
        return tensor.clone()
    rounded = cast(torch.atleast_1d(tensor.detach())).reshape(tensor.shape)
    shares_memory = rounded.data_ptr() == tensor.data_ptr()
    return rounded.to(tensor.dtype, copy=shares_memory)


def _cast(dtype: str, on: Caster) -> Callable[[Tensor], Tensor]:
    if integers := IntegerFormat.parse(dtype):
        return partial(cast_to_integers, integers=integers)
    if number_format(dtype).gguf:
        return partial(_gguf_cast, dtype=dtype)
    return (_DEVICE_CASTS if on == "device" else _CASTS)[dtype]


def _gguf_cast(values: Tensor, dtype: str) -> Tensor:
    def cast(blocks: Tensor) -> Tensor:
        return decode(encode(blocks.flatten(0, -2), dtype), dtype).to(blocks).view(blocks.shape)

    return by_blocks(values.float(), number_format(dtype).block, cast)


def fp8_tensor(values: Tensor) -> Tensor:
    return _fp8(values, tuple(range(values.ndim)))


def fp8_row(values: Tensor) -> Tensor:
    return _fp8(values, (-1,))


def fp8_block(values: Tensor) -> Tensor:
    return _by_tiles(values, FP8_TILE, _fp8)


def nvfp4(values: Tensor) -> Tensor:
    unit = _nvfp4_unit(values)
    return by_blocks(values.float(), _NVFP4_BLOCK, lambda blocks: _e2m1(blocks, (-1,), unit))


def nvfp4_tiles(matrix: Tensor) -> Tensor:
    """With a scale for each 16 x 16 tile, so that a matrix and its transpose are cast alike."""
    unit = _nvfp4_unit(matrix)
    return _by_tiles(matrix.float(), _NVFP4_BLOCK, lambda tiles, axes: _e2m1(tiles, axes, unit))


def _nvfp4_unit(values: Tensor) -> Tensor:
    """The scale of the whole tensor."""
    unit = _divided(values.abs().amax().float(), E4M3.largest * E2M1.largest)
    return unit.clamp(min=SMALLEST_TENSOR_SCALE)


def _e2m1(values: Tensor, shared: tuple[int, ...], unit: Tensor) -> Tensor:
    """With one scale across the `shared` axes, which is an E4M3 multiple of `unit`."""
    wanted = _divided(values.abs().amax(shared, keepdim=True), E2M1.largest) / unit
    scale = E4M3.nearest(wanted.clamp(min=E4M3.smallest_normal))
    return E2M1.nearest(values * (1 / unit / scale)).mul_(unit * scale)


def _by_tiles(
    values: Tensor, side: int, cast: Callable[[Tensor, tuple[int, ...]], Tensor]
) -> Tensor:
    """`cast` gets the square tiles, and the two axes that run within each."""
    matrices = torch.atleast_2d(values)
    rows, columns = matrices.shape[-2:]
    padded = pad(matrices, (0, -columns % side, 0, -rows % side))
    tiles = padded.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))
    rounded = cast(tiles, (-3, -1)).reshape(padded.shape)
    return rounded[..., :rows, :columns].reshape(values.shape)


def _fp8(values: Tensor, shared: tuple[int, ...]) -> Tensor:
    """E4M3 with one scale across the `shared` axes, worked out in the tensor's own dtype."""
    largest = values.abs().amax(shared, keepdim=True)
    if largest.dtype != torch.bfloat16:  # float16 has too little range for a scale
        largest = largest.float()
    scale = _divided(largest, E4M3.largest).float().clamp_(min=SMALLEST_NORMAL)
    return E4M3.nearest(values.float() / scale).mul_(scale)


def _divided(values: Tensor, divisor: float) -> Tensor:
    """Given a plain number, CUDA multiplies by its reciprocal, which can be a bit off."""
    return values / values.new_full((), divisor)


_CASTS: dict[str, Callable[[Tensor], Tensor]] = {
    "float32": Tensor.float,
    "bfloat16": Tensor.bfloat16,
    # A Tenstorrent device is handed bfloat16, so wider inputs are rounded twice.
    "bfloat8_b": lambda values: SHARED_EXPONENT["bfloat8_b"].cast(values.bfloat16()),
    "bfloat4_b": lambda values: SHARED_EXPONENT["bfloat4_b"].cast(values.bfloat16()),
    "fp8_tensor": fp8_tensor,
    "fp8_static": fp8_tensor,  # a tensor alone is its own calibration
    "fp8_rescaled": fp8_tensor,  # and is merged with no other
    "fp8_row": fp8_row,
    "fp8_block": fp8_block,
    "mxfp8": SHARED_EXPONENT["mxfp8"].cast,
    "mxfp4": SHARED_EXPONENT["mxfp4"].cast,
    "nvfp4": nvfp4,
}
_DEVICE_CASTS = _CASTS | {"bfloat8_b": device_bfp8, "bfloat4_b": device_bfp4}
