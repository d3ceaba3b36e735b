"""The error of a device's bf16 sums, drawn from a statistical model for the cost of bf16 products.

With y the exact sum of the phases' products, and s² = |x|² x mean(w²) for each token and output:

    y x gain + noise,   variance = of_result x y² + of_terms x s²

The partial sums are taken as a Brownian bridge from 0 to y. So one that has the share d of the
inputs has a mean square of y² d² + s² d (1 - d), and rounding it adds a fixed part of that to the
variance. The errors are of the stepwise model's size, but they are not its bits.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from mpconsole.backends.formats import noise, products
from mpconsole.backends.formats.blocks import cached_rows
from mpconsole.backends.formats.casts import Caster, quantize
from mpconsole.backends.formats.products import FACE, K_BLOCK
from mpconsole.core.precision.formats import FIDELITIES, Precision

# bf16's step is 2^-7 of the power of two below a value. For values that are spread evenly in their
# logarithm, that power is 0.721 of the value on average, and 0.736 in the root mean square.
_ROUNDING_ERROR = 0.736 * 2**-7 / math.sqrt(12)  # its deviation, as a part of the sum
_ROUNDING_DRIFT = 0.721 * 2**-7 / 16  # the engine rounds up from 7/16 of a step, not from 8/16

# A low phase adds little, and once a sum's step is larger than that, its rounding errs by no more
# than what it adds. So it counts as 1 / (1 + faces in the sum / these) of a rounding. Both are
# fitted to the stepwise model's variance on Gaussian data, from 64 to 16,384 inputs. The fourth
# phase, of both low parts, is too small to count.
_LOW_WEIGHT_FACES = 80
_LOW_INPUT_FACES = 6

# Tokens and outputs of the product that a gain is measured on, which gives it to about 0.0001.
_GAIN_SIDE = 128

_WITHIN_BFLOAT16 = {"bfloat16", "bfloat8_b", "bfloat4_b"}  # formats whose values it holds


class ErrorTerms(NamedTuple):
    gain: float
    of_result: float
    of_terms: float


class _Rounding(NamedTuple):
    """Of a sum over the faces from `start` to `stop`. A face is 16 inputs."""

    start: int
    stop: int
    counts_as: float = 1.0
    drifts: bool = True


def has_noise(precision: Precision | None) -> bool:
    return precision is not None and not precision.fp32


def operand_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The quickest that holds a product's operands exactly."""
    is_exact = {precision.weights, precision.activations} <= _WITHIN_BFLOAT16
    return torch.bfloat16 if is_exact and products.has_bfloat16(device) else torch.float32


def multiply(
    inputs: Tensor,
    matrix: Tensor,
    precision: Precision,
    on: Caster,
    seeds: Tensor,
    lengths: Tensor | None = None,
) -> Tensor:
    """As `products.multiply`, at a precision that has noise.

    A row's noise depends only on its integer in `seeds`. For a part of a matrix that starts at its
    nth output, add n to them. `lengths` is the matrix's `row_lengths`, if that is at hand.
    """
    dtype = operand_dtype(precision, inputs.device)
    cast = inputs.to(dtype)
    if (dtype, precision.activations) != (torch.bfloat16, "bfloat16"):
        cast = quantize(cast, precision.activations, on)
    sums = products.summed_phases(cast, matrix.to(dtype), precision).bfloat16()
    total = sums.float()
    if not (total.numel() and inputs.numel()):
        return total
    terms, width = error_terms(precision, inputs.shape[1]), total.shape[1]
    # The last of the device's roundings has just been made, so it is not drawn.
    of_result = math.sqrt(max(0.0, terms.of_result - _ROUNDING_ERROR**2))
    of_terms = math.sqrt(terms.of_terms / inputs.shape[1])
    of_tokens = row_lengths(inputs)[:, None]
    of_outputs = row_lengths(matrix) if lengths is None else lengths
    for rows in cached_rows(total):
        # An output takes two neighbouring draws, one for each part of its variance.
        own, drawn = total[rows], noise.gaussians(seeds[rows], width + 1)
        own.mul_(terms.gain).addcmul_(own, drawn[:, 1:], value=of_result)
        own.addcmul_(drawn[:, :-1].mul_(of_outputs), of_tokens[rows], value=of_terms)
    return total


def row_lengths(matrix: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrix, dim=1)
    return lengths.float()


@cache
def error_terms(precision: Precision, inputs: int) -> ErrorTerms:
    """For sums over so many inputs."""
    faces = math.ceil(inputs / FACE)
    of_result = of_terms = 0.0
    drifts = numpy.zeros(faces)  # how many roundings push each face's products away from zero
    for rounding in _roundings(precision, faces):
        share = (rounding.stop - rounding.start) / faces
        of_result += rounding.counts_as * share**2
        of_terms += rounding.counts_as * share * (1 - share)
        if rounding.drifts:
            drifts[rounding.start : rounding.stop] += rounding.counts_as
    # Early faces grow more than late ones. Their mean growth is a gain, and the rest is noise.
    uneven_growth = float(numpy.exp(_ROUNDING_DRIFT * drifts).var())
    return ErrorTerms(
        _measured_gain(precision, inputs),
        _ROUNDING_ERROR**2 * of_result,
        _ROUNDING_ERROR**2 * of_terms + uneven_growth,
    )


def _roundings(precision: Precision, faces: int) -> Iterator[_Rounding]:
    """All that the stepwise model makes for one output."""
    phases = FIDELITIES.index(precision.fidelity) + 1
    low_phases = []
    if phases > 1 and precision.weights != "bfloat4_b":
        low_phases.append(_LOW_WEIGHT_FACES)
    if phases > 2 and precision.activations not in ("bfloat4_b", "bfloat8_b"):
        low_phases.append(_LOW_INPUT_FACES)
    block = K_BLOCK // FACE if precision.l1acc else faces
    for first in range(0, faces, block):
        end = min(first + block, faces)
        start = 0 if end == faces else first  # the last block goes on from the total in L1
        for stop in range(first + 1, end + 1):
            yield _Rounding(start, stop)
            for fading in low_phases:
                yield _Rounding(start, stop, counts_as=1 / (1 + (stop - start) / fading))
        if first and end < faces:  # L1 adds the block to its total, with ties to even
            yield _Rounding(0, end, drifts=False)


def _measured_gain(precision: Precision, inputs: int) -> float:
    """The least-squares slope of the stepwise model's sums against exact ones, on Gaussian data.

    Counting would not do: a low phase that is rounded away shrinks a sum, against the drift.
    """
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(2, _GAIN_SIDE, inputs, generator=generator)
    left = quantize(left, precision.activations)
    right = products.cast_weights(right, precision.weights, "output").contiguous()
    with torch.autocast("cpu", enabled=False):
        exact = products.summed_phases(left, right, precision).double()
        stepwise = products.multiply(left, right, precision, k_block=K_BLOCK).double()
    return float((stepwise * exact).sum() / exact.square().sum())
