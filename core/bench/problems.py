"""The problems that the built-ins pose. Each counts its own work; a backend runs it."""

import itertools
import math
from collections.abc import Callable
from typing import Literal

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB

Operation = Literal["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "permute"]

_OP_TYPES = {
    "all_gather": "AG",
    "all_reduce": "AR",
    "reduce_scatter": "RS",
    "all_to_all": "A2A",
    "permute": "CP",
}


class Unfit(Exception):
    """A case that is well written but cannot run here. It is skipped, with this reason."""


class Work(msgspec.Struct, frozen=True, kw_only=True):
    dtype: str
    memory: float  # bytes that each rank needs at its peak, temporaries included
    flops: int = 0  # of one run, over all ranks
    moved: float = 0  # bytes of one run: read and written, or sent over the bus
    ranks: int = 1
    host_memory: float = 0  # bytes needed beside the device's own
    labels: dict[str, str | int] = {}  # further columns of the row


def require_split(size: int, name: str, parts: int, what: str) -> None:
    if size % parts:
        raise Unfit(f"{name} {size} does not split evenly into {parts} {what}")


def require_packable(size: int, name: str, dtype: str) -> None:
    if dtype == "float4" and size % 2:
        raise Unfit(f"float4 packs two values a byte, so {name} must be even, not {size}")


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


class Attention(msgspec.Struct, frozen=True, tag=True):
    batch_size: int
    q_seq_len: int
    kv_seq_len: int
    q_heads: int
    kv_heads: int
    qk_head_dim: int
    v_head_dim: int
    mode: str = "fwd"
    causal: bool = True
    num_samples: int = 1  # timed runs that the choice of kernel may spend
    tune_pallas_only: bool = True  # try the unfused kernel only if no fused one applies
    scale: bool = True
    unfused: bool = False
    dtype: str = "float32"

    def work(self) -> Work:
        if self.dtype not in ("float32", "bfloat16", "float16"):
            raise InputError(f"attention takes float32, bfloat16 or float16, not {self.dtype}")
        require_split(self.q_heads, "q_heads", self.kv_heads, "key heads")
        if self.causal and self.q_seq_len > self.kv_seq_len:
            raise Unfit("with more queries than keys, a causal mask leaves the first ones no key")
        heads, pairs = self.batch_size * self.q_heads, self.q_seq_len * self.kv_seq_len
        vectors = heads * (self.q_seq_len + self.kv_seq_len) * (self.qk_head_dim + self.v_head_dim)
        fused = self.tune_pallas_only and not self.unfused and self.qk_head_dim == self.v_head_dim
        masked = self.causal and (self.q_seq_len != self.kv_seq_len or not fused)
        elements = vectors * (2 if self.mode == "fwd" else 4) + 2 * pairs * masked
        if not fused:
            elements += heads * pairs * (3 if self.mode == "fwd" else 4)
        return Work(dtype=self.dtype, memory=4 * elements)  # kernels widen what they sum


def self_attention(
    batch: int, seq_len: int, d_model: int, num_heads: int, **settings: str | bool
) -> Attention:
    """The older benchmarks' way to give the shape."""
    require_split(d_model, "d_model", num_heads, "heads")
    width = d_model // num_heads
    shape = Attention(batch, seq_len, seq_len, num_heads, num_heads, width, width)
    return msgspec.structs.replace(shape, **settings)


class SignalConvolution(msgspec.Struct, frozen=True, tag=True):
    """A true convolution (the kernel is flipped) in bfloat16, with all sides equal."""

    input_size: int
    kernel_size: int
    padding_mode: str
    dimension: int = 1
    commutes: bool = False  # NumPy slides the shorter operand in every mode; SciPy only in `valid`

    @property
    def sides(self) -> tuple[int, int]:
        """Of the operand that is padded, and of the one that slides over it."""
        sizes = (self.input_size, self.kernel_size)
        return (max(sizes), min(sizes)) if self.commutes or self.padding_mode == "valid" else sizes

    @property
    def padding(self) -> tuple[int, int]:
        slider = self.sides[1]
        modes = {"full": (slider - 1, slider - 1), "same": (slider // 2, (slider - 1) // 2)}
        return modes.get(self.padding_mode, (0, 0))

    def work(self) -> Work:
        signal, slider = self.sides
        padded = signal + sum(self.padding)
        outputs = (padded - slider + 1) ** self.dimension
        stored = signal**self.dimension + slider**self.dimension + outputs
        return Work(
            dtype="bfloat16",
            flops=2 * outputs * self.kernel_size**self.dimension,
            moved=2 * stored,
            # CPU kernels pad the single channel to a vector's width.
            memory=6 * stored + 100 * padded**self.dimension,
        )


class ConvLayer(msgspec.Struct, frozen=True, tag=True):
    batch_size: int
    input_h: int
    input_w: int
    kernel_h: int
    kernel_w: int
    in_channel: int
    out_channel: int
    padding_mode: str
    stride: int
    dilation: int
    dtype: str
    dimension_numbers: tuple[str, str, str]

    def padding(self, size: int, kernel: int) -> tuple[int, int]:
        """Zeros before and after one axis. `same` gives ceil(size / stride) outputs."""
        reach = (kernel - 1) * self.dilation
        if self.padding_mode != "same":
            return (reach, reach) if self.padding_mode == "full" else (0, 0)
        total = max(0, (size - 1) // self.stride * self.stride + reach + 1 - size)
        return total // 2, total - total // 2

    def work(self) -> Work:
        if self.dtype == "float4":
            raise InputError("a convolution layer takes every dtype but float4")
        axes = ((self.input_h, self.kernel_h), (self.input_w, self.kernel_w))
        padded = [size + sum(self.padding(size, kernel)) for size, kernel in axes]
        sides = [
            (size - (kernel - 1) * self.dilation - 1) // self.stride + 1
            for size, (_, kernel) in zip(padded, axes, strict=True)
        ]
        if min(sides) < 1:
            raise Unfit("the dilated kernel is larger than the input")
        taps = self.kernel_h * self.kernel_w * self.in_channel
        pixels = self.batch_size * math.prod(sides)
        stored = self.batch_size * self.input_h * self.input_w * self.in_channel
        stored += (taps + pixels) * self.out_channel
        blocked = self.batch_size * math.prod(padded) * max(16, self.in_channel)
        blocked += (taps + pixels) * max(16, self.out_channel)
        return Work(
            dtype=self.dtype,
            flops=2 * pixels * self.out_channel * taps,
            moved=stored * element_bytes(self.dtype),
            memory=stored * (element_bytes(self.dtype) + 8) + 4 * blocked,
        )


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
        if math.prod(self.mesh) < 2:
            raise Unfit("a collective needs at least 2 ranks")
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


Problem = (
    Attention
    | Collective
    | ConvLayer
    | Copy
    | Elementwise
    | Gemm
    | HostTransfer
    | Quantization
    | SendRecv
    | ShardedMatmul
    | SignalConvolution
)

FAMILIES: dict[str, Callable[..., Problem]] = {
    "attention": Attention,
    "collective": collective,
    "conv_layer": ConvLayer,
    "copy": Copy,
    "elementwise": Elementwise,
    "gemm": Gemm,
    "host_transfer": HostTransfer,
    "quantization": Quantization,
    "self_attention": self_attention,
    "send_recv": SendRecv,
    "sharded_matmul": ShardedMatmul,
    "signal_convolution": SignalConvolution,
    "typed_gemm": typed_gemm,
}
