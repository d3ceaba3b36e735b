"""A config against its checkpoint's tensors, which outrank it.

Where the tensors leave no doubt, the config is corrected. Any other disagreement is refused:
transformers would fill the gaps with random values, and leave out what it has no place for.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Deferred
from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.quantised.tensors import Dequantised
from mpconsole.backends.model.shards import Stored
from mpconsole.backends.model.sources import have_same_values
from mpconsole.core.errors import InputError
from mpconsole.core.measure.adapters import HOW_TO_MERGE
from mpconsole.core.measure.models import CONFIG
from mpconsole.core.precision.inventory import reason_to_keep

_FLOATS = ("BF16", "F16", "F32", "F64")
_LARGE = 1 << 20  # elements
_IN_A_LAYER = re.compile(r"\.\d+\.")
_ADAPTER = re.compile(
    r"(^|\.)(lora_[AaBb]|lora_embedding_[AB]|base_layer|modules_to_save|token_adapter|ia3_l|"
    r"prompt_encoder|prompt_embeddings)(\.|$)"
)
# What older code and trainers saved beside the weights, and nothing computes with.
_LEFT_OVER = re.compile(
    r"(inv_freq|(cos|sin)_cached|embed_positions|position_ids|masked_bias|causal_mask|"
    r"(attn|attention)\.bias|num_batches_tracked|_extra_state|\.[kv]_scale)$"
)
# Only a layer that drafts further tokens has these. It is stored as one more of the stack.
_DRAFTING = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head|mtp\w*)\.")


def stored_dtype(tensors: Iterable[Stored]) -> torch.dtype | None:
    """That of most of the values. None if they are quantised."""
    sizes: Counter[torch.dtype | None] = Counter()
    for one in tensors:
        if one.is_readable:
            sizes[one.torch_dtype if one.dtype in _FLOATS else None] += one.elements
    return sizes.most_common(1)[0][0] if sizes else None


def corrections(network: Any, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """The settings of a language model that its tensors contradict. `network` may be empty."""
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    is_tied = getattr(head, "weight", None) is embedding.weight
    own = _stored_weight(network, head, tensors) if is_tied else None
    table = _stored_weight(network, embedding, tensors) or own  # some savers keep only the head
    if table is None:
        return {}
    found: dict[str, Any] = {}
    vocabulary = getattr(network.config.get_text_config(), "vocab_size", None)
    if vocabulary and (added := table.shape[0] - len(embedding.weight)):
        found["vocab_size"] = vocabulary + added
    if own and own != table and not have_same_values(own, table):
        found["tie_word_embeddings"] = False
    return found


def correction_notes(name: str, found: Mapping[str, Any]) -> list[str]:
    return [
        f"The tensors of {name} contradict its {CONFIG}: it is measured with {setting} "
        f"{str(value).lower()}, and a checkpoint's config says so."
        for setting, value in found.items()
    ]


def _stored_weight(network: Any, module: Any, tensors: Mapping[str, Stored]) -> Stored | None:
    """By the end of its name, since transformers renames the start as it loads."""
    path = next(path for path, each in network.named_modules() if each is module)
    ending = f".{path.rpartition('.')[2]}.weight"
    alike = [
        one
        for key, one in tensors.items()
        if f".{key}".endswith(ending) and len(one.shape) == 2 and not _IN_A_LAYER.search(key)
    ]
    return tensors.get(f"{path}.weight") or (alike[0] if len(alike) == 1 else None)


def without_spare_biases(network: Any, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """GPTQ's packers give a bias of zeros to each module that has none. `network` may be empty."""

    def ending(name: str) -> tuple[str, ...]:  # transformers renames the start as it loads
        return tuple(name.split(".")[-2:])

    places = {ending(name) for name, _ in network.named_parameters(remove_duplicate=False)}

    def is_spare(key: str) -> bool:
        module, _, leaf = key.rpartition(".")
        if leaf != "bias" or not isinstance(tensors.get(f"{module}.weight"), Dequantised):
            return False
        return ending(key) not in places and not tensors[key].read().any()

    return {key: one for key, one in tensors.items() if not is_spare(key)}


class LeavingGaps(TorchFunctionMode):
    """transformers makes up each parameter that it lacks, which could take all the memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and _is_large_gap(args[0]):
            return func(args[0])
        return func(*args, **kwargs or {})


def _is_large_gap(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_meta and tensor.numel() > _LARGE


def check_fit(model: str, network: Any, report: Mapping[str, Any]) -> None:
    """`report` is what transformers says of loading `network`."""
    unexpected = sorted(report["unexpected_keys"])
    if adapted := next(filter(_ADAPTER.search, unexpected), None):
        raise InputError(
            f"{model} holds an adapter ({adapted}), which would not be measured: {HOW_TO_MERGE}"
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, described = mismatched[0]
        raise InputError(
            f"the checkpoint of {model} holds {key} as {list(stored)}, and its {CONFIG} describes "
            f"{list(described)}: give it the config that it was saved with"
        )
    gaps = (name for name, parameter in network.named_parameters() if parameter.is_meta)
    if missing := sorted({*report["missing_keys"], *gaps}):
        hint = _hint(network, missing, unexpected)
        raise InputError(f"the checkpoint of {model} lacks {missing[0]}{hint}")
    if unused := _unused(network, set(unexpected)):
        raise InputError(
            f"the checkpoint of {model} holds {unused[0]}, which the model of its {CONFIG} has no "
            "place for: give it the config that it was saved with"
        )
    for name, parameter in network.named_parameters():
        if isinstance(parameter, Deferred) and parameter.is_floating_point():
            for one in deferred.sources(parameter.recipe):
                if one.dtype not in _FLOATS:
                    raise InputError(
                        f"the checkpoint of {model} holds {name} as {one.dtype} codes: give the "
                        "model that it was made from"
                    )


def _hint(network: Any, missing: list[str], unexpected: list[str]) -> str:
    """A model that was saved without its head looks just like one whose head is tied."""
    last = missing[-1]
    if wrapped := next((key for key in unexpected if key.endswith(f".{last}")), None):
        return (
            f", as its keys start with {wrapped.removesuffix(last)!r}, which no loader expects: "
            "save the model without the wrapper that it was trained in"
        )
    if len(missing) == 1:
        module = network.get_submodule(missing[0].rpartition(".")[0])
        if module is network.get_output_embeddings() and missing[0].endswith(".weight"):
            return f": if the embedding is its head, set tie_word_embeddings in its {CONFIG}"
    return f", which its {CONFIG} describes"


def _unused(network: Any, unexpected: Set[str]) -> list[str]:
    """Those in its layers or in one of its modules, and norms beside its layers. The rest are of
    other towers and heads."""
    stack = find_layers(network)[0]
    owners = {
        name.rpartition(".")[0] for name, _ in network.named_parameters(remove_duplicate=False)
    }
    beside = {stack.rpartition(".")[0], f"{network.base_model_prefix}.embeddings"} - {""}
    names = {key: _in_network(network, key) for key in unexpected if not _LEFT_OVER.search(key)}
    drafts = {layer_of(name, stack) for name in names.values() if _DRAFTING.search(name)}

    def is_its_own(name: str) -> bool:
        if (layer := layer_of(name, stack)) is not None:
            return layer not in drafts
        module = name.rpartition(".")[0]
        parent, _, leaf = module.rpartition(".")
        is_its_norm = parent in beside and "norm" in leaf.lower() and not reason_to_keep(module)
        return (is_its_norm and not _DRAFTING.search(name)) or module in owners - {""}

    return sorted(key for key, name in names.items() if is_its_own(name))


def _in_network(network: Any, key: str) -> str:
    """A base model's checkpoint lacks the prefix that a model with a head gives it."""
    return key if hasattr(network, key.partition(".")[0]) else f"{network.base_model_prefix}.{key}"
