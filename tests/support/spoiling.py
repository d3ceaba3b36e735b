"""Checkpoints of a tiny model with changed tensors: spoilt ones, and ones with folded scales."""

import shutil

import torch

from support.checkpoints import everything, rewrite
from support.quantised_checkpoints import as_gptq, save_quantised


def save_changed(source, folder, change):
    """`change` edits the tensors, by their keys, in place."""
    if source != folder:
        shutil.copytree(source, folder)
    tensors = everything(source)
    change(tensors)
    rewrite(folder, tensors)
    return folder


def save_gptq(source, folder, bits=4, *, reordered=False):
    torch.manual_seed(0)
    described = {"quant_method": "gptq", "bits": bits, "group_size": 16, "sym": False}
    save_quantised(
        source,
        folder,
        lambda _, weight: as_gptq(weight, bits, reordered=reordered),
        quantization_config=described | {"desc_act": reordered},
    )
    return folder


def fold_scales(tensors, heads=4, kv_heads=2):
    """As AWQ does to a Llama, which then computes what it did."""
    generator = torch.Generator().manual_seed(0)

    def fold(prefix, producer, consumers, repeats=1):
        rows = tensors[f"{prefix}{producer}.weight"]
        factors = torch.randn(len(rows), generator=generator).mul(0.5).exp()
        rows /= factors.view(-1, *[1] * (rows.ndim - 1))
        if repeats > 1:
            factors = factors.view(kv_heads, -1).repeat_interleave(repeats, 0).flatten()
        for consumer in consumers:
            tensors[f"{prefix}{consumer}.weight"] *= factors

    for key in [key for key in tensors if key.endswith("input_layernorm.weight")]:
        layer = key.removesuffix("input_layernorm.weight")
        fold(layer, "input_layernorm", [f"self_attn.{each}_proj" for each in "qkv"])
        fold(layer, "self_attn.v_proj", ["self_attn.o_proj"], heads // kv_heads)
        fold(layer, "post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"])
        fold(layer, "mlp.up_proj", ["mlp.down_proj"])
