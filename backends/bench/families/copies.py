"""Copies within a device, and between it and the host."""

import torch

from mpconsole.backends.bench.tensors import as_bytes, random_tensor, sample, spread
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.families.memory import Copy, HostTransfer


def build_copy(problem: Copy, place: Place) -> Workload:
    source = random_tensor((problem.num_elements,), problem.dtype, place.device)
    target = torch.empty_like(source)
    read, written = as_bytes(source), as_bytes(target)
    return Workload(
        "Tensor.copy_", lambda: written.copy_(read), lambda _: _same(target, source), "int32"
    )


def build_host_transfer(problem: HostTransfer, place: Place) -> Workload:
    source = random_tensor((problem.elements,), "float32", torch.device("cpu"))
    uploaded = torch.empty_like(source, device=place.device)
    downloaded = torch.empty_like(source)
    no_device = place.device.type == "cpu"
    return Workload(
        "Tensor.copy_ within host memory" if no_device else "Tensor.copy_, pageable host memory",
        lambda: uploaded.copy_(source),
        lambda _: _same(downloaded.copy_(uploaded), source),
        precision="int32",
        emulated=no_device,
        run_back=lambda: downloaded.copy_(uploaded),
        wall_clock=True,
    )


def _same(copy: torch.Tensor, original: torch.Tensor) -> Pairs:
    positions = spread(len(original))
    return [(sample(copy, positions), sample(original, positions))]
