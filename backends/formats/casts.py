"""Each number format's cast, by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpconsole.backends.formats import scaled
from mpconsole.backends.formats.blocks import SHARED_EXPONENT
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import number_format

_CASTS: dict[str, Callable[[Tensor], Tensor]] = {
    "float32": Tensor.float,
    "bfloat16": Tensor.bfloat16,
    # A Tenstorrent device is handed bfloat16, so wider inputs are rounded twice.
    "bfloat8_b": lambda values: SHARED_EXPONENT["bfloat8_b"].cast(values.bfloat16()),
    "bfloat4_b": lambda values: SHARED_EXPONENT["bfloat4_b"].cast(values.bfloat16()),
    "fp8_tensor": scaled.fp8_tensor,
    "fp8_row": scaled.fp8_row,
    "fp8_block": scaled.fp8_block,
    "mxfp8": SHARED_EXPONENT["mxfp8"].cast,
    "mxfp4": SHARED_EXPONENT["mxfp4"].cast,
    "nvfp4": scaled.nvfp4,
}


def quantize(tensor: Tensor, name: str) -> Tensor:
    """The values that `tensor` has after a cast to the format `name` and back.

    Blocks run along the last axis. The result is a new tensor of the same shape, dtype and device.
    """
    cast = _CASTS[number_format(name).name]
    if not tensor.is_floating_point():
        raise InputError(f"cannot quantize {tensor.dtype}: give a floating-point tensor")
    if tensor.numel() == 0:
        return tensor.clone()
    rounded = cast(torch.atleast_1d(tensor.detach())).reshape(tensor.shape)
    shares_memory = rounded.data_ptr() == tensor.data_ptr()
    return rounded.to(tensor.dtype, copy=shares_memory)
