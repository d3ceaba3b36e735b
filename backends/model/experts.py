"""Running a stack of experts one at a time, so that each has a matmul of its own to round and tap.

Most modules follow the interface that transformers gives them, private methods included. In any
other, we step in where its own code multiplies by the stack.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mpconsole.core.precision.inventory import Layout

# From inputs, a bias, the expert, and the places of its tokens in the batch.
Multiply = Callable[[Tensor, Tensor | None, int, Tensor | None], Tensor]
# Given a parameter's name and the layout that its use implies. None leaves the product alone.
Multiplier = Callable[[str, Layout], Multiply | None]

_BATCHED = (torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__)


def expert_projections(module: Any) -> tuple[str, ...]:
    """The names of the module's two 3-D parameters. Empty unless it has the interface."""
    if not hasattr(module, "is_transposed"):
        return ()
    return ("gate_up_proj" if _is_gated(module) else "up_proj", "down_proj")


def expert_forward(module: Any, products: Mapping[str, Multiply]) -> Callable[..., Tensor]:
    """A `forward` for the module that does each projection through `products[its name]`."""
    first, second = expert_projections(module)
    activate = module._apply_gate if _is_gated(module) else module.act_fn

    def project(name: str, inputs: Tensor, expert: int, tokens: Tensor) -> Tensor:
        biases = getattr(module, f"{name}_bias", None)
        return products[name](inputs, None if biases is None else biases[expert], expert, tokens)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            inner = activate(project(first, hidden_states[tokens], expert, tokens))
            outputs = project(second, inner, expert, tokens)
            if getattr(module, "has_post_expert_norm", False):
                outputs = module._apply_post_expert_norm(outputs, torch.full_like(tokens, expert))
            weighted = outputs * top_k_weights[tokens, ranks, None]
            mixed.index_add_(0, tokens, weighted.to(mixed.dtype))
        return mixed

    return forward


def own_stacks(module: Any) -> dict[str, Tensor]:
    """The 3-D parameters of a module that lacks the interface. A convolution's is no stack."""
    found = () if expert_projections(module) else module.named_parameters(recurse=False)
    return {name: each for name, each in found if each.ndim == 3 and name != "weight"}


def step_into(module: Any, multiplier: Multiplier) -> None:
    """Have `multiplier` do the products that the module's own code takes with its stacks."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _SteppingIn(own_stacks(module), multiplier):
            return own(*args, **kwargs)

    module.forward = forward


class _SteppingIn(TorchFunctionMode):
    def __init__(self, stacks: dict[str, Tensor], multiplier: Multiplier) -> None:
        self._names = {id(stack): name for name, stack in stacks.items()}
        self._multiplier = multiplier
        # Each tensor is kept, or a later one could be given its id.
        self._picked: dict[int, tuple[Tensor, str, int]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, second = kwargs or {}, id(args[1]) if len(args) > 1 else None
        if func in _BATCHED and second in self._names and args[0].ndim == 3:
            if multiply := self._multiplier(self._names[second], "in_out"):
                return _every_expert(args[0], args[1].shape, multiply)
        elif second in self._picked and func in (functional.linear, *_BATCHED):
            _, name, expert = self._picked[second]
            layout: Layout = "out_in" if func is functional.linear else "in_out"
            if multiply := self._multiplier(name, layout):
                return multiply(args[0], args[2] if args[2:] else kwargs.get("bias"), expert, None)
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and id(args[0]) in self._names and _is_index(args[1]):
            self._picked[id(result)] = result, self._names[id(args[0])], int(args[1])
        return result


def _every_expert(inputs: Tensor, shape: torch.Size, multiply: Multiply) -> Tensor:
    """Llama 4 gives every expert every token, as zeros where the router has not chosen it."""
    outputs = inputs.new_zeros(shape[0], inputs.shape[1], shape[2])
    for expert, rows in enumerate(inputs.expand(shape[0], -1, -1).unbind()):
        if len(tokens := rows.any(-1).nonzero()[:, 0]):
            outputs[expert, tokens] = multiply(rows[tokens], None, expert, tokens).to(outputs)
    return outputs


def _is_index(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, Tensor) and value.ndim == 0)


def _is_gated(module: Any) -> bool:
    return hasattr(module, "gate_up_proj")
