"""A linear module that has code of its own. That code runs, and we step in at its product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

Multiply = Callable[[Tensor, Tensor | None], Tensor]  # from inputs and a bias

_KEEP_VALUES = (
    Tensor.to,
    Tensor.float,
    Tensor.type,
    Tensor.type_as,
    Tensor.contiguous,
    Tensor.detach,
    Tensor.data.__get__,  # type: ignore[attr-defined]
)
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_SWAPS = (Tensor.transpose, torch.transpose)
_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


def through(module: Any, multiply: Multiply) -> Callable[..., Any]:
    """A `forward` for the module in which `multiply` does the product with its weight."""
    if not has_own_code(module):
        return lambda inputs: multiply(inputs, module.bias)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with AtProduct(module, multiply):
            return type(module).forward(module, *args, **kwargs)

    return forward


def is_plain_product(module: Any) -> bool:
    """Whether all that a linear module does with its weight is to multiply by the whole of it.

    One that normalises or quantises it first, or multiplies by parts of it, does more.
    """
    if not has_own_code(module):
        return True
    weight = module.weight
    outputs, inputs = reversed(weight.shape) if isinstance(module, Conv1D) else weight.shape
    mode = AtProduct(module, lambda given, _: given.new_zeros(*given.shape[:-1], outputs))
    rows = weight.new_zeros(1, 2, inputs)
    try:
        with mode:
            type(module).forward(module, rows)
    except Exception:  # whatever its code raises on inputs of another shape than it expects
        return False
    return mode.has_multiplied and not mode.has_other_uses


def has_own_code(module: Any) -> bool:
    return type(module).forward not in (nn.Linear.forward, Conv1D.forward)


class AtProduct(TorchFunctionMode):
    """Within it, `multiply` does each product with the whole of the module's weight."""

    def __init__(self, module: Any, multiply: Multiply) -> None:
        self.has_multiplied = self.has_other_uses = False
        self._multiply = multiply
        # The weight, its casts and its transposes, with whether each is [out, in]. Each is kept,
        # or a later tensor could be given its id.
        self._forms = {id(module.weight): (module.weight, not isinstance(module, Conv1D))}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if product := self._product(func, args, kwargs):
            self.has_multiplied = True
            return self._multiply(*product)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._follow(func, args, kwargs, result)
        return result

    def _product(self, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor | None] | None:
        """Its inputs and its bias, if the call is a product with the weight."""
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if self._is_out_in(given["weight"]):
                return given["input"], given.get("bias")
        elif func in _MATMULS and not kwargs and self._is_out_in(args[1]) is False:
            return args[0], None
        elif func is torch.addmm and not kwargs and self._is_out_in(args[2]) is False:
            return args[1], args[0]
        return None

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        is_out_in = self._is_out_in(args[0]) if args else None
        if is_out_in is not None and func in _KEEP_VALUES:
            self._forms[id(result)] = result, is_out_in
        elif is_out_in is not None and func in (*_TRANSPOSES, *_SWAPS):
            self._forms[id(result)] = result, not is_out_in
        elif func not in _KEEP_VALUES:  # a cast of another tensor takes only the weight's dtype
            self.has_other_uses |= any(
                id(each) in self._forms for each in tree_leaves((args, kwargs))
            )

    def _is_out_in(self, tensor: object) -> bool | None:
        """None unless it is a form of the weight."""
        return self._forms[id(tensor)][1] if id(tensor) in self._forms else None
