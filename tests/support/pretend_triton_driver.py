"""Real Triton, really compiling for sm90, with a driver that launches nothing.

A program imports it first. Each timing is slower than the last, so the first config wins.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = 232_448
REGISTERS = 42

timed = []
loaded = []  # the shared memory of each kernel that was compiled and loaded


def _do_bench(launch, **_options):
    launch()
    timed.append(launch)
    return [float(len(timed))] * 3


def _load_binary(_name, _binary, shared_memory, _device):
    loaded.append(shared_memory)
    module, function, spills, most_threads = 1, 1, 0, 1024
    return module, function, REGISTERS, spills, most_threads


torch.cuda.is_available = lambda: True
torch.cuda.get_device_name = lambda *_: "Pretend H100"
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
        get_benchmarker=lambda: _do_bench,
        launcher_cls=lambda _source, _metadata: lambda *_arguments, **_keywords: None,
        utils=SimpleNamespace(
            get_device_properties=lambda _device: {"max_shared_mem": SHARED_MEMORY},
            load_binary=_load_binary,
            unload_module=lambda _module: None,
        ),
    )
)
