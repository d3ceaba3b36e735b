"""One rank of a built-in benchmark: build the case, check it, time it, and trace it."""

import gc
import platform
import re
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from statistics import median

import msgspec
import psutil
import torch

from mpconsole.backends.bench.cores import on_cores, seconds_waited
from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.families.collectives import join_group, leave_group
from mpconsole.backends.bench.peaks import roofs_of
from mpconsole.backends.bench.tensors import use_float8_of
from mpconsole.backends.bench.timing import probe_host, time_workload, write_trace
from mpconsole.backends.bench.workload import Place, is_out_of_memory
from mpconsole.backends.formats.products import without_tf32
from mpconsole.backends.serving import serve_typed
from mpconsole.core.bench.protocol import CountGpus, LeaveGroup, Peaks, RankRequest, Skipped, Timed
from mpconsole.core.bench.timings import Probes
from mpconsole.core.bench.work import Work

_ALL_THREADS = torch.get_num_threads()


@without_tf32()
def handle(request: RankRequest | CountGpus | LeaveGroup) -> object:
    match request:
        case CountGpus():
            return _count_gpus()
        case LeaveGroup():
            leave_group()
            return None
    with on_cores(request.cores):
        return _run(request)


def _count_gpus() -> tuple[int, int]:
    if not torch.cuda.is_available():
        return 0, 0
    return torch.cuda.device_count(), torch.cuda.mem_get_info(0)[0]


def _run(request: RankRequest) -> Timed | Skipped:
    work = request.problem.work()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", work.device + request.rank) if on_gpu else torch.device("cpu")
    place = Place(device, request.rank, work.ranks)
    if on_gpu:
        torch.cuda.set_device(device)
        use_float8_of(getattr(torch.cuda.get_device_properties(device), "gcnArchName", ""))
    else:
        torch.set_num_threads(max(1, _ALL_THREADS // request.neighbours))
    if work.ranks > 1:
        join_group(request.meeting_file, place)
    try:
        # CUDA's own mappings would count against the limit.
        with nullcontext() if on_gpu else host_memory_limit(request.allowance):
            timed = measure(request, place)
            if request.further_round:
                return timed
            _free_memory()
            return msgspec.structs.replace(timed, peaks=_peaks(work, timed, device))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(error)
        return Skipped("ran out of memory, though its estimate fitted")
    finally:
        _free_memory()


def measure(request: RankRequest, place: Place) -> Timed:
    torch.manual_seed(0)
    workload = build(request.problem, place)
    error = 0.0
    if not request.further_round:
        error = workload.check()
        name = workload.implementation + " (emulated)" * workload.emulated
        print(f"rank {place.rank} on {place.device}: {name}, {error:.1e} off the reference")
    on_cpu = place.device.type == "cpu"
    moved = request.problem.work().moved
    probes = probe_host(moved) if on_cpu and request.further_round else None
    began, waited_before = time.monotonic(), seconds_waited(place.ranks)
    times = time_workload(workload, place, request.runs, request.warmups, request.seconds)
    waited = (seconds_waited(place.ranks) - waited_before) / (time.monotonic() - began)
    if request.trace:
        write_trace(workload, place, Path(f"{request.trace}.rank{place.rank}.pt.trace.json"))
    return Timed(
        times_ms=times,
        waited=max(0.0, waited) if on_cpu else 0,  # a card does not wait with its host
        probes=probes and Probes.combined([probes, probe_host(moved)], min),
        implementation=workload.implementation,
        emulated=workload.emulated,
        device=_device_name(place.device),
        error=error,
    )


def _peaks(work: Work, timed: Timed, device: torch.device) -> Peaks | None:
    """Only for work that one device's own arithmetic and memory bound."""
    if work.ranks > 1 or work.host_memory or not work.moved:
        return None
    try:
        return roofs_of(device).above(work, median(timed.times_ms[0]))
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


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    gc.freeze()  # PyTorch's own objects would make each collection slow
    serve_typed(handle, RankRequest | CountGpus | LeaveGroup)
