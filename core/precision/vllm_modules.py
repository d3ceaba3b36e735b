"""A model as vLLM builds it: the modules that it merges, splits and quantises, and their names."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.precision.inventory import SPLIT_ALONG, Inventory, Weight

Axis = Literal["output", "input"]


class Entry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a table in configs/ whose entries may hold for some classes of model only."""

    architectures: tuple[str, ...] = msgspec.field(default=("*",), name="in")

    def applies_to(self, inventory: Inventory) -> bool:
        return any(fnmatchcase(inventory.architecture, glob) for glob in self.architectures)


class _Merge(Entry, frozen=True):
    name: str
    parts: tuple[str, ...]
    also: tuple[str, ...] = ()
    irregular: bool = False


class _Renaming(Entry, frozen=True):
    old: str = msgspec.field(name="from")
    new: str = msgspec.field(name="to")


class _Unquantised(Entry, frozen=True):
    modules: tuple[str, ...]


class _ModulesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    merged: tuple[_Merge, ...]
    renamed: tuple[_Renaming, ...]
    matched_as: tuple[_Renaming, ...]
    unquantised: tuple[_Unquantised, ...]
    no_packed_experts: Entry
    expert_activations: dict[str, tuple[str, ...]]
    split: dict[Axis, frozenset[str]]


def merged_modules(inventory: Inventory) -> dict[str, list[Weight]]:
    """The parts of each merged module, by its name under their parent's."""
    return {module: parts for module, parts, _ in _merges(inventory)}


def irregular_merges(inventory: Inventory) -> dict[str, str]:
    """For each part by which vLLM would not find its merged module, that module."""
    return {
        part.module: module
        for module, parts, merge in _merges(inventory)
        if merge.irregular
        for part in parts
    }


def vllm_names(inventory: Inventory) -> dict[str, str]:
    """For each of the model's parameters, the name of vLLM's that holds it."""
    names = {parameter: parameter for parameter in inventory.parameter_names}
    for module, parts in merged_modules(inventory).items():
        names |= dict.fromkeys((part.name for part in parts), f"{module}.weight")
    renamings = [renaming for renaming in _table().renamed if renaming.applies_to(inventory)]
    root = ".language_model" if inventory.text_half else ""
    return {ours: _respelt(f"{root}.{name}.", renamings) for ours, name in names.items()}


def matched_name(inventory: Inventory, module: str, layer: int) -> str:
    """By which vLLM looks a module up in a checkpoint's config, but for the model's root."""
    renamings = [renaming for renaming in _table().matched_as if renaming.applies_to(inventory)]
    return _respelt(f".{module}.", renamings, layer=layer, beyond=inventory.layers + layer)


def unquantised(inventory: Inventory) -> set[str]:
    """The weights that vLLM loads only as they are."""
    entries = [entry for entry in _table().unquantised if entry.applies_to(inventory)]
    globs = [f"*.{ending}" for entry in entries for ending in entry.modules]
    return {
        weight.name
        for weight in inventory.weights
        if any(fnmatchcase(f".{weight.module}", glob) for glob in globs)
    }


def has_packed_experts(inventory: Inventory) -> bool:
    return not _table().no_packed_experts.applies_to(inventory)


def expert_formats() -> dict[str, tuple[str, ...]]:
    """For each format whose experts cannot have any activations, those that they can."""
    return _table().expert_activations


def split_axis(weight: Weight) -> str | None:
    """Along which tensor parallelism splits it, if it does."""
    leaf = weight.module.rpartition(".")[2]
    listed = (axis for axis, leaves in _table().split.items() if leaf in leaves)
    return next(listed, SPLIT_ALONG.get(weight.role))


def _merges(inventory: Inventory) -> Iterator[tuple[str, list[Weight], _Merge]]:
    merges = [merge for merge in _table().merged if merge.applies_to(inventory)]
    unmerged = {weight.module: weight for weight in inventory.weights if not weight.fused}
    for parent in dict.fromkeys(module.rpartition(".")[0] for module in unmerged):
        for merge in merges:
            if all(f"{parent}.{part}" in unmerged for part in merge.parts):
                parts = (unmerged.pop(f"{parent}.{p}", None) for p in merge.parts + merge.also)
                yield f"{parent}.{merge.name}", [part for part in parts if part], merge


def _respelt(dotted: str, renamings: list[_Renaming], **numbers: int) -> str:
    for renaming in renamings:
        old, new = (f".{part}.".format(**numbers) for part in (renaming.old, renaming.new))
        dotted = dotted.replace(old, new).replace("..", ".")
    return dotted.strip(".")


@cache
def _table() -> _ModulesFile:
    path = CONFIGS / "vllm-modules.yaml"
    return convert(read_yaml(path), _ModulesFile, path)
