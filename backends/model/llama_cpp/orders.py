"""The orders in which llama.cpp's converter may have put a parameter's rows or columns.

An order gives, for each of the parameter's own, its place in the file.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model.llama_cpp.families import head_size, interleaved

KEPT = "kept"


def row_orders(rows: int, config: Any) -> dict[str, Tensor]:
    """Those that so many rows allow, in a layer with this config. The plainest comes first."""
    moved = {}  # for each row of the file, the parameter's own
    if heads := getattr(config, "num_attention_heads", 0):
        size = head_size(config)
        if rows % size == 0 and size % 2 == 0:
            moved["a head's halves in turn"] = interleaved(rows, size)
        # GPT-NeoX, BLOOM and Falcon have each group's queries, key and value together.
        groups, odd = divmod(rows - heads * size, 2 * size)
        if groups > 0 and not odd and heads % groups == 0:
            moved["q, k and v apart"] = _apart(rows, [heads // groups * size, size, size])
    if rows % 2 == 0:  # gpt-oss's experts
        moved["gates and ups apart"] = _apart(rows, [1, 1])
    if getattr(config, "kv_lora_rank", None):  # DeepSeek's latent attention
        sizes = [config.qk_nope_head_dim, config.v_head_dim]
        if rows == heads * sum(sizes):
            moved["k and v apart"] = _apart(rows, sizes)
    if key_heads := getattr(config, "linear_num_key_heads", 0):  # Qwen's linear attention
        key = config.linear_key_head_dim
        value = config.linear_num_value_heads // key_heads * config.linear_value_head_dim
        if rows == 2 * key_heads * (key + value):
            moved["q, k, v and z apart"] = _apart(rows, [key, key, value, value])
    orders = {label: each.argsort() for label, each in moved.items()}
    return {KEPT: torch.arange(rows), **orders, **value_head_orders(rows, config)}


def value_head_orders(length: int, config: Any) -> dict[str, Tensor]:
    """Qwen3.5's linear attention has its value heads by key head, and llama.cpp has them in turn.

    They are the last rows of what makes them, and the columns of what takes them.
    """
    key_heads = getattr(config, "linear_num_key_heads", 0)
    if not key_heads or key_heads == config.linear_num_value_heads:
        return {}
    heads = config.linear_num_value_heads
    size = 1 if length == heads else config.linear_value_head_dim
    if (first := length - heads * size) < 0:
        return {}
    tiled = _apart(heads * size, [size] * (heads // key_heads)).argsort()
    return {"value heads in turn": torch.cat([torch.arange(first), first + tiled])}


def _apart(rows: int, sizes: Sequence[int]) -> Tensor:
    """Of groups that each have parts of these sizes: all the first parts, then all the second."""
    parts = torch.arange(rows).view(-1, sum(sizes)).split(list(sizes), 1)
    return torch.cat([part.flatten() for part in parts])
