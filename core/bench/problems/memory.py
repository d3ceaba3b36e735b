"""Work that memory bandwidth bounds."""

from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.work import (
    Step,
    Work,
    require_float,
    require_packable,
    require_split,
)
from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB


class Scaling(msgspec.Struct, frozen=True):
    """How values become narrow codes."""

    block: int = 0  # values that share a scale; 0 for a whole row
    limit: float = 0  # the fixed range, ±limit; 0 to take each block's absolute maximum
    power_of_two: bool = False


class Copy(msgspec.Struct, frozen=True, tag=True):
    """One of STREAM's kernels, the same on each of `devices`; one device's bytes are counted."""

    num_elements: int
    dtype: str
    devices: int = 1
    op_type: Literal["copy", "scale", "add", "triad"] = "copy"
    device_id: int = 0

    @property
    def inputs(self) -> int:
        return 2 if self.op_type in ("add", "triad") else 1

    def work(self) -> Work:
        require_packable(self.num_elements, "num_elements", self.dtype)
        if self.op_type != "copy":
            require_float(self.dtype, self.op_type)
        moved = (self.inputs + 1) * self.num_elements * element_bytes(self.dtype)
        return Work(
            dtype=self.dtype,
            moved=moved,
            memory=moved,
            ranks=self.devices,
            operations=self.num_elements * {"copy": 0, "triad": 2}.get(self.op_type, 1),
            device=self.device_id,
        )


class HostTransfer(msgspec.Struct, frozen=True, tag=True):
    """Float32 values, uploaded or downloaded."""

    data_size_mib: float
    directions: tuple[Literal["upload", "download"], ...] = ("upload", "download")

    @property
    def elements(self) -> int:
        return max(1, int(self.data_size_mib * MIB) // 4)

    def work(self) -> Work:
        size = 4 * self.elements
        steps = {str(name): Step(position, size) for position, name in enumerate(self.directions)}
        return Work(dtype="float32", moved=size, memory=size, host_memory=2 * size, steps=steps)


class Quantization(msgspec.Struct, frozen=True, tag=True):
    """bfloat16 [m, n] to codes, with a float32 scale for each row."""

    m: int
    n: int
    quant_dtype: str = "float8"
    scaling: Scaling = Scaling()
    transpose: bool = False
    reads: int = 2  # of the input, as counted: once for its range, and once for the codes

    def work(self) -> Work:
        require_packable(self.n, "n", self.quant_dtype)
        elements = self.m * self.n
        return Work(
            dtype=self.quant_dtype,
            moved=elements * (2 * self.reads + element_bytes(self.quant_dtype)) + 4 * self.m,
            operations=4 * elements,
            memory=elements * (20 if self.quant_dtype == "float4" else 12),
        )


class Elementwise(msgspec.Struct, frozen=True, tag=True):
    """A function of each row of [m, n] matrices, or its gradient."""

    m: int
    n: int
    function: str
    passes: float  # matrices of [m, n] that a fused kernel reads and writes
    dtype: str = "bfloat16"
    backward: bool = False
    operations: float = 0  # for each element

    def work(self) -> Work:
        require_packable(self.n, "n", self.dtype)
        if self.function == "swiglu":
            require_split(self.n, "n", 2, "halves")
        if self.backward:
            require_float(self.dtype, "a gradient")
        moved = self.passes * self.m * self.n * element_bytes(self.dtype)
        temporaries = 32 if self.backward or self.dtype == "float4" else 16
        return Work(
            dtype=self.dtype,
            moved=moved,
            memory=moved + temporaries * self.m * self.n,
            operations=self.operations * self.m * self.n,
        )


def row_function(
    function: str,
    batch: int,
    dim: int,
    dtype: str,
    mode: str,
    passes: dict[str, float],
    operations: float,
) -> Elementwise:
    """`dim` is the width of the result, and `passes` has the count for each mode."""
    if mode not in passes:
        raise InputError(f"mode must be {' or '.join(passes)}, not {mode}")
    width = 2 * dim if function == "swiglu" else dim
    weights = 1 / batch if function == "rmsnorm" else 0
    return Elementwise(
        batch, width, function, passes[mode] + weights, dtype, mode == "bwd", operations
    )


class Rope(msgspec.Struct, frozen=True, tag=True):
    """Each pair of a head's values, as a complex64 number, is turned by its position's angle."""

    batch: int
    heads: int
    seq_len: int
    head_dim: int

    def work(self) -> Work:
        require_split(self.head_dim, "head_dim", 2, "halves")
        numbers = self.batch * self.heads * self.seq_len * self.head_dim // 2
        return Work(
            dtype="float32", moved=16 * numbers, memory=32 * numbers, operations=6 * numbers
        )
