"""The time of each run, by CUDA events or the wall clock."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from mpconsole.backends.bench.workload import Place, Workload
from mpconsole.core.bench.definitions import MAX_REPEATS
from mpconsole.core.bench.timings import Probes

_TRACED_RUNS = 3
_PROBE_RUNS, _COPY_RUNS = 8, 4
_MOST_COPIED = 128 << 20  # bytes, read and written
_LARGEST_BATCH = 256  # of runs that only fill the time
_CYCLES_A_SECOND = 3e9  # more than any GPU's clock
_LEAST_HOLD, _MOST_HOLD = 50e-6, 5e-3  # seconds


def time_workload(
    workload: Workload, place: Place, runs: int, warmups: int, seconds: float = 0
) -> list[list[float]]:
    """Milliseconds of each run, for each of the workload's steps, which each fill `seconds`."""
    on_device = place.device.type == "cuda" and not workload.wall_clock
    clock = _by_events if on_device else _by_wall_clock
    steps = []
    for step in workload.steps:
        clock(step, place, warmups)
        until = time.monotonic() + seconds
        times = clock(step, place, runs)
        while seconds and len(times) < MAX_REPEATS and _any_rank(time.monotonic() < until, place):
            times += clock(step, place, min(1 + len(times) // 8, _LARGEST_BATCH))
        steps.append(times)
    return steps


def probe_host(moved: float) -> Probes:
    """Beside a case that moves so many bytes."""
    memory = _memory_to_copy()
    cpu = Place(memory.device)

    def least_ms(work: Callable[[], object], runs: int = _PROBE_RUNS) -> float:
        return min(_by_wall_clock(Workload("", work, list, "float32"), cpu, runs))

    whole = torch.ones(1 << 16)  # two threads share this, and one takes its upper half alone
    half = whole[1 << 15 :]
    count = max(1, min(int(moved) // (2 * memory.element_size()), len(memory) // 2))
    source, target = memory[:count].fill_(1), memory[count : 2 * count]
    copies = max(1, moved / (2 * source.nbytes))
    return Probes(
        loop_ms=least_ms(lambda: sum(range(2000))),
        handover_ms=least_ms(lambda: (whole.neg_(), half.neg_())),
        copy_ms=copies * least_ms(lambda: target.copy_(source), _COPY_RUNS),
    )


@cache  # so that its pages are faulted in only once, and only those that are used
def _memory_to_copy() -> torch.Tensor:
    return torch.empty(_MOST_COPIED // 4, dtype=torch.float32)


def write_trace(workload: Workload, place: Place, path: Path) -> None:
    """A Chrome trace of further runs, since the profiler slows the runs that it watches."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    if place.device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        for step in workload.steps:
            _by_wall_clock(step, place, _TRACED_RUNS)
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))


def _by_wall_clock(step: Workload, place: Place, runs: int) -> list[float]:
    wait = torch.cuda.synchronize if place.device.type == "cuda" else torch.cpu.synchronize
    times = []
    for _ in range(runs):
        step.prepare()
        if place.ranks > 1:
            dist.barrier(device_ids=[place.device.index] if place.device.type == "cuda" else None)
        wait()
        start = time.perf_counter_ns()
        step.run()
        wait()
        times.append((time.perf_counter_ns() - start) / 1e6)
    return times


def _by_events(step: Workload, place: Place, runs: int) -> list[float]:
    """The device is held until a whole run is queued. Or else a short one would time its launch."""
    meeting = torch.zeros(1, device=place.device) if place.ranks > 1 else None

    def queue(hold: float) -> tuple[torch.cuda.Event, torch.cuda.Event, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        step.prepare()
        began = time.perf_counter()
        torch.cuda._sleep(int(hold * _CYCLES_A_SECOND))
        if meeting is not None:  # it lines the devices up; a barrier would stop the hosts
            dist.all_reduce(meeting)
        start.record()
        step.run()
        end.record()
        launching = time.perf_counter() - began
        if step.blocking:
            end.synchronize()
        return start, end, launching

    hold = min(_MOST_HOLD, _LEAST_HOLD + 2 * queue(0)[2]) if runs else 0
    events = [queue(hold) for _ in range(runs)]
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end, _ in events]


def _any_rank(wish: bool, place: Place) -> bool:
    votes = torch.tensor([float(wish)], device=place.device)
    if place.ranks > 1:
        dist.all_reduce(votes)
    return bool(votes)
