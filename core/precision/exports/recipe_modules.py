"""A model's modules as llm-compressor sees them, and those that a recipe's entry stands for."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mpconsole.core.errors import InputError
from mpconsole.core.precision.inventory import Inventory, Unlowerable, Weight

LINEAR, EMBEDDING = "Linear", "Embedding"
PATTERN = "re:"

_AN_EMBEDDING, _NOT_FOR_TEXT = "an embedding", "not used to predict text"  # reasons to keep one
# The root of a multimodal checkpoint's language model, by how that is loaded or stored.
_ROOTS = ("model.language_model.", "language_model.model.")
_UNSTACKED = {"gate_up_proj": ("gate_proj", "up_proj")}
_STORED_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Module(NamedTuple):
    name: str
    kind: str  # LINEAR, EMBEDDING, or empty for one that llm-compressor leaves alone
    parameter: Weight | Unlowerable

    @property
    def is_off_the_text(self) -> bool:
        """Whether no prediction of text depends on it, as with a vision tower's."""
        other = self.parameter
        return isinstance(other, Unlowerable) and (other.is_idle or other.reason == _NOT_FOR_TEXT)


class Modules:
    def __init__(self, inventory: Inventory, *, as_stored: bool = False) -> None:
        """With `as_stored`, they are also known by the names that a checkpoint may give them."""
        self.all = list(_modules(inventory))
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for number, module in enumerate(self.all):
            names = _rooted(module.name, inventory.text_half)
            for name in {*names, *(map(_as_stored, names) if as_stored else ())}:
                self._by_name[name].append(number)

    def matching(self, entry: str) -> set[int]:
        """The places in `all` of those with this name, this pattern or this class."""
        if entry in (LINEAR, EMBEDDING):
            return {number for number, module in enumerate(self.all) if module.kind == entry}
        if not entry.startswith(PATTERN):
            return set(self._by_name.get(entry, ()))
        names = filter(_compiled(entry).match, self._by_name)
        return {number for name in names for number in self._by_name[name]}

    def holds_within(self, entry: str) -> bool:
        """Whether a pattern is found anywhere in a name, and not only at its start."""
        return any(map(_compiled(entry).search, self._by_name))


def precedence(entry: str) -> tuple[bool, bool, str]:
    """The least wins: a name, then the first pattern in the alphabet, then a class."""
    return entry in (LINEAR, EMBEDDING), entry.startswith(PATTERN), entry


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix(PATTERN))
    except re.error as error:
        raise InputError(f"{entry!r} is not a regular expression: {error}") from None


def _modules(inventory: Inventory) -> Iterator[Module]:
    untied = inventory.untied()
    for weight in untied.weights:
        if weight.fused:  # it makes a Linear of each projection of each expert
            stack, _, leaf = weight.module.rpartition(".")
            for expert in range(weight.experts):
                for projection in _UNSTACKED.get(leaf, (leaf,)):
                    yield Module(f"{stack}.{expert}.{projection}", LINEAR, weight)
        else:
            is_linear = weight.layout == "out_in" and not weight.convolution
            yield Module(weight.module, LINEAR if is_linear else "", weight)
    for other in untied.unlowerable:
        if other.name.endswith(".weight"):
            kind = LINEAR if other.linear else EMBEDDING if other.reason == _AN_EMBEDDING else ""
            yield Module(other.name.removesuffix(".weight"), kind, other)


def _rooted(name: str, text_half: bool) -> list[str]:
    if name == "lm_head":
        return [name, "language_model.lm_head"]
    for root in (*_ROOTS, "model.") if text_half else _ROOTS:
        if name.startswith(root):
            return [name, *(other + name.removeprefix(root) for other in _ROOTS)]
    return [name]


def _as_stored(name: str) -> str:
    """Mixtral's checkpoint, and those modelled on it, have block_sparse_moe.experts.0.w1."""
    name = re.sub(r"\.mlp(?=\.(experts\.|gate$))", ".block_sparse_moe", name)
    parent, _, leaf = name.rpartition(".")
    return f"{parent}.{_STORED_PROJECTIONS.get(leaf, leaf)}" if ".experts." in name else name
