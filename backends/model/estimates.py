"""The `Prepare` request: what a run will take on this worker's device, before any download."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from mpconsole.backends.formats.products import cast_weights, multiply
from mpconsole.backends.model import hub, loading
from mpconsole.core.devices.host import idle_gpu_warning
from mpconsole.core.devices.memory import usable_host_memory
from mpconsole.core.files.home import private_folder
from mpconsole.core.measure import memory
from mpconsole.core.measure.preflight import check_space
from mpconsole.core.measure.protocol import Estimate, Prepare, Setup
from mpconsole.core.precision.inventory import Inventory

_GPU_SHARE = 0.9  # of what is free, as the allocator leaves gaps
_DEVICE_PRODUCTS = 1.1  # their time over exact ones', for SmolLM2-135M on a CPU; less if wider
_SCORING_PASSES = 3  # forward, back, and the change in outputs


def working_device() -> torch.device:
    """The first visible GPU, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def allowed_memory(setup: Setup, device: torch.device) -> int:
    """With what this process has taken already."""
    if device.type == "cuda":
        free = _GPU_SHARE * (
            torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        )
        return int(min(setup.memory or free, free))
    own = psutil.Process().memory_info()
    if setup.memory:
        return int(min(setup.memory, usable_host_memory(share=1) + own.rss - own.shared))
    return int(usable_host_memory() + own.rss - own.shared)


def estimate(request: Prepare) -> Estimate:
    setup, rounds, device = request.setup, request.rounds, working_device()
    folder = hub.fetch_description(setup)
    inventory = loading.emulable_inventory(setup, folder, loading.load_config(setup, folder))
    budget = memory.budget(inventory, setup, allowed_memory(setup, device), rounds=rounds)
    download = sum(hub.missing_weights(setup.model, folder).values())
    scratch = memory.scratch_bytes(inventory, setup, budget, request.effort if rounds else None)
    cache = private_folder("cache")
    if download:  # or else what an earlier run has left may be counted twice
        check_space(cache, scratch + download * _share_a_disk(cache, folder), "emulating")
    on_gpu = device.type == "cuda"
    idle = None if on_gpu else idle_gpu_warning(os.environ, torch.__version__)
    return Estimate(
        torch.cuda.get_device_name(device) if on_gpu else "the CPU",
        budget.resident,
        memory.peak_memory(inventory, setup, budget, rounds=rounds),
        download,
        scratch,
        *_seconds(inventory, setup, budget, device),
        warnings=(idle,) if idle else (),
    )


def _seconds(
    inventory: Inventory, setup: Setup, budget: memory.Budget, device: torch.device
) -> tuple[float, float]:
    """Of a trial and of scoring, from a product and a cast timed here. The disk is left out."""
    side = 4096 if device.type == "cuda" else 512
    stored = torch.randn(side, side, dtype=torch.bfloat16)
    values = stored.to(device, torch.float32)
    product = _timed(lambda: multiply(values, values), device) / side**3
    cast = (
        _timed(lambda: cast_weights(stored.to(device).float(), "bfp8", "output"), device) / side**2
    )
    window = memory.active_elements(inventory) * memory.window_tokens(inventory, setup) * product
    trial = setup.windows * window * (_DEVICE_PRODUCTS if setup.products == "device" else 1)
    casting = inventory.elements * cast
    passes = _SCORING_PASSES + (not budget.resident)
    return trial + casting, passes * setup.score_windows * window + 2 * casting


def _timed(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _share_a_disk(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev
