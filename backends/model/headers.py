"""The inventory of a model that transformers cannot build, from its safetensors headers."""

import math
import re
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from mpconsole.backends.model import hub
from mpconsole.backends.model.shards import read_shard
from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import SINGLE_FILE, by_index, is_folder, weight_files, weight_map
from mpconsole.core.measure.outlines import layer_count, with_layers
from mpconsole.core.precision.inventory import (
    Inventory,
    Unlowerable,
    Weight,
    is_expert,
    reason_to_keep,
    role_of,
    table_kind,
)

_SUFFIX = ".safetensors"
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def read_headers(model: str, folder: Path) -> hub.Header:
    """Of all the checkpoint's files. Empty if it has none. No weights are downloaded."""
    is_here = is_folder(model) or all(map(Path.is_file, weight_files(folder)))
    present = [path.name for path in folder.glob(f"*{_SUFFIX}")]
    files: dict[str, hub.Header] = {}
    for file in _checkpoint_files(present if is_here else hub.listed_files(model, folder), folder):
        is_local = is_here or (folder / file).is_file()
        files[file] = _read(folder / file) if is_local else hub.read_header(model, folder, file)
    return by_index(model, files, folder)


def inventory_of(tensors: hub.Header, model: str, revision: str, unbuilt: str) -> Inventory:
    """A header cannot tell a parameter from a buffer, so every tensor counts."""
    weights, kept = [], []
    dtypes: Counter[str] = Counter()
    for name in sorted(tensors, key=_naturally):
        (dtype, shape), module = tensors[name], name.removesuffix(".weight")
        elements = math.prod(shape)
        if reason := _reason_to_keep(name, dtype, shape):
            kept.append(Unlowerable(name, elements, elements * _bits(dtype) // 8, reason))
            continue
        if len(shape) == 3 and name != module:  # a 1-D convolution, which runs as one row of 2-D
            shape = (*shape[:2], 1, shape[2])
        weights.append(Weight(name, module, shape, role=role_of(module), expert=is_expert(module)))
        dtypes[_FLOATS[dtype]] += elements
    if not weights:
        raise InputError(f"{model} has no matrices whose format can be chosen")
    placed = with_layers(weights)
    inventory = Inventory(model, revision, "unknown", layer_count(placed), placed, tuple(kept))
    return replace(inventory, dtype=dtypes.most_common(1)[0][0], unbuilt=unbuilt)


def _checkpoint_files(names: list[str], folder: Path) -> list[str]:
    """The usual ones; or else all, less variants such as model.fp16.safetensors."""
    indexed = sorted(set(weight_map(folder).values()))
    if SINGLE_FILE in names and not (indexed and set(indexed) <= set(names)):
        return [SINGLE_FILE]
    if indexed:
        return indexed
    stems = {n.removesuffix(_SUFFIX) for n in names if n.endswith(_SUFFIX) and n[0] != "."}
    return [stem + _SUFFIX for stem in sorted(stems) if stem.rpartition(".")[0] not in stems]


def _read(path: Path) -> hub.Header:
    return {key: (one.dtype, one.shape) for key, one in read_shard(path).items()}


def _reason_to_keep(name: str, dtype: str, shape: tuple[int, ...]) -> str | None:
    if reason := table_kind(name) or reason_to_keep(name, "unknown"):
        return reason
    is_stack = len(shape) == 3 and (is_expert(name) or name.endswith(".weight"))
    is_kernel = len(shape) == 4 and name.endswith(".weight")
    if not (len(shape) == 2 or is_stack or is_kernel) or min(shape[:2]) < 2:
        return "not a matrix"
    return None if dtype in _FLOATS else "quantised already"


def _bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8  # BOOL


def _naturally(name: str) -> list[str]:
    """So that layer 10 follows layer 9."""
    return [part.zfill(8) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
