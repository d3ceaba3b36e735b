"""This rank's process group, kept from one case to the next. Ranks meet through a file."""

from functools import cache

import torch
import torch.distributed as dist

from mpconsole.backends.bench.workload import Place

_joined = ""


def join(meeting_file: str, place: Place) -> None:
    global _joined
    if meeting_file == _joined:
        return
    if _joined:
        _subgroup.cache_clear()
        dist.destroy_process_group()
    dist.init_process_group(
        "nccl" if place.device.type == "cuda" else "gloo",
        store=dist.FileStore(meeting_file, place.ranks),  # type: ignore[attr-defined]
        rank=place.rank,
        world_size=place.ranks,
    )
    # NCCL connects at the first operation, which must therefore be one that all ranks share.
    dist.all_reduce(torch.zeros(1, device=place.device))
    _joined = meeting_file


def subgroup(groups: list[list[int]]) -> dist.ProcessGroup | None:
    """The one of `groups` that this rank is in, or None for all ranks. Every rank must ask."""
    return _subgroup(tuple(map(tuple, groups))) if len(groups) > 1 else None


@cache
def _subgroup(groups: tuple[tuple[int, ...], ...]) -> dist.ProcessGroup:
    mine: dist.ProcessGroup = dist.new_subgroups_by_enumeration([list(g) for g in groups])[0]
    return mine
