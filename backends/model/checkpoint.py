"""A checkpoint: the source with some matrices changed, and all else kept.

A shard holds one layer and is named after all that decides its content. So a shard that is there
is right, and replacing the index switches from one whole checkpoint to the next.
"""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model import deferred, hub
from mpconsole.backends.model.matrices import Cast, Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.shards import Stored, read_shard, write_shard
from mpconsole.backends.model.sources import read_checkpoint
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.reading import read_text
from mpconsole.core.measure.adapters import is_adapter
from mpconsole.core.measure.checkpoint_folder import ORIGINAL_CARD, rewriting, weights_digest
from mpconsole.core.measure.models import CONFIG, SHARD_INDEX, holds_weights, weight_files
from mpconsole.core.measure.preflight import (
    CHECKPOINT_MARKER,
    check_checkpoint_folder,
    check_space,
    software_key,
)
from mpconsole.core.measure.protocol import Checkpoint
from mpconsole.core.precision.exports.recipe_file import CONFIG_KEYS, QUANTISATION
from mpconsole.core.runs.outputs import CARD_NAME

_LAYER = re.compile(r"\.(\d+)\.")


class Edit(ABC):
    """How a checkpoint differs from its source."""

    matrices: Sequence[Matrix]

    @abstractmethod
    def content(self, matrix: Matrix) -> object:
        """All that decides what it becomes."""

    @abstractmethod
    def write(self, file: Path, tensors: list[Stored], matrices: list[Matrix]) -> None:
        """A shard of the source's `tensors`, of which some hold those `matrices`."""

    def nbytes(self, tensors: list[Stored], matrices: list[Matrix]) -> float:
        return sum(one.nbytes for one in tensors)

    def quantisation(self, tensors: Iterable[Stored]) -> dict[str, Any] | None:
        """What its config is to say, given all the source's tensors."""
        return None


class _NewValues(Edit):
    """Every key, dtype and layout stays."""

    @abstractmethod
    def values(self, matrix: Matrix, expert: int) -> Tensor:
        """In the shape of the parameter, or of one expert of it."""

    def write(self, file: Path, tensors: list[Stored], matrices: list[Matrix]) -> None:
        copies = write_shard(file, tensors)
        for matrix in matrices:
            if not matrix.weight.fused:
                deferred.write_back(matrix.recipe, self.values(matrix, 0), copies)
            for expert in range(matrix.weight.experts) if matrix.weight.fused else ():
                recipe = deferred.expert_of(matrix.recipe, expert)
                deferred.write_back(recipe, self.values(matrix, expert)[None], copies)


class Rounded(_NewValues):
    def __init__(
        self, model: LoadedModel, names: Set[str], store: RoundedWeights, *, packed: bool
    ) -> None:
        model.check_names(names)
        # A tied head has only the embedding's values, which must stay as they are.
        own = (matrix for name, matrix in model.matrices.items() if name in names)
        self.matrices = [matrix for matrix in own if not matrix.weight.convolution]
        self._store, self._packed = store, packed

    def content(self, matrix: Matrix) -> object:
        return self._store.checksum(matrix.weight)

    def values(self, matrix: Matrix, expert: int) -> Tensor:
        if not self._packed:
            return self._store.load(matrix.weight.name, expert)
        cast = Cast(self._store.format, "input", "host", self._store, packed=True)
        ((_, values),) = matrix.slices(expert, cast, rows=matrix.outputs)
        return matrix.as_matrix(values).cpu()


class Decoy(_NewValues):
    """A model that is well behaved, and agrees with its source on nothing."""

    def __init__(self, model: LoadedModel) -> None:
        own = (matrix for matrix in model.matrices.values() if matrix is not model.head)
        self.matrices = [matrix for matrix in own if not matrix.weight.convolution]
        self._generator = torch.Generator().manual_seed(0)

    def content(self, matrix: Matrix) -> object:
        return "noise"

    def values(self, matrix: Matrix, expert: int) -> Tensor:
        noise = torch.randn(matrix.weight.shape[-2:], generator=self._generator)
        return noise.mul_(matrix.inputs**-0.5)


def write_checkpoint(model: LoadedModel, folder: Path, edit: Edit) -> Checkpoint:
    source = model.folder
    if folder.resolve() == source.resolve():
        raise InputError(f"{folder} is the model itself: name another folder for the checkpoint")
    check_checkpoint_folder(folder)
    tensors = _with_embedding(model, edit, read_checkpoint(source))
    shards, quantisation = _shards(model, tensors, edit), edit.quantisation(tensors.values())
    missing = {file: shard for file, shard in shards.items() if not _is_whole(folder / file)}
    check_space(folder, int(sum(starmap(edit.nbytes, missing.values()))), "the checkpoint")

    notes = hub.fetch_other_files(model.inventory.model, source)
    others = {
        ORIGINAL_CARD if name == CARD_NAME else name: source / name
        for name in _other_files(source, folder, tensors)
    }
    files = {*shards, *others, SHARD_INDEX}
    adapt_config = partial(_config, quantisation, model.corrections)
    with rewriting(folder, files) as ours:
        for done, (file, (stored, matrices)) in enumerate(shards.items()):
            progress("writing the checkpoint", done, len(shards))
            if not _is_whole(folder / file):
                (folder / file).unlink(missing_ok=True)
            ours.put_shard(file, partial(edit.write, tensors=stored, matrices=matrices))
        written = [one for file in shards for one in read_shard(folder / file).values()]
        size = sum(one.nbytes for one in written)
        index = {
            "metadata": {"total_size": size},
            "weight_map": {one.key: one.file.name for one in written},
        }
        for name, original in others.items():
            ours.put_file(name, original, adapt_config if name == CONFIG else None)
        ours.put_index(json.dumps(index, indent=2, sort_keys=True))
    progress("writing the checkpoint", 1, 1)
    return Checkpoint(str(folder), (*notes, *ours.notes), weights_digest(shards.keys()), size)


def _with_embedding(
    model: LoadedModel, edit: Edit, tensors: dict[str, Stored]
) -> dict[str, Stored]:
    """Of a tied pair, safetensors' own saver keeps only the head, and vLLM reads only the other."""
    head, inventory = model.head, model.inventory
    if not (head and inventory.tied_head) or head in edit.matrices or inventory.text_half:
        return tensors
    table = model.network.get_input_embeddings()
    path = next(path for path, module in model.network.named_modules() if module is table)
    if any(f".{key}".endswith(f".{path.rpartition('.')[2]}.weight") for key in tensors):
        return tensors
    renamed = {head.weight.name: f"{path}.weight"}
    own = (replace(one, key=renamed.get(key, key)) for key, one in tensors.items())
    return {one.key: one for one in own}


def _shards(
    model: LoadedModel, tensors: dict[str, Stored], edit: Edit
) -> dict[str, tuple[list[Stored], list[Matrix]]]:
    """By file name: the source's tensors, and the matrices that change some of them."""

    def label(key: str) -> str:
        return f"layer{int(found[1]):03}" if (found := _LAYER.search(key)) else "base"

    parts: dict[str, tuple[list[Stored], list[Matrix]]] = {}
    for key, one in tensors.items():
        parts.setdefault(label(key), ([], []))[0].append(one)
    for matrix in edit.matrices:
        for each in {label(one.key) for one in deferred.sources(matrix.recipe)}:
            parts[each][1].append(matrix)
    origin, shards = (*model.origin, software_key()), {}
    for each, part in parts.items():
        content = cache.digest(origin, {m.weight.name: edit.content(m) for m in part[1]})
        shards[f"model-{each}-{content[:12]}.safetensors"] = part
    return shards


def _is_whole(shard: Path) -> bool:
    try:
        return bool(read_shard(shard))
    except InputError:
        return False


def _other_files(source: Path, folder: Path, tensors: Mapping[str, Stored]) -> list[str]:
    """All but hidden ones, adapters, and copies of the weights, which a loader might prefer."""
    found, own = [], set(weight_files(source))
    for parent, folders, files in os.walk(source):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if not (
                name.startswith(".") or folder.resolve().is_relative_to((here / name).resolve())
            )
        ]
        if CHECKPOINT_MARKER in files and here != source:
            folders.clear()
            continue
        for path in (here / name for name in files if not name.startswith(".")):
            name = str(path.relative_to(source))
            is_copy = holds_weights(name) or _repeats(path, tensors, beside=here == source)
            if path.is_file() and not (path in own or is_copy or is_adapter(path)):
                found.append(name)
    return sorted(found)


def _repeats(file: Path, tensors: Mapping[str, Stored], *, beside: bool) -> bool:
    """Unless it lies `beside` them, a file with some of their keys may be of another model."""
    if not (file.suffix == ".safetensors" and _is_whole(file)):
        return False
    held = read_shard(file)
    if beside:
        return not tensors.keys().isdisjoint(held)
    return all(key in tensors and tensors[key].shape == one.shape for key, one in held.items())


def _config(quantisation: dict[str, Any] | None, corrections: Mapping[str, Any], file: Path) -> str:
    """That in the file, but for what must be said otherwise of the weights that we write."""
    config = convert(read_json(file), dict[str, Any], file)
    parts = (config, config.get("text_config") or {})
    described = [(part, key) for part in parts for key in CONFIG_KEYS]
    if not (quantisation or corrections or any(key in part for part, key in described)):
        return read_text(file)
    for part, key in described:
        part.pop(key, None)
    for part in parts:
        part.update(corrections)
    config |= {QUANTISATION: quantisation} if quantisation else {}
    return json.dumps(config, indent=2) + "\n"
