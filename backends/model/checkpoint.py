"""The `WriteCheckpoint` request: a Hugging Face folder in which the lowered weights are rounded.

A shard holds one layer and is named after all that decides its content. So a shard that is there
is right, and replacing the index switches from one whole checkpoint to the next.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from mpconsole.backends.model import hub, loading
from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files import cache
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.measure.models import SHARD_INDEX, describes_model
from mpconsole.core.measure.preflight import (
    CHECKPOINT_MARKER,
    check_checkpoint_folder,
    check_space,
    software_key,
)
from mpconsole.core.measure.protocol import Checkpoint, WriteCheckpoint

Tensors = dict[str, Tensor]


def write_checkpoint(request: WriteCheckpoint) -> Checkpoint:
    setup, folder = request.setup, Path(request.folder)
    source = hub.fetch_model(setup)
    if folder.resolve() == source.resolve():
        raise InputError(f"{folder} is the model itself: name another folder for the checkpoint")
    check_checkpoint_folder(folder)
    network = loading.load_network(setup, source, loading.load_config(setup, source))
    if strangers := set(request.lowered) - network.state_dict().keys():
        raise unknown("weight", min(strangers), network.state_dict())
    tensors: Tensors = remove_tied_weights_from_state_dict(network.state_dict(), network)
    store = RoundedWeights(Path(request.rounded))
    # A tied head has only the embedding's values, which must stay as they are.
    own = (name for name in request.lowered if name in tensors)
    lowered = {name: store.checksum(name) for name in own if tensors[name].ndim < 4}  # no kernels
    origin = (setup.model, hub.revision_of(setup.model, source), software_key())
    shards = _shards(network, tensors, origin, lowered)
    missing = {file: shard for file, shard in shards.items() if not _keys_in(folder / file)}
    check_space(folder, sum(_size(shard) for shard in missing.values()), "the checkpoint")

    small_files = _description(source, setup.trust_remote_code)
    files = {*shards, *small_files, SHARD_INDEX}
    earlier = _claim(folder, files)
    for done, (file, shard) in enumerate(missing.items()):
        progress("writing the checkpoint", done, len(missing))
        rounded = {name: store.load(name).to(shard[name]) for name in shard.keys() & lowered}
        write_atomically(folder / file, _serialised(network, shard | rounded))
    index = {
        "metadata": {"total_size": _size(tensors)},
        "weight_map": {key: file for file in shards for key in _keys_in(folder / file)},
    }
    small_files[SHARD_INDEX] = json.dumps(index, indent=2, sort_keys=True).encode()
    for file, content in small_files.items():
        if not (folder / file).is_file() or (folder / file).read_bytes() != content:
            write_atomically(folder / file, content)
    _tidy(folder, earlier, files)
    progress("writing the checkpoint", 1, 1)
    return Checkpoint(str(folder))


def _shards(
    network: Any, tensors: Tensors, origin: object, lowered: dict[str, str]
) -> dict[str, Tensors]:
    """By file name. `lowered` has the checksum of each rounded weight."""
    stack, _ = find_layers(network)
    parts: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        layer = layer_of(name, stack)
        parts.setdefault("base" if layer is None else f"layer{layer:03}", {})[name] = tensor
    shards = {}
    for label, part in parts.items():
        content = cache.digest(origin, {name: lowered.get(name) for name in part})
        shards[f"model-{label}-{content[:12]}.safetensors"] = part
    return shards


def _serialised(network: Any, shard: Tensors) -> bytes:
    """With the keys and layouts that `save_pretrained` gives, such as a matrix an expert."""
    on_disk = revert_weight_conversion(network, shard)
    return save({key: tensor.contiguous() for key, tensor in on_disk.items()}, {"format": "pt"})


def _keys_in(shard: Path) -> list[str]:
    """Empty unless the file is there and whole."""
    try:
        with safe_open(shard, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _description(source: Path, with_code: bool) -> dict[str, bytes]:
    """The model's config and tokenizer, unchanged."""
    return {
        path.name: path.read_bytes()
        for path in sorted(source.iterdir())
        if path.is_file() and (describes_model(path.name) or (with_code and path.suffix == ".py"))
    }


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
    halves = tuple(f".{file}." for file in (*listed, CHECKPOINT_MARKER))
    for path in folder.iterdir():
        if path.name in listed - kept or (path.suffix == ".tmp" and path.name.startswith(halves)):
            path.unlink()
    _list_in_marker(folder, kept)


def _list_in_marker(folder: Path, files: Iterable[str]) -> None:
    write_atomically(folder / CHECKPOINT_MARKER, "".join(f"{file}\n" for file in sorted(files)))
