"""The device's own peaks, for the roofline, timed as any case is."""

from functools import cache

import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.tensors import NARROW_LIMITS
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Place
from mpconsole.core.bench.problems import Problem
from mpconsole.core.bench.problems.memory import Copy
from mpconsole.core.bench.problems.products import Gemm
from mpconsole.core.bench.protocol import Peaks
from mpconsole.core.bench.work import Work

_COPIED_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 27}  # of float32: well past the last cache
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_MS = 20


def measured_peaks(work: Work, device: torch.device) -> Peaks:
    """Each is measured once in a worker's life, when a case first needs it."""
    return Peaks(
        _bytes_per_second(device), _flops_per_second(work.dtype, device) if work.flops else 0
    )


@cache
def _bytes_per_second(device: torch.device) -> float:
    copy = Copy(_COPIED_ELEMENTS[device.type], "float32")
    return copy.work().moved / _best_ms(copy, device) * 1e3


@cache
def _flops_per_second(dtype: str, device: torch.device) -> float:
    best = 0.0
    for side in _SIDES:
        product = Gemm(side, side, side, dtype, "bfloat16" if dtype in NARROW_LIMITS else dtype)
        milliseconds = _best_ms(product, device)
        best = max(best, product.work().flops / milliseconds * 1e3)
        if milliseconds > _LONG_ENOUGH_MS:
            break
    return best


def _best_ms(problem: Problem, device: torch.device) -> float:
    place = Place(device)
    return min(time_workload(build(problem, place), place, runs=4, warmups=1)[0])
