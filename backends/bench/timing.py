"""The time of each run, by CUDA events or the wall clock."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from mpconsole.backends.bench.workload import Place, Workload

_TRACED_RUNS = 3


def time_workload(workload: Workload, place: Place, runs: int, warmups: int) -> list[list[float]]:
    """Milliseconds of each run, for each of the workload's steps."""
    on_device = place.device.type == "cuda" and not workload.wall_clock
    clock = _by_events if on_device else _by_wall_clock
    times = []
    for step in _steps(workload):
        clock(step, workload, place, warmups)
        times.append(clock(step, workload, place, runs))
    return times


def write_trace(workload: Workload, place: Place, path: Path) -> None:
    """A Chrome trace of further runs, since the profiler slows the runs that it watches."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    if place.device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        for step in _steps(workload):
            _by_wall_clock(step, workload, place, _TRACED_RUNS)
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))


def _steps(workload: Workload) -> list[Callable[[], object]]:
    return [workload.run, workload.run_back] if workload.run_back else [workload.run]


def _by_wall_clock(
    step: Callable[[], object], workload: Workload, place: Place, runs: int
) -> list[float]:
    wait = torch.cuda.synchronize if place.device.type == "cuda" else torch.cpu.synchronize
    times = []
    for _ in range(runs):
        _line_up(workload, place)
        wait()
        start = time.perf_counter_ns()
        step()
        wait()
        times.append((time.perf_counter_ns() - start) / 1e6)
    return times


def _by_events(
    step: Callable[[], object], workload: Workload, place: Place, runs: int
) -> list[float]:
    """Runs queue up behind each other, so the host's launch time hides behind the device's work."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        _line_up(workload, place)
        start.record()
        step()
        end.record()
        if workload.blocking:
            end.synchronize()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _line_up(workload: Workload, place: Place) -> None:
    workload.prepare()
    if place.ranks > 1:
        dist.barrier(device_ids=[place.device.index] if place.device.type == "cuda" else None)
