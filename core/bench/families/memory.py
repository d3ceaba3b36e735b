"""Work that memory bandwidth bounds: copies, quantisation and row-by-row functions."""

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.families.products import Scaling
from mpconsole.core.bench.work import Work, require_packable, require_split
from mpconsole.core.files.text import MIB


class Copy(msgspec.Struct, frozen=True, tag=True):
    """The same copy on each of `devices`; one device's bytes are counted."""

    num_elements: int
    dtype: str
    devices: int = 1

    def work(self) -> Work:
        require_packable(self.num_elements, "num_elements", self.dtype)
        moved = 2 * self.num_elements * element_bytes(self.dtype)
        return Work(dtype=self.dtype, moved=moved, memory=moved, ranks=self.devices)


class HostTransfer(msgspec.Struct, frozen=True, tag=True):
    """An upload of float32 values, then their download."""

    data_size_mib: float

    @property
    def elements(self) -> int:
        return max(1, int(self.data_size_mib * MIB) // 4)

    def work(self) -> Work:
        size = 4 * self.elements
        return Work(dtype="float32", moved=size, memory=size, host_memory=2 * size)


class Quantization(msgspec.Struct, frozen=True, tag=True):
    """bfloat16 [m, n] to codes, with a float32 scale for each row."""

    m: int
    n: int
    quant_dtype: str = "float8"
    scaling: Scaling = Scaling()
    transpose: bool = False

    def work(self) -> Work:
        require_packable(self.n, "n", self.quant_dtype)
        elements = self.m * self.n
        return Work(
            dtype=self.quant_dtype,
            moved=elements * (4 + element_bytes(self.quant_dtype)) + 4 * self.m,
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

    def work(self) -> Work:
        require_packable(self.n, "n", self.dtype)
        if self.function == "swiglu":
            require_split(self.n, "n", 2, "halves")
        moved = self.passes * self.m * self.n * element_bytes(self.dtype)
        temporaries = 32 if self.backward or self.dtype == "float4" else 16
        return Work(dtype=self.dtype, moved=moved, memory=moved + temporaries * self.m * self.n)
