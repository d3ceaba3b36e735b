"""The layout of a file from llama.cpp's own converter, and the check that it is this model's.

The converter renames, reorders, stacks and splits a model's matrices, differently for each
architecture. It leaves each row whole, so we find ours in the file by their contents.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from numpy.typing import NDArray
from torch import Tensor

from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.llama_cpp.families import tensor_names
from mpconsole.backends.model.llama_cpp.layout import (
    FLOAT_TYPES,
    FileTensor,
    Layout,
    Part,
)
from mpconsole.backends.model.llama_cpp.reading import GgufFile, GgufTensor, open_gguf
from mpconsole.backends.model.llama_cpp.settings import has_tokens
from mpconsole.backends.model.matrices import Matrix
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import (
    CONVERTER,
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    SMALLEST_BLOCK,
    known,
)
from mpconsole.core.precision.plan import some_of

_HASHED_AT_ONCE = 1 << 20  # elements
# Those that describe the converter's own file, and not the model.
_OF_THE_FILE = ("GGUF.*", "split.*", "general.alignment")
# The ends of the names of the small tensors that are compared with the model's parameters.
_MAIN_NORMS = ("attn_norm.weight", "ffn_norm.weight", "output_norm.weight")
_SELDOM_CHANGED = (".bias", "_q_norm.weight", "_k_norm.weight", "gate_inp.weight", "_embd.weight")
_SUFFIXES = (".weight", ".bias")


def converted_layout(file: Path, model: LanguageModel, tokenizer: Any) -> Layout:
    opened = open_gguf(file)
    _check_is_whole(file, opened)
    held, architecture = list(opened.tensors.values()), opened.architecture
    tensors = _matched(held, model)
    in_file = {part.weight for tensor in tensors for part in tensor.parts}
    left = [matrix for name, matrix in model.matrices.items() if name not in in_file]
    others = [each for each, tensor in zip(held, tensors, strict=True) if not tensor.parts]
    differing = _differing_matrix(left, others) or _differing_parameter(held, model, architecture)
    if not differing and model.embedding.weight.name not in in_file:
        differing = _differing_matrix([model.embedding], others)
    if not differing and not has_tokens(opened, tokenizer, model.head.outputs):
        differing = "tokenizer"
    if differing:
        raise InputError(
            f"{file} was not made from {model.inventory.model}, as their {differing} differs: "
            f"convert this very model with {CONVERTER}"
        )
    metadata = {
        key: each
        for key, each in opened.fields.items()
        if each.value != [] and not any(fnmatchcase(key, glob) for glob in _OF_THE_FILE)
    }
    notes = []
    if left:
        names = some_of([matrix.weight.module for matrix in left])
        notes.append(f"{names} cannot be quantised in the form that {file.name} has, and is copied")
    return Layout(architecture, metadata, tensors, tuple(notes))


def _check_is_whole(file: Path, opened: GgufFile) -> None:
    if len(opened.parts) > 1:
        raise InputError(
            f"{file} is one of {len(opened.parts)}: join them with llama-gguf-split --merge"
        )
    for tensor in opened.tensors.values():
        if tensor.block > 1:
            raise InputError(
                f"{file} is quantised already ({tensor.name} is {tensor.type.name}): "
                f"give the file that {CONVERTER} writes with --outtype bf16 or f16"
            )


def _matched(held: Sequence[GgufTensor], model: LanguageModel) -> list[FileTensor]:
    """A weight's type is ours to choose only if no tensor that is copied holds any of it."""
    finder = _RowFinder(model)
    is_float32 = all(each.type not in (GgmlType.F16, GgmlType.BF16) for each in held)
    parts = {each.name: finder.parts(each) for each in held if _may_quantise(each, is_float32)}
    while partial_weights := _not_whole(parts.values(), model):
        parts = {
            name: own
            for name, own in parts.items()
            if partial_weights.isdisjoint(part.weight for part in own)
        }
    return [
        FileTensor(each.name, each.shape, parts[each.name])
        if parts.get(each.name)
        else FileTensor(each.name, each.shape, (), each.type, partial(_copy, each))
        for each in held
    ]


def _may_quantise(tensor: GgufTensor, is_float32: bool) -> bool:
    """Among 16-bit tensors, the converter leaves in float32 only what llama.cpp needs so."""
    shape = tensor.shape
    if len(shape) < 2 or shape[-1] % SMALLEST_BLOCK or tensor.type not in FLOAT_TYPES:
        return False
    if tensor.type == GgmlType.F32 and not is_float32:
        return False
    return not any(fnmatchcase(tensor.name, glob) for glob in known().never_quantised)


def _not_whole(by_tensor: Iterable[tuple[Part, ...]], model: LanguageModel) -> set[str]:
    """The matrices of which these have only some rows. A vocabulary's padding may be cut off."""
    rows: dict[str, int] = {}
    for part in (part for parts in by_tensor for part in parts):
        rows[part.weight] = rows.get(part.weight, 0) + len(part.rows)
    matrices = (m for name, m in model.matrices.items() if name in rows and m is not model.head)
    return {m.weight.name for m in matrices if rows[m.weight.name] < m.weight.experts * m.outputs}


class _RowFinder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._hashes: dict[tuple[Matrix, torch.dtype], Tensor] = {}

    def parts(self, tensor: GgufTensor) -> tuple[Part, ...]:
        """Empty unless every row of it is found."""
        values = _values(tensor)
        wanted = _row_hashes(values, values.dtype)
        left, parts = torch.ones_like(wanted, dtype=torch.bool), []
        candidates = [m for m in self._candidates(tensor) if m.inputs == values.shape[1]]
        hashes = {matrix: self._hashes_of(matrix, values.dtype) for matrix in candidates}
        # Rows of zeros are alike in every matrix, so the one that has most of the rows goes first.
        for matrix in sorted(candidates, key=lambda m: -int(torch.isin(wanted, hashes[m]).sum())):
            places = (left & torch.isin(wanted, hashes[matrix])).nonzero()[:, 0]
            rows = _places_among(wanted[places], hashes[matrix])
            left[places] = False
            for expert in (rows // matrix.outputs).unique().tolist():
                own = rows // matrix.outputs == expert
                name = matrix.weight.name
                parts.append(Part(name, expert, rows[own] % matrix.outputs, places[own]))
        return () if left.any() else tuple(parts)

    def _candidates(self, tensor: GgufTensor) -> list[Matrix]:
        """The embedding and a tied head have the same rows, so only its name tells which it is."""
        model = self._model
        if tensor.name in (EMBEDDING_TENSOR, HEAD_TENSOR):
            return [model.embedding if tensor.name == EMBEDDING_TENSOR else model.head]
        return [m for m in model.matrices.values() if m.weight.layer == tensor.layer]

    def _hashes_of(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """Of its experts' rows, one below the other."""
        if (matrix, dtype) not in self._hashes:
            experts = map(matrix.source, range(matrix.weight.experts))
            self._hashes[matrix, dtype] = torch.cat([_row_hashes(each, dtype) for each in experts])
        return self._hashes[matrix, dtype]


def _row_hashes(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Of its values as a file of that dtype holds them."""
    generator, hashes = torch.Generator().manual_seed(0), []
    factors = torch.randint(1 << 62, (matrix.shape[1] * dtype.itemsize // 8,), generator=generator)
    for rows in matrix.split(max(1, _HASHED_AT_ONCE // matrix.shape[1])):
        words = rows.to("cpu", dtype, copy=True).contiguous().view(torch.int64)
        # A product keeps nothing of its factors' highest bits, so those are first folded down.
        hashes.append((words ^ words >> 29).mul_(2 * factors + 1).sum(1))
    return torch.cat(hashes)


def _places_among(wanted: Tensor, hashes: Tensor) -> Tensor:
    """Rows that are alike are paired in their order, since each is rounded in its own way."""
    ordered, order = hashes.sort(stable=True)
    sought, places = wanted.sort(stable=True)
    repeats = torch.arange(len(sought)) - torch.searchsorted(sought, sought)
    last = torch.searchsorted(ordered, sought, right=True) - 1
    found = torch.minimum(torch.searchsorted(ordered, sought) + repeats, last)
    return torch.empty_like(places).index_put_((places,), order[found])


def _differing_matrix(matrices: Iterable[Matrix], copied: Sequence[GgufTensor]) -> str:
    """The first whose values are not those of one or two of these tensors, in any order."""
    for matrix in matrices:
        near = [t for t in copied if t.layer == matrix.weight.layer and len(t.shape) > 1]
        near = [tensor for tensor in near if tensor.type in FLOAT_TYPES]
        experts = range(matrix.weight.experts)
        for tensors in (*combinations(near, 1), *combinations(near, 2)):
            if sum(tensor.elements for tensor in tensors) == matrix.weight.elements:
                dtype = FLOAT_TYPES[tensors[0].type]
                ours = sum(_sum_of_bits(matrix.source(expert), dtype) for expert in experts)
                if ours == sum(_sum_of_bits(_values(tensor), dtype) for tensor in tensors):
                    break
        else:
            return matrix.weight.name
    return ""


def _sum_of_bits(values: Tensor, dtype: torch.dtype) -> int:
    return int(values.to(dtype).contiguous().view(torch.int16).sum(dtype=torch.int64))


def _differing_parameter(
    held: Sequence[GgufTensor], model: LanguageModel, architecture: str
) -> str:
    """The first small tensor whose sum is that of no parameter of its size.

    Where a model adds 1 to a norm's weights, the converter does so beforehand.
    """
    lowerable = {*model.matrices, model.embedding.weight.name}
    named = model.network.named_parameters()
    small = {name: each for name, each in named if name not in lowerable and not each.is_meta}
    sums = torch.tensor([float(each.sum(dtype=torch.float64)) for each in small.values()]).double()
    sizes = torch.tensor([each.numel() for each in small.values()])
    for tensor in _kept_whole(held, small, architecture, model.inventory.layers):
        values = _values(tensor).double()
        alike = sums[sizes == values.numel()]
        tolerance = 1e-6 * float(values.abs().sum())  # for the float32 of that addition
        gaps = torch.cat([alike, alike + values.numel()]) - values.sum()
        if len(alike) and gaps.abs().min() > tolerance:
            return tensor.name
    return ""


def _kept_whole(
    held: Sequence[GgufTensor], small: Mapping[str, Tensor], architecture: str, layers: int
) -> Iterator[GgufTensor]:
    """Those that are one parameter each. The converter computes, joins or splits some others."""
    sizes = {}
    if architecture in gguf.MODEL_ARCH_NAMES.values():
        names = tensor_names(architecture, layers)
        sizes = {names.get_name(key, _SUFFIXES): each.numel() for key, each in small.items()}
    for tensor in held:
        is_one = tensor.name.endswith(_SELDOM_CHANGED) and sizes.get(tensor.name) == tensor.elements
        if tensor.type == GgmlType.F32 and (is_one or tensor.name.endswith(_MAIN_NORMS)):
            yield tensor


def _values(tensor: GgufTensor) -> Tensor:
    """[rows, columns], mapped from the file."""
    return tensor.encoded.read().view(FLOAT_TYPES[tensor.type]).view(-1, tensor.shape[-1])


def _copy(tensor: GgufTensor, _model: object) -> NDArray[Any]:
    return tensor.encoded.read().numpy()
