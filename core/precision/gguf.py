"""A model as a GGUF file holds it: llama.cpp's names for its weights, and their true sizes."""

import math
import re
import shlex
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import GgufTensors, Inventory, Role, Unlowerable, Weight

LLAMA_CPP = "llama.cpp"
CONVERTER = "llama.cpp's convert_hf_to_gguf.py"
EMBEDDING_TENSOR, HEAD_TENSOR = "token_embd.weight", "output.weight"

ALIGNMENT = 32  # bytes, of each tensor's start
SMALLEST_BLOCK = 32

_KEPT_AS_IT_IS = "llama.cpp keeps it unquantised"


class Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    architecture: str
    interleaves_heads: bool = False
    requires: dict[str, Any] = {}


class PreTokenizer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    steps: list[str]
    whole_words: bool = False
    normalizer: str | None = None


class Setting(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    config: list[str]
    default: float | None = None


class Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """See configs/gguf.yaml."""

    families: dict[str, Family]
    pre_tokenizers: dict[str, PreTokenizer]
    never_quantised: tuple[str, ...]
    usual_names: dict[Role, str]
    file_types: dict[str, str]
    settings: dict[str, Setting]
    harmless_settings: tuple[str, ...]


@cache
def known() -> Known:
    path = CONFIGS / "gguf.yaml"
    return convert(read_yaml(path), Known, path)


def as_in_gguf(inventory: Inventory) -> Inventory:
    """With the embedding among its weights, and each weight's module under llama.cpp's name.

    A head that has no tensor of its own is then simply the embedding.
    """
    if inventory.gguf and inventory.embedding is None:
        return inventory
    if as_in_gguf not in inventory.derived:
        inventory.derived[as_in_gguf] = _renamed(inventory, inventory.gguf or _usual(inventory))
    loaded: Inventory = inventory.derived[as_in_gguf]
    return loaded


def tensor_bytes(elements: int, dtype: str) -> int:
    """With the padding that follows it."""
    return aligned(round(number_format(dtype).bytes_of(elements)))


def aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def without_layer(module: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", module)


def run_command(file: str) -> str:
    return shlex.join(["llama-cli", "-m", file])


def _renamed(inventory: Inventory, held: GgufTensors) -> Inventory:
    everything = filter(None, (inventory.embedding, *inventory.weights, inventory.tied_head))
    head = inventory.tied_head
    shared = [head.name, HEAD_TENSOR] if head and head.name not in held.by_weight else []

    def renamed(weight: Weight) -> Weight:
        tensors = list(held.by_weight[weight.name])
        names = [*tensors, *(shared if weight is inventory.embedding else [])]
        aliases = (weight.module, *names, *(name.removesuffix(".weight") for name in names))
        return replace(weight, module=_module(tensors), aliases=aliases)

    weights = tuple(renamed(weight) for weight in everything if weight.name in held.by_weight)
    others = [other for other in inventory.unlowerable if other.name not in held.by_weight]
    others += [
        Unlowerable(weight.name, weight.elements, 2 * weight.elements, _KEPT_AS_IT_IS)
        for weight in inventory.weights
        if weight.name not in held.by_weight
    ]
    return replace(
        inventory,
        weights=weights,
        unlowerable=tuple(others),
        tied_head=None,
        embedding=None,
        gguf=held,
    )


def _module(tensors: list[str]) -> str:
    """`blk.0.attn_q`, or `blk.0.ffn_gate_exps+ffn_up_exps` for a weight that makes two tensors."""
    first, *others = (name.removesuffix(".weight") for name in tensors)
    return "+".join([first, *map(without_layer, others)])


def _usual(inventory: Inventory) -> GgufTensors:
    """As the converter lays out most models. Its size leaves out the metadata."""
    by_weight, others = {}, {other.name: other.bytes for other in inventory.unlowerable}
    for weight in filter(None, (inventory.embedding, *inventory.weights)):
        others.pop(weight.name, None)
        if weight.sides[0] % SMALLEST_BLOCK or weight.convolution:
            others[weight.name] = 2 * weight.elements
        else:
            names = usual_tensors(weight)
            by_weight[weight.name] = dict.fromkeys(names, weight.elements // len(names))
    return GgufTensors(by_weight, sum(others.values()))


def usual_tensors(weight: Weight) -> list[str]:
    """Those that hold it, in the order of its outputs."""
    names = known().usual_names
    if weight.role not in names:
        return [weight.name]
    leaves = [names[weight.role]]
    if weight.expert and weight.role == "gate_up":
        leaves = [names["gate"], names["up"]]
    if weight.expert:
        leaves = [f"{leaf}_exps" for leaf in leaves]
    elif "shared_expert" in weight.module:
        leaves = [f"{leaf}_shexp" for leaf in leaves]
    layer = "" if weight.layer is None else f"blk.{weight.layer}."
    return [f"{layer}{leaf}.weight" for leaf in leaves]
