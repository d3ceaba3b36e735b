"""Our checkpoint's tensors in files named as the original's, for a test that opens those by name.

A safetensors file is the length of its header in 8 bytes, that header as JSON, and then the data.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
SHARDS = "model[.-]*safetensors"

_PIECE = 1 << 24  # bytes that are copied at a time


def resharded(ours: Path, originals: Iterable[Path]) -> Path:
    """A folder like `ours`, whose shards have the names and the modules of those files."""
    folder = ours.with_name(".resharded") / ours.name  # emptied before each trial
    folder.mkdir(parents=True, exist_ok=True)
    shards = set(ours.glob(SHARDS))
    tensors = {key: place for shard in shards for key, place in _tensors(shard).items()}
    for original in originals:
        if not (folder / original.name).exists():
            keys = _in_place_of(set(_tensors(original)), set(tensors))
            _write(folder / original.name, {key: tensors[key] for key in keys})
    for other in set(ours.iterdir()) - shards - {ours / INDEX}:
        _link(folder / other.name, other)
    held = {key: file.name for file in folder.glob(SHARDS) for key in _tensors(file)}
    index = _temporary(folder / INDEX)
    index.write_text(json.dumps({"metadata": {}, "weight_map": held}))
    index.replace(folder / INDEX)
    return folder


def _in_place_of(theirs: set[str], ours: set[str]) -> list[str]:
    """Packing adds tensors to a module, and puts modules in the place of a stack of experts."""
    packed = {key.rpartition(".")[0] for key in theirs - ours}

    def belongs(key: str) -> bool:
        parents = [key[:at] for at, letter in enumerate(key) if letter == "."]
        is_scale = key.endswith("_scale") and f"{key.rpartition('.')[0]}.weight" in theirs
        return key in theirs or is_scale or not packed.isdisjoint(parents)

    return sorted(filter(belongs, ours))


def _tensors(file: Path) -> dict[str, tuple[Path, int, dict[str, Any]]]:
    """For each, its file, where the data start in that, and its entry in the header."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return {key: (file, stream.tell(), entry) for key, entry in header.items()}


def _write(file: Path, tensors: dict[str, tuple[Path, int, dict[str, Any]]]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, (_, _, entry) in tensors.items():
        start, stop = entry["data_offsets"]
        header[key] = {**entry, "data_offsets": [size, size + stop - start]}
        size += stop - start
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with _temporary(file).open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for source, data, entry in tensors.values():
            start, stop = entry["data_offsets"]
            with source.open("rb") as stream:
                stream.seek(data + start)
                for at in range(start, stop, _PIECE):
                    out.write(stream.read(min(_PIECE, stop - at)))
    _temporary(file).replace(file)


def _link(link: Path, to: Path) -> None:
    _temporary(link).symlink_to(to)
    _temporary(link).replace(link)


def _temporary(file: Path) -> Path:
    """Several processes or threads of one test may be writing the same file."""
    return file.with_name(f".{file.name}.{os.getpid()}-{threading.get_ident()}")
