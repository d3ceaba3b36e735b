"""One matmul as a device would do it: cast operands, a narrow multiplier, and bf16 sums.

The last two are an approximate model of a Tenstorrent matrix engine.
"""

import platform

import torch
from torch import Tensor
from torch.nn import functional

from mpconsole.backends.formats import quantize
from mpconsole.core.measure.protocol import BlockAxis, has_exact_products
from mpconsole.core.precision.formats import Precision

_WEIGHT_FRACTION_BITS = 4  # what the multiplier reads in its first phase
_INPUT_FRACTION_BITS = 6
_FLOAT32_FRACTION_BITS = 23
_TILE = 32  # products that are summed before the accumulator is rounded

# torch hands float32 to MKL, which uses AVX-512 on Intel's processors only; oneDNN does on any.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_ONEDNN_MIN_PRODUCTS = 1 << 26  # it compiles a kernel for each shape, which a small one can't repay


def cast_weights(matrices: Tensor, dtype: str, axis: BlockAxis) -> Tensor:
    """[experts, out, in] after the device's cast. Each expert is a tensor of its own."""
    if axis == "output":
        return torch.stack([quantize(matrix.T, dtype).T for matrix in matrices])
    return torch.stack([quantize(matrix, dtype) for matrix in matrices])


def is_plain(precision: Precision | None) -> bool:
    """Whether only the weights are rounded."""
    return precision is None or (has_exact_products(precision) and not rounds_inputs(precision))


def rounds_inputs(precision: Precision) -> bool:
    """To fewer bits than bf16's, whose error is next to nothing beside a weight's."""
    return precision.activations not in ("bfloat16", "float32")


def multiply(inputs: Tensor, matrix: Tensor, precision: Precision | None = None) -> Tensor:
    """[tokens, in] by [out, in], whose values have been cast already."""
    if precision is None or is_plain(precision):
        return _product(inputs, matrix)
    phases = _phases(quantize(inputs, precision.activations), matrix, precision.fidelity)
    if precision.fp32:
        first, *rest = (_product(*phase) for phase in phases)
        return sum(rest, first)
    total = inputs.new_zeros(len(inputs), len(matrix))
    stored = total.bfloat16()
    for start in range(0, inputs.shape[1], _TILE):
        for left, right in phases:
            total.addmm_(left[:, start : start + _TILE], right[:, start : start + _TILE].T)
        total.copy_(stored.copy_(total))
    return total


def _phases(inputs: Tensor, matrix: Tensor, fidelity: str) -> list[tuple[Tensor, Tensor]]:
    """The pairs of operands whose products this fidelity adds up."""
    if fidelity == "HiFi4":
        return [(inputs, matrix)]
    inputs_high = _truncated(inputs, _INPUT_FRACTION_BITS)
    if fidelity == "HiFi2":
        return [(inputs_high, matrix)]
    matrix_high = _truncated(matrix, _WEIGHT_FRACTION_BITS)
    if fidelity == "LoFi":
        return [(inputs_high, matrix_high)]
    return [(inputs_high, matrix), (inputs - inputs_high, matrix_high)]


def _truncated(values: Tensor, fraction_bits: int) -> Tensor:
    mask = -1 << (_FLOAT32_FRACTION_BITS - fraction_bits)
    return (values.view(torch.int32) & mask).view(torch.float32)


def _product(inputs: Tensor, matrix: Tensor) -> Tensor:
    if (
        _HAS_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == matrix.dtype == torch.float32
        and not (inputs.requires_grad or torch.is_autocast_enabled("cpu"))
        and len(inputs) * matrix.numel() >= _ONEDNN_MIN_PRODUCTS
    ):
        return functional.linear(inputs.to_mkldnn(), matrix).to_dense()
    return functional.linear(inputs, matrix)
