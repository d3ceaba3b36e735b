"""Where each of a model's parameters is in a GGUF file whose values are only near to its own.

The `gguf` package names most tensors. The converter also reorders rows, joins and splits matrices,
and shifts norms, differently for each architecture. We try each such way on a few rows, and take
the one that is most like the original over all layers. So a spoilt tensor is placed as its fellows
in the other layers are.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Deferred, Recipe
from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.llama_cpp.families import head_size, interleaved, tensor_names
from mpconsole.backends.model.llama_cpp.reading import GgufFile, GgufTensor
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import EMBEDDING_TENSOR, HEAD_TENSOR, known, without_layer

_SAMPLED_ROWS = 48  # of a matrix: enough to meet each of q, k and v in a fused one
_GATHERED_AT_ONCE = 1 << 20  # elements
_LIKE = 0.3  # a row's likeness: 1.5-bit types give about 0.8, and an unrelated row about 0
_MOST_ROWS = 0.9  # of a tensor that is in its place; a few rows may be too small for its type

# What the converter may have done to the values of a small tensor, and how that is undone.
_UNDO: dict[str, Callable[[Tensor], Tensor]] = {
    "nothing": lambda values: values,
    "added 1": lambda values: values - 1,  # to a norm whose own code adds it, as Gemma's does
    "-exp": lambda values: values.neg().log(),  # of a state space's A_log
}


@dataclass(frozen=True, kw_only=True)
class Gathered(Stored):
    """A parameter in float32, from rows of a file's tensors. A matrix is [outputs, inputs]."""

    tensors: tuple[GgufTensor, ...]  # each expert's rows are these tensors', one below the other
    order: Tensor = field(compare=False)  # for each row of an expert, its place among those
    change: str = "nothing"
    # The original, for the rows that the converter has cut from the end of a padded vocabulary.
    padding: Recipe | None = None

    @property
    def on_disk(self) -> tuple[Stored, ...]:
        return tuple(tensor.encoded for tensor in self.tensors)

    @property
    def experts(self) -> int:
        return math.prod(self.tensors[0].shape[:-2])

    def expert(self, index: int) -> Stored:
        if self.experts == 1:
            return self
        tensors = tuple(tensor.expert(index) for tensor in self.tensors)
        return replace(self, shape=(1, *self.shape[1:]), first=index, tensors=tensors)

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        rows = torch.arange(self.elements // self.tensors[0].shape[-1])
        return self.read_rows(rows).view(self.shape)

    def read_rows(self, rows: Tensor) -> Tensor:
        """[rows, columns], with its experts one below the other. Only these are decoded."""
        values = torch.empty(len(rows), self.tensors[0].shape[-1])
        experts, places = rows // len(self.order), self.order[rows % len(self.order)]
        step = max(1, _GATHERED_AT_ONCE // values.shape[1])
        for tensor in self.tensors:
            height = tensor.shape[-2]
            for own in ((places >= 0) & (places < height)).nonzero()[:, 0].split(step):
                values[own] = tensor.decode(experts[own] * height + places[own])
            places = places - height
        if self.padding and (cut := places >= 0).any():
            values[cut] = deferred.read(self.padding)[rows[cut]].float()
        return _UNDO[self.change](values)


class Parameter:
    """One of the original's, seen as the rows that a file would hold."""

    def __init__(self, model: LanguageModel, name: str, stack: str) -> None:
        self.name, self.layer = name, layer_of(name, stack)
        self.tensor: Tensor = model.network.get_parameter(name)
        self.module = model.network.get_submodule(name.rpartition(".")[0])
        self.matrix = model.matmuls.get(name)
        self.is_transposed = self.matrix is not None and self.matrix.weight.layout == "in_out"
        shape = tuple(self.tensor.shape)
        self.file_shape = (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape
        self.is_vector = name.endswith("bias") or len(_squeezed(shape)) == 1
        self.rows_shape = self.as_rows(self.file_shape)

    @property
    def kind(self) -> str:
        """What it has in common with its fellows in the other layers and experts."""
        return re.sub(r"\.\d+\.", ".N.", self.name)

    @property
    def recipe(self) -> Recipe | None:
        if self.matrix:
            return self.matrix.recipe
        return self.tensor.recipe if isinstance(self.tensor, Deferred) else None

    def as_rows(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Perhaps experts, then rows and columns. Each element of a vector counts as a row."""
        return (*_squeezed(shape), 1) if self.is_vector else _squeezed(shape)

    @cached_property
    def sample(self) -> tuple[Tensor, Tensor]:
        """Some rows of its first expert, and their values."""
        if self.matrix:
            values = self.matrix.source(0)
        else:
            values = deferred.read(self.recipe) if self.recipe else self.tensor
        height, width = self.rows_shape[-2:]
        rows = torch.randperm(height, generator=torch.Generator().manual_seed(0))
        rows = rows if self.is_vector else rows[:_SAMPLED_ROWS]
        if values.shape[-1] != width or values.ndim != 2:
            values = values.reshape(-1, width)
        return rows, values[rows].to("cpu", torch.float32)

    def likeness(self, way: Gathered) -> Tensor:
        """For each sampled row, up to 1. A matrix's does not depend on its scale."""
        rows, ours = self.sample
        theirs = way.read_rows(rows)
        if self.is_vector:
            alike = 1 - 2 * ((ours - theirs).abs() / (ours.abs() + theirs.abs()))[:, 0]
        else:
            alike = torch.cosine_similarity(ours, theirs)
        return torch.where((ours == theirs).all(1), 1.0, alike.nan_to_num(0, 0, 0).clamp(min=0))


def place(file: GgufFile, model: LanguageModel) -> dict[Parameter, Gathered]:
    """Leaves out what is no part of the language model. Raises InputError with a bare reason."""
    finder = _Finder(file, model)
    ways = {parameter: dict(finder.ways(parameter)) for parameter in finder.parameters}
    for parameter in finder.parameters:
        if not ways[parameter]:
            finder.check_is_spare(parameter)
            del ways[parameter]
    placed = _likeliest(ways)
    _check_all_is_used(finder.tensors, placed)
    if not finder.family:
        _check_is_understood(placed)
    return placed


class _Finder:
    def __init__(self, file: GgufFile, model: LanguageModel) -> None:
        self._model, self._config = model, model.network.config.get_text_config()
        self.family = known().families.get(self._config.model_type)
        # Further layers only draft tokens, and the frequencies are checked with the settings.
        self.tensors = {
            name: tensor
            for name, tensor in file.tensors.items()
            if (tensor.layer or 0) < len(model.layers) and not name.startswith("rope_")
        }
        stack = find_layers(model.network)[0]
        everything = model.network.named_parameters(remove_duplicate=False)
        self.parameters = [Parameter(model, name, stack) for name, _ in everything]
        self._names = tensor_names(file.architecture, len(model.layers))
        self._named = {parameter: self._name_of(parameter) for parameter in self.parameters}
        self._unnamed: dict[int | None, list[GgufTensor]] = defaultdict(list)
        for name in sorted(self.tensors.keys() - self._named.values()):
            self._unnamed[self.tensors[name].layer].append(self.tensors[name])

    def ways(self, parameter: Parameter) -> Iterator[tuple[Hashable, Gathered]]:
        """Each with a label that is the same in every layer. The plainest comes first."""
        named = self.tensors.get(self._named[parameter] or "")
        changes = list(_UNDO) if not (parameter.matrix or self.family) else ["nothing"]
        for tensors, start in self._sources(parameter, named):
            first = tensors[0]
            stored = parameter.name, "F32", parameter.file_shape, first.file, first.offset
            is_cut = sum(each.shape[-2] for each in tensors) < parameter.rows_shape[-2]
            padding = parameter.recipe if is_cut else None
            source = "named" if named else tuple(without_layer(each.name) for each in tensors)
            for label, order in self._orders(parameter, len(tensors)).items():
                for change in changes if first.block == 1 else ["nothing"]:
                    way = Gathered(
                        *stored,
                        tensors=tensors,
                        order=order + start,
                        change=change,
                        padding=padding,
                    )
                    yield (source, start, label, change), way

    def check_is_spare(self, parameter: Parameter) -> None:
        """That the file may do without it, as it does without a vision tower."""
        name = self._named[parameter]
        if name in self.tensors:
            raise InputError(
                f"its {name} has the shape {list(self.tensors[name].shape)}, where the model's "
                f"{parameter.name} has {list(parameter.file_shape)}"
            )
        is_used = name or parameter.matrix or parameter.layer is not None
        is_empty_bias = parameter.name.endswith("bias") and not parameter.sample[1].any()
        if is_used and not is_empty_bias:
            raise InputError(f"it has no tensor that we can place as {parameter.name}")

    def _name_of(self, parameter: Parameter) -> str | None:
        network = self._model.network
        if parameter.module is network.get_input_embeddings():
            return EMBEDDING_TENSOR
        if parameter.matrix is self._model.head:
            return HEAD_TENSOR if HEAD_TENSOR in self.tensors else EMBEDDING_TENSOR
        # The converter saw the checkpoint's own key, which transformers may have renamed.
        stored = (
            [each.key for each in deferred.sources(parameter.recipe)] if parameter.recipe else []
        )
        keys = [parameter.name, *stored] if len(stored) == 1 else [parameter.name]
        keys = [key.replace("language_model.", "") for key in keys]
        names = [self._names.get_name(key, (".weight", ".bias")) for key in keys]
        found = (name for name in names if name in self.tensors)
        return next(found, names[0])

    def _sources(
        self, parameter: Parameter, named: GgufTensor | None
    ) -> Iterator[tuple[tuple[GgufTensor, ...], int]]:
        """The tensors that may hold its rows, and where among theirs those would start."""
        height = parameter.rows_shape[-2]
        if named and (fitting := _fitting(named, parameter)):
            is_vocabulary = named.name in (EMBEDDING_TENSOR, HEAD_TENSOR, "output.bias")
            if fitting.shape[-2] == height or is_vocabulary:
                yield (fitting,), 0
                return
        others = self._unnamed[parameter.layer] + ([named] if named else [])
        fit = [each for tensor in others if (each := _fitting(tensor, parameter))]
        for tensor in fit:  # all of it, or the first, last or last but one of its parts
            spare = tensor.shape[-2] - height
            if spare == 0 or (spare > 0 and parameter.layer is not None and not named):
                starts = dict.fromkeys((0, spare - height, spare))
                yield from (((tensor,), start) for start in starts if start >= 0)
        for tensors in (*permutations(fit, 2), *permutations(fit, 3)):
            if sum(tensor.shape[-2] for tensor in tensors) == height:
                yield tensors, 0

    def _orders(self, parameter: Parameter, tensors: int) -> dict[str, Tensor]:
        """For each of its rows, where the converter may have put it."""
        rows = torch.arange(parameter.rows_shape[-2])
        orders = {"kept": rows}
        if self.family:  # whose rows llama.cpp takes to be so, whatever a file holds
            is_rotated = parameter.name.split(".")[-2] in ("q_proj", "k_proj")
            if self.family.interleaves_heads and is_rotated:
                return {"interleaved": interleaved(len(rows), head_size(self._config)).argsort()}
            return orders
        if tensors == 2 and len(rows) % 2 == 0:  # gpt-oss's gates and ups
            orders["alternating"] = rows.view(2, -1).T.flatten()
        if parameter.layer is None or not hasattr(self._config, "num_attention_heads"):
            return orders
        size = head_size(self._config)
        if len(rows) % size == 0 and size % 2 == 0:
            orders["interleaved"] = interleaved(len(rows), size).argsort()
            if (grouped := _qkv_apart(len(rows), size, self._config)) is not None:
                orders["q, k and v apart"] = grouped.argsort()
        return orders


def _fitting(tensor: GgufTensor, parameter: Parameter) -> GgufTensor | None:
    """It, in the parameter's terms, if only its number of rows may differ."""
    shape, wanted = parameter.as_rows(tensor.shape), parameter.rows_shape
    expert = re.search(r"experts\.\D*(\d+)\.", parameter.name)
    if expert and len(shape) == len(wanted) + 1 and int(expert[1]) < shape[0]:
        tensor, shape = tensor.expert(int(expert[1])), shape[1:]
    if len(shape) != len(wanted) or shape[:-2] != wanted[:-2] or shape[-1] != wanted[-1]:
        return None
    return None if shape[-1] % tensor.block else replace(tensor, shape=shape)


def _qkv_apart(rows: int, size: int, config: Any) -> Tensor | None:
    """The converter's order for a fused matrix that has each group's queries, key and value in
    turn, as GPT-NeoX, BLOOM and Falcon have."""
    heads = config.num_attention_heads
    groups, odd = divmod(rows // size - heads, 2)
    if groups < 1 or odd or heads % groups:
        return None
    by_group = torch.arange(rows).view(groups, -1, size)
    return torch.cat([each.flatten() for each in by_group.split([heads // groups, 1, 1], 1)])


def _likeliest(ways: dict[Parameter, dict[Hashable, Gathered]]) -> dict[Parameter, Gathered]:
    """Norms of one class are shifted alike, so the last one, which has no fellows, joins them."""

    def pool(parameter: Parameter) -> Hashable:
        is_norm = "norm" in type(parameter.module).__name__.lower()
        return (type(parameter.module), parameter.tensor.shape) if is_norm else parameter.kind

    scores: dict[Hashable, list[float]] = defaultdict(list)
    for parameter, own in ways.items():
        for label, way in own.items():
            score = float(parameter.likeness(way).mean()) if len(own) > 1 else 1.0
            scores[pool(parameter), label].append(score)
    means = {key: fmean(each) for key, each in scores.items()}
    return {
        parameter: own[max(own, key=lambda label: means[pool(parameter), label])]
        for parameter, own in ways.items()
    }


def _check_all_is_used(tensors: dict[str, GgufTensor], placed: dict[Parameter, Gathered]) -> None:
    used: Counter[str] = Counter()
    for way in placed.values():
        for tensor in way.tensors:
            used[tensor.name] += min(way.elements, math.prod(tensor.shape))
    for name, tensor in tensors.items():
        may_be_padded = name in (EMBEDDING_TENSOR, HEAD_TENSOR, "output.bias")
        if used[name] < (1 if may_be_padded else math.prod(tensor.shape)):
            raise InputError(f"we cannot place its tensor {name} among the model's parameters")


def _check_is_understood(placed: dict[Parameter, Gathered]) -> None:
    """A tensor that is unlike the model's in every layer was changed in a way that we do not know.

    Where most matrices are so, the file is rather of another model, which its caller finds out.
    """
    by_kind: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in placed:
        by_kind[parameter.kind].append(parameter)

    def is_found(parameter: Parameter) -> bool:
        return bool((parameter.likeness(placed[parameter]) > _LIKE).float().mean() >= _MOST_ROWS)

    repeated = [fellows for fellows in by_kind.values() if len(fellows) > 1]
    lost = [fellows[0] for fellows in repeated if not any(map(is_found, fellows))]
    matrices = sum(fellows[0].matrix is not None for fellows in repeated)
    if lost and 2 * sum(parameter.matrix is not None for parameter in lost) <= matrices:
        name = without_layer(placed[lost[0]].tensors[0].name)
        raise InputError(
            f"we cannot place its tensor {name}: in no layer is it like {lost[0].kind}, in any "
            "arrangement that we know"
        )


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1) or (1,)
