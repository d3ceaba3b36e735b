"""One matmul as a device would do it: cast operands, a narrow multiplier, and bf16 sums.

The last two are an approximate model of a Tenstorrent matrix engine. Here the sums are rounded step
by step, which is slow, so the emulator takes their error from statistical.py instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from mpconsole.backends.formats.blocks import truncated
from mpconsole.backends.formats.casts import Caster, quantize
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.measure.protocol import BlockAxis, has_exact_products
from mpconsole.core.precision.formats import FIDELITIES, Precision

K_BLOCK = 64  # what `ttnn.linear` chooses when it is given no config
FACE = 16  # products that are summed before the accumulator is rounded

_WEIGHT_FRACTION_BITS = 4  # what the multiplier reads in its first phase
_INPUT_FRACTION_BITS = 6
_TILE = 32  # inputs that go through every phase before the next ones start

# The engine rounds a sum to 11 bits and then to bf16's 8, ties away both times. Together that is
# rounding up from 7/16 of a step, so sums drift away from zero.
_ROUND_UP = 0x9000
_BFLOAT16_BITS = -1 << 16

# Each sum is rounded hundreds of times, so a CPU takes as many as stay in its cache.
_PATCH_SUMS = 1 << 17
_PATCH_TOKENS = 256

# torch hands float32 to MKL, which uses AVX-512 on Intel's processors only; oneDNN does on any.
# With only AVX2, MKL is the faster.
_USES_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN_MIN_PRODUCTS = 1 << 23  # it compiles a kernel for each shape, which a small one can't repay

Phase = tuple[Tensor, Tensor]  # parts of the inputs, [tokens, in], and of the matrix, [out, in]


def matmul(
    x: Tensor,
    w: Tensor,
    precision: str | Precision,
    *,
    on: Caster = "host",
    block_axis: BlockAxis = "output",
    k_block: int = K_BLOCK,
) -> Tensor:
    """`x` [tokens, in] by `w` [in, out] at this precision, as float32: the casts and the product.

    `on` says who casts, and `block_axis` which way the weight's blocks run. With `l1acc`, each
    `k_block` inputs are summed apart.
    """
    precision = Precision.parse(precision)
    if x.ndim != 2 or w.ndim != 2 or x.shape[1] != w.shape[0]:
        raise InputError(
            f"cannot multiply {list(x.shape)} by {list(w.shape)}: give [tokens, in] and [in, out]"
        )
    if not (x.is_floating_point() and w.is_floating_point()):
        raise InputError(f"cannot multiply {x.dtype} by {w.dtype}: give floating-point tensors")
    if block_axis not in get_args(BlockAxis):
        raise unknown("block axis", str(block_axis), get_args(BlockAxis))
    if k_block < 1 or k_block % _TILE:
        raise InputError(f"k_block is {k_block}: give a positive multiple of {_TILE}")
    matrix = cast_weights(w.T.float(), precision.weights, block_axis, on).contiguous()
    with without_tf32():
        return multiply(x.detach().float(), matrix, precision, on, k_block)


@contextmanager
def without_tf32() -> Iterator[None]:
    """CUDA's float32 products keep all their bits.

    NVIDIA's containers switch TF32 on for matmuls, and PyTorch itself does for convolutions.
    """
    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # From PyTorch 2.9, reading the older setting raises once a caller has used the newer.
    is_newer = hasattr(cublas, "fp32_precision")
    setting, off = ("fp32_precision", "ieee") if is_newer else ("allow_tf32", False)
    libraries = cublas, getattr(cudnn, "conv", cudnn)
    before = [getattr(library, setting) for library in libraries]
    for library in libraries:
        setattr(library, setting, off)
    try:
        yield
    finally:
        for library, value in zip(libraries, before, strict=True):
            setattr(library, setting, value)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 sooner than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def cast_weights(matrix: Tensor, dtype: str, axis: BlockAxis, on: Caster = "host") -> Tensor:
    """[out, in] after the cast."""
    return quantize(matrix.T, dtype, on).T if axis == "output" else quantize(matrix, dtype, on)


def is_plain(precision: Precision | None) -> bool:
    """Whether only the weights are rounded."""
    return precision is None or (has_exact_products(precision) and not rounds_inputs(precision))


def rounds_inputs(precision: Precision) -> bool:
    """To fewer bits than bf16's, whose error is next to nothing beside a weight's."""
    return precision.activations not in ("bfloat16", "float32")


def multiply(
    inputs: Tensor,
    matrix: Tensor,
    precision: Precision | None = None,
    on: Caster = "host",
    k_block: int = K_BLOCK,
) -> Tensor:
    """[tokens, in] by [out, in], whose values have been cast already. `on` casts the inputs."""
    if precision is None or is_plain(precision):
        return _product(inputs, matrix)
    inputs = quantize(inputs, precision.activations, on)
    if precision.fp32:
        return summed_phases(inputs, matrix, precision)
    total = inputs.new_empty(len(inputs), len(matrix))
    for tokens, outputs in _patches(total):
        phases = _phases(inputs[tokens], matrix[outputs], precision)
        total[tokens, outputs] = _bfloat16_sums(phases, k_block if precision.l1acc else None)
    return total


def summed_phases(inputs: Tensor, matrix: Tensor, precision: Precision) -> Tensor:
    """What the multiplier makes of operands that have been cast, with no rounding of the sums."""
    first, *rest = (_product(*phase) for phase in _merged_phases(inputs, matrix, precision))
    return sum(rest, first)


def _phases(inputs: Tensor, matrix: Tensor, precision: Precision) -> list[Phase]:
    """In the engine's order, less those with a low part that this format leaves at zero."""
    count = FIDELITIES.index(precision.fidelity) + 1
    lefts = _parts(inputs, precision.activations, _INPUT_FRACTION_BITS, count > 2)
    rights = _parts(matrix, precision.weights, _WEIGHT_FRACTION_BITS, count > 1)
    order = [(0, 0), (0, 1), (1, 0), (1, 1)][:count]
    return [(lefts[i], rights[j]) for i, j in order if i < len(lefts) and j < len(rights)]


def _parts(values: Tensor, dtype: str, fraction_bits: int, wants_low: bool) -> list[Tensor]:
    if dtype == "bfloat4_b":
        return [values]
    high = truncated(values, fraction_bits)
    return [high, values - high] if wants_low else [high]


def _merged_phases(inputs: Tensor, matrix: Tensor, precision: Precision) -> list[Phase]:
    """The same products in fewer matmuls, for sums whose order does not matter."""
    if precision.fidelity == "HiFi4":
        return [(inputs, matrix)]
    inputs_high = truncated(inputs, _INPUT_FRACTION_BITS)
    if precision.fidelity == "HiFi2":
        return [(inputs_high, matrix)]
    matrix_high = truncated(matrix, _WEIGHT_FRACTION_BITS)
    if precision.fidelity == "LoFi":
        return [(inputs_high, matrix_high)]
    return [(inputs_high, matrix), (inputs - inputs_high, matrix_high)]


def _patches(total: Tensor) -> list[tuple[slice, slice]]:
    if not total.is_cpu or total.numel() <= _PATCH_SUMS:
        return [(slice(None), slice(None))]
    height = min(len(total), _PATCH_TOKENS)
    return list(product(_runs(len(total), height), _runs(total.shape[1], _PATCH_SUMS // height)))


def _runs(length: int, longest: int) -> list[slice]:
    """Of about equal lengths."""
    count = -(-length // longest)
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]


def _bfloat16_sums(phases: list[Phase], k_block: int | None) -> Tensor:
    """With a `k_block`, each block but the last starts from zero, and is added up in L1."""
    left, right = phases[0]
    sums = left.new_zeros(len(left), len(right))
    bits, in_l1, width = sums.view(torch.int32), sums.bfloat16(), left.shape[1]
    for tile in range(0, width, _TILE):
        if k_block and tile and tile % k_block == 0:
            in_l1.add_(sums)
            if tile + k_block < width:
                sums.zero_()
            else:
                sums.copy_(in_l1)
        for (left, right), face in product(phases, range(tile, min(tile + _TILE, width), FACE)):
            sums.addmm_(left[:, face : face + FACE], right[:, face : face + FACE].T)
            bits.add_(_ROUND_UP).bitwise_and_(_BFLOAT16_BITS)
    return sums


def _product(inputs: Tensor, matrix: Tensor) -> Tensor:
    if (
        _USES_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == matrix.dtype == torch.float32
        and not (inputs.requires_grad or torch.is_autocast_enabled("cpu"))
        and len(inputs) * matrix.numel() >= _ONEDNN_MIN_PRODUCTS
    ):
        # With gaps between its rows or columns, a matrix would take a thousand times as long.
        matrix = matrix if matrix.T.is_contiguous() else matrix.contiguous()
        # The public way to oneDNN copies the inputs and the outputs, which takes a fifth longer.
        linear = torch.ops.mkldnn._linear_pointwise
        outputs: Tensor = linear(inputs.contiguous(), matrix, None, "none", [], "")
        return outputs
    return functional.linear(inputs, matrix)
