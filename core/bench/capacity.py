"""Whether a case fits, decided before anything is allocated."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from mpconsole.core.bench.work import Unfit, Work
from mpconsole.core.emulation.memory import host_bytes
from mpconsole.core.units import byte_size

MAX_CPU_RANKS = 8
DEFAULT_CPU_RANKS = 2  # what "all devices" means where there is no GPU

_USABLE_SHARE = 0.8  # of free host memory; the rest is for everything else that runs
_USABLE_DEVICE_SHARE = 0.95
_SCRATCH = 64e6  # chunks of random values, and the libraries' work space
_PROCESS = 300e6  # a further rank, with PyTorch loaded
_CONTAINER_USE = ("/sys/fs/cgroup/memory.stat", "/sys/fs/cgroup/memory/memory.stat")


class Capacity(msgspec.Struct, frozen=True):
    host_memory: float
    gpus: int = 0
    gpu_memory: float = 0  # free on each; 0 where that is not known

    def all_devices(self, asked: int | None) -> int:
        return asked or self.gpus or DEFAULT_CPU_RANKS

    def require(self, work: Work) -> None:
        if work.ranks > (self.gpus or MAX_CPU_RANKS):
            limit = (
                f"the run has {self.gpus} GPUs"
                if self.gpus
                else f"a CPU runs up to {MAX_CPU_RANKS}"
            )
            raise Unfit(f"needs {work.ranks} ranks on one host, and {limit}")
        on_host = work.host_memory + (work.ranks - 1) * _PROCESS
        if not self.gpus:
            on_host += work.ranks * (work.memory + _SCRATCH)
        elif self.gpu_memory:
            _require_bytes(work.memory + _SCRATCH, self.gpu_memory * _USABLE_DEVICE_SHARE, "GPU")
        _require_bytes(on_host, self.host_memory, "host")


def usable_host_memory() -> float:
    """Counts a container's limit, which the kernel enforces but does not show as free memory."""
    used = 0
    for path in map(Path, _CONTAINER_USE):
        with suppress(OSError):
            if found := re.search(r"^(?:anon|total_rss) (\d+)", path.read_text(), re.MULTILINE):
                used = int(found[1])
    return _USABLE_SHARE * max(0, min(psutil.virtual_memory().available, host_bytes() - used))


def _require_bytes(needed: float, free: float, place: str) -> None:
    if needed > free:
        raise Unfit(
            f"needs about {byte_size(needed)} of {place} memory, and {byte_size(free)} is free"
        )
