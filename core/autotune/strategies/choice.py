"""The strategy that a spec asks for."""

import os

from mpconsole.core.autotune.strategies.exhaustive import Exhaustive
from mpconsole.core.autotune.strategies.strategy import Space, Strategy

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def make_strategy(name: str | None, space: Space, share: float | None = None) -> Strategy:
    if name == "exhaustive":
        return Exhaustive(space)
    # NumPy loads only now. Its matrices here are so small that more threads would only spin, on
    # cores that the compilers need. Children must not inherit the setting.
    unset = _BLAS_THREADS not in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    from mpconsole.core.autotune.strategies.guided import Guided

    if unset:
        del os.environ[_BLAS_THREADS]
    return Guided(space, share)
