"""The problems that the built-ins pose. Each counts its own work; a backend runs it."""

from collections.abc import Callable

from mpconsole.core.bench.problems import attention, collectives, convolutions, memory, products

Problem = (
    attention.Attention
    | collectives.Collective
    | collectives.PairTransfers
    | collectives.SendRecv
    | convolutions.ConvLayer
    | convolutions.SignalConvolution
    | memory.Copy
    | memory.Elementwise
    | memory.HostTransfer
    | memory.Quantization
    | memory.Rope
    | products.Gemm
    | products.Layer
    | products.ShardedMatmul
)

FAMILIES: dict[str, Callable[..., Problem]] = {
    "attention": attention.Attention,
    "collective": collectives.collective,
    "conv_layer": convolutions.ConvLayer,
    "copy": memory.Copy,
    "elementwise": memory.Elementwise,
    "gemm": products.Gemm,
    "general_gemm": products.general_gemm,
    "grouped_attention": attention.grouped_attention,
    "host_transfer": memory.HostTransfer,
    "layer": products.Layer,
    "mesh_collective": collectives.mesh_collective,
    "pair_transfers": collectives.pair_transfers,
    "quantization": memory.Quantization,
    "rope": memory.Rope,
    "row_function": memory.row_function,
    "self_attention": attention.self_attention,
    "send_recv": collectives.SendRecv,
    "sharded_matmul": products.ShardedMatmul,
    "signal_convolution": convolutions.SignalConvolution,
    "typed_gemm": products.typed_gemm,
}
