"""The families of built-ins. Each describes a problem and counts its work; a backend runs it."""

from collections.abc import Callable

from mpconsole.core.bench.families.attention import Attention, self_attention
from mpconsole.core.bench.families.collectives import Collective, SendRecv, collective
from mpconsole.core.bench.families.convolutions import ConvLayer, SignalConvolution
from mpconsole.core.bench.families.memory import Copy, Elementwise, HostTransfer, Quantization
from mpconsole.core.bench.families.products import Gemm, ShardedMatmul, typed_gemm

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
