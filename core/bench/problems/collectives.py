"""Traffic between ranks."""

import itertools
import math
from collections.abc import Iterable
from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import definitions, element_bytes
from mpconsole.core.bench.work import (
    Step,
    Unfit,
    Work,
    require_packable,
    require_split,
)
from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB

Operation = Literal["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "permute"]

_MOST_LISTED = 64  # ranks; a larger mesh fits no host, and a plan must not list it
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
    reduce_op: Literal["sum", "mean", "max", "min"] = "sum"
    networks: tuple[str, ...] = ()  # names each axis of a mesh that is also timed axis by axis

    @property
    def group_size(self) -> int:
        return math.prod(self.mesh[axis] for axis in self.group_axes)

    @property
    def further(self) -> list["Collective"]:
        """Along each network alone, where there are several."""
        axes = range(len(self.networks)) if len(self.networks) > 1 else ()
        return [msgspec.structs.replace(self, group_axes=(axis,), networks=()) for axis in axes]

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
        if math.prod(self.mesh) < 2:
            raise Unfit("a collective needs at least 2 ranks")
        if self.reduce_op == "mean" and self.dtype == "int32":
            raise InputError("a mean takes every dtype but int32")
        sums = self.operation in ("all_reduce", "reduce_scatter")
        # Gloo stages a gather or a scatter in a second buffer, and narrow formats sum widened.
        copies = (1 + 2 * size if self.operation == "all_gather" else 4) * (1 + len(self.further))
        timed = enumerate(self.further, 1) if self.further else [(0, self)]
        return Work(
            dtype=self.dtype,
            moved=self._bus_bytes,
            memory=copies * (4 * elements if sums else self._bytes),
            ranks=math.prod(self.mesh),
            steps={
                network: Step(position, part._bus_bytes)
                for network, (position, part) in zip(self.networks or ("ici",), timed, strict=True)
            },
            labels=self._labels(),
        )

    @property
    def _bytes(self) -> float:
        return math.prod(self.shape) * element_bytes(self.dtype)

    @property
    def _bus_bytes(self) -> float:
        size = self.group_size
        factors = {"all_gather": size - 1, "all_reduce": 2 * (size - 1) / size, "permute": 1}
        return self._bytes * factors.get(self.operation, (size - 1) / size)

    def _labels(self) -> dict[str, str | float]:
        """Dashboards read the shapes and the groups as XLA prints them."""
        size, (rows, *others) = self.group_size, self.shape
        result = {"all_gather": rows * size, "reduce_scatter": rows // size}.get(
            self.operation, rows
        )
        groups = self.groups() if math.prod(self.mesh) <= _MOST_LISTED else []
        element = definitions().dtypes[self.dtype].in_hlo
        return {
            "op_type": _OP_TYPES[self.operation],
            "group_size": size,
            "matrix_dim": self.shape[1 if self.operation == "reduce_scatter" else 0],
            "input_elements": math.prod(self.shape),
            "input_mbytes": self._bytes / 1e6,
            "shard_mbytes": self._bytes / 1e6 / (size if self.operation == "reduce_scatter" else 1),
            "dtype_bytes": element_bytes(self.dtype),
            "shape": f"({self.shape})",
            "group_type": "non-parallel"
            if groups and any(r % 2 for r in groups[0])
            else "parallel",
            "hlo_input": f"{element}[{_listed(self.shape)}]",
            "hlo_output": f"{element}[{_listed((result, *others))}]",
            "hlo_groups": "{" + _listed(f"{{{_listed(group)}}}" for group in groups) + "}",
        }


def _listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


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
        sizes = {name: n for name, n in (("dcn", dcn_size), ("ici", ici_size)) if n > 1}
        square, mesh = (matrix_dim, matrix_dim), tuple(sizes.values())
        return Collective(operation, square, dtype, mesh, (0, 1)[: len(mesh)], networks=(*sizes,))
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


def mesh_collective(
    operation: Operation,
    matrix_dim: int,
    dtype: str,
    devices: int,
    mesh_shape: tuple[int, ...] = (),
    sharding_strategy: tuple[int, ...] = (),
    reduce_op: str = "sum",
) -> Collective:
    """Over all devices unless it has a mesh. The strategy only says which axes a group spans."""
    mesh = mesh_shape or (devices,)
    if len(sharding_strategy) == len(mesh):
        spans = zip(mesh, sharding_strategy, strict=True)
        sharding_strategy = tuple(size if parts > 1 else 1 for size, parts in spans)
    strategy = sharding_strategy if mesh_shape else ()
    plain = collective(operation, matrix_dim, dtype, mesh_shape=mesh, sharding_strategy=strategy)
    return msgspec.structs.replace(plain, reduce_op=reduce_op)


class PairTransfers(msgspec.Struct, frozen=True, tag=True):
    """One device sends to another, or both to each other: one pair after another."""

    pairs: tuple[tuple[int, int], ...]
    num_elements: int
    dtype: str
    both_ways: bool

    def work(self) -> Work:
        if not self.pairs:
            raise Unfit("a transfer needs two different devices")
        require_packable(self.num_elements, "the number of elements", self.dtype)
        size = self.num_elements * element_bytes(self.dtype)
        moved = size * (1 + self.both_ways)
        return Work(
            dtype=self.dtype,
            moved=moved,
            memory=3 * size,
            ranks=max(map(max, self.pairs)) + 1,
            steps={f"{a} to {b}": Step(at, moved) for at, (a, b) in enumerate(self.pairs)},
            by_slowest_step=True,
        )


def pair_transfers(
    data_size_mib: float,
    dtype: str,
    direction: str,
    devices: int,
    src_device_index: int | None = None,
    dst_device_index: int | None = None,
) -> PairTransfers:
    """Between every two devices, unless an end is named."""
    ends = [
        range(min(devices, _MOST_LISTED)) if index is None else [index]
        for index in (src_device_index, dst_device_index)
    ]
    pairs = tuple(
        (source, target) for source, target in itertools.product(*ends) if source != target
    )
    elements = max(2, int(data_size_mib * MIB / element_bytes(dtype)))
    return PairTransfers(pairs, elements, dtype, direction == "bi")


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
