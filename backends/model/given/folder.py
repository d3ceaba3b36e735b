"""A folder of safetensors, quantised or not, in the terms of the model that it was made from."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mpconsole.backends.model import deferred, fitting, hub, loading
from mpconsole.backends.model.deferred import Deferred, Rearrangement, Recipe
from mpconsole.backends.model.given import settings
from mpconsole.backends.model.given.contents import Contents
from mpconsole.backends.model.given.declared import KV_FORMAT, Declared, Inputs
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.quantised.config import Numbers, Quantisation, quantisation_of
from mpconsole.backends.model.quantised.tensors import Dequantised, Scaled
from mpconsole.backends.model.shards import Stored
from mpconsole.backends.model.sources import is_left_over, read_checkpoint, stored_tensors
from mpconsole.core.errors import InputError
from mpconsole.core.measure.adapters import check_no_adapter
from mpconsole.core.measure.checkpoints import StoredAs
from mpconsole.core.measure.models import CONFIG, model_source, weight_bytes
from mpconsole.core.measure.protocol import Setup

_PLAIN_NAMES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
_HALVES = {torch.bfloat16: "BF16", torch.float16: "F16"}
_ADVICE = "give a checkpoint in compressed-tensors, GPTQ, AWQ, FP8, NVFP4 or GGUF"

_Matrices = dict[str, list[Dequantised]]  # those that make up each parameter, by its name


def checkpoint_folder(path_or_hub_name: str) -> Path:
    """The folder, with all its weights. One that we cannot decode is not downloaded."""
    source = model_source(path_or_hub_name)
    setup = Setup(model=source)
    folder = hub.fetch_description(setup)
    _check_readable(source, folder)
    return hub.fetch_model(setup)


def read_folder(model: LoadedModel, setup: Setup, folder: Path) -> Contents:
    """Reads headers and a few scales. The matrices stay on disk."""
    folder = folder.absolute()
    name = str(folder)
    described = _check_readable(name, folder)
    hub.missing_weights(name, folder)  # which refuses pickles, and shards that are not there
    original = loading.load_config(setup, model.folder)
    stated = settings.stated_config(original, folder)
    settings.check_settings(original, stated, folder)
    settings.check_vocabulary(model.folder, folder)
    declared = Declared(name, described or Quantisation(), stored_tensors(folder))
    declared.check()
    tensors = read_checkpoint(folder)
    network, notes = _network(setup, original, stated, tensors, folder)
    loading.place(network, model.device)
    parameters = network.state_dict(keep_vars=True)

    matrices = _quantised(parameters)
    numbers = {
        each: _numbers(declared, each, own)
        for each, own in matrices.items()
        if each in model.matmuls
    }
    inputs = {
        each: declared.inputs(own, matrices[each], _merged(model, each, matrices))
        for each, own in numbers.items()
        if own
    }
    formats = {
        each: _stored_as(tensor, inputs.get(each))
        for each, tensor in parameters.items()
        if tensor.ndim > 1
    }
    notes += _decode_as_served(model, parameters, matrices, inputs, stated.dtype)
    heads = getattr(original.get_text_config(), "num_key_value_heads", 1)
    kv_cast = declared.kv_cast(_layers(model, parameters), heads)
    if kv_cast and not model.has_kv_cache:
        notes.append("Its KV cache is measured uncast: the emulator cannot reach this model's.")
        kv_cast = None
    if any(each.format.endswith("_tensor") for each in inputs.values()):
        notes.append("Its activations share a scale across a batch, so a server's will differ.")
    is_quantised = bool(matrices or kv_cast)
    if described and not is_quantised:
        notes.append(
            f"Its {CONFIG} says that it is quantised, by {described.quant_method}, but its tensors "
            "are not: they are measured as they are, and a runtime may refuse them."
        )
    return Contents(
        method=described.method if described and is_quantised else "safetensors",
        bytes=weight_bytes(folder) or 0,
        parameters=parameters,
        formats=formats,
        input_casts={each: own.cast for each, own in inputs.items()},
        kv_cast=kv_cast,
        kv_cache=KV_FORMAT if kv_cast else None,
        notes=tuple(notes),
    )


def _check_readable(name: str, folder: Path) -> Quantisation | None:
    """From its small files alone. Gives what they say of its quantisation."""
    check_no_adapter(name, folder)
    if not (folder / CONFIG).is_file():
        raise InputError(f"{name} has no {CONFIG}, so no runtime can load it")
    if (described := quantisation_of(folder)) and not is_left_over(described, folder):
        described.check(name, _ADVICE)
    return described


def _network(
    setup: Setup, original: Any, stated: Any, tensors: dict[str, Stored], folder: Path
) -> tuple[Any, list[str]]:
    """The original's network with the checkpoint's tensors, and notes. It changes `original`."""

    def tie(is_tied: bool) -> None:
        for each in (original, original.get_text_config()):
            each.tie_word_embeddings = is_tied

    found: dict[str, Any] = {}
    if loading.objective_of(original) != "image":
        tie(
            any(
                getattr(c, "tie_word_embeddings", False) for c in (stated, stated.get_text_config())
            )
        )
        found = fitting.corrections(loading.empty_network(setup, original), tensors)
    if "vocab_size" in found:
        raise InputError(
            f"{folder} has another vocabulary: its embedding is for {found['vocab_size']:,} "
            f"tokens, and the original's for {original.get_text_config().vocab_size:,}"
        )
    notes = []
    if "tie_word_embeddings" in found:
        tie(False)
        notes.append(
            f"Its head differs from its embedding, and is measured as it is stored. Its {CONFIG} "
            "ties the two, so vLLM would use the embedding."
        )
    empty = loading.empty_network(setup, original)
    return loading.fill_network(str(folder), empty, tensors, torch.float32), notes


def _sources(tensor: Tensor) -> Iterator[Stored]:
    return deferred.sources(tensor.recipe) if isinstance(tensor, Deferred) else iter(())


def _quantised(parameters: Mapping[str, Tensor]) -> _Matrices:
    found = {
        name: [one for one in _sources(tensor) if isinstance(one, Dequantised)]
        for name, tensor in parameters.items()
    }
    return {name: own for name, own in found.items() if own}


def _numbers(declared: Declared, name: str, own: list[Dequantised]) -> Numbers | None:
    """What the parameter's inputs are cast to."""
    first, *others = (declared.numbers_of(one, name) for one in own)
    if any(other != first for other in others):
        raise InputError(
            f"{declared.name} casts the inputs of {name} in several ways, which vLLM refuses"
        )
    return first


def _merged(model: LoadedModel, name: str, matrices: _Matrices) -> list[Dequantised]:
    """Its own matrices, and those in the same format that vLLM makes one module of with them."""
    parts = (matrices.get(part.weight.name, []) for part in model.matmuls[name].merged)
    return [one for part in parts for one in part if one.format == matrices[name][0].format]


def _stored_as(tensor: Tensor, inputs: Inputs | None) -> StoredAs:
    if not (sources := list(dict.fromkeys(_sources(tensor)))):  # transformers has computed it
        return StoredAs(str(tensor.dtype).removeprefix("torch."), 8 * tensor.itemsize)
    names = (
        one.format if isinstance(one, Dequantised) else _PLAIN_NAMES.get(one.dtype, one.dtype)
        for one in sources
    )
    size = sum(part.nbytes for one in sources for part in one.on_disk)
    bits = 8 * size / max(1, sum(one.elements for one in sources))
    return StoredAs("+".join(dict.fromkeys(names)), bits, inputs.format if inputs else "")


def _layers(model: LoadedModel, parameters: Mapping[str, Tensor]) -> dict[str, int]:
    """The layer of each matrix, by its key in the checkpoint."""
    return {
        one.key: weight.layer
        for weight in model.inventory.weights
        if weight.layer is not None
        for one in _sources(parameters[weight.name])
    }


def _decode_as_served(
    model: LoadedModel,
    parameters: Mapping[str, Any],
    matrices: _Matrices,
    inputs: Mapping[str, Inputs],
    dtype: torch.dtype | None,
) -> list[str]:
    """Has each parameter decode to what vLLM multiplies by. Gives notes.

    With quantised inputs it multiplies the codes themselves, and so loses nothing more. Otherwise
    it first decodes them to the model's `dtype`.
    """
    rescaled, unequal = False, []
    for name, own in matrices.items():
        decoded = "F32" if name in inputs else _HALVES.get(dtype or torch.bfloat16, "F32")
        served: dict[Stored, Stored] = {one: replace(one, dtype=decoded) for one in own}
        for together in _sharing_a_scale(model, name, matrices):
            shared = _shared_scale(together, has_input_cast=name in inputs)
            for one in together:
                if one in served and (changes := shared.get(one.key)):
                    served[one] = replace(served[one], **changes)
                    rescaled |= "rescaled_to" in changes
                    unequal += [one.key] if "rescaled_to" not in changes else []
        parameters[name].recipe = _with_sources(parameters[name].recipe, served)
    notes = []
    if rescaled:
        notes.append(
            "vLLM casts FP8 matrices that it merges again, to the largest of their scales, and so "
            "does the emulator. transformers does not, and loses a little less."
        )
    if unequal:
        notes.append(
            f"The global scale of {unequal[0]} differs from that of a matrix that vLLM merges it "
            "with. It is measured with the largest of them, as vLLM serves it."
        )
    return notes


def _sharing_a_scale(model: LoadedModel, name: str, matrices: _Matrices) -> list[list[Scaled]]:
    """The matrices that vLLM joins: those of a merged module, or of each expert."""
    if name not in model.matmuls:
        return []
    by_parent: dict[str, list[Scaled]] = {}
    for one in _merged(model, name, matrices):
        if isinstance(one, Scaled) and len(one.shape) == 2:
            by_parent.setdefault(one.key.rsplit(".", 2)[0], []).append(one)
    return [together for together in by_parent.values() if len(together) > 1]


def _shared_scale(together: list[Scaled], *, has_input_cast: bool) -> dict[str, dict[str, Any]]:
    """By key, what changes in each matrix whose scale of the whole is not the largest."""
    first = together[0]
    if first.format == "nvfp4":
        field = "divisor" if first.divisor else "multiplier"
    elif first.format == "fp8_tensor" and has_input_cast:
        field = "scales"
    else:
        return {}
    held = {one.key: scale for one in together if (scale := getattr(one, field))}
    # One that is not a number spoils only its own matrix, so that it is the one to be blamed.
    values = {key: v for key, scale in held.items() if (v := scale.read().float()).isfinite().all()}
    largest = max(values, key=lambda key: values[key].item(), default="")
    lesser = [key for key, value in values.items() if value < values[largest]]
    if field == "scales":
        return {key: {"rescaled_to": values[largest].item()} for key in lesser}
    return {key: {field: held[largest]} for key in lesser}


def _with_sources(recipe: Recipe, new: Mapping[Stored, Stored]) -> Recipe:
    if isinstance(recipe, Stored):
        return new.get(recipe, recipe)
    arguments = tree_map_only(
        (Stored, Rearrangement), lambda each: _with_sources(each, new), recipe.arguments
    )
    return replace(recipe, arguments=arguments)
