"""bfloat16 products whose operands start spread over the ranks. Every rank ends with the result."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from mpconsole.backends.bench.families.collectives import gather_into, transport
from mpconsole.backends.bench.tensors import arithmetic_dtype, random_tensor, sample, spread
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.families.products import ShardedMatmul

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def build(problem: ShardedMatmul, place: Place) -> Workload:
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
    multiply: Multiply,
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
