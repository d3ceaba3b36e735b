"""bfloat16 values to narrow codes and float32 scales, along the last axis."""

import math

import torch

from mpconsole.backends.bench.tensors import NARROW_LIMITS, encode, random_tensor, sample, spread
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.families.memory import Quantization
from mpconsole.core.bench.families.products import Scaling

_SMALLEST_RANGE = 1e-30  # so that a block of zeros is not divided by zero


def quantize(
    values: torch.Tensor, dtype: str, scaling: Scaling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes shaped like the matrix `values`, and a scale for each block of each row."""
    width = values.shape[1]
    block = scaling.block or width
    if ragged := -width % block:
        values = torch.nn.functional.pad(values, (0, ragged))
    blocks = values.unflatten(1, (-1, block))
    if scaling.limit:
        ranges = torch.full(blocks.shape[:2], scaling.limit, device=values.device)
    else:
        ranges = blocks.abs().amax(2).float().clamp(min=_SMALLEST_RANGE)
    scales = _scales(ranges, dtype, scaling)
    scaled = (blocks / scales.unsqueeze(2)).flatten(1)[:, :width]
    return encode(scaled.contiguous(), dtype), scales


def _scales(ranges: torch.Tensor, dtype: str, scaling: Scaling) -> torch.Tensor:
    if not scaling.power_of_two:
        return ranges / NARROW_LIMITS[dtype]
    # The microscaling rule: line up the range's exponent with the format's largest.
    return torch.exp2(ranges.log2().floor() - math.floor(math.log2(NARROW_LIMITS[dtype])))


def plain_scales(rows: torch.Tensor, dtype: str, scaling: Scaling) -> torch.Tensor:
    """The reference: each value's scale, one block at a time."""
    scales = torch.empty_like(rows, dtype=torch.float32)
    block = scaling.block or rows.shape[1]
    for start in range(0, rows.shape[1], block):
        largest = rows[:, start : start + block].abs().amax(1, keepdim=True).float()
        if scaling.limit:
            largest.fill_(scaling.limit)
        if scaling.power_of_two:
            scale = 2.0 ** (largest.frexp().exponent - math.frexp(NARROW_LIMITS[dtype])[1])
        else:
            scale = largest.clamp(min=_SMALLEST_RANGE) / NARROW_LIMITS[dtype]
        scales[:, start : start + block] = scale
    return scales


def build(problem: Quantization, place: Place) -> Workload:
    dtype, scaling = problem.quant_dtype, problem.scaling
    values = random_tensor((problem.m, problem.n), "bfloat16", place.device)
    source = values.t() if problem.transpose else values

    def compare(result: tuple[torch.Tensor, torch.Tensor]) -> Pairs:
        codes, scales = result
        rows = spread(len(source))
        originals = sample(source, rows)
        expected = plain_scales(originals, dtype, scaling)
        ratios = sample(scales, rows) / expected[:, :1]
        return [(sample(codes, rows), originals / expected), (ratios, torch.ones_like(ratios))]

    packed_by_hand = dtype == "float4"
    return Workload(
        "eager PyTorch, E2M1 codes by table" if packed_by_hand else "eager PyTorch",
        lambda: quantize(source.contiguous(), dtype, scaling),
        compare,
        precision=dtype,
        emulated=packed_by_hand,
    )
