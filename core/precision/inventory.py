"""A model's parameters: those that can be lowered, the rest, and what their names mean."""

import math
from collections.abc import Hashable
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any, Literal

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

Role = Literal[
    "q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down", "head", "embedding", "other"
]
Objective = Literal["causal", "masked", "image"]  # what the emulator can run
Task = Objective | Literal["unknown"]

# The order of the last two axes as stored. nn.Linear and Mixtral's experts are "out_in";
# GPT-2's Conv1D and gpt-oss's experts are "in_out". Fused experts have one more axis in front.
# A convolution's kernel is "out_in" too, with its rows and columns as two more axes behind.
Layout = Literal["out_in", "in_out"]

SPLIT_ALONG: dict[Role, str] = {
    **dict.fromkeys(("q", "k", "v", "qkv", "gate", "up", "gate_up", "head"), "output"),
    **dict.fromkeys(("o", "down"), "input"),
}

ROUTER = "a router"  # as configs/models.yaml gives the reason to keep one
CONVOLUTION = "a convolution"  # the reason, where a target cannot reach one
NOT_EMULATED = "not in a kind of layer that is emulated"
NEVER_CALLED = "never called on the model's own input"


class Weight(msgspec.Struct, frozen=True):
    """A matrix, a stack of experts' matrices or a convolution, whose format can be chosen."""

    name: str  # the parameter's: model.layers.0.mlp.up_proj.weight
    module: str  # what policies match: the name without ".weight"; for fused experts, the name
    shape: tuple[int, ...]
    layout: Layout = "out_in"
    layer: int | None = None  # from 0; None outside the stack of layers
    role: Role = "other"
    expert: bool = False  # a routed expert's, fused or not
    aliases: tuple[str, ...] = ()  # that rules and pins may use in place of `module`

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def fused(self) -> bool:
        """Whether this is one 3-D parameter for all of a layer's experts."""
        return len(self.shape) == 3

    @property
    def convolution(self) -> bool:
        return len(self.shape) == 4

    @property
    def experts(self) -> int:
        return self.shape[0] if self.fused else 1

    @property
    def sides(self) -> tuple[int, int]:
        """The inputs and the outputs of its matmul."""
        if self.convolution:
            return math.prod(self.shape[1:]), self.shape[0]
        *_, rows, columns = self.shape
        return (rows, columns) if self.layout == "in_out" else (columns, rows)

    def shard(self, axis: Literal["output", "input"], shards: int) -> int:
        """The length along `axis` of a tensor-parallel shard, or 0 if it is not split that way."""
        if shards == 1 or self.convolution or SPLIT_ALONG.get(self.role) != axis:
            return 0
        halves = 2 if self.role == "gate_up" else 1  # each is split by itself
        return -(-self.sides[axis == "output"] // (shards * halves))


class Unlowerable(msgspec.Struct, frozen=True):
    """A parameter that keeps its format. A tied one has no bytes of its own."""

    name: str
    elements: int
    bytes: int
    reason: str
    linear: bool = False  # whether it is an nn.Linear's weight, which a recipe's `Linear` reaches

    @property
    def is_idle(self) -> bool:
        return self.reason == NEVER_CALLED


class Footprint(msgspec.Struct, frozen=True):
    """In bytes, the float32 tensors that a model's own code makes between its matmuls."""

    token: int = 0  # for each token, in the layer that makes most
    widest: int = 0  # for each token, of the largest one
    pair: int = 0  # for each pair of a window's tokens: attention's masks and scores
    scan_pair: int = 0  # for each pair within a chunk of a recurrent layer's scan
    chunk: int = 1  # the tokens in such a chunk
    joined: int = 1  # the most layers that have to run as one block


class GgufTensors(msgspec.Struct, frozen=True):
    """Where a GGUF file holds the weights whose types can be chosen."""

    by_weight: dict[str, dict[str, int]]  # each of its tensors, with the elements that it has there
    fixed_bytes: int  # of all else: the metadata, the tokenizer and the other tensors


class Inventory(msgspec.Struct, frozen=True, dict=True):
    model: str  # a hub name, or an absolute folder
    revision: str  # the hub's commit, or a digest of a folder's file sizes and times
    task: Task
    layers: int
    weights: tuple[Weight, ...]  # in the model's own order
    unlowerable: tuple[Unlowerable, ...] = ()
    architecture: str = ""  # the class that transformers builds
    dtype: str = "bfloat16"  # the checkpoint's
    # A head that shares the embedding's values. No config can lower it while it does, but it is a
    # matmul like any other, so a device runs it at whatever precision it gives to the rest.
    tied_head: Weight | None = None
    # Sets of parameters, routers among them, that multiply one and the same tensor.
    shared_inputs: tuple[tuple[str, ...], ...] = ()
    untraced: str = ""  # why those could not be found
    text_half: bool = False  # the language model of a multimodal checkpoint, built alone
    kv_elements: int = 0  # what one token adds to the whole KV cache; 0 if none, or unknown
    sized: bool = True  # False if only names are known: each weight then has a nominal shape
    unbuilt: str = ""  # why the model could not be built, so that its names are its checkpoint's
    routed_share: float = 1.0  # of a layer's experts, that one token goes through
    widest: int = 0  # the most elements that a matmul outside the head gives for one token
    kv_heads: int = 0  # of its attention; 0 if unknown
    footprint: Footprint = Footprint()  # of a language model that is to be emulated
    embedding: Weight | None = None  # a causal model's. It is among `unlowerable` too
    gguf: GgufTensors | None = None  # if it was inspected for llama.cpp

    @cached_property
    def derived(self) -> dict[Hashable, Any]:
        """What others have worked out from it, which is slow for many thousand weights."""
        return {}

    @property
    def emulable(self) -> bool:
        return self.task != "unknown"

    @property
    def name(self) -> str:
        """The last part of the model's name, as used in file names."""
        return self.model.rstrip("/").rpartition("/")[2]

    @property
    def elements(self) -> int:
        """Of the weights that can be lowered."""
        return sum(weight.elements for weight in self.weights)

    @property
    def parameters(self) -> int:
        """Of the whole model, counting tied ones once."""
        return self.elements + sum(other.elements for other in self.unlowerable if other.bytes)

    @property
    def parameter_names(self) -> list[str]:
        return [w.name for w in self.weights] + [other.name for other in self.unlowerable]

    @property
    def router_names(self) -> list[str]:
        routers = (other.name for other in self.unlowerable if other.reason == ROUTER)
        return [name for name in routers if name.endswith(".weight")]

    def untied(self) -> "Inventory":
        """With a tied head as a weight of its own."""
        if (head := self.tied_head) is None:
            return self
        others = tuple(other for other in self.unlowerable if other.name != head.name)
        weights = (*self.weights, head)
        return msgspec.structs.replace(self, weights=weights, unlowerable=others, tied_head=None)

    def without_convolutions(self) -> "Inventory":
        """With their weights among those that keep their format."""
        size = {"float64": 8, "float32": 4}.get(self.dtype, 2)
        kept = tuple(
            Unlowerable(weight.name, weight.elements, weight.elements * size, CONVOLUTION)
            for weight in self.weights
            if weight.convolution
        )
        if not kept:
            return self
        weights = tuple(weight for weight in self.weights if not weight.convolution)
        return msgspec.structs.replace(self, weights=weights, unlowerable=self.unlowerable + kept)


class Preset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    bytes: int
    about: str


class _Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    presets: tuple[Preset, ...]
    roles: dict[Role, tuple[str, ...]]
    experts: frozenset[str]
    kept: dict[str, frozenset[str]]
    tables: dict[str, tuple[str, ...]]


def presets() -> tuple[Preset, ...]:
    return _known().presets


def role_of(module: str) -> Role:
    for role, endings in _known().roles.items():
        if any(f".{module}".endswith(f".{ending}") for ending in endings):
            return role
    return "other"


def is_expert(module: str) -> bool:
    return not _known().experts.isdisjoint(module.split("."))


def reason_to_keep(module: str, task: Task = "causal") -> str | None:
    """Why this module's parameters are never lowered, if its name says so."""
    parts = module.split(".")
    reasons = (why for why, names in _known().kept.items() if not names.isdisjoint(parts))
    return next((why for why in reasons if why == ROUTER or task in ("causal", "masked")), None)


def table_kind(parameter: str) -> str | None:
    """What a tensor is, if its name says that it is looked up or added, and not multiplied."""
    leaf = parameter.removesuffix(".weight").rpartition(".")[2].lower()
    kinds = _known().tables.items()
    return next((kind for kind, globs in kinds if any(fnmatchcase(leaf, g) for g in globs)), None)


@cache
def _known() -> _Known:
    path = CONFIGS / "models.yaml"
    return convert(read_yaml(path), _Known, path)
