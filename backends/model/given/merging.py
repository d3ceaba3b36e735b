"""The weights that vLLM multiplies by, where they are not simply those that a checkpoint holds.

It makes one matrix of q, k and v, and one of gate and up. Such a matrix has room for only one
scale of the whole, so its parts all get the largest of theirs.
"""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from mpconsole.backends.model.deferred import Rearrangement, Recipe
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.quantised.tensors import Dequantised, Scaled
from mpconsole.backends.model.shards import Stored

Matrices = dict[str, list[Dequantised]]  # those that make up each parameter, by its name

_HALVES = {torch.bfloat16: "BF16", torch.float16: "F16"}


def merged_with(model: LoadedModel, name: str, matrices: Matrices) -> list[Dequantised]:
    """Its own matrices, and those in the same format that vLLM makes one module of with them."""
    parts = (matrices.get(part.weight.name, []) for part in model.matmuls[name].merged)
    return [one for part in parts for one in part if one.format == matrices[name][0].format]


def decode_as_served(
    model: LoadedModel,
    parameters: Mapping[str, Any],
    matrices: Matrices,
    with_input_casts: Set[str],
    dtype: torch.dtype | None,
) -> list[str]:
    """Changes the `parameters`' recipes, and gives notes on that.

    With quantised inputs vLLM multiplies the codes themselves, and so loses nothing more.
    Otherwise it first decodes them to the model's `dtype`.
    """
    notes: dict[str, str] = {}  # the first for each format
    for name, own in matrices.items():
        has_input_cast = name in with_input_casts
        served = {one.key: one for one in own}
        for parts in _joined(model, name, matrices):
            if largest := _with_largest_scale(parts, has_input_cast=has_input_cast):
                for one in parts:
                    if one.key in served and _whole_scale(one) < _whole_scale(largest):
                        served[one.key] = _under_scale_of(largest, one)
                        notes.setdefault(one.format, _note(largest))
        decoded = "F32" if has_input_cast else _HALVES.get(dtype or torch.bfloat16, "F32")
        served = {key: replace(one, dtype=decoded) for key, one in served.items()}
        parameters[name].recipe = _with_sources(parameters[name].recipe, served)
    return list(notes.values())


def _joined(model: LoadedModel, name: str, matrices: Matrices) -> Iterator[list[Scaled]]:
    """The parts of this parameter's merged module, or of each of its experts."""
    by_parent: dict[str, list[Scaled]] = {}
    for one in merged_with(model, name, matrices) if name in model.matmuls else ():
        if isinstance(one, Scaled) and len(one.shape) == 2:
            by_parent.setdefault(one.key.rsplit(".", 2)[0], []).append(one)
    return (parts for parts in by_parent.values() if len(parts) > 1)


def _with_largest_scale(parts: list[Scaled], *, has_input_cast: bool) -> Scaled | None:
    """None if each keeps its own. Without FP8 inputs, FP8 weights get a scale for each row."""
    if not (parts[0].format == "nvfp4" or (parts[0].format == "fp8_tensor" and has_input_cast)):
        return None
    # One that is not a number spoils only its own matrix, so that it is the one to be blamed.
    sound = (one for one in parts if math.isfinite(_whole_scale(one)))
    return max(sound, key=_whole_scale, default=None)


def _whole_scale(matrix: Scaled) -> float:
    """As it is stored: vLLM takes the largest divisor too."""
    return float((matrix.divisor or matrix.multiplier or matrix.scales).read())


def _under_scale_of(largest: Scaled, matrix: Scaled) -> Scaled:
    if matrix.format == "nvfp4":  # its codes stay, and so stand for other values
        return replace(matrix, divisor=largest.divisor, multiplier=largest.multiplier)
    return replace(matrix, rescaled_to=_whole_scale(largest))


def _note(largest: Scaled) -> str:
    if largest.format == "nvfp4":
        return (
            f"The global scale of {largest.key} is larger than that of a matrix that vLLM merges "
            "it with. vLLM gives it to both, and so does the emulator."
        )
    return (
        "vLLM casts FP8 matrices that it merges again, to the largest of their scales, and so "
        "does the emulator. transformers does not, and loses a little less."
    )


def _with_sources(recipe: Recipe, new: Mapping[str, Stored]) -> Recipe:
    if isinstance(recipe, Stored):
        return new.get(recipe.key, recipe)
    arguments = tree_map_only(
        (Stored, Rearrangement), lambda each: _with_sources(each, new), recipe.arguments
    )
    return replace(recipe, arguments=arguments)
