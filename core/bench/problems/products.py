"""Matrix products."""

from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.problems.memory import Scaling
from mpconsole.core.bench.work import (
    Work,
    require_float,
    require_packable,
    require_split,
)
from mpconsole.core.errors import InputError


class Gemm(msgspec.Struct, frozen=True, tag=True):
    """[m, k] · [k, n], with m split over `devices`."""

    m: int
    k: int
    n: int
    dtype: str = "float8"
    out_dtype: str = "bfloat16"
    quantize: Scaling | None = None  # start from bfloat16, and time the quantisation too
    scaled: bool = False  # multiply by the scales: those of `quantize`, or one a row and a column
    accumulate: bool = False
    extra_flops: int = 0  # for each output element, beyond 2k
    gap_strategy: str = "data_gen_once_noblock"
    devices: int = 1
    alpha: float = 1.0  # the result is alpha times the product, plus beta times a third matrix
    beta: float = 0.0
    stored_as: tuple[str, str] = ("mk", "nk")  # cuBLAS takes narrow formats in no other way

    @property
    def block(self) -> int:
        """Values along k that share a scale; 0 for all."""
        return self.quantize.block if self.quantize else 0

    def work(self) -> Work:
        require_split(self.m, "m", self.devices, "devices")
        require_packable(self.k, "k", self.dtype)
        rows = self.m // self.devices
        inputs, outputs = (rows + self.n) * self.k, rows * self.n
        stored = 2 if self.quantize else element_bytes(self.dtype)
        written = 8 if self.accumulate else element_bytes(self.out_dtype) * (2 if self.beta else 1)
        # A device that lacks the format multiplies float32 copies.
        widened = {"float32": 0, "float4": 10}.get(self.dtype, 4)
        copies = 8 if (self.alpha, self.beta) == (1, 0) else 20
        return Work(
            dtype=self.dtype,
            flops=(2 * self.k + self.extra_flops) * self.m * self.n,
            moved=(inputs * stored + outputs * written) * self.devices,
            memory=inputs * (stored + widened + 6 * bool(self.quantize))
            + outputs * (written + copies),
            ranks=self.devices,
            labels={"in_dtype": self.dtype, "out_dtype": self.out_dtype},
        )


def typed_gemm(m: int, k: int, n: int, in_dtype_str: str, out_dtype_str: str) -> Gemm:
    """Counts the k - 1 additions of each output, where the other products count k."""
    _check_output(out_dtype_str, "out_dtype_str")
    return Gemm(m, k, n, in_dtype_str, out_dtype_str, extra_flops=-1)


def general_gemm(
    m: int,
    k: int,
    n: int,
    in_dtype: str,
    out_dtype: str,
    use_scaling_factors: bool,
    transpose_a: bool,
    transpose_b: bool,
    alpha: float,
    beta: float,
) -> Gemm:
    _check_output(out_dtype, "out_dtype")
    extra_flops = 2 * use_scaling_factors + (alpha != 1) + (beta != 0) + (beta not in (0, 1))
    product = Gemm(m, k, n, in_dtype, out_dtype, None, use_scaling_factors, False, extra_flops)
    if element_bytes(in_dtype) > 1:
        layouts = "km" if transpose_a else "mk", "nk" if transpose_b else "kn"
        product = msgspec.structs.replace(product, stored_as=layouts)
    return msgspec.structs.replace(product, alpha=alpha, beta=beta)


def _check_output(dtype: str, name: str) -> None:
    if dtype in ("int32", "float4"):
        raise InputError(f"{name} must be fp8, bf16, fp16 or fp32, not {dtype}")


class Layer(msgspec.Struct, frozen=True, tag=True):
    """A transformer layer's cost in outline: a norm, then two residual pairs of dense products."""

    model_dim: int
    mslen: int  # tokens
    dtype: str

    @property
    def widths(self) -> tuple[int, int]:
        """Between the products of each pair."""
        return 3 * self.model_dim, 2 * self.model_dim

    def work(self) -> Work:
        require_float(self.dtype, "a transformer layer")
        weights, tokens = 2 * self.model_dim * sum(self.widths), self.mslen * self.model_dim
        moved = (weights + 10 * tokens) * element_bytes(self.dtype)
        # A device that lacks the format multiplies float32 copies.
        memory = moved + 4 * weights + 40 * tokens
        return Work(dtype=self.dtype, flops=2 * self.mslen * weights, moved=moved, memory=memory)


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
