"""The formats that vLLM has, but cannot run for some weight of a model."""

from collections.abc import Iterator, Mapping

from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.vllm_modules import (
    expert_formats,
    has_packed_experts,
    merged_modules,
    split_axis,
)

_UNQUANTISED = "bfloat16"
_TILED, _TILE = "fp8_block", 128


def refusals(
    inventory: Inventory, precisions: Mapping[str, Precision], shards: int = 1
) -> Iterator[tuple[Weight, str]]:
    """Each weight that vLLM could not run at its precision, on so many cards, with the reason."""
    lasts = {parts[-1].name: parts for parts in merged_modules(inventory).values()}
    merged = {part.name for parts in lasts.values() for part in parts}
    for weight in inventory.weights:
        precision = precisions[weight.name]
        if precision.weights == _UNQUANTISED:
            continue
        is_followed = weight.name in merged and weight.name not in lasts
        reason = _of_experts(inventory, precision) if weight.expert else None
        reason = reason or _of_inputs(weight, precision.weights, shards)
        if not reason and precision.weights == _TILED:
            reason = _of_tiles(inventory, weight, shards, is_followed)
        if reason:
            yield weight, reason


def _of_experts(inventory: Inventory, precision: Precision) -> str | None:
    if not has_packed_experts(inventory):
        return f"vLLM loads no packed experts for {inventory.architecture}"
    allowed = expert_formats().get(precision.weights)
    if allowed is None or precision.activations in allowed:
        return None
    weights, activations = (number_format(dtype).short for dtype in precision.dtypes)
    if not allowed:
        return f"vLLM has no {weights} experts"
    needed = " or ".join(number_format(dtype).short for dtype in allowed)
    return f"vLLM runs {weights} experts with {needed} activations, not {activations}"


def _of_inputs(weight: Weight, dtype: str, shards: int) -> str | None:
    """That a whole matrix has whole blocks is any target's rule, and not checked here."""
    block = _TILE if dtype == _TILED else number_format(dtype).block
    if split_axis(weight) != "input":
        shards = 1
    if not block or (shards == 1 and dtype != _TILED):
        return None
    return _ragged(weight.sides[0], "inputs", shards, dtype, block)


def _of_tiles(inventory: Inventory, weight: Weight, shards: int, is_followed: bool) -> str | None:
    """A tile must not span two parts of a merged module, or two shards."""
    if split_axis(weight) != "output":
        shards = 1
    elif weight.role in ("k", "v") and inventory.kv_heads:
        shards = min(shards, inventory.kv_heads)  # further shards get copies of these heads
    parts = _parts(inventory, weight)
    if shards == 1 and not is_followed and not (weight.expert and weight.role != "down"):
        parts = parts[:-1]
    reasons = (_ragged(part, "outputs", shards, _TILED, _TILE) for part in parts)
    return next(filter(None, reasons), None)


def _parts(inventory: Inventory, weight: Weight) -> list[int]:
    """The outputs of each projection that vLLM sees in this matrix."""
    outputs = weight.sides[1]
    parent, _, leaf = weight.module.rpartition(".")
    if weight.role == "gate_up":
        return [outputs // 2] * 2
    if weight.role != "qkv" and leaf not in ("in_proj_qkv", "in_proj"):
        return [outputs]
    siblings = (w for w in inventory.weights if w.module.startswith(f"{parent}."))
    inner = next((w.sides[0] for w in siblings if w.role == "o"), None)
    sizes = {other.name: other.elements for other in inventory.unlowerable}
    if inner is None:
        return [outputs]
    if leaf == "in_proj" and (heads := sizes.get(f"{parent}.dt_bias")):  # Mamba 2: z, x, B, C, dt
        state = (outputs - 2 * inner - heads) // 2
        return [inner, inner, state, state, heads]
    if leaf == "in_proj":  # a convolution's gates and values
        return [inner] * (outputs // inner)
    keys = (outputs - inner) // 2
    return [inner, keys, keys] if weight.role == "qkv" else [keys, keys, inner]


def _ragged(features: int, side: str, shards: int, dtype: str, block: int) -> str | None:
    if features % (shards * block) == 0:
        return None
    found = f"{features / shards:g} {side}"
    if shards > 1:
        found += f" in each of {shards} shards"
    return f"it has {found}, where {number_format(dtype).short} needs a multiple of {block}"
