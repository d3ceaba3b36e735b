"""One builder for each problem of core/bench/problems/."""

from collections.abc import Callable
from typing import Any

from mpconsole.backends.bench.families import (
    attention,
    collectives,
    convolutions,
    gemm,
    memory,
    products,
)
from mpconsole.backends.bench.workload import Place, Workload
from mpconsole.core.bench.problems import Problem

_BUILDERS: dict[str, Callable[[Any, Place], Workload]] = {
    "Attention": attention.build,
    "Collective": collectives.build_collective,
    "ConvLayer": convolutions.build_layer,
    "Copy": memory.build_copy,
    "Elementwise": memory.build_elementwise,
    "Gemm": gemm.build_gemm,
    "HostTransfer": memory.build_host_transfer,
    "Layer": products.build_layer,
    "PairTransfers": collectives.build_pair_transfers,
    "Quantization": memory.build_quantization,
    "Rope": memory.build_rope,
    "SendRecv": collectives.build_send_recv,
    "ShardedMatmul": products.build_sharded,
    "SignalConvolution": convolutions.build_signal,
}


def build(problem: Problem, place: Place) -> Workload:
    return _BUILDERS[type(problem).__name__](problem, place)
