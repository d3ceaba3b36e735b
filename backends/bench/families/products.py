"""Several products that make one case: a layer's, and those that are spread over ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn import functional

from mpconsole.backends.bench.families.collectives import gather_into, transport
from mpconsole.backends.bench.tensors import (
    TORCH_DTYPES,
    arithmetic_dtype,
    random_tensor,
    sample,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.problems.products import Layer, ShardedMatmul

Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def build_layer(problem: Layer, place: Place) -> Workload:
    dim, rows = problem.model_dim, spread(problem.mslen)
    wide = arithmetic_dtype(problem.dtype, place.device)
    shapes = [shape for width in problem.widths for shape in ((dim, width), (width, dim))]
    tokens = random_tensor((problem.mslen, dim), problem.dtype, place.device).to(wide)
    weights = [
        random_tensor(shape, problem.dtype, place.device, seed).to(wide).div_(shape[0] ** 0.5)
        for seed, shape in enumerate(shapes, 1)
    ]

    def run() -> torch.Tensor:
        x = tokens + functional.layer_norm(tokens, (dim,)) @ weights[0] @ weights[1]
        return x + x @ weights[2] @ weights[3]

    def compare(result: torch.Tensor) -> Pairs:
        x = sample(tokens, rows)
        centred = x - x.mean(1, keepdim=True)
        normed = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
        x = x + _plain_product(_plain_product(normed, weights[0]), weights[1])
        return [
            (sample(result, rows), x + _plain_product(_plain_product(x, weights[2]), weights[3]))
        ]

    emulated = wide != TORCH_DTYPES[problem.dtype]
    name = "eager PyTorch in float32" if emulated else "eager PyTorch"
    return Workload(name, run, compare, problem.dtype, emulated)


def _plain_product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """In float64, with no float64 copy of the whole matrix."""
    return torch.cat([rows @ part.double() for part in matrix.split(256, 1)], 1)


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
            expected = _plain_product(expected, middle)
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
