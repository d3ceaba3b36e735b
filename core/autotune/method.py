"""How a run chooses its configs: a strategy, and when that stops."""

import os

import msgspec

from mpconsole.core.autotune.strategies import Exhaustive, TuningSpace, TuningStrategy
from mpconsole.core.measure.protocol import Effort

# The least share of a shape's speed that one more measurement must be expected to add.
LEAST_GAINS: dict[Effort, float] = {"quick": 0.04, "normal": 0.02, "thorough": 0.005}

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


class Method(msgspec.Struct, frozen=True):
    name: str
    effort: Effort = "normal"
    budget: float | None = None  # a share of all measurements, which takes the effort's place

    def strategy(self, space: TuningSpace) -> TuningStrategy:
        if self.name != "guided":
            return Exhaustive(space)
        # NumPy loads only now. Its matrices here are so small that more threads would only spin,
        # on cores that the compilers need. Children must not inherit the setting.
        unset = _BLAS_THREADS not in os.environ
        os.environ.setdefault(_BLAS_THREADS, "1")
        from mpconsole.core.autotune.guided import GuidedTuning

        if unset:
            del os.environ[_BLAS_THREADS]
        return GuidedTuning(space, LEAST_GAINS[self.effort], self.budget)
