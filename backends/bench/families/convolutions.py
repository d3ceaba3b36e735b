"""Convolutions. The reference works out single outputs, each as a sum over its window."""

import torch
from torch.nn import functional

from mpconsole.backends.bench.tensors import (
    TORCH_DTYPES,
    arithmetic_dtype,
    as_bytes,
    decode,
    dtype_name,
    encode,
    random_tensor,
    saturate,
    spread,
)
from mpconsole.backends.bench.workload import Pairs, Place, Workload
from mpconsole.core.bench.problems.convolutions import ConvLayer, SignalConvolution

_CORRELATIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


def convolve(signal: torch.Tensor, kernel: torch.Tensor, padding: tuple[int, int]) -> torch.Tensor:
    padded = functional.pad(signal, padding * signal.dim())
    return _correlate(padded[None], kernel.flip(*range(kernel.dim())))[0]


def _correlate(signals: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    """Over a batch. Past PyTorch's three axes, the first axis is unrolled into the batch."""
    if kernel.dim() <= len(_CORRELATIONS):
        return _CORRELATIONS[kernel.dim() - 1](signals[:, None], kernel[None, None])[:, 0]
    length = signals.shape[1] - len(kernel) + 1
    windows = (signals[:, tap : tap + length].flatten(0, 1) for tap in range(len(kernel)))
    parts = (_correlate(window, taps).float() for window, taps in zip(windows, kernel, strict=True))
    total = sum(parts, start=next(parts))
    return total.to(signals.dtype).reshape(len(signals), length, *total.shape[1:])


def build_signal(problem: SignalConvolution, place: Place) -> Workload:
    (side, taps), axes = problem.sides, problem.dimension
    signal = random_tensor((side,) * axes, "bfloat16", place.device, seed=0)
    kernel = random_tensor((taps,) * axes, "bfloat16", place.device, seed=1)
    wide = arithmetic_dtype("bfloat16", place.device)

    def output_at(position: list[int]) -> torch.Tensor:
        """The sum of signal[i] · kernel[p - i], for the position p of the full convolution."""
        window, weights = signal, kernel
        for axis, at in enumerate(position):
            full = at + taps - 1 - problem.padding[0]
            reached = torch.arange(
                max(0, full - taps + 1), min(side, full + 1), device=place.device
            )
            window = window.index_select(axis, reached)
            weights = weights.index_select(axis, full - reached)
        return (window.double() * weights.double()).sum()

    def compare(result: torch.Tensor) -> Pairs:
        along = spread(len(result))
        positions = [
            [along[(first + axis) % len(along)] for axis in range(axes)]
            for first in range(len(along))
        ]
        actual = torch.stack([result[tuple(position)] for position in positions])
        return [(actual, torch.stack([output_at(position) for position in positions]))]

    name = f"conv{min(axes, len(_CORRELATIONS))}d"
    emulated = wide != torch.bfloat16
    return Workload(
        f"{name} in float32" if emulated else name,
        lambda: convolve(signal.to(wide), kernel.to(wide), problem.padding).to(torch.bfloat16),
        compare,
        precision="bfloat16",
        emulated=emulated,
    )


def build_layer(problem: ConvLayer, place: Place) -> Workload:
    p, dtype = problem, problem.dtype
    input_layout, kernel_layout, output_layout = p.dimension_numbers
    image_sizes = {"N": p.batch_size, "C": p.in_channel, "H": p.input_h, "W": p.input_w}
    kernel_sizes = {"O": p.out_channel, "I": p.in_channel, "H": p.kernel_h, "W": p.kernel_w}
    # Stored in the layouts that the case names, and seen in PyTorch's order.
    images = random_tensor([image_sizes[a] for a in input_layout], dtype, place.device, seed=0)
    kernel = random_tensor([kernel_sizes[a] for a in kernel_layout], dtype, place.device, seed=1)
    images, kernel = _reorder(images, input_layout, "NCHW"), _reorder(kernel, kernel_layout, "OIHW")
    top, bottom = p.padding(p.input_h, p.kernel_h)
    left, right = p.padding(p.input_w, p.kernel_w)
    wide = torch.float32 if dtype == "int32" else arithmetic_dtype(dtype, place.device)

    def run() -> torch.Tensor:
        x = decode(images, wide)
        if (top, left) != (bottom, right):  # conv2d pads both sides alike
            x = functional.pad(x, (0, right - left, 0, bottom - top))
        y = functional.conv2d(x, decode(kernel, wide), None, p.stride, (top, left), p.dilation)
        return _reorder(encode(y, dtype), "NCHW", output_layout).contiguous()

    def pixel(y: int, x: int) -> torch.Tensor:
        """All channels of one output pixel of the last image."""
        window, weights = as_bytes(images[-1]), as_bytes(kernel)
        for axis, start in ((-2, y * p.stride - top), (-1, x * p.stride - left)):
            taps = torch.arange(kernel.shape[axis], device=place.device)
            reached = start + taps * p.dilation
            inside = (reached >= 0) & (reached < images.shape[axis])
            window = window.index_select(axis, reached[inside])
            weights = weights.index_select(axis, taps[inside])
        window, weights = (decode(t.view(kernel.dtype), torch.float64) for t in (window, weights))
        return weights.flatten(1) @ window.flatten()

    def compare(result: torch.Tensor) -> Pairs:
        last = _reorder(result, output_layout, "NHWC")[-1]
        pixels = [(y, x) for y in spread(last.shape[0])[::3] for x in spread(last.shape[1])[::-3]]
        actual = torch.stack([decode(last[y, x], torch.float64) for y, x in pixels])
        return [(actual, saturate(torch.stack([pixel(y, x) for y, x in pixels]), dtype))]

    emulated = wide != TORCH_DTYPES[dtype]
    name = f"conv2d in {dtype_name(wide)}" if emulated else "conv2d"
    return Workload(name, run, compare, precision=dtype, emulated=emulated)


def _reorder(tensor: torch.Tensor, layout: str, wanted: str) -> torch.Tensor:
    return tensor.permute([layout.index(axis) for axis in wanted])
