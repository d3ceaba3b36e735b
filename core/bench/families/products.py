"""Matrix products: on one device in many formats, and spread over several."""

from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.work import Work, require_packable, require_split
from mpconsole.core.errors import InputError


class Scaling(msgspec.Struct, frozen=True):
    """How values become narrow codes."""

    block: int = 0  # values that share a scale; 0 for a whole row
    limit: float = 0  # the fixed range, ±limit; 0 to take each block's absolute maximum
    power_of_two: bool = False


class Gemm(msgspec.Struct, frozen=True, tag=True):
    """[m, k] · [k, n], with m split over `devices`."""

    m: int
    k: int
    n: int
    dtype: str = "float8"
    out_dtype: str = "bfloat16"
    quantize: Scaling | None = None  # start from bfloat16, and time the quantisation too
    scaled: bool = False  # multiply by a scale for each row and each column
    accumulate: bool = False
    extra_flops: int = 0  # for each output element, beyond 2k
    gap_strategy: str = "data_gen_once_noblock"
    devices: int = 1

    def work(self) -> Work:
        require_split(self.m, "m", self.devices, "devices")
        require_packable(self.k, "k", self.dtype)
        rows = self.m // self.devices
        inputs, outputs = (rows + self.n) * self.k, rows * self.n
        stored = 2 if self.quantize else element_bytes(self.dtype)
        written = 8 if self.accumulate else element_bytes(self.out_dtype)
        # A device that lacks the format multiplies float32 copies.
        widened = {"float32": 0, "float4": 10}.get(self.dtype, 4)
        return Work(
            dtype=self.dtype,
            flops=(2 * self.k + self.extra_flops) * self.m * self.n,
            moved=(inputs * stored + outputs * written) * self.devices,
            memory=inputs * (stored + widened + 6 * bool(self.quantize)) + outputs * (written + 8),
            ranks=self.devices,
            labels={"in_dtype": self.dtype, "out_dtype": self.out_dtype},
        )


def typed_gemm(m: int, k: int, n: int, in_dtype_str: str, out_dtype_str: str) -> Gemm:
    """Counts the k - 1 additions of each output, where the other products count k."""
    if out_dtype_str in ("int32", "float4"):
        raise InputError(f"out_dtype_str must be fp8, bf16, fp16 or fp32, not {out_dtype_str}")
    return Gemm(m, k, n, in_dtype_str, out_dtype_str, extra_flops=-1)


class ShardedMatmul(msgspec.Struct, frozen=True, tag=True):
    """A bfloat16 product whose operands start spread over devices, and whose result all hold."""

    m: int
    k: int
    n: int
    method: Literal["gather", "ring", "two_way_ring", "two_layers"]
    devices: int

    def work(self) -> Work:
        m, k, n = self.m, self.k, self.n
        flops, elements = 2 * m * k * n, m * k + k * n + m * n
        if self.method == "two_layers":
            require_split(k, "k", self.devices, "devices")
            flops += 2 * m * k * k
        else:
            halves = 2 if self.method == "two_way_ring" else 1
            require_split(m, "m", self.devices * halves, "row blocks")
        extra = k * k + m * k if self.method == "two_layers" else 2 * m * k
        return Work(
            dtype="bfloat16",
            flops=flops,
            moved=2 * elements,
            memory=4 * (elements + extra) + 4 * m * n,
            ranks=self.devices,
        )
