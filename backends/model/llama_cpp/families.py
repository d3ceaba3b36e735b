"""The layout of the families whose metadata we write ourselves, from the model's config alone."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mpconsole.backends.model.deferred import Deferred
from mpconsole.backends.model.llama_cpp.layout import (
    FLOAT_TYPES,
    FileTensor,
    Layout,
    Part,
    as_bytes,
)
from mpconsole.backends.model.llama_cpp.vocabulary import add_vocabulary
from mpconsole.backends.model.model import LoadedModel
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import CONVERTER, SMALLEST_BLOCK, Family, known, usual_tensors
from mpconsole.core.precision.inventory import Inventory, Weight

ROTATED = ("q_proj", "k_proj")  # the modules whose outputs a rotary embedding turns

# By its type, the settings of a rotary embedding that we know how to pass on.
_ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}


def own_layout(network: Any, inventory: Inventory, tokenizer: Any, folder: Path) -> Layout:
    """`network` may be an empty one."""
    config = network.config
    try:
        family = _family(config)
        metadata = gguf.GGUFWriter(None, family.architecture)
        metadata.add_type("model")
        metadata.add_name(inventory.name)
        _add_sizes(metadata, config)
        _add_rope(metadata, config)
        add_vocabulary(metadata, tokenizer, folder, config)
        tensors = list(_tensors(network, inventory, family))
    except InputError as reason:
        raise InputError(
            f"cannot write GGUF metadata for {inventory.name}, as {reason}: "
            f"convert it with {CONVERTER}, and give that file as --gguf"
        ) from None
    return Layout(family.architecture, metadata.kv_data[0], tensors)


def _family(config: Any) -> Family:
    if not (family := known().families.get(config.model_type)):
        raise InputError(f"it is a {config.model_type}, and no Llama, Mistral or Qwen that we know")
    for setting, value in {"hidden_act": "silu", **family.requires}.items():
        if (own := getattr(config, setting, value)) != value:
            raise InputError(f"its {setting} is {own}, where llama.cpp assumes {value}")
    return family


def head_size(config: Any) -> int:
    size: int = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
    return size


def layer_configs(config: Any) -> list[Any]:
    """One for each layer, since some models' heads differ from layer to layer."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * int(config.num_hidden_layers)


def interleaved(rows: int, head: int) -> Tensor:
    """For each row of q or k in a file, the model's own: a head's two halves take turns."""
    return torch.arange(rows).view(-1, 2, head // 2).mT.flatten()


def tensor_names(architecture: str, layers: int) -> gguf.TensorNameMap:
    """From a checkpoint's keys to llama.cpp's names."""
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(architectures[architecture], layers)


def _add_sizes(metadata: gguf.GGUFWriter, config: Any) -> None:
    # In these architectures llama.cpp attends to all that came before, so it is this model only
    # within the sliding window.
    lengths = config.max_position_embeddings, getattr(config, "sliding_window", None)
    metadata.add_context_length(min(filter(None, lengths)))
    metadata.add_block_count(config.num_hidden_layers)
    metadata.add_vocab_size(config.vocab_size)
    metadata.add_embedding_length(config.hidden_size)
    metadata.add_feed_forward_length(config.intermediate_size)
    metadata.add_head_count(config.num_attention_heads)
    metadata.add_head_count_kv(config.num_key_value_heads)
    metadata.add_key_length(head_size(config))
    metadata.add_value_length(head_size(config))
    metadata.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts := getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0):
        metadata.add_expert_count(experts)
        metadata.add_expert_used_count(config.num_experts_per_tok)
    if width := getattr(config, "moe_intermediate_size", 0):
        metadata.add_expert_feed_forward_length(width)
    if width := getattr(config, "shared_expert_intermediate_size", 0):
        metadata.add_expert_shared_feed_forward_length(width)


def _add_rope(metadata: gguf.GGUFWriter, config: Any) -> None:
    rope = {name: value for name, value in config.rope_parameters.items() if value is not None}
    kind, base = rope.pop("rope_type"), rope.pop("rope_theta")
    rope.pop("type", None)  # an older name for `rope_type`
    if kind not in _ROPE_SETTINGS:
        raise InputError(f"its rotary embedding is of the type {kind}")
    if unknown := sorted(rope.keys() - _ROPE_SETTINGS[kind]):
        raise InputError(f"its rotary embedding sets {unknown[0]}")
    metadata.add_rope_dimension_count(head_size(config))
    metadata.add_rope_freq_base(base)
    if kind in ("linear", "yarn"):
        metadata.add_rope_scaling_type(gguf.RopeScalingType(kind))
        metadata.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        metadata.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensors(network: Any, inventory: Inventory, family: Family) -> Iterator[FileTensor]:
    config = network.config
    names = tensor_names(family.architecture, inventory.layers)
    weights = {each.name: each for each in (inventory.embedding, *inventory.weights) if each}
    wide = GgmlType.BF16 if inventory.dtype == "bfloat16" else GgmlType.F16
    if config.rope_parameters["rope_type"] == "llama3":
        divisors = frequency_divisors(config).numpy()
        yield FileTensor("rope_freqs.weight", divisors.shape, read=lambda _: divisors)
    for name, parameter in network.named_parameters():  # a tied head is not among them
        weight, shape = weights.get(name), tuple(parameter.shape)
        if weight and weight.fused:
            yield from _expert_tensors(weight)
            continue
        if not (tensor := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise InputError(f"llama.cpp has no name for {name}")
        places = rows = torch.arange(shape[0])
        if family.interleaves_heads and name.split(".")[-2] in ROTATED:
            rows = interleaved(shape[0], head_size(config))
        if weight and shape[1] % SMALLEST_BLOCK == 0:
            yield FileTensor(tensor, shape, (Part(name, 0, rows, places),))
        else:
            kind = wide if weight else GgmlType.F32
            yield FileTensor(tensor, shape, type=kind, read=partial(_read, name, rows, kind))


def _expert_tensors(weight: Weight) -> Iterator[FileTensor]:
    """llama.cpp stacks a layer's experts too, but keeps their gates and their ups apart."""
    names, (inputs, outputs) = usual_tensors(weight), weight.sides
    if inputs % SMALLEST_BLOCK:
        raise InputError(f"{SMALLEST_BLOCK} does not divide its experts' width")
    for name, rows in zip(names, torch.arange(outputs).chunk(len(names)), strict=True):
        places = torch.arange(weight.experts * len(rows)).split(len(rows))
        parts = tuple(Part(weight.name, expert, rows, own) for expert, own in enumerate(places))
        yield FileTensor(name, (weight.experts, len(rows), inputs), parts)


def frequency_divisors(config: Any) -> Tensor:
    """Llama 3 slows its low frequencies, which llama.cpp takes as a divisor for each."""
    size, base = head_size(config), config.rope_parameters["rope_theta"]
    slowed, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors: Tensor = base ** (-torch.arange(0, size, 2) / size) / slowed
    return divisors


def _read(name: str, rows: Tensor, kind: GgmlType, model: LoadedModel) -> NDArray[Any]:
    values = model.network.get_parameter(name)
    if name in model.matrices:
        values = model.matrices[name].source(0)
    elif isinstance(values, Deferred):
        values = values.read()
    return as_bytes(values.cpu()[rows], FLOAT_TYPES[kind]).numpy()
