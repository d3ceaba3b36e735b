"""One builder for each problem of core/bench/problems.py."""

from collections.abc import Callable
from typing import Any

from mpconsole.backends.bench.families import attention, collectives, convolutions
from mpconsole.backends.bench.families.memory import (
    build_copy,
    build_elementwise,
    build_host_transfer,
    build_quantization,
)
from mpconsole.backends.bench.families.products import build_gemm, build_sharded
from mpconsole.backends.bench.workload import Place, Workload
from mpconsole.core.bench.problems import (
    Attention,
    Collective,
    ConvLayer,
    Copy,
    Elementwise,
    Gemm,
    HostTransfer,
    Problem,
    Quantization,
    SendRecv,
    ShardedMatmul,
    SignalConvolution,
)

_BUILDERS: dict[type, Callable[[Any, Place], Workload]] = {
    Attention: attention.build,
    Collective: collectives.build_collective,
    ConvLayer: convolutions.build_layer,
    Copy: build_copy,
    Elementwise: build_elementwise,
    Gemm: build_gemm,
    HostTransfer: build_host_transfer,
    Quantization: build_quantization,
    SendRecv: collectives.build_send_recv,
    ShardedMatmul: build_sharded,
    SignalConvolution: convolutions.build_signal,
}


def build(problem: Problem, place: Place) -> Workload:
    return _BUILDERS[type(problem)](problem, place)
