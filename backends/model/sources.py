"""Which tensors a model's folder stands for."""

from functools import cache
from pathlib import Path

import torch

from mpconsole.backends.model.quantised.config import Quantisation, quantisation_of
from mpconsole.backends.model.quantised.layouts import dequantised, is_of_codes
from mpconsole.backends.model.quantised.tensors import Dequantised
from mpconsole.backends.model.shards import Stored, read_shard
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.memory import SLICE_ELEMENTS
from mpconsole.core.measure.models import (
    CONFIG,
    SHARD_INDEX,
    SINGLE_FILE,
    by_index,
    local_revision,
    weight_bytes,
    weight_files,
)

_WITH_CONV1D = ("gpt2", "openai-gpt")  # the types of model whose matrices are [in, out]


def is_left_over(described: Quantisation, folder: Path) -> bool:
    """Whether it outlived its codes, as when a QLoRA is merged into weights in bf16."""
    if not described.needs_codes() or weight_bytes(folder) is None:
        return False
    return not any(map(is_of_codes, stored_tensors(folder).values()))


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    """By key, with codes and their scales as one tensor."""
    if (folder / SINGLE_FILE).is_file() and folder / SINGLE_FILE not in weight_files(folder):
        _check_single_file(folder, local_revision(str(folder)))
    has_conv1d = read_json(folder / CONFIG).get("model_type") in _WITH_CONV1D
    tensors = dequantised(stored_tensors(folder), quantisation_of(folder), has_conv1d=has_conv1d)
    for tensor in tensors.values():
        if not tensor.is_readable or (tensor.dtype.startswith("F8") and len(tensor.shape) > 1):
            raise InputError(
                f"{tensor.file} holds {tensor.key} as {tensor.dtype}, with no scales that we "
                "know: give the model that it was made from"
            )
    return tensors


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """By key, as they are on disk."""
    return by_index(folder, {file.name: read_shard(file) for file in weight_files(folder)}, folder)


def have_same_values(one: Stored, other: Stored) -> bool:
    if one.shape != other.shape:
        return False
    slices = (each.read().flatten().split(SLICE_ELEMENTS) for each in (one, other))
    return all(torch.equal(a.float(), b.float()) for a, b in zip(*slices, strict=True))


def source_notes(name: str, folder: Path) -> list[str]:
    """Where what is measured is not simply what the files hold."""
    tensors, notes = read_checkpoint(folder), []
    if formats := {one.format for one in tensors.values() if isinstance(one, Dequantised)}:
        stored_as = " and ".join(sorted(formats))
        notes.append(
            f"{name} is stored as {stored_as}: its values in bf16 count as the unrounded model."
        )
    if (described := quantisation_of(folder)) and is_left_over(described, folder):
        notes.append(
            f"The {CONFIG} of {name} says that it is quantised, by {described.quant_method}, but "
            "its tensors are not: they are measured as they are, and a checkpoint's config agrees."
        )
    if stale := _stale_copy(folder):
        notes.append(
            f"{stale.file.name} holds an old copy of {stale.key}. The one that the index names is "
            "measured, and goes into a checkpoint, but transformers and vLLM may load either."
        )
    return notes


def _stale_copy(folder: Path) -> Stored | None:
    chosen = stored_tensors(folder)
    every = (one for file in weight_files(folder) for one in read_shard(file).values())
    copies = (one for one in every if one != chosen[one.key])
    return next((one for one in copies if not have_same_values(one, chosen[one.key])), None)


@cache  # it may read both whole
def _check_single_file(folder: Path, _revision: str) -> None:
    """Of the two, transformers loads the single file and vLLM the shards."""
    indexed = stored_tensors(folder)
    for key, one in read_shard(folder / SINGLE_FILE).items():
        if key not in indexed or not have_same_values(one, indexed[key]):
            raise InputError(
                f"{folder} holds two checkpoints, {SINGLE_FILE} and the shards of {SHARD_INDEX}, "
                f"which differ in {key}: move the old one away"
            )
