"""Formats with floating-point scales. The order of operations is torchao's, to match its bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import SMALLEST_NORMAL, by_blocks
from mpconsole.backends.formats.elements import E2M1, E4M3

_FP8_TILE = 128
_NVFP4_BLOCK = 16
# Low enough to touch only all-zero tensors, high enough that no reciprocal overflows.
_SMALLEST_TENSOR_SCALE = 2.0**-120


def fp8_tensor(values: Tensor) -> Tensor:
    return _fp8(values, tuple(range(values.ndim)))


def fp8_row(values: Tensor) -> Tensor:
    return _fp8(values, (-1,))


def fp8_block(values: Tensor) -> Tensor:
    matrices = torch.atleast_2d(values)
    rows, columns = matrices.shape[-2:]
    padded = pad(matrices, (0, -columns % _FP8_TILE, 0, -rows % _FP8_TILE))
    tiles = padded.unflatten(-1, (-1, _FP8_TILE)).unflatten(-3, (-1, _FP8_TILE))
    rounded = _fp8(tiles, (-3, -1)).reshape(padded.shape)
    return rounded[..., :rows, :columns].reshape(values.shape)


def nvfp4(values: Tensor) -> Tensor:
    tensor_scale = values.abs().amax().float() / (E4M3.largest * E2M1.largest)
    tensor_scale = tensor_scale.clamp(min=_SMALLEST_TENSOR_SCALE)

    def cast(blocks: Tensor) -> Tensor:
        wanted = blocks.abs().amax(-1, keepdim=True) / E2M1.largest / tensor_scale
        scale = E4M3.nearest(wanted.clamp(min=E4M3.smallest_normal))
        return E2M1.nearest(blocks * (1 / tensor_scale / scale)).mul_(tensor_scale * scale)

    return by_blocks(values.float(), _NVFP4_BLOCK, cast)


def _fp8(values: Tensor, shared: tuple[int, ...]) -> Tensor:
    """E4M3 with one scale across the `shared` axes, worked out in the tensor's own dtype."""
    largest = values.abs().amax(shared, keepdim=True)
    if largest.dtype != torch.bfloat16:  # float16 has too little range for a scale
        largest = largest.float()
    scale = (largest / E4M3.largest).float().clamp_(min=SMALLEST_NORMAL)
    return E4M3.nearest(values.float() / scale).mul_(scale)
