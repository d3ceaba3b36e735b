"""Traffic between ranks, with bus bytes counted as nccl-tests counts them."""

import itertools
import math
from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.work import Unfit, Work, require_packable, require_split
from mpconsole.core.errors import InputError

Operation = Literal["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "permute"]

_OP_TYPES = {
    "all_gather": "AG",
    "all_reduce": "AR",
    "reduce_scatter": "RS",
    "all_to_all": "A2A",
    "permute": "CP",
}


class Collective(msgspec.Struct, frozen=True, tag=True):
    """Every group of the mesh does the operation at the same time."""

    operation: Operation
    shape: tuple[int, ...]  # of each rank's input
    dtype: str
    mesh: tuple[int, ...]
    group_axes: tuple[int, ...]

    @property
    def group_size(self) -> int:
        return math.prod(self.mesh[axis] for axis in self.group_axes)

    def groups(self) -> list[list[int]]:
        """Ranks that differ only along the group's axes, with ranks in row-major order."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(itertools.product(*map(range, self.mesh))):
            others = tuple(at for axis, at in enumerate(place) if axis not in self.group_axes)
            groups.setdefault(others, []).append(rank)
        return list(groups.values())

    def work(self) -> Work:
        size, elements = self.group_size, math.prod(self.shape)
        require_packable(self.shape[-1], "matrix_dim", self.dtype)
        if self.operation in ("reduce_scatter", "all_to_all"):
            require_split(self.shape[0], "a first axis of", size, "ranks")
        if self.operation == "permute" and size < 2:
            raise Unfit("a permute needs at least 2 ranks")
        bus_factor = {"all_gather": size - 1, "all_reduce": 2 * (size - 1) / size, "permute": 1}
        stored = elements * element_bytes(self.dtype)
        sums = self.operation in ("all_reduce", "reduce_scatter")
        # Gloo stages a gather or a scatter in a second buffer, and narrow formats sum widened.
        copies = 1 + 2 * size if self.operation == "all_gather" else 4
        return Work(
            dtype=self.dtype,
            moved=stored * bus_factor.get(self.operation, (size - 1) / size),
            memory=copies * (4 * elements if sums else stored),
            ranks=math.prod(self.mesh),
            labels={"op_type": _OP_TYPES[self.operation], "rank": size},
        )


def collective(
    operation: Operation,
    matrix_dim: int,
    dtype: str,
    ici_size: int = 1,
    dcn_size: int = 1,
    mesh_shape: tuple[int, ...] = (),
    sharding_strategy: tuple[int, ...] = (),
    op_dimension: int = 1,  # describes a TPU's torus; it only labels the row
) -> Collective:
    devices = ici_size * dcn_size
    if not mesh_shape:
        if sharding_strategy:
            raise InputError("sharding_strategy needs a mesh_shape")
        return Collective(operation, (matrix_dim, matrix_dim), dtype, (devices,), (0,))
    strategy = sharding_strategy or mesh_shape
    if len(strategy) != len(mesh_shape):
        raise InputError("mesh_shape and sharding_strategy must have the same number of axes")
    if devices not in (1, math.prod(mesh_shape)):
        raise InputError(
            f"mesh_shape has {math.prod(mesh_shape)} devices, but ici_size asks for {devices}"
        )
    scatters = operation == "reduce_scatter"
    shape = (math.prod(strategy), matrix_dim, 256) if scatters else (matrix_dim, 8, 128)
    axes = tuple(axis for axis, parts in enumerate(strategy) if parts > 1)
    return Collective(operation, shape, dtype, mesh_shape, axes)


class SendRecv(msgspec.Struct, frozen=True, tag=True):
    source_id: int
    target_id: int
    num_elements: int
    dtype: str
    n_repeats: int = 0  # takes the place of num_runs

    def work(self) -> Work:
        if self.source_id == self.target_id:
            raise Unfit(f"source_id and target_id are both {self.source_id}")
        require_packable(self.num_elements, "num_elements", self.dtype)
        size = self.num_elements * element_bytes(self.dtype)
        ranks = max(self.source_id, self.target_id) + 1
        return Work(dtype=self.dtype, moved=size, memory=size, ranks=ranks)
