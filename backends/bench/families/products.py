"""Matrix products, on one device and spread over several ranks.

On one device the right operand is held as [n, k], which cuBLAS needs for narrow formats, and which
puts both operands' scales along the last axis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from mpconsole.backends.bench.families.collectives import gather_into, transport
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
from mpconsole.core.bench.problems import Gemm, Scaling, ShardedMatmul

Scales = tuple[torch.Tensor, torch.Tensor]  # [m, 1] and [n, 1]

Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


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
    given = (torch.rand(m, 1, device=device) + 0.5, torch.rand(n, 1, device=device) + 0.5)
    total = random_tensor((m, n), "float32", device) if problem.accumulate else None
    rows, columns = spread(m), spread(n)
    before = 0 if total is None else sample(total, rows)[:, columns]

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
        expected = before + plain(left, given[0], rows) @ plain(right, given[1], columns).t()
        return [(sample(result, rows)[:, columns], saturate(expected, problem.out_dtype))]

    def draw_again() -> None:
        if problem.gap_strategy.startswith("data_gen_every_iter"):
            for operand, shape in ((left, (m, k)), (right, (n, k))):
                seed = int(torch.randint(1 << 30, ()))
                operand.copy_(random_tensor(shape, stored, device, seed))

    kernel = _device_kernel(problem, device, product) or portable_kernel(problem, device)
    return Workload(
        f"eager quantisation + {kernel.name}" if problem.quantize else kernel.name,
        lambda: product(kernel) if total is None else total.add_(product(kernel)),
        compare,
        precision=_coarsest(problem),
        emulated=kernel.emulated,
        prepare=draw_again,
        blocking=problem.gap_strategy.endswith("block_every_iter"),
    )


def portable_kernel(problem: Gemm, device: torch.device) -> GemmKernel:
    """`torch.mm`, on copies in a wider type where the device lacks the operands' own."""
    wide = arithmetic_dtype(problem.dtype, device)
    if problem.dtype in NARROW_LIMITS and problem.out_dtype == "float32":
        wide = torch.float32
    out = TORCH_DTYPES[problem.out_dtype]

    def multiply(left: torch.Tensor, right: torch.Tensor, scales: Scales | None) -> torch.Tensor:
        result = torch.mm(decode(left, wide), decode(right, wide).t())
        if scales:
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
            by_row, by_column = (scales[0], scales[1].view(1, -1)) if scales else (one, one)
            return torch._scaled_mm(left, right.t(), by_row, by_column, out_dtype=out)

        return GemmKernel("torch._scaled_mm", float8)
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


def build_sharded(problem: ShardedMatmul, place: Place) -> Workload:
    m, k, n = problem.m, problem.k, problem.n
    # Every rank draws the whole matrices, so that it can check the whole result.
    left = random_tensor((m, k), "bfloat16", place.device, seed=0)
    right = random_tensor((k, n), "bfloat16", place.device, seed=1)
    layered = problem.method == "two_layers"
    middle = random_tensor((k, k), "bfloat16", place.device, seed=2) if layered else None
    wide = arithmetic_dtype("bfloat16", place.device)

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.mm(a.to(wide), b.to(wide)).to(torch.bfloat16)

    def mine(matrix: torch.Tensor, axis: int = 0) -> torch.Tensor:
        return matrix.chunk(place.ranks, axis)[place.rank]

    def run() -> torch.Tensor:
        if middle is not None:
            return _summed(multiply(multiply(left, mine(middle, 1)), mine(right)), place)
        if problem.method == "gather":
            return multiply(_gathered(mine(left), place), right)
        directions = (1,) if problem.method == "ring" else (1, -1)
        return _ring(mine(left), right, directions, multiply, place)

    def compare(result: torch.Tensor) -> Pairs:
        rows, columns = spread(m), spread(n)
        expected = sample(left, rows)
        if middle is not None:
            expected = torch.cat([expected @ part.double() for part in middle.split(256, 1)], 1)
        return [(sample(result, rows)[:, columns], expected @ sample(right, columns, axis=1))]

    emulated = wide != torch.bfloat16
    traffic = {"gather": "all_gather", "two_layers": "all_reduce"}.get(problem.method, "ring")
    product = "torch.mm in float32" if emulated else "torch.mm"
    name = f"{product} + {transport(place)} {traffic}" if place.ranks > 1 else product
    return Workload(name, run, compare, precision="bfloat16", emulated=emulated)


def _gathered(block: torch.Tensor, place: Place) -> torch.Tensor:
    if place.ranks == 1:
        return block
    whole = block.new_empty(place.ranks * len(block), block.shape[1])
    gather_into(whole, block)
    return whole


def _summed(partial: torch.Tensor, place: Place) -> torch.Tensor:
    if place.ranks > 1:
        dist.all_reduce(partial)
    return partial


def _ring(
    block: torch.Tensor,
    right: torch.Tensor,
    directions: tuple[int, ...],
    multiply: Matmul,
    place: Place,
) -> torch.Tensor:
    """Each part of a row block is multiplied while it is on its way to the next rank."""
    rank, ranks = place.rank, place.ranks
    parts = list(block.chunk(len(directions)))
    result = block.new_empty(ranks, len(parts), len(parts[0]), right.shape[1])
    for hop in range(ranks):
        arriving = [torch.empty_like(part) for part in parts]
        messages = []
        for lane, direction in enumerate(directions if hop < ranks - 1 else ()):
            ahead, behind = (rank + direction) % ranks, (rank - direction) % ranks
            messages.append(dist.P2POp(dist.isend, parts[lane], ahead, tag=lane))
            messages.append(dist.P2POp(dist.irecv, arriving[lane], behind, tag=lane))
        pending = dist.batch_isend_irecv(messages) if messages else []
        for lane, direction in enumerate(directions):
            result[(rank - direction * hop) % ranks, lane] = multiply(parts[lane], right)
        for request in pending:
            request.wait()
        parts = arriving
    return result.flatten(0, 2)
