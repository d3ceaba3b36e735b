"""The `WriteCheckpoint` request: the source with its lowered weights rounded, and all else kept.

A shard holds one layer and is named after all that decides its content. So a shard that is there
is right, and replacing the index switches from one whole checkpoint to the next.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Set
from pathlib import Path

from mpconsole.backends.model import deferred, hub, loading
from mpconsole.backends.model.matrices import Matrix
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
from mpconsole.core.measure.protocol import Checkpoint, WriteCheckpoint

_LAYER = re.compile(r"\.(\d+)\.")


def write_checkpoint(model: LoadedModel, request: WriteCheckpoint) -> Checkpoint:
    source, folder = model.folder, Path(request.folder)
    if folder.resolve() == source.resolve():
        raise InputError(f"{folder} is the model itself: name another folder for the checkpoint")
    check_checkpoint_folder(folder)
    model.check_names(names := set(request.lowered))
    store, quantisation = RoundedWeights(Path(request.rounded)), loading.quantisation_of(source)
    tensors = read_checkpoint(source, quantisation)
    # A tied head has only the embedding's values, which must stay as they are.
    own = (matrix for name, matrix in model.matrices.items() if name in names)
    lowered = [matrix for matrix in own if not matrix.weight.convolution]
    shards = _shards(model, tensors, lowered, store)
    missing = {file: shard for file, shard in shards.items() if not _is_whole(folder / file)}
    needed = sum(one.nbytes for stored, _ in missing.values() for one in stored)
    check_space(folder, needed, "the checkpoint")

    notes = hub.fetch_other_files(request.setup.model, source)
    others = _other_files(source, folder, tensors.keys())
    files = {*shards, *others, SHARD_INDEX}
    earlier = _claim(folder, files)
    for done, (file, (stored, matrices)) in enumerate(missing.items()):
        progress("writing the checkpoint", done, len(missing))
        with replacing(folder / file) as temporary:
            copies = write_shard(temporary, stored)
            for matrix in matrices:
                _put_back(matrix, store, copies)
    for name in others:
        if name == CONFIG and quantisation:
            write_atomically(folder / name, _dequantised_config(source))
        elif not ((folder / name).is_file() and filecmp.cmp(source / name, folder / name, False)):
            with replacing(folder / name) as temporary:
                shutil.copyfile(source / name, temporary)
    index = {
        "metadata": {"total_size": sum(one.nbytes for one in tensors.values())},
        "weight_map": {one.key: file for file, (stored, _) in shards.items() for one in stored},
    }
    write_atomically(folder / SHARD_INDEX, json.dumps(index, indent=2, sort_keys=True))
    _tidy(folder, earlier, files)
    progress("writing the checkpoint", 1, 1)
    return Checkpoint(str(folder), notes)


def _shards(
    model: LoadedModel, tensors: dict[str, Stored], lowered: list[Matrix], store: RoundedWeights
) -> dict[str, tuple[list[Stored], list[Matrix]]]:
    """By file name: the source's tensors, and the matrices that change some of them."""

    def label(key: str) -> str:
        return f"layer{int(found[1]):03}" if (found := _LAYER.search(key)) else "base"

    parts: dict[str, tuple[list[Stored], list[Matrix]]] = {}
    for key, one in tensors.items():
        parts.setdefault(label(key), ([], []))[0].append(one)
    for matrix in lowered:
        for each in {label(one.key) for one in deferred.sources(matrix.recipe)}:
            parts[each][1].append(matrix)
    origin, shards = (model.inventory.model, model.inventory.revision, software_key()), {}
    for each, part in parts.items():
        content = cache.digest(origin, {m.weight.name: store.checksum(m.weight) for m in part[1]})
        shards[f"model-{each}-{content[:12]}.safetensors"] = part
    return shards


def _put_back(matrix: Matrix, store: RoundedWeights, copies: dict[str, Stored]) -> None:
    weight = matrix.weight
    if not weight.fused:
        deferred.write_back(matrix.recipe, store.load(weight.name), copies)
        return
    for expert in range(weight.experts):
        recipe = deferred.expert_of(matrix.recipe, expert)
        deferred.write_back(recipe, store.load(weight.name, expert)[None], copies)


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


def _dequantised_config(source: Path) -> str:
    config = read_json(source / CONFIG)
    for each in (config, config.get("text_config") or {}):
        each.pop(QUANTISATION, None)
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
            path.unlink()
    _list_in_marker(folder, kept)


def _list_in_marker(folder: Path, files: Iterable[str]) -> None:
    write_atomically(folder / CHECKPOINT_MARKER, "".join(f"{file}\n" for file in sorted(files)))
