"""Fused experts, run one at a time so that each has a matmul of its own to round and to tap.

This follows the interface that transformers gives to its expert modules, which says how the
matrices are laid out and gated.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Multiply = Callable[[Tensor, Tensor | None, int], Tensor]  # inputs, bias, expert


def projections(module: Any) -> tuple[str, ...]:
    """The names of the module's two 3-D parameters. Empty unless it holds fused experts."""
    if not hasattr(module, "is_transposed") or not hasattr(module, "_apply_gate"):
        return ()
    return ("gate_up_proj" if _is_gated(module) else "up_proj", "down_proj")


def expert_forward(module: Any, multiply: Mapping[str, Multiply]) -> Callable[..., Tensor]:
    """A `forward` for the module that does each projection through `multiply[its name]`."""
    first, second = projections(module)
    activate = module._apply_gate if _is_gated(module) else module.act_fn

    def project(name: str, inputs: Tensor, expert: int) -> Tensor:
        biases = getattr(module, f"{name}_bias", None)
        return multiply[name](inputs, None if biases is None else biases[expert], expert)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            inner = activate(project(first, hidden_states[tokens], expert))
            outputs = project(second, inner, expert)
            if getattr(module, "has_post_expert_norm", False):
                outputs = module._apply_post_expert_norm(outputs, torch.full_like(tokens, expert))
            weighted = outputs * top_k_weights[tokens, ranks, None]
            mixed.index_add_(0, tokens, weighted.to(mixed.dtype))
        return mixed

    return forward


def _is_gated(module: Any) -> bool:
    return hasattr(module, "gate_up_proj")
