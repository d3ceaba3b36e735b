"""One builder for each family of core/bench/families."""

from collections.abc import Callable
from typing import Any

from mpconsole.backends.bench.families import (
    attention,
    collectives,
    convolutions,
    copies,
    elementwise,
    gemm,
    quantization,
    sharded,
)
from mpconsole.backends.bench.workload import Place, Workload
from mpconsole.core.bench.families import Problem
from mpconsole.core.bench.families.attention import Attention
from mpconsole.core.bench.families.collectives import Collective, SendRecv
from mpconsole.core.bench.families.convolutions import ConvLayer, SignalConvolution
from mpconsole.core.bench.families.memory import Copy, Elementwise, HostTransfer, Quantization
from mpconsole.core.bench.families.products import Gemm, ShardedMatmul

_BUILDERS: dict[type, Callable[[Any, Place], Workload]] = {
    Attention: attention.build,
    Collective: collectives.build_collective,
    ConvLayer: convolutions.build_layer,
    Copy: copies.build_copy,
    Elementwise: elementwise.build,
    Gemm: gemm.build,
    HostTransfer: copies.build_host_transfer,
    Quantization: quantization.build,
    SendRecv: collectives.build_send_recv,
    ShardedMatmul: sharded.build,
    SignalConvolution: convolutions.build_signal,
}


def build(problem: Problem, place: Place) -> Workload:
    return _BUILDERS[type(problem)](problem, place)
