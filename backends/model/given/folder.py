"""A folder of safetensors, quantised or not, in the terms of the model that it was made from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model import deferred, fitting, hub, loading
from mpconsole.backends.model.deferred import Deferred
from mpconsole.backends.model.given import settings
from mpconsole.backends.model.given.contents import Contents
from mpconsole.backends.model.given.declared import KV_FORMAT, Declared, Inputs
from mpconsole.backends.model.given.merging import Matrices, decode_as_served, merged_with
from mpconsole.backends.model.given.stacks import restacked
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.quantised.config import Numbers, Quantisation, quantisation_of
from mpconsole.backends.model.quantised.tensors import Dequantised
from mpconsole.backends.model.shards import Stored
from mpconsole.backends.model.sources import is_left_over, read_checkpoint, stored_tensors
from mpconsole.core.errors import InputError
from mpconsole.core.measure.adapters import check_no_adapter
from mpconsole.core.measure.checkpoints import StoredAs
from mpconsole.core.measure.models import CONFIG, model_source, weight_bytes
from mpconsole.core.measure.protocol import Setup

_PLAIN_NAMES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
_BFLOAT16_STEP = 2**-7  # at most, as a share of a value
_ADVICE = "give a checkpoint in compressed-tensors, GPTQ, AWQ, FP8, NVFP4 or GGUF"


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
    tensors, stacks = restacked(model, read_checkpoint(folder))
    network, notes = _network(setup, original, stated, tensors, folder)
    loading.place(network, model.device)
    notes += _check_buffers(model.network, network, name)
    parameters = dict(network.named_parameters(remove_duplicate=False)) | stacks

    matrices = _quantised(parameters)
    numbers = {
        each: _numbers(declared, each, own, has_text_half=bool(model.inventory.text_half))
        for each, own in matrices.items()
        if each in model.matmuls
    }
    inputs = {
        each: declared.inputs(own, matrices[each], merged_with(model, each, matrices))
        for each, own in numbers.items()
        if own
    }
    formats = {
        each: _stored_as(tensor, inputs.get(each))
        for each, tensor in parameters.items()
        if tensor.ndim > 1
    }
    notes += decode_as_served(model, parameters, matrices, inputs.keys(), stated.dtype)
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


def _check_buffers(original: Any, network: Any, name: str) -> list[str]:
    """The emulator keeps the original's, such as a router's biases. Gives a note if any differ."""
    saved, rounded = network.state_dict(keep_vars=True), []
    for key, theirs in network.named_buffers():
        if key in saved and not torch.equal(theirs, ours := original.get_buffer(key)):
            if not torch.allclose(theirs, ours, rtol=_BFLOAT16_STEP, atol=_BFLOAT16_STEP**2):
                raise InputError(
                    f"{name} is not the same model: its {key} differs from the original's, and is "
                    "no weight that we can put in its place"
                )
            rounded.append(key)
    if not rounded:
        return []
    return [f"It has rounded buffers, such as {rounded[0]}. They are measured as the original's."]


def _sources(tensor: Tensor) -> Iterator[Stored]:
    return deferred.sources(tensor.recipe) if isinstance(tensor, Deferred) else iter(())


def _quantised(parameters: Mapping[str, Tensor]) -> Matrices:
    found = {
        name: [one for one in _sources(tensor) if isinstance(one, Dequantised)]
        for name, tensor in parameters.items()
    }
    return {name: own for name, own in found.items() if own}


def _numbers(
    declared: Declared, name: str, own: list[Dequantised], *, has_text_half: bool
) -> Numbers | None:
    """What the parameter's inputs are cast to."""
    # Its maker loaded a vision-language model whole, where we may have only the text half.
    names = [name, name.replace(".", ".language_model.", 1)] if has_text_half else [name]
    first, *others = (declared.numbers_of(one, names) for one in own)
    if any(other != first for other in others):
        raise InputError(
            f"{declared.name} casts the inputs of {name} in several ways, which vLLM refuses"
        )
    return first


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
