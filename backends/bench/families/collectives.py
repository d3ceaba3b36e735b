"""torch.distributed operations. Rank r's input is drawn from seed r, so any rank can check any."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from mpconsole.backends.bench.tensors import (
    NARROW_LIMITS,
    as_bytes,
    decode,
    encode,
    random_tensor,
    sample,
    saturate,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.problems.collectives import Collective, PairTransfers, SendRecv

# Newer PyTorch renames these two, and warns about the old names.
gather_into: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter_into: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_REDUCTIONS: dict[str, tuple[Any, Callable[..., torch.Tensor]]] = {
    "sum": (dist.ReduceOp.SUM, torch.sum),
    "mean": (dist.ReduceOp.AVG, torch.mean),
    "max": (dist.ReduceOp.MAX, torch.amax),
    "min": (dist.ReduceOp.MIN, torch.amin),
}

_joined = ""


def transport(place: Place) -> str:
    return "NCCL" if place.device.type == "cuda" else "Gloo"


def build_collective(problem: Collective, place: Place) -> Workload:
    operation, dtype = problem.operation, problem.dtype
    members = next(ranks for ranks in problem.groups() if place.rank in ranks)
    group = subgroup(problem.groups())
    size, me = len(members), members.index(place.rank)
    sums = operation in ("all_reduce", "reduce_scatter")
    widened = sums and dtype in NARROW_LIMITS
    reduction, plain_reduction = _REDUCTIONS[problem.reduce_op]
    divides = problem.reduce_op == "mean" and place.device.type != "cuda"  # only NCCL has a mean

    def drawn(rank: int) -> torch.Tensor:
        return random_tensor(problem.shape, dtype, place.device, seed=rank).flatten()

    source = drawn(place.rank)
    sent = decode(source, torch.bfloat16) if widened else as_bytes(source)
    lengths = {"all_gather": len(sent) * size, "reduce_scatter": len(sent) // size}
    received = sent.new_empty(lengths.get(operation, len(sent)))

    def run() -> torch.Tensor:
        if operation == "all_gather":
            gather_into(received, sent, group=group)
        elif divides:
            dist.all_reduce(received, group=group)
            received.div_(size)
        elif operation == "all_reduce":
            dist.all_reduce(received, reduction, group=group)
        elif operation == "reduce_scatter":
            _scatter_into(received, sent, group=group)
        elif operation == "all_to_all":
            dist.all_to_all_single(received, sent, group=group)
        else:
            _exchange(sent, members[(me + 1) % size], received, members[me - 1])
        return received

    def compare(result: torch.Tensor) -> Pairs:
        splits = operation in ("reduce_scatter", "all_to_all")
        length = len(source) // size if splits else len(source)
        positions = spread(length)
        senders = [members[me - 1]] if operation == "permute" else members
        parts = [sample(drawn(r).view(-1, length)[me if splits else 0], positions) for r in senders]
        expected = torch.stack(parts)
        if sums:
            expected = saturate(plain_reduction(expected, 0, keepdim=True), dtype)
        codes = encode(result, dtype) if widened else result.view(source.dtype)
        return [(sample(codes.view(-1, length), positions, axis=1), expected)]

    name = f"{transport(place)} {'isend + irecv' if operation == 'permute' else operation}"
    return Workload(
        f"{name} in bfloat16" if widened else name,
        run,
        compare,
        precision=dtype if sums else "int32",  # moving bytes changes none
        emulated=widened,
        prepare=lambda: received.copy_(sent) if operation == "all_reduce" else None,
        further=tuple(build_collective(part, place) for part in problem.further),
    )


def _exchange(sent: torch.Tensor, target: int, received: torch.Tensor, source: int) -> None:
    messages = [dist.P2POp(dist.isend, sent, target), dist.P2POp(dist.irecv, received, source)]
    for request in dist.batch_isend_irecv(messages):
        request.wait()


def build_pair_transfers(problem: PairTransfers, place: Place) -> Workload:
    def drawn(rank: int) -> torch.Tensor:
        return random_tensor((problem.num_elements,), problem.dtype, place.device, seed=rank)

    sent = drawn(place.rank)
    received, positions = torch.empty_like(sent), spread(len(sent))

    def step(source: int, target: int) -> Workload:
        ways = [(source, target), (target, source)][: 1 + problem.both_ways]
        senders = [a for a, b in ways if b == place.rank]
        messages = [dist.P2POp(dist.isend, as_bytes(sent), b) for a, b in ways if a == place.rank]
        messages += [dist.P2POp(dist.irecv, as_bytes(received), a) for a in senders]

        def run() -> None:
            for request in dist.batch_isend_irecv(messages) if messages else ():
                request.wait()

        def compare(_: None) -> Pairs:
            pairs = [(sample(received, positions), sample(drawn(a), positions)) for a in senders]
            as_bytes(received).zero_()  # or the next pair could pass on what this one sent
            return pairs

        return Workload(f"{transport(place)} isend + irecv", run, compare, precision="int32")

    first, *further = (step(*pair) for pair in problem.pairs)
    return replace(first, further=tuple(further))


def build_send_recv(problem: SendRecv, place: Place) -> Workload:
    def drawn(rank: int) -> torch.Tensor:
        return random_tensor((problem.num_elements,), problem.dtype, place.device, seed=rank)

    positions: list[int] = []
    expected = message = torch.empty(0)
    if place.rank in (problem.source_id, problem.target_id):
        message = drawn(problem.source_id)
        positions = spread(len(message))
        expected = sample(message, positions)
    wire = as_bytes(message)
    if place.rank == problem.target_id:
        wire.zero_()

    def run() -> None:
        if place.rank == problem.source_id:
            dist.send(wire, problem.target_id)
        elif place.rank == problem.target_id:
            dist.recv(wire, problem.source_id)

    def compare(_: None) -> Pairs:
        return [(sample(message, positions), expected)] if positions else []

    return Workload(f"{transport(place)} send + recv", run, compare, precision="int32")


def join_group(meeting_file: str, place: Place) -> None:
    global _joined
    if meeting_file == _joined:
        return
    dist.init_process_group(
        "nccl" if place.device.type == "cuda" else "gloo",
        store=dist.FileStore(meeting_file, place.ranks),  # type: ignore[attr-defined]
        rank=place.rank,
        world_size=place.ranks,
    )
    # NCCL connects at the first operation, which must therefore be one that all ranks share.
    dist.all_reduce(torch.zeros(1, device=place.device))
    _joined = meeting_file


def leave_group() -> None:
    global _joined
    _subgroup.cache_clear()
    dist.destroy_process_group()
    _joined = ""


def subgroup(groups: list[list[int]]) -> dist.ProcessGroup | None:
    """The one of `groups` that this rank is in, or None for all ranks. Every rank must ask."""
    return _subgroup(tuple(map(tuple, groups))) if len(groups) > 1 else None


@cache
def _subgroup(groups: tuple[tuple[int, ...], ...]) -> dist.ProcessGroup:
    mine: dist.ProcessGroup = dist.new_subgroups_by_enumeration([list(g) for g in groups])[0]
    return mine
