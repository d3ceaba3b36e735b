"""What a `pretend_process` is asked to do. Each gives its result, and the device's counts."""

import contextlib
import io
import os
from collections import Counter
from typing import NamedTuple

import torch

from mpconsole.backends.formats.blocks import SHARED_EXPONENT
from mpconsole.backends.formats.gguf_grids import GGUF_GRIDS
from mpconsole.backends.formats.grids import exponent_grid, packed_grid
from mpconsole.backends.model import settling
from mpconsole.backends.model.curvature import Curvature
from mpconsole.backends.model.feedback import round_slabs
from mpconsole.backends.model.worker import Emulator
from support.pretend_cuda.device import CUDA, pretend_cuda


class Counted(NamedTuple):
    result: object
    launches: Counter
    syncs: Counter
    copied: Counter


_emulator = Emulator()


def handle(request, home):
    """As the emulator's worker would."""
    os.environ["MPCONSOLE_HOME"] = str(home)
    with pretend_cuda() as gpu, contextlib.redirect_stdout(io.StringIO()):
        return Counted(_emulator.handle(request), gpu.launches, gpu.syncs, gpu.copied)


def grid_named(name, columns):
    if name in GGUF_GRIDS:
        return GGUF_GRIDS[name]
    if name in SHARED_EXPONENT:
        return exponent_grid(SHARED_EXPONENT[name])
    return packed_grid(name, columns, 5.0)


def rounded(matrix, inputs, gradient, slabs, name, axis, device):
    curvature = Curvature(slabs, matrix.shape[1], device)
    curvature.observe(inputs, gradient)
    grid = grid_named(name, matrix.shape[1])
    return torch.cat([values for values, _ in round_slabs(matrix, curvature, grid, axis, 0, 16)])


def round_matrix(tensors, slabs, name, axis):
    """The counts are of a second time, when the device has the constants that it keeps."""
    with pretend_cuda() as gpu:
        matrix, inputs, gradient = (each.to(CUDA) for each in tensors)
        rounded(matrix[:16, :], inputs, gradient[:, :16], [16], name, axis, CUDA)
        gpu.launches.clear()
        gpu.syncs.clear()
        values = rounded(matrix, inputs, gradient, slabs, name, axis, CUDA)
        counts = gpu.launches.copy(), gpu.syncs.copy(), Counter()
        return Counted(values.cpu(), *counts)


def settle_in_kernel(tiles, name):
    with pretend_cuda():
        on_device = (each.to(CUDA) for each in tiles)
        return settling.in_one_launch(*on_device, elements=grid_named(name, 128).elements).cpu()
