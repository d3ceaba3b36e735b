"""A matrix product on one device, by the best kernel that the device has for its types.

The right operand is indexed as [n, k], which puts both operands' scales along the last axis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch
from torch.nn import functional

from mpconsole.backends.bench.families.memory import plain_scales, quantize
from mpconsole.backends.bench.tensors import (
    NARROW_LIMITS,
    TORCH_DTYPES,
    arithmetic_dtype,
    decode,
    dtype_name,
    encode,
    random_tensor,
    sample,
    saturate,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.problems.memory import Scaling
from mpconsole.core.bench.problems.products import Gemm

Scales = tuple[torch.Tensor, torch.Tensor]  # [m, blocks] and [n, blocks]; a row may be one block


@dataclass(frozen=True)
class GemmKernel:
    name: str
    multiply: Callable[[torch.Tensor, torch.Tensor, Scales | None], torch.Tensor]
    emulated: bool = False


def build_gemm(problem: Gemm, place: Place) -> Workload:
    m, k, n, device = problem.m // problem.devices, problem.k, problem.n, place.device
    stored = "bfloat16" if problem.quantize else problem.dtype
    left = random_tensor((m, k), stored, device, seed=2 + place.rank)
    right = random_tensor((n, k), stored, device, seed=1)
    left = left.t().contiguous().t() if problem.stored_as[0] == "km" else left
    right = right.t().contiguous().t() if problem.stored_as[1] == "kn" else right
    given = (torch.rand(m, 1, device=device) + 0.5, torch.rand(n, 1, device=device) + 0.5)
    total = random_tensor((m, n), "float32", device) if problem.accumulate else None
    rows, columns = spread(m), spread(n)
    before = 0 if total is None else sample(total, rows)[:, columns]
    third = random_tensor((m, n) if problem.beta else (1, 1), problem.out_dtype, device, seed=3)

    def product(kernel: GemmKernel) -> torch.Tensor:
        if problem.quantize is None:
            return kernel.multiply(left, right, given if problem.scaled else None)
        left_codes, left_scales = quantize(left, problem.dtype, problem.quantize)
        right_codes, right_scales = quantize(right, problem.dtype, problem.quantize)
        scales = (left_scales, right_scales) if problem.scaled else None
        return kernel.multiply(left_codes, right_codes, scales)

    def plain(operand: torch.Tensor, scales: torch.Tensor, positions: list[int]) -> torch.Tensor:
        values, factors = sample(operand, positions), sample(scales, positions)
        if problem.quantize:
            values, factors = _plain_codes(values, problem.dtype, problem.quantize)
        return values * factors if problem.scaled else values

    def compare(result: torch.Tensor) -> Pairs:
        plain_product = plain(left, given[0], rows) @ plain(right, given[1], columns).t()
        expected = before + problem.alpha * plain_product
        if problem.beta:
            factors = (
                sample(given[0], rows) * sample(given[1], columns).t() if problem.scaled else 1
            )
            expected += problem.beta * sample(third, rows)[:, columns] * factors
        return [(sample(result, rows)[:, columns], saturate(expected, problem.out_dtype))]

    def draw_again() -> None:
        if problem.gap_strategy.startswith("data_gen_every_iter"):
            for operand, shape in ((left, (m, k)), (right, (n, k))):
                seed = int(torch.randint(1 << 30, ()))
                operand.copy_(random_tensor(shape, stored, device, seed))

    kernel = _kernel(problem, device, product, third)
    return Workload(
        f"eager quantisation + {kernel.name}" if problem.quantize else kernel.name,
        lambda: product(kernel) if total is None else total.add_(product(kernel)),
        compare,
        precision=_coarsest(problem),
        emulated=kernel.emulated,
        prepare=draw_again,
        blocking=problem.gap_strategy.endswith("block_every_iter"),
    )


def _kernel(
    problem: Gemm,
    device: torch.device,
    attempt: Callable[[GemmKernel], object],
    third: torch.Tensor,
) -> GemmKernel:
    alpha, beta = problem.alpha, problem.beta
    if (alpha, beta) == (1, 0):
        return _device_kernel(problem, device, attempt) or portable_kernel(problem, device)
    one_type = arithmetic_dtype(problem.dtype, device) == TORCH_DTYPES[problem.dtype] == third.dtype
    if one_type and not problem.scaled:
        return GemmKernel(
            "torch.addmm", lambda a, b, _: third.addmm(a, b.t(), beta=beta, alpha=alpha)
        )
    bare = msgspec.structs.replace(problem, alpha=1, beta=0, out_dtype="float32")
    inner = _kernel(bare, device, attempt, third)

    def multiply(left: torch.Tensor, right: torch.Tensor, scales: Scales | None) -> torch.Tensor:
        result = inner.multiply(left, right, None).mul_(alpha)
        if beta:
            result.add_(decode(third, torch.float32), alpha=beta)
        if scales:
            result.mul_(scales[0]).mul_(scales[1].t())
        return encode(result, problem.out_dtype)

    return GemmKernel(f"{inner.name} + eager epilogue", multiply, inner.emulated)


def portable_kernel(problem: Gemm, device: torch.device) -> GemmKernel:
    """`torch.mm`, on copies in a wider type where the device lacks the operands' own."""
    wide = arithmetic_dtype(problem.dtype, device)
    if problem.dtype in NARROW_LIMITS and problem.out_dtype == "float32":
        wide = torch.float32
    out, block = TORCH_DTYPES[problem.out_dtype], problem.block

    def multiply(left: torch.Tensor, right: torch.Tensor, scales: Scales | None) -> torch.Tensor:
        left, right = decode(left, wide), decode(right, wide)
        if scales and block:  # they differ along k, so they cannot wait for the sum
            for operand, own in zip((left, right), scales, strict=True):
                operand *= own.to(wide).repeat_interleave(block, 1)[:, : problem.k]
        result = torch.mm(left, right.t())
        if scales and not block:
            result = (result * scales[0]).mul_(scales[1].t())
        return result if result.dtype == out else encode(result, problem.out_dtype)

    if wide == TORCH_DTYPES[problem.dtype] == out and not problem.scaled:
        # Even casts that do nothing take microseconds, which show in a small product.
        return GemmKernel("torch.mm", lambda left, right, _: torch.mm(left, right.t()))
    if wide == TORCH_DTYPES[problem.dtype]:
        return GemmKernel("torch.mm", multiply)
    return GemmKernel(f"torch.mm in {dtype_name(wide)}", multiply, emulated=True)


def tensor_core_kernel(problem: Gemm, device: torch.device) -> GemmKernel | None:
    """The CUDA-only call for these types, if there is one. The card may still refuse it."""
    out = TORCH_DTYPES[problem.out_dtype]
    if problem.dtype in ("bfloat16", "float16") and out == torch.float32:
        return GemmKernel(
            "torch.mm", lambda left, right, _: torch.mm(left, right.t(), out_dtype=out)
        )
    if problem.dtype == "float8":
        one = torch.ones((), device=device)

        def float8(left: torch.Tensor, right: torch.Tensor, scales: Scales | None) -> torch.Tensor:
            of_left, of_right = _laid_out(scales, problem.block) if scales else (one, one)
            return torch._scaled_mm(left, right.t(), of_left, of_right, out_dtype=out)

        scaling = f"1x{problem.block} blocks" if problem.block else "rows" if problem.scaled else ""
        name = f"torch._scaled_mm in {dtype_name(TORCH_DTYPES['float8'])}"
        return GemmKernel(f"{name}, scaled by {scaling}" if scaling else name, float8)
    if problem.dtype == "float4":
        # NVFP4 has an E4M3 scale for 16 values, in tiles of 128 by 4. Ones need no swizzling.
        tiles = [
            torch.ones(math.ceil(size / 128) * math.ceil(problem.k / 64) * 512, device=device)
            for size in (problem.m // problem.devices, problem.n)
        ]
        ones = [tile.to(torch.float8_e4m3fn) for tile in tiles]

        def float4(left: torch.Tensor, right: torch.Tensor, _: Scales | None) -> torch.Tensor:
            left, right = left.view(torch.float4_e2m1fn_x2), right.view(torch.float4_e2m1fn_x2)
            return torch._scaled_mm(left, right.t(), ones[0], ones[1], out_dtype=out)

        return GemmKernel("torch._scaled_mm", float4)
    return None


def _laid_out(scales: Scales, block: int) -> Scales:
    """`_scaled_mm` tells the kind of scaling from its scales' types, shapes and strides."""
    if block == 32:
        return mx_scales(scales[0]), mx_scales(scales[1])
    if block:
        return scales[0].t().contiguous().t(), scales[1].t().contiguous()
    return scales[0], scales[1].view(1, -1)


def mx_scales(scales: torch.Tensor) -> torch.Tensor:
    """E8M0, in tiles of 128 rows by 4 blocks. NVIDIA interleaves a tile's four bands of rows."""
    exponents = (scales.log2().round() + 127).clamp(0, 254).to(torch.uint8)
    padded = functional.pad(exponents, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    if not torch.version.hip:
        padded = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return padded.flatten().view(torch.float8_e8m0fnu)


def _device_kernel(
    problem: Gemm, device: torch.device, attempt: Callable[[GemmKernel], object]
) -> GemmKernel | None:
    """What a card takes depends on its generation, the shape and PyTorch's version: so try it.

    The CPU has `_scaled_mm` too, but in software, which would pass for the real format.
    """
    if device.type != "cuda" or not (kernel := tensor_core_kernel(problem, device)):
        return None
    try:
        attempt(kernel)
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        print(f"{kernel.name} does not take this case, so a fallback runs: {error}")
        return None
    return kernel


def _plain_codes(
    values: torch.Tensor, dtype: str, scaling: Scaling
) -> tuple[torch.Tensor, torch.Tensor]:
    scales = plain_scales(values, dtype, scaling)
    return decode(encode(values.float() / scales, dtype), torch.float64), scales.double()


def _coarsest(problem: Gemm) -> str:
    """Tensor cores sum narrow formats to fewer bits than float32 has."""
    summed = "bfloat16" if problem.dtype in NARROW_LIMITS else problem.dtype
    order = ("float4", "float8", "bfloat16", "float16", "float32", "int32")
    return min(summed, problem.out_dtype, key=order.index)
