"""Attention, kept to the kernels that are quick, and that never hold a score for each pair."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class FusedAttention(TorchFunctionMode):
    """torch holds all the scores where heads share keys in float32 on a GPU, and where values are
    narrower than keys on a CPU. Repeating the one and padding the other changes no result."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            attend = _in_float32 if is_slow_in_bfloat16(args[0].device) else _fused
            return attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def is_slow_in_bfloat16(device: torch.device) -> bool:
    """As it is about to run. A CPU's backward pass takes twice as long as in float32."""
    return device.type == "cpu" and torch.is_autocast_enabled("cpu")


def _in_float32(*args: Any, **kwargs: Any) -> Tensor:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return _fused(*args, **kwargs).bfloat16()


def _fused(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Tensor:
    if enable_gqa:
        sharing = query.shape[-3] // key.shape[-3]
        key, value = (each.repeat_interleave(sharing, -3) for each in (key, value))
    width = value.shape[-1]
    if width < key.shape[-1]:
        value = functional.pad(value, (0, key.shape[-1] - width))
    return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)[..., :width]
