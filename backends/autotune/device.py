"""Where kernels run and how they are timed: a GPU, or else Triton's interpreter."""

import os
import time
from collections.abc import Callable
from importlib import import_module

import torch

from mpconsole.backends.injected import autotuner, card
from mpconsole.backends.injected.digests import digest_of
from mpconsole.core.autotune.plan import Origin
from mpconsole.core.autotune.protocol import INTERPRET, Architecture, interprets


class Interpreter:
    name = "cpu"

    def __init__(self) -> None:
        os.environ[INTERPRET] = "1"  # Triton reads this as it is imported
        import triton

        self.origin = Origin("interpreted", "cpu", triton.__version__)
        self.architecture: Architecture | None = None
        autotuner.mend_interpreter(import_module(autotuner.INTERPRETER))
        # Before Triton 3.4, `triton.autotune` asks for a GPU's timer as it decorates.
        autotuner.install(import_module(autotuner.MODULE), lambda _launch: None, lambda _kernel: [])

    def wait(self) -> None:
        """Launches here are not asynchronous."""

    def time_ms(self, launch: Callable[[], object]) -> float:
        started = time.perf_counter()
        launch()
        return (time.perf_counter() - started) * 1000


class Gpu:
    name = "cuda"  # PyTorch's name for AMD's cards too

    def __init__(self) -> None:
        import triton

        driver = triton.runtime.driver.active
        index, target = driver.get_current_device(), driver.get_current_target()
        limit = driver.utils.get_device_properties(index)["max_shared_mem"]
        self.origin = Origin("measured", torch.cuda.get_device_name(index), triton.__version__)
        self.architecture = Architecture(target.backend, target.arch, target.warp_size, limit)

    def wait(self) -> None:
        """Raises for as long as the process lives, once a kernel has faulted."""
        torch.cuda.synchronize()

    def time_ms(self, launch: Callable[[], object]) -> float:
        """As Triton's autotuner does it: the median, with L2 cleared before each launch."""
        from triton.testing import do_bench

        median, _, _ = do_bench(launch, quantiles=(0.5, 0.2, 0.8))
        return float(median)


def setup() -> str:
    """What sets every time, beside the card's model and Triton's version."""
    variables = import_module("triton._C.libtriton").get_cache_invalidating_env_vars()
    options = digest_of(sorted(variables.items()))
    return f"{card.driver_and_power()}; torch {torch.__version__}; Triton's options {options}"


def open_device() -> Gpu | Interpreter:
    """Call this before anything imports Triton."""
    return Gpu() if torch.cuda.is_available() and not interprets(os.environ) else Interpreter()
