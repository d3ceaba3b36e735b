"""Work that memory bandwidth bounds: copies, quantisation, and functions of each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn import functional

from mpconsole.backends.bench.tensors import (
    NARROW_LIMITS,
    as_bytes,
    decode,
    encode,
    random_tensor,
    sample,
    saturate,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.problems.memory import (
    Copy,
    Elementwise,
    HostTransfer,
    Quantization,
    Rope,
    Scaling,
)

_SMALLEST_RANGE = 1e-30  # so that a block of zeros is not divided by zero

_EPSILON = 1e-6
_SCALAR = 3  # as in STREAM


def build_copy(problem: Copy, place: Place) -> Workload:
    shape, positions = (problem.num_elements,), spread(problem.num_elements)
    x, *others = (
        random_tensor(shape, problem.dtype, place.device, n) for n in range(problem.inputs)
    )
    y, target = others[0] if others else x, torch.empty_like(x)
    if problem.op_type == "copy":
        read, written = as_bytes(x), as_bytes(target)
        return Workload(
            "Tensor.copy_", lambda: written.copy_(read), lambda _: _same(target, x), "int32"
        )
    of_x, of_y = {"scale": (_SCALAR, 0), "add": (1, 1), "triad": (1, _SCALAR)}[problem.op_type]

    def compare(_: torch.Tensor) -> Pairs:
        expected = of_x * sample(x, positions) + of_y * sample(y, positions)
        return [(sample(target, positions), expected)]

    if others:
        add = partial(torch.add, x, y, alpha=of_y, out=target)
        return Workload("torch.add", add, compare, problem.dtype)
    return Workload("torch.mul", partial(torch.mul, x, of_x, out=target), compare, problem.dtype)


def build_host_transfer(problem: HostTransfer, place: Place) -> Workload:
    source = random_tensor((problem.elements,), "float32", torch.device("cpu"))
    on_device = source.to(place.device, copy=True)
    ends = {"upload": (on_device, source), "download": (torch.empty_like(source), on_device)}
    if "upload" in problem.directions:
        on_device.zero_()
    no_device = place.device.type == "cpu"
    first, *further = (
        Workload(
            "Tensor.copy_ within host memory"
            if no_device
            else "Tensor.copy_, pageable host memory",
            partial(torch.Tensor.copy_, *ends[direction]),
            lambda copy: _same(copy, source),
            precision="int32",
            emulated=no_device,
            wall_clock=True,
        )
        for direction in problem.directions
    )
    return replace(first, further=tuple(further))


def build_rope(problem: Rope, place: Place) -> Workload:
    shape = (problem.seq_len, problem.head_dim // 2, 2)
    pairs = random_tensor((problem.batch * problem.heads, *shape), "float32", place.device)
    angles = random_tensor(shape[:2], "float32", place.device, seed=1)
    values, turns = torch.view_as_complex(pairs), torch.polar(torch.ones_like(angles), angles)

    def compare(result: torch.Tensor) -> Pairs:
        rows = spread(problem.seq_len)
        (x, y), angle = sample(pairs[-1], rows).unbind(-1), sample(angles, rows)
        turned = (x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos())
        return [(sample(torch.view_as_real(result[-1]), rows), torch.stack(turned, -1))]

    return Workload("torch.mul in complex64", lambda: values * turns, compare, "float32")


def _same(copy: torch.Tensor, original: torch.Tensor) -> Pairs:
    positions = spread(len(original))
    return [(sample(copy, positions), sample(original, positions))]


def quantize(
    values: torch.Tensor, dtype: str, scaling: Scaling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes shaped like the matrix `values`, and a scale for each block of each row."""
    width = values.shape[1]
    block = scaling.block or width
    if ragged := -width % block:
        values = torch.nn.functional.pad(values, (0, ragged))
    blocks = values.unflatten(1, (-1, block))
    if scaling.limit:
        ranges = torch.full(blocks.shape[:2], scaling.limit, device=values.device)
    else:
        ranges = blocks.abs().amax(2).float().clamp(min=_SMALLEST_RANGE)
    scales = _scales(ranges, dtype, scaling)
    scaled = (blocks / scales.unsqueeze(2)).flatten(1)[:, :width]
    return encode(scaled.contiguous(), dtype), scales


def _scales(ranges: torch.Tensor, dtype: str, scaling: Scaling) -> torch.Tensor:
    if not scaling.power_of_two:
        return ranges / NARROW_LIMITS[dtype]
    # The microscaling rule: line up the range's exponent with the format's largest.
    return torch.exp2(ranges.log2().floor() - math.floor(math.log2(NARROW_LIMITS[dtype])))


def plain_scales(rows: torch.Tensor, dtype: str, scaling: Scaling) -> torch.Tensor:
    """The reference: each value's scale, one block at a time."""
    scales = torch.empty_like(rows, dtype=torch.float32)
    block = scaling.block or rows.shape[1]
    for start in range(0, rows.shape[1], block):
        largest = rows[:, start : start + block].abs().amax(1, keepdim=True).float()
        if scaling.limit:
            largest.fill_(scaling.limit)
        if scaling.power_of_two:
            scale = 2.0 ** (largest.frexp().exponent - math.frexp(NARROW_LIMITS[dtype])[1])
        else:
            scale = largest.clamp(min=_SMALLEST_RANGE) / NARROW_LIMITS[dtype]
        scales[:, start : start + block] = scale
    return scales


def build_quantization(problem: Quantization, place: Place) -> Workload:
    dtype, scaling = problem.quant_dtype, problem.scaling
    values = random_tensor((problem.m, problem.n), "bfloat16", place.device)
    source = values.t() if problem.transpose else values

    def compare(result: tuple[torch.Tensor, torch.Tensor]) -> Pairs:
        codes, scales = result
        rows = spread(len(source))
        originals = sample(source, rows)
        expected = plain_scales(originals, dtype, scaling)
        ratios = sample(scales, rows) / expected[:, :1]
        return [(sample(codes, rows), originals / expected), (ratios, torch.ones_like(ratios))]

    packed_by_hand = dtype == "float4"
    return Workload(
        "eager PyTorch, E2M1 codes by table" if packed_by_hand else "eager PyTorch",
        lambda: quantize(source.contiguous(), dtype, scaling),
        compare,
        precision=dtype,
        emulated=packed_by_hand,
    )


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


def build_elementwise(problem: Elementwise, place: Place) -> Workload:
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
