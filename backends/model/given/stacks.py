"""Experts that the original holds as one stack, and a checkpoint as a module each.

Quantisers split Llama 4's and Granite's so, as vLLM reads them. transformers does not join those.
"""

import torch
from torch import Tensor

from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Deferred
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError

# By a stack's role, each expert's modules, in the order of their outputs.
_MODULES = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


def restacked(
    model: LoadedModel, tensors: dict[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    """The tensors to load, and the parameters to replace afterwards.

    In the former, the original's stack takes the place of such modules, so that all else loads.
    """
    tensors, stacks = dict(tensors), {}
    for name, matrix in model.matrices.items():
        stack, *others = deferred.sources(matrix.recipe) if matrix.weight.fused else [None]
        if stack is None or others or stack.key in tensors or matrix.weight.role not in _MODULES:
            continue
        parent, modules = stack.key.rsplit(".", 2)[0], _MODULES[matrix.weight.role]
        keys = [
            [f"{parent}.experts.{expert}.{module}.weight" for module in modules]
            for expert in range(matrix.weight.experts)
        ]
        if all(key in tensors for own in keys for key in own):
            stacks[name] = _stack(
                model, matrix, [[tensors.pop(key) for key in own] for own in keys]
            )
            tensors[stack.key] = stack
    return tensors, stacks


def _stack(model: LoadedModel, matrix: Matrix, experts: list[list[Stored]]) -> Tensor:
    shape = (matrix.outputs // len(experts[0]), matrix.inputs)

    def module(one: Stored) -> Tensor:
        if one.shape != shape or not one.torch_dtype.is_floating_point:
            raise InputError(
                f"{one.file} holds {one.key} as {list(one.shape)} in {one.dtype}, and the original "
                f"has {list(shape)} values there"
            )
        return Deferred(one, shape, torch.float32, model.device)

    stack = torch.stack([torch.cat([module(one) for one in own]) for own in experts])
    return stack.transpose(1, 2) if matrix.weight.layout == "in_out" else stack
