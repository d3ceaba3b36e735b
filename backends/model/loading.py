"""From a setup to a model in memory, refusing first what would not work or fit."""

from pathlib import Path
from typing import Any

import psutil
import torch

from mpconsole.backends.model import hub, networks
from mpconsole.backends.model.anatomy import take_inventory
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.serving import progress
from mpconsole.core.devices.host import host_bytes
from mpconsole.core.measure.preflight import check_fits
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.inventory import Inventory


def inventory_of(setup: Setup, folder: Path, config: Any) -> Inventory:
    task = networks.task_of(config, setup.model)
    network = networks.empty_network(setup, config)
    return take_inventory(network, setup.model, hub.revision_of(setup.model, folder), task)


def load_model(setup: Setup) -> LoadedModel:
    """On the first visible GPU, or else on the CPU."""
    folder = hub.fetch_description(setup)
    config = networks.load_config(setup, folder)
    inventory = inventory_of(setup, folder, config)
    networks.check_emulable(setup, config, inventory)
    if torch.cuda.is_available():
        device = torch.device("cuda")
        check_fits(inventory, torch.cuda.mem_get_info()[0], on_gpu=True)
    else:
        device = torch.device("cpu")
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
        check_fits(inventory, min(free, host_bytes()))
    hub.fetch_model(setup)
    progress("loading", 0, 1)
    # A fresh config: building the empty network wrote a default dtype into the first.
    network = networks.load_network(setup, folder, networks.load_config(setup, folder))
    model = LoadedModel(network, inventory, folder, device)
    progress("loading", 1, 1)
    return model
