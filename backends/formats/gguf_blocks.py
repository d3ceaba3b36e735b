"""The bytes of llama.cpp's types. We write them, and its makers' `gguf` package reads them back.

A row's blocks lie one after another, so a matrix is [rows, bytes], and rows can be moved freely.
"""

import numpy
import torch
from torch import Tensor

from mpconsole.backends.formats.gguf_grids import GGUF_GRIDS, SUPER_BLOCK

_ENCODED_AT_ONCE = 1 << 16  # each is tried at 16 scales, which a CPU does within its cache
_DECODED_AT_ONCE = 1 << 20
_ON_A_GPU = 1 << 22


def encode(matrix: Tensor, dtype: str, importance: Tensor | None = None) -> Tensor:
    """Each value at its nearest code. `importance` weighs the columns as scales are fitted."""
    grid, parts = GGUF_GRIDS[dtype], []
    importance = torch.ones(matrix.shape[1]) if importance is None else importance
    by_block = importance.to(matrix.device).view(-1, grid.size)
    at_once = _ENCODED_AT_ONCE if matrix.is_cpu else _ON_A_GPU
    for stored in matrix.split(max(1, at_once // matrix.shape[1])):
        rows = stored.float()
        units = grid.units(rows)
        scales = grid.best_scales(rows.unflatten(1, (-1, grid.size)), by_block, units)
        parts.append(pack(rows, scales, units, dtype))
    return torch.cat(parts)


def decode(encoded: Tensor, dtype: str) -> Tensor:
    """As float32, on the CPU. Any type will do, and any bytes: a spoilt scale may give NaN."""
    import gguf

    kind = gguf.GGMLQuantizationType[dtype.upper()]
    columns = gguf.quant_shape_from_byte_shape(encoded.shape, kind)[-1]
    values, step = torch.empty(len(encoded), columns), max(1, _DECODED_AT_ONCE // columns)
    for start in range(0, len(encoded), step):
        with numpy.errstate(all="ignore"):
            part = gguf.dequantize(encoded[start : start + step].cpu().numpy(), kind)
        values[start : start + step] = torch.from_numpy(part)
    return values


def cast_inputs(inputs: Tensor, block: int) -> Tensor:
    """[tokens, in], as a CPU casts them to 8 bits for a product. `block` is the weights' own."""
    blocks = inputs.unflatten(1, (-1, block))
    steps: Tensor = blocks.abs().amax(-1, keepdim=True).div_(127).clamp_(min=torch.finfo().tiny)
    return torch.div(blocks, steps).round_().mul_(steps).flatten(1)


def pack(matrix: Tensor, scales: Tensor, units: Tensor, dtype: str) -> Tensor:
    """[rows, bytes] on the CPU, from the matrix and its blocks' [rows, blocks, 2] of each."""
    grid = GGUF_GRIDS[dtype]
    codes = grid.codes(matrix, scales)
    places = grid.elements.places(codes)
    if grid.multiples is None:
        fields = [_float16(scales[..., :1]), *_simple_fields(dtype, codes, places)]
    else:
        each = SUPER_BLOCK // grid.size
        multiples = (scales / units).round_().unflatten(1, (-1, each))
        own_units = _float16(units[:, ::each, : 2 if grid.has_minimums else 1])
        places = places.view(len(matrix), -1, SUPER_BLOCK)
        fields = _super_block_fields(dtype, places, multiples[..., 0], multiples[..., 1], own_units)
    return torch.cat(fields, -1).flatten(1).cpu()


def _simple_fields(dtype: str, codes: Tensor, places: Tensor) -> list[Tensor]:
    """Those that follow a block's scale."""
    match dtype:
        case "q8_0":
            return [_signed_bytes(codes)]
        case "q5_0":
            return [_bits(places >> 4, 1, run=1), _bits(places, 4, run=16)]
        case _:
            return [_bits(places, 4, run=16)]


def _super_block_fields(
    dtype: str, places: Tensor, scales: Tensor, minimums: Tensor, units: Tensor
) -> list[Tensor]:
    """`scales` and `minimums` are multiples of the `units`."""
    match dtype:
        case "q6_k":
            codes = _bits(places, 4, run=64), _bits(places >> 4, 2, run=32)
            return [*codes, _signed_bytes(scales), units]
        case "q5_k":
            codes = _bits(places >> 4, 1, run=32), _bits(places, 4, run=32)
            return [units, *_six_bit_pairs(scales.byte(), minimums.byte()), *codes]
        case "q4_k":
            pairs = _six_bit_pairs(scales.byte(), minimums.byte())
            return [units, *pairs, _bits(places, 4, run=32)]
        case "iq4_xs":
            raised = (scales + 32).byte()
            own_scales = _bits(raised >> 4, 2, run=1), _bits(raised, 4, run=1)
            return [units, *own_scales, _bits(places, 4, run=16)]
        case "q3_k":
            raised = (scales + 32).byte()
            codes = _bits(places >> 2, 1, run=32), _bits(places, 2, run=32)
            return [*codes, _bits(raised, 4, run=8), _bits(raised >> 4, 2, run=4), units]
        case _:
            return [scales.byte() | minimums.byte() << 4, _bits(places, 2, run=32), units]


def _bits(numbers: Tensor, width: int, run: int) -> Tensor:
    """The low `width` bits of each, several to a byte.

    So many numbers in a `run` fill the lowest bits of as many bytes, the next run fills the bits
    above those, and so on until those bytes are full.
    """
    runs: Tensor = (numbers & (1 << width) - 1).unflatten(-1, (-1, 8 // width, run))
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=numbers.device)[:, None]
    return (runs << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _six_bit_pairs(scales: Tensor, minimums: Tensor) -> list[Tensor]:
    """Eight of each in 12 bytes. The top bits of the last four ride on the first four."""
    (scales, last_scales), (minimums, last_minimums) = scales.chunk(2, -1), minimums.chunk(2, -1)
    return [
        scales | last_scales >> 4 << 6,
        minimums | last_minimums >> 4 << 6,
        last_scales & 15 | last_minimums << 4,
    ]


def _signed_bytes(numbers: Tensor) -> Tensor:
    return numbers.to(torch.int8).view(torch.uint8)


def _float16(numbers: Tensor) -> Tensor:
    return numbers.half().contiguous().view(torch.uint8)
