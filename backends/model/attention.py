"""Attention over long windows, kept to the kernels that never hold a score for each pair."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FusedAttention(TorchFunctionMode):
    """torch holds all the scores where heads share keys in float32 on a GPU, and where values are
    narrower than keys on a CPU. Repeating the one and padding the other changes no result."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _fused(*args, **kwargs or {})
        return func(*args, **kwargs or {})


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
