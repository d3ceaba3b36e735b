"""One rank of a built-in benchmark: build the case, check it, time it, and trace it."""

import gc
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import msgspec
import psutil
import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.families.collectives import join_group
from mpconsole.backends.bench.timing import measured_peaks, time_workload, write_trace
from mpconsole.backends.bench.workload import Place
from mpconsole.backends.serving import serve
from mpconsole.core.bench.problems import Work
from mpconsole.core.bench.protocol import CountGpus, Peaks, RankRequest, Skipped, Timed

_ALL_THREADS = torch.get_num_threads()


def handle(message: object) -> object:
    order: RankRequest | CountGpus = msgspec.convert(message, RankRequest | CountGpus)
    return msgspec.to_builtins(_survey() if isinstance(order, CountGpus) else _carry_out(order))


def _survey() -> tuple[int, int]:
    if not torch.cuda.is_available():
        return 0, 0
    return torch.cuda.device_count(), torch.cuda.mem_get_info(0)[0]


def _carry_out(order: RankRequest) -> Timed | Skipped:
    work = order.problem.work()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", order.rank) if on_gpu else torch.device("cpu")
    place = Place(device, order.rank, work.ranks)
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(max(1, _ALL_THREADS // order.neighbours))
    if work.ranks > 1:
        join_group(order.meeting_file, place)
    try:
        # CUDA's own mappings would count against the limit.
        with nullcontext() if on_gpu else host_memory_limit(order.allowance):
            timed = measure(order, place)
            _free_memory()
            return msgspec.structs.replace(timed, peaks=_peaks(work, device))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(error)
        return Skipped("ran out of memory, though its estimate fitted")
    finally:
        _free_memory()


def measure(order: RankRequest, place: Place) -> Timed:
    torch.manual_seed(0)
    workload = build(order.problem, place)
    error = workload.check()
    name = workload.implementation + " (emulated)" * workload.emulated
    print(f"rank {place.rank} on {place.device}: {name}, {error:.1e} off the reference")
    times = time_workload(workload, place, order.runs, order.warmups)
    if order.trace:
        write_trace(workload, place, Path(f"{order.trace}.rank{place.rank}.pt.trace.json"))
    return Timed(
        times_ms=times,
        implementation=workload.implementation,
        emulated=workload.emulated,
        device=_device_name(place.device),
        ranks=place.ranks,
        error=error,
    )


def _peaks(work: Work, device: torch.device) -> Peaks | None:
    """Only for work that one device's own arithmetic and memory bound."""
    if work.ranks > 1 or work.host_memory or not work.moved:
        return None
    try:
        return measured_peaks(work, device)
    except RuntimeError as error:  # the case's own result still stands
        print(f"no roofline, as the device's peaks could not be measured: {error}")
        return None


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@cache
def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return f"cpu ({found[1].strip()})"
    return f"cpu ({platform.machine()})"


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


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, as it does for products
    gc.freeze()  # PyTorch's own objects would make each collection slow
    serve(handle)
