"""The `Prepare` request: what a run will take on this worker's device, before any download."""

import os
from pathlib import Path

import psutil
import torch

from mpconsole.backends.model import hub, loading
from mpconsole.backends.model.costs import Costs
from mpconsole.core.devices.host import idle_gpu_warning
from mpconsole.core.devices.memory import usable_host_memory
from mpconsole.core.files.home import private_folder
from mpconsole.core.measure import memory
from mpconsole.core.measure.preflight import check_space
from mpconsole.core.measure.protocol import Estimate, Prepare, Setup

_GPU_SHARE = 0.9  # of what is free, as the allocator leaves gaps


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
    costs = Costs(inventory, setup, budget.resident, device)
    return Estimate(
        torch.cuda.get_device_name(device) if on_gpu else "the CPU",
        budget.resident,
        memory.peak_memory(inventory, setup, budget, rounds=rounds),
        download,
        scratch,
        trial_seconds=costs.trial,
        scoring_seconds=costs.scoring,
        writing_seconds=costs.writing(request.effort),
        rounding_seconds=costs.rounding(request.effort),
        encoding_seconds=costs.encoding,
        token_seconds=costs.token,
        saving_seconds=costs.saving,
        warnings=(idle,) if idle else (),
    )


def _share_a_disk(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev
