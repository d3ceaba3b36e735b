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
from itertools import permutations, product
from statistics import fmean

import torch
from torch import Tensor

from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Deferred, Recipe
from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.llama_cpp.families import (
    ROTATED,
    head_size,
    interleaved,
    layer_configs,
    tensor_names,
)
from mpconsole.backends.model.llama_cpp.orders import KEPT, row_orders, value_head_orders
from mpconsole.backends.model.llama_cpp.reading import GgufFile, GgufTensor
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    known,
    usual_tensors,
    without_layer,
)

_SAMPLED_ROWS = 48  # of a matrix: enough to meet each of q, k and v in a fused one
_GATHERED_AT_ONCE = 1 << 20  # elements
_LIKE = 0.3  # a row's likeness: 1.5-bit types give about 0.8, and an unrelated row about 0
_MOST_ROWS = 0.9  # of a tensor that is in its place; a few rows may be too small for its type
_VECTORS_WITHIN = 0.2  # an element that is off by this share is not like its original at all
_BY_TOKEN = (EMBEDDING_TENSOR, HEAD_TENSOR, "output.bias", "per_layer_token_embd.weight")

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
    columns: Tensor | None = field(default=None, compare=False)  # likewise, if they have moved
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
        return self.gather(rows).view(self.shape)

    def read_rows(self, rows: slice, device: torch.device | str = "cpu") -> Tensor:
        if self.shape[-1] != self.tensors[0].shape[-1]:  # as a bias of each expert is held
            return super().read_rows(rows, device)
        numbers = torch.arange(math.prod(self.shape[:-1])).view(self.shape[:-1])[..., rows]
        return self.gather(numbers.flatten()).view(*numbers.shape, self.shape[-1])

    def gather(self, rows: Tensor) -> Tensor:
        """[rows, columns], with its experts one below the other. Only these are decoded."""
        values = torch.empty(len(rows), self.tensors[0].shape[-1])
        experts, places = rows // len(self.order), self.order[rows % len(self.order)]
        step = max(1, _GATHERED_AT_ONCE // values.shape[1])
        for tensor in self.tensors:
            height = tensor.shape[-2]
            for own in ((places >= 0) & (places < height)).nonzero()[:, 0].split(step):
                decoded = tensor.decode(experts[own] * height + places[own])
                values[own] = decoded if self.columns is None else decoded[:, self.columns]
            places = places - height
        if self.padding and (cut := places >= 0).any():
            values[cut] = deferred.read(self.padding)[rows[cut]].float()
        return _UNDO[self.change](values)


@dataclass(frozen=True, kw_only=True)
class _Turned(GgufTensor):
    """A stack of [columns, rows] for each head, as one matrix."""

    stack: GgufTensor

    @property
    def encoded(self) -> Stored:
        return self.stack.encoded

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.stack.decode().view(self.stack.shape).mT.flatten(0, 1)[rows]


class Parameter:
    """One of the original's, or a stored buffer, seen as the rows that a file would hold."""

    def __init__(self, model: LanguageModel, name: str, tensor: Tensor, stack: str) -> None:
        self.name, self.tensor, self.layer = name, tensor, layer_of(name, stack)
        self.is_buffer = not isinstance(tensor, torch.nn.Parameter)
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
        theirs = way.gather(rows)
        if self.is_vector:
            alike = 1 - ((ours - theirs) / ours).abs()[:, 0] / _VECTORS_WITHIN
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
        config = model.network.config.get_text_config()
        self._model, self._configs = model, layer_configs(config)
        family = known().families.get(config.model_type)
        self.family = family if family and family.architecture == file.architecture else None
        # Further layers only draft tokens, and the frequencies are checked with the settings.
        self.tensors = {
            name: tensor
            for name, tensor in file.tensors.items()
            if (tensor.layer or 0) < len(model.layers) and not name.startswith("rope_")
        }
        self._tokens = len(file.tokens)
        stack = find_layers(model.network)[0]
        everything = model.network.state_dict(keep_vars=True).items()
        self.parameters = [Parameter(model, name, tensor, stack) for name, tensor in everything]
        self._names = tensor_names(file.architecture, len(model.layers))
        self._named = {parameter: self._name_of(parameter) for parameter in self.parameters}
        self._unnamed: dict[int | None, list[GgufTensor]] = defaultdict(list)
        for name in sorted(self.tensors.keys() - self._named.values()):
            self._unnamed[self.tensors[name].layer].append(self.tensors[name])

    def ways(self, parameter: Parameter) -> Iterator[tuple[Hashable, Gathered]]:
        """Each with a label that is the same in every layer. The plainest comes first."""
        named = self.tensors.get(self._named[parameter] or "")
        is_table = isinstance(parameter.module, torch.nn.Embedding)
        may_be_changed = not (self.family or parameter.matrix) and not is_table
        changes = list(_UNDO) if may_be_changed else ["nothing"]
        orders = self._orders(parameter)
        for tensors, start in self._sources(parameter, named):
            first = tensors[0]
            is_cut = sum(each.shape[-2] for each in tensors) < parameter.rows_shape[-2]
            source = "named" if tensors[0].name == self._named[parameter] else _kinds(tensors)
            for (label, (rows, columns)), change in product(orders.items(), changes):
                way = Gathered(
                    parameter.name,
                    "F32",
                    parameter.file_shape,
                    first.file,
                    first.offset,
                    tensors=tensors,
                    order=start + rows,
                    columns=columns,
                    change=change,
                    padding=parameter.recipe if is_cut else None,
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
        # Layers that take an earlier layer's keys may still have matrices for their own.
        idle = (other.name for other in self._model.inventory.unlowerable if other.is_idle)
        if parameter.is_buffer or parameter.name in idle:
            return
        if parameter.name.endswith("bias") and not parameter.sample[1].any():
            return
        if name or parameter.matrix or parameter.layer is not None:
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
        # It gives a suffix to some that have none, as fused experts have not.
        names += [f"{name}.weight" for name in names if name]
        found = (name for name in names if name in self.tensors)
        return next(found, names[0])

    def _sources(
        self, parameter: Parameter, named: GgufTensor | None
    ) -> Iterator[tuple[tuple[GgufTensor, ...], int]]:
        """The tensors that may hold its rows, and where among theirs those would start."""
        height = parameter.rows_shape[-2]
        if named and (fitting := _fitting(named, parameter)):
            # A vocabulary's padding may be longer or shorter than the model's.
            least = min(height, self._tokens) if parameter.recipe else height
            is_padded = named.name in _BY_TOKEN and fitting.shape[-2] >= least
            if fitting.shape[-2] == height or is_padded:
                yield (fitting,), 0
                return
        others = self._unnamed[parameter.layer] + ([named] if named else [])
        if self.family and parameter.matrix and parameter.matrix.weight.fused:
            # A file whose gates and ups have changed places must not be put right.
            usual = [self.tensors.get(name) for name in usual_tensors(parameter.matrix.weight)]
            parts = tuple(each for one in usual if one and (each := _fitting(one, parameter)))
            if sum(part.shape[-2] for part in parts) == height:
                yield parts, 0
                return
        fit = [each for tensor in others if (each := _fitting(tensor, parameter))]
        for tensor in fit:  # all of it, or the first, last or last but one of its parts
            spare = tensor.shape[-2] - height
            if spare == 0 or (spare > 0 and parameter.layer is not None and not named):
                starts = dict.fromkeys((0, spare - height, spare))
                yield from (((tensor,), start) for start in starts if start >= 0)
        for tensors in (*permutations(fit, 2), *permutations(fit, 3)):
            if sum(tensor.shape[-2] for tensor in tensors) == height:
                yield tensors, 0

    def _orders(self, parameter: Parameter) -> dict[str, tuple[Tensor, Tensor | None]]:
        """Of its rows, and of its columns."""
        *_, height, width = parameter.rows_shape
        kept = torch.arange(height)
        if parameter.layer is None:
            return {KEPT: (kept, None)}
        config = self._configs[parameter.layer]
        if self.family:  # whose rows llama.cpp takes to be so, whatever a file holds
            if self.family.interleaves_heads and parameter.name.split(".")[-2] in ROTATED:
                return {"known": (interleaved(height, head_size(config)).argsort(), None)}
            return {KEPT: (kept, None)}
        by_rows = {label: (rows, None) for label, rows in row_orders(height, config).items()}
        by_columns = value_head_orders(width, config).items()
        return by_rows | {f"columns: {label}": (kept, columns) for label, columns in by_columns}


def _kinds(tensors: Sequence[GgufTensor]) -> tuple[str, ...]:
    return tuple(without_layer(tensor.name) for tensor in tensors)


def _fitting(tensor: GgufTensor, parameter: Parameter) -> GgufTensor | None:
    """It, in the parameter's terms, if only its number of rows may differ."""
    shape, wanted = parameter.as_rows(tensor.shape), parameter.rows_shape
    expert = re.search(r"experts\.\D*(\d+)\.", parameter.name)
    if expert and len(shape) == len(wanted) + 1 and int(expert[1]) < shape[0]:
        tensor, shape = tensor.expert(int(expert[1])), shape[1:]
    elif parameter.matrix and len(shape) == len(wanted) + 1:  # latent attention's, by head
        if "attn_k_b" in tensor.name:
            turned = replace(tensor, shape=(shape[0] * shape[2], shape[1]))
            return _Turned(**vars(turned), stack=tensor) if shape[1] == wanted[-1] else None
        if "attn_v_b" in tensor.name:
            shape = (shape[0] * shape[1], shape[2])
    if len(shape) != len(wanted) or shape[:-2] != wanted[:-2] or shape[-1] != wanted[-1]:
        return None
    return None if shape[-1] % tensor.block else replace(tensor, shape=shape)


def _likeliest(ways: dict[Parameter, dict[Hashable, Gathered]]) -> dict[Parameter, Gathered]:
    """Norms of one class are shifted alike, so the last one, which has no fellows, joins them."""

    def pool(parameter: Parameter) -> object:
        leaf = parameter.name.rpartition(".")[2]
        is_norm = "norm" in type(parameter.module).__name__.lower()
        return (type(parameter.module), leaf, parameter.tensor.shape) if is_norm else parameter.kind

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
            used[tensor.name] += min(way.elements, tensor.elements)
    for name, tensor in tensors.items():
        if used[name] < (1 if name in _BY_TOKEN else tensor.elements):  # or padded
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
