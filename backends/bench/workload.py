"""What a family builds for one rank: something to time, and the means to check it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Pairs = list[tuple[torch.Tensor, torch.Tensor]]

# The largest error allowed, as a share of the largest expected value: a little over what
# rounding the result to that dtype can cost.
_TOLERANCES = {
    "int32": 1e-6,
    "float32": 1e-3,
    "float16": 5e-3,
    "bfloat16": 2e-2,
    "float8": 0.07,
    "float4": 0.27,
}


class WrongResult(ArithmeticError):
    pass


@dataclass(frozen=True)
class Place:
    device: torch.device
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Workload:
    implementation: str
    run: Callable[[], Any]
    # From what `run` returned, samples of it, each beside what the plain formula gives.
    compare: Callable[[Any], Pairs]
    precision: str  # the dtype that bounds the result's accuracy
    emulated: bool = False
    prepare: Callable[[], object] = lambda: None  # before each run, untimed
    further: tuple["Workload", ...] = ()  # steps with timings of their own
    blocking: bool = False  # wait for the device after each run
    wall_clock: bool = False

    @property
    def steps(self) -> tuple["Workload", ...]:
        return (self, *self.further)

    def check(self) -> float:
        """Run each step once. Return the error, or raise if it is more than rounding explains."""
        return max(step._checked() for step in self.steps)

    def _checked(self) -> float:
        self.prepare()
        errors = [_error(actual, expected) for actual, expected in self.compare(self.run())]
        allowed = _TOLERANCES[self.precision]
        for error in errors:
            if not error <= allowed:  # NaN fails too
                raise WrongResult(
                    f"{self.implementation} is off the reference by {error:.3g} "
                    f"of its largest value; {self.precision} allows {allowed:g}"
                )
        return max(errors, default=0.0)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        raise WrongResult(f"the result has shape {actual.shape}, not {expected.shape}")
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(sign in str(error) for sign in signs)
