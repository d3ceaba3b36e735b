"""The device's own peaks, for the roofline, timed as any case is.

Bandwidth depends on which cache holds the data, so it is measured for each size of working set.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.tensors import NARROW_LIMITS, arithmetic_dtype, dtype_name
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Place, Workload
from mpconsole.core.bench.problems.products import Gemm
from mpconsole.core.bench.protocol import Peaks
from mpconsole.core.bench.work import Work

_SMALLEST_SET = 1 << 15  # bytes
_LARGEST_SET = {"cpu": 1 << 28, "cuda": 1 << 30}  # well past the last cache
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_MS = 20
_FILLED_SECONDS = 0.004  # by each measurement
_BEATEN = 1.1  # of a peak
_TRIES_A_CASE, _TRIES_A_PEAK = 3, 9


@dataclass
class Roofs:
    """The best rates that have been measured so far."""

    device: torch.device
    _bandwidths: dict[int, float] = field(default_factory=dict)  # by the working set's size
    _arithmetic: dict[str, float] = field(default_factory=dict)  # by dtype
    _tries: Counter[int | str] = field(default_factory=Counter)

    def above(self, work: Work, ms: float) -> Peaks:
        """The peaks for work that took `ms`.

        Interference may have lowered one that the work has beaten, so that one is measured again.
        """
        sizes = [size for size in self._sizes() if size > work.moved / 2] or self._sizes()[-1:]
        self._measure_bandwidths([size for size in sizes if size not in self._bandwidths])
        for _ in range(_TRIES_A_CASE):
            if self._needs_try(sizes[0], self._bandwidth(sizes), work.moved / ms * 1e3):
                self._measure_bandwidths(sizes[:2])
            best = self._arithmetic.get(work.dtype, 0)
            if self._needs_try(work.dtype, best, work.flops / ms * 1e3):
                self._arithmetic[work.dtype] = max(best, flops_per_second(work.dtype, self.device))
        return Peaks(self._bandwidth(sizes), self._arithmetic[work.dtype] if work.flops else 0)

    def _needs_try(self, peak: int | str, best: float, rate: float) -> bool:
        """Some work does beat a peak, as a Winograd convolution can, so tries run out."""
        if rate <= best * _BEATEN or self._tries[peak] == _TRIES_A_PEAK:
            return False
        self._tries[peak] += 1
        return True

    def _sizes(self) -> list[int]:
        doublings = (_LARGEST_SET[self.device.type] // _SMALLEST_SET).bit_length()
        return [_SMALLEST_SET << doubling for doubling in range(doublings)]

    def _bandwidth(self, sizes: list[int]) -> float:
        """A cache that holds a larger set holds this one too, where only launches slow it down."""
        return max(self._bandwidths[size] for size in sizes)

    def _measure_bandwidths(self, sizes: list[int]) -> None:
        for size in sizes:
            measured = bytes_per_second(size, self.device)
            self._bandwidths[size] = max(measured, self._bandwidths.get(size, 0))


@cache
def roofs_of(device: torch.device) -> Roofs:
    return Roofs(device)


def bytes_per_second(size: int, device: torch.device) -> float:
    """The best of a read, a copy and a sum of two, which each touch `size` bytes."""
    values = torch.ones(size // 4, device=device)
    source, target = values.chunk(2)
    left, right, total = values[: len(values) // 48 * 48].chunk(3)
    kernels: list[Callable[[], object]] = [
        values.sum,
        partial(target.copy_, source),
        partial(torch.add, left, right, out=total),
    ]
    fastest = min(_best_ms(Workload("", run, list, "float32"), device) for run in kernels)
    return size / fastest * 1e3


def flops_per_second(dtype: str, device: torch.device) -> float:
    best = 0.0
    for side in _SIDES:
        product = Gemm(side, side, side, dtype, "bfloat16" if dtype in NARROW_LIMITS else dtype)
        workload = build(product, Place(device))
        if workload.emulated:  # the casts would count, which a larger case spreads more thinly
            return flops_per_second(dtype_name(arithmetic_dtype(dtype, device)), device)
        milliseconds = _best_ms(workload, device)
        best = max(best, product.work().flops / milliseconds * 1e3)
        if milliseconds > _LONG_ENOUGH_MS:
            break
    return best


def _best_ms(workload: Workload, device: torch.device) -> float:
    return min(time_workload(workload, Place(device), 4, warmups=1, seconds=_FILLED_SECONDS)[0])
