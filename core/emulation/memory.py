"""Whether a model fits, decided before it is loaded."""

from pathlib import Path

import psutil

from mpconsole.core.errors import InputError
from mpconsole.core.models.inventory import Inventory

GIB = 1 << 30

_WORKING_BYTES = 4  # float32
_KEPT_SHARE = 0.2  # of the working copy
_KEPT_AT_LEAST = 64 << 20
_OVERHEAD = GIB  # the libraries, and one batch's activations
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def kept_output_bytes(inventory: Inventory) -> int:
    """The bound on the layer outputs that a worker keeps between trials."""
    return max(_KEPT_AT_LEAST, int(inventory.parameters * _WORKING_BYTES * _KEPT_SHARE))


def needed_bytes(inventory: Inventory, *, on_gpu: bool = False) -> int:
    """An estimate. The checkpoint is mapped from disk, so it does not count, with one exception:
    transformers builds fused experts in the host's memory as it loads them."""
    fused = sum(weight.elements for weight in inventory.weights if weight.fused)
    built = 0 if on_gpu else fused * (4 if inventory.dtype == "float32" else 2)
    # A measurement holds the head twice, rounded and not.
    matmuls = [*inventory.weights, *filter(None, [inventory.tied_head])]
    heads = sum(weight.elements for weight in matmuls if weight.role == "head")
    return (
        (inventory.parameters + heads) * _WORKING_BYTES
        + kept_output_bytes(inventory)
        + built
        + _OVERHEAD
    )


def host_bytes() -> int:
    """All of this host's memory, or its container's share."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def check_fits(inventory: Inventory, available: int, *, on_gpu: bool = False) -> None:
    needed = needed_bytes(inventory, on_gpu=on_gpu)
    if needed > available:
        raise InputError(
            f"{inventory.model} needs about {needed / GIB:.1f} GiB to emulate, and "
            f"{'the GPU' if on_gpu else 'this host'} has {available / GIB:.1f} GiB: "
            "use a smaller model or a larger machine"
        )
