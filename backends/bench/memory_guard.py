"""Where an estimate was too low, an allocation fails before the kernel's OOM killer steps in."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


@contextmanager
def host_memory_limit(allowance: int) -> Iterator[None]:
    """Within the block this process may grow by `allowance` bytes. Only Linux enforces it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if used := getattr(psutil.Process().memory_info(), "data", 0):
        limits = [used + allowance, *(n for n in before if n != resource.RLIM_INFINITY)]
        resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(sign in str(error) for sign in signs)
