"""Experts that a checkpoint holds as modules which transformers does not make a stack of.

Quantisers split Llama 4's and Granite's stacks so, and llm-compressor renames Mixtral's modules.
"""

import re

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
# The end of a key, after the block that holds the experts: of one expert's module, or of a stack.
_IN_EXPERTS = re.compile(r"(\.experts\.\d+)?\.\w+\.\w+$")


def restacked(
    model: LoadedModel, tensors: dict[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    """The tensors to load, and the parameters to replace afterwards.

    In the former, the original's tensors take the place of such modules, so that all else loads.
    """
    tensors, stacks = dict(tensors), {}
    for name, matrix in model.matrices.items():
        if not (matrix.weight.fused and matrix.weight.role in _MODULES):
            continue
        originals = {one.key: one for one in deferred.sources(matrix.recipe)}
        parent = _IN_EXPERTS.sub("", next(iter(originals)))
        keys = [
            [
                f"{parent}.experts.{expert}.{module}.weight"
                for module in _MODULES[matrix.weight.role]
            ]
            for expert in range(matrix.weight.experts)
        ]
        if originals.keys().isdisjoint(tensors) and all(k in tensors for own in keys for k in own):
            stacks[name] = _stack(model, matrix, [[tensors.pop(k) for k in own] for own in keys])
            tensors |= originals
    return tensors, stacks


def _stack(model: LoadedModel, matrix: Matrix, experts: list[list[Stored]]) -> Tensor:
    shape = (matrix.outputs // len(experts[0]), matrix.inputs)

    def module(one: Stored) -> Tensor:
        if one.shape != shape or not one.torch_dtype.is_floating_point:
            raise InputError(
                f"{one.file} holds {one.key} as {list(one.shape)} in {one.dtype}, and the original "
                f"has {list(shape)} values there"
            )
        values: Tensor = Deferred(one, shape, torch.float32, model.device)
        return values

    stack = torch.stack([torch.cat([module(one) for one in own]) for own in experts])
    return stack.transpose(1, 2) if matrix.weight.layout == "in_out" else stack
