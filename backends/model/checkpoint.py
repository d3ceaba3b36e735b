"""A checkpoint: the source with some matrices changed, and all else kept.

A shard holds one layer and is named after all that decides its content. So a shard that is there
is right, and replacing the index switches from one whole checkpoint to the next.
"""

import filecmp
import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model import deferred, hub, loading
from mpconsole.backends.model.matrices import Cast, Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.shards import (
    QUANTISATION,
    Stored,
    read_checkpoint,
    read_shard,
    write_shard,
)
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import read_json
from mpconsole.core.files.writing import replacing, write_atomically
from mpconsole.core.measure.models import CONFIG, SHARD_INDEX, holds_weights, weight_files
from mpconsole.core.measure.preflight import (
    CHECKPOINT_MARKER,
    check_checkpoint_folder,
    check_space,
    software_key,
)
from mpconsole.core.measure.protocol import Checkpoint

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
    was_quantised = loading.quantisation_of(source)
    tensors = read_checkpoint(source, was_quantised)
    shards, quantisation = _shards(model, tensors, edit), edit.quantisation(tensors.values())
    missing = {file: shard for file, shard in shards.items() if not _is_whole(folder / file)}
    check_space(folder, int(sum(starmap(edit.nbytes, missing.values()))), "the checkpoint")

    notes = hub.fetch_other_files(model.inventory.model, source)
    others = _other_files(source, folder, tensors.keys())
    files = {*shards, *others, SHARD_INDEX}
    earlier = _claim(folder, files)
    for done, (file, shard) in enumerate(missing.items()):
        progress("writing the checkpoint", done, len(missing))
        with replacing(folder / file) as temporary:
            edit.write(temporary, *shard)
    written = [one for file in shards for one in read_shard(folder / file).values()]
    size = sum(one.nbytes for one in written)
    index = {
        "metadata": {"total_size": size},
        "weight_map": {one.key: one.file.name for one in written},
    }
    for name in others:
        if name == CONFIG and (was_quantised or quantisation):
            write_atomically(folder / name, _config(source, quantisation))
        elif not ((folder / name).is_file() and filecmp.cmp(source / name, folder / name, False)):
            with replacing(folder / name) as temporary:
                shutil.copyfile(source / name, temporary)
    write_atomically(folder / SHARD_INDEX, json.dumps(index, indent=2, sort_keys=True))
    _tidy(folder, earlier, files)
    progress("writing the checkpoint", 1, 1)
    return Checkpoint(str(folder), notes, cache.digest(sorted(shards))[:12], size)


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
    origin, shards = (model.inventory.model, model.inventory.revision, software_key()), {}
    for each, part in parts.items():
        content = cache.digest(origin, {m.weight.name: edit.content(m) for m in part[1]})
        shards[f"model-{each}-{content[:12]}.safetensors"] = part
    return shards


def _is_whole(shard: Path) -> bool:
    try:
        return bool(read_shard(shard))
    except InputError:
        return False


def _other_files(source: Path, folder: Path, keys: Set[str]) -> list[str]:
    """All but hidden ones and other copies of the weights, which a loader might prefer to ours."""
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
            is_copy = holds_weights(name) or (here == source and _repeats(path, keys))
            if path.is_file() and not (path in own or is_copy):
                found.append(name)
    return sorted(found)


def _repeats(file: Path, keys: Set[str]) -> bool:
    is_shard = file.suffix == ".safetensors" and _is_whole(file)
    return is_shard and not keys.isdisjoint(read_shard(file))


def _config(source: Path, quantisation: dict[str, Any] | None) -> str:
    config = read_json(source / CONFIG)
    for each in (config, config.get("text_config") or {}):
        each.pop(QUANTISATION, None)
    config |= {QUANTISATION: quantisation} if quantisation else {}
    return json.dumps(config, indent=2) + "\n"


def _claim(folder: Path, files: set[str]) -> set[str]:
    """List these files as ours before any is written. Returns all that are listed."""
    marker = folder / CHECKPOINT_MARKER
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    listed = files | set(marker.read_text("utf-8", "replace").splitlines())
    _list_in_marker(folder, listed)
    return listed


def _tidy(folder: Path, listed: set[str], kept: set[str]) -> None:
    """Remove what we wrote and no longer need, with what a crash left half-written."""
    halves = tuple(f".{Path(file).name}." for file in (*listed, CHECKPOINT_MARKER))
    for path in list(folder.rglob("*")):
        is_half = path.suffix == ".tmp" and path.name.startswith(halves)
        if is_half or str(path.relative_to(folder)) in listed - kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    _list_in_marker(folder, kept)


def _list_in_marker(folder: Path, files: Iterable[str]) -> None:
    write_atomically(folder / CHECKPOINT_MARKER, "".join(f"{file}\n" for file in sorted(files)))
