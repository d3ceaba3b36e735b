"""A 2-D convolution as ttnn runs it: a matmul of patches, with its batch norm in the weights."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mpconsole.backends.model.matrices import Matrix

_LEAST_SCALE = 1e-12  # a dead channel's is 0, which could not be divided out again


def is_matmul(module: nn.Module) -> bool:
    """A subclass with its own `forward` may pad, or standardise its weights, in its own way."""
    return (
        isinstance(module, nn.Conv2d)
        and type(module).forward is nn.Conv2d.forward
        and module.groups == 1
        and module.padding_mode == "zeros"
    )


def norm_scales(
    network: nn.Module, convolutions: Iterable[nn.Module], run: Callable[[], object]
) -> dict[nn.Module, Tensor]:
    """For each convolution that `run` shows to feed a batch norm, that norm's scale a channel."""
    made: dict[nn.Module, Tensor] = {}
    scales: dict[nn.Module, Tensor] = {}

    def keep(convolution: nn.Module, _inputs: object, outputs: Tensor) -> None:
        made[convolution] = outputs

    def match(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        scale = (norm.weight if norm.affine else 1) * (norm.running_var + norm.eps).rsqrt()
        scale = scale.abs().clamp(min=_LEAST_SCALE).copysign(scale)
        scales.update({module: scale for module, outputs in made.items() if outputs is inputs[0]})

    with ExitStack() as stack:
        for module in convolutions:
            stack.enter_context(module.register_forward_hook(keep))
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
                stack.enter_context(module.register_forward_pre_hook(match))
        run()
    return scales


def route_convolution(module: Any, matrix: Matrix, scale: Tensor | None) -> None:
    """Have `matrix` do the module's product.

    A block of weights spans output channels, so a norm's `scale` changes what a cast loses. It
    goes into the weights and comes out of the outputs, which leaves the network as it is.
    """
    matrix.scale = scale

    def forward(images: Tensor) -> Tensor:
        outputs = matrix.multiply(_patches(module, images))
        if scale is not None:
            outputs = outputs / scale.to(outputs.dtype)
        if module.bias is not None:
            outputs = outputs + module.bias.to(outputs.dtype)
        return outputs.permute(0, 3, 1, 2).contiguous()

    module.forward = forward


def _patches(module: Any, images: Tensor) -> Tensor:
    """[images, rows, columns, kernel rows x kernel columns x channels]."""
    spans = [d * (k - 1) + 1 for d, k in zip(module.dilation, module.kernel_size, strict=True)]
    if module.padding == "same":
        rows, columns = (((span - 1) // 2, span // 2) for span in spans)
    else:
        rows, columns = ((p, p) for p in ((0, 0) if module.padding == "valid" else module.padding))
    patches = pad(images.permute(0, 2, 3, 1), (0, 0, *columns, *rows))
    for axis, span, stride in zip((1, 2), spans, module.stride, strict=True):
        patches = patches.unfold(axis, span, stride)
    patches = patches[..., :: module.dilation[0], :: module.dilation[1]]
    return torch.flatten(patches.movedim(3, -1), 3)
