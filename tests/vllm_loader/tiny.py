"""A tiny random model of any architecture, shrunk from transformers' default config."""

import re

import torch
import transformers

from support.tiny_models import VOCABULARY, byte_tokenizer, save_architecture

_MOST_PARAMETERS = 8e6

# A size, and the names that configs give it. A config gets those that it has.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions",
    256: "intermediate_size ffn_dim n_inner intermediate_size_mlp mamba_d_ssm "
    "dense_intermediate_size encoder_ffn_dim",
    128: "hidden_size n_embd d_model embed_dim word_embed_proj_dim out_hidden_size projection_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank",
    64: "head_dim global_head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head "
    "hidden_size_per_layer_input laurel_rank",
    16: "state_size ssm_state_size mamba_d_state",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "mamba_num_heads mamba_n_heads",
    2: "num_attention_heads num_key_value_heads n_head num_heads num_experts_per_tok "
    "num_experts_per_token moe_k "
    "moe_topk top_k_experts linear_num_key_heads linear_num_heads index_n_heads "
    "encoder_attention_heads",
    1: "first_k_dense_replace num_dense_layers n_group topk_group n_groups mamba_n_groups "
    "bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "depth", "encoder_layers")
_DERIVED = ("qk_head_dim", "per_layer_config")  # a config works these out from the sizes


def shrunk_config(model_type, changes):
    """`changes` are for its language model, but for those under the names of its other parts."""
    default = transformers.AutoConfig.for_model(model_type).to_dict()
    fields = _shrunk(default)
    for name, value in changes.items():
        is_outer = name in fields or "text_config" not in fields
        part = fields if is_outer else fields["text_config"]
        is_part = name.endswith("_config") and value and part.get(name)
        part[name] = part[name] | value if is_part else value
    return transformers.AutoConfig.for_model(**fields)


def auto_class(config):
    if config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_tiny(folder, case):
    if not case.model_type:
        save_architecture(folder, case.source.removeprefix("shrunk-"), **case.changes)
        return
    config = shrunk_config(case.model_type, case.changes)
    auto = auto_class(config)
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in auto.from_config(config).named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"{max(sizes, key=sizes.get)} is not tiny")
    torch.manual_seed(0)
    network = auto.from_config(config, dtype=torch.bfloat16)
    for parameter in network.parameters():
        if min(parameter.shape[-2:], default=0) > 1 and parameter.ndim > 1:
            parameter.data.normal_(std=0.06)  # enough for rounding to change its predictions
    network.save_pretrained(folder)
    byte_tokenizer(masked=False).save_pretrained(folder)


def _shrunk(fields):
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    depth = next((fields[name] for name in _DEPTHS if fields.get(name)), None)
    by_layer = {n: v for n, v in fields.items() if isinstance(v, list) and len(v) == depth}
    layers = _one_of_each_kind(by_layer.values())
    shrunk = {}
    for name, value in fields.items():
        if name in sizes and name in by_layer:
            shrunk[name] = [sizes[name]] * len(layers)
        elif name in sizes and isinstance(value, list):
            shrunk[name] = [sizes[name]] * len(value)
        elif name in sizes and (value or not sizes[name]):
            shrunk[name] = sizes[name]
        elif name in by_layer:
            shrunk[name] = [value[layer] for layer in layers]
        elif name in _DEPTHS:
            shrunk[name] = len(layers)
        elif name in _DERIVED:
            continue
        elif _is_wide(name, value):
            shrunk[name] = sizes["hidden_size"]
        elif name.endswith("_config") and isinstance(value, dict):
            shrunk[name] = _shrunk(value)
        else:
            shrunk[name] = value
    return shrunk


def _is_wide(name, value):
    is_width = re.search(
        "(hidden|intermediate|projector|embed|in|input|out|output)_(size|dim)$", name
    )
    return is_width and isinstance(value, int) and value > 256


def _one_of_each_kind(settings):
    """The numbers of two to four layers, given lists that have a setting for each layer."""
    firsts = {}
    for layer, kind in enumerate(zip(*settings, strict=True)):
        firsts.setdefault(repr(kind), layer)
    return list(firsts.values())[:4] if len(firsts) > 1 else [0, 1]
