"""One rank of a built-in benchmark: build the case, check it, time it, and trace it."""

import gc
import platform
import re
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import msgspec
import torch

from mpconsole.backends.bench import world
from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.memory_guard import host_memory_limit, is_out_of_memory
from mpconsole.backends.bench.orders import Order, Survey
from mpconsole.backends.bench.peaks import measured_peaks
from mpconsole.backends.bench.timing import time_workload, write_trace
from mpconsole.backends.bench.workload import Place
from mpconsole.backends.serving import serve
from mpconsole.core.bench.protocol import Peaks, Skipped, Timed
from mpconsole.core.bench.work import Work

_ALL_THREADS = torch.get_num_threads()


def handle(message: object) -> object:
    order: Order | Survey = msgspec.convert(message, Order | Survey)
    return msgspec.to_builtins(_survey() if isinstance(order, Survey) else _carry_out(order))


def _survey() -> tuple[int, int]:
    if not torch.cuda.is_available():
        return 0, 0
    return torch.cuda.device_count(), torch.cuda.mem_get_info(0)[0]


def _carry_out(order: Order) -> Timed | Skipped:
    work = order.problem.work()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", order.rank) if on_gpu else torch.device("cpu")
    place = Place(device, order.rank, work.ranks)
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(max(1, _ALL_THREADS // order.neighbours))
    if work.ranks > 1:
        world.join(order.meeting_file, place)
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


def measure(order: Order, place: Place) -> Timed:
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


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, as it does for products
    gc.freeze()  # PyTorch's own objects would make each collection slow
    serve(handle)
