"""Functions of each row, in eager PyTorch, each beside its plain formula."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from mpconsole.backends.bench.tensors import (
    NARROW_LIMITS,
    decode,
    encode,
    random_tensor,
    sample,
    saturate,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.families.memory import Elementwise

_EPSILON = 1e-6


@dataclass(frozen=True)
class _Function:
    timed: Callable[..., torch.Tensor]
    plain: Callable[..., torch.Tensor]
    matrices: int = 1
    weighted: bool = False  # also takes a float32 weight for each column


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=1)
    return functional.silu(gate.float()) * up


def _rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight, _EPSILON)


def _plain_silu_mul(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x / (1 + torch.exp(-x)) * y


def _plain_rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x / torch.sqrt((x * x).mean(1, keepdim=True) + _EPSILON) * weight


_FUNCTIONS = {
    "add": _Function(torch.add, lambda x, y: x + y, matrices=2),
    "sigmoid": _Function(torch.sigmoid, lambda x: 1 / (1 + torch.exp(-x))),
    "silu_mul": _Function(lambda x, y: functional.silu(x) * y, _plain_silu_mul, matrices=2),
    "swiglu": _Function(_swiglu, lambda x: _plain_silu_mul(*x.chunk(2, dim=1))),
    "rmsnorm": _Function(_rmsnorm, _plain_rmsnorm, weighted=True),
}


def build(problem: Elementwise, place: Place) -> Workload:
    function, dtype, device = _FUNCTIONS[problem.function], problem.dtype, place.device
    shape, rows = (problem.m, problem.n), spread(problem.m)
    matrices = [random_tensor(shape, dtype, device, seed) for seed in range(function.matrices)]
    weights = [torch.rand(problem.n, device=device) + 0.5] if function.weighted else []
    plain_inputs = [sample(matrix, rows) for matrix in matrices] + [w.double() for w in weights]
    # No device adds or exponentiates in the narrow formats, nor takes a sigmoid of integers.
    widened = dtype in NARROW_LIMITS or (dtype == "int32" and problem.function != "add")

    def forward() -> torch.Tensor:
        inputs = [decode(matrix, torch.float32) for matrix in matrices] if widened else matrices
        return encode(function.timed(*inputs, *weights), dtype)

    def compare(result: torch.Tensor) -> Pairs:
        expected = saturate(function.plain(*plain_inputs), dtype)
        actual = sample(result, rows)
        if dtype == "int32":  # either neighbour of a value that lies between two is right
            expected = torch.where((actual - expected).abs() < 0.501, actual, expected)
        return [(actual, expected)]

    if not problem.backward:
        name = "eager PyTorch in float32" if widened else "eager PyTorch"
        return Workload(name, forward, compare, precision=dtype, emulated=widened)

    matrices[0].requires_grad_()
    output = forward()
    upstream = random_tensor(output.shape, dtype, device, seed=2)

    def compare_gradient(gradient: torch.Tensor) -> Pairs:
        x = plain_inputs[0].requires_grad_()
        (expected,) = torch.autograd.grad(function.plain(*plain_inputs), x, sample(upstream, rows))
        return [(sample(gradient, rows), expected)]

    return Workload(
        "eager PyTorch autograd",
        lambda: torch.autograd.grad(output, matrices[0], upstream, retain_graph=True)[0],
        compare_gradient,
        precision=dtype,
    )
