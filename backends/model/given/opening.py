"""A checkpoint as a config of the original, and the check that it was made from that."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mpconsole.backends.model.deferred import Deferred, look_up
from mpconsole.backends.model.given.contents import Contents
from mpconsole.backends.model.kv_cache import CacheCast, narrowed
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.matrices import Cast, Matrix, Setting, Substitute
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.core.errors import InputError
from mpconsole.core.measure.checkpoints import Described, checkpoint_digest
from mpconsole.core.measure.memory import SLICE_ELEMENTS
from mpconsole.core.measure.preflight import check_gguf_package
from mpconsole.core.measure.protocol import Setup

_SAMPLED_MATRICES = 9  # enough that a few broken ones do not decide
_SAMPLED_ROWS = 256
_UNRELATED = 0.3  # a cosine. Rounding to under 2 bits, with folded scales, leaves twice that
_ROTATED = 0.98  # a correlation of the lengths of the embedding's rows, which a rotation keeps
_SAME_WITHIN = 2**-8  # of a value, as bf16 rounds it


@dataclass(frozen=True)
class Opened:
    described: Described
    config: Config
    is_rotated: bool  # so that none of its matrices can be compared with the original's


def open_checkpoint(model: LoadedModel, setup: Setup, source: str) -> Opened:
    if not isinstance(model, LanguageModel):
        raise InputError(f"--checkpoint is for language models, and {setup.model} is none")
    path, contents = _read(model, setup, source)
    digest = checkpoint_digest(path)
    config = _config(model, setup, contents, digest)
    is_rotated = _check_origin(model, config, source)
    described = Described(
        path=str(path),
        digest=digest,
        method=contents.method,
        bytes=contents.bytes,
        formats=dict(contents.formats),
        kv_cache=narrowed(setup.kv_cache) if setup.kv_cache else contents.kv_cache,
        notes=contents.notes,
    )
    return Opened(described, config, is_rotated)


def in_slices(theirs: Tensor, original: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Of a parameter that is no matrix, in float32. It may be a large table."""
    if not (isinstance(theirs, Deferred) and isinstance(original, Deferred) and theirs.ndim == 2):
        yield _whole(theirs), _whole(original)
        return
    for rows in torch.arange(len(theirs)).split(max(1, SLICE_ELEMENTS // 4 // theirs.shape[1])):
        yield look_up(theirs.recipe, rows).float(), look_up(original.recipe, rows).float()


def _whole(parameter: Tensor) -> Tensor:
    return (parameter.read() if isinstance(parameter, Deferred) else parameter).float().cpu()


def _read(model: LanguageModel, setup: Setup, source: str) -> tuple[Path, Contents]:
    if Path(source).is_absolute() and Path(source).is_file():
        check_gguf_package()
        from mpconsole.backends.model.given.gguf_file import read_gguf

        return Path(source), read_gguf(model, setup, Path(source))
    from mpconsole.backends.model.given.folder import checkpoint_folder, read_folder

    folder = checkpoint_folder(source)
    return folder, read_folder(model, setup, folder)


def _config(model: LanguageModel, setup: Setup, contents: Contents, digest: str) -> Config:
    embeddings = [model.embedding] if model.inventory.embedding else []
    matrices = [*embeddings, *model.matmuls.values(), *model.routers]
    settings, others = {}, dict(contents.parameters)
    for matrix in matrices:
        name = matrix.weight.name
        if (values := others.pop(name, None)) is not None:
            substitute = Substitute(digest, values, contents.input_casts.get(name))
            dtype = str(contents.formats.get(name, ""))
            settings[matrix] = Setting(cast=Cast(dtype, "input", "host", given=substitute))
    parameters = {}
    for name, values in others.items():
        if not _is_unchanged(values, model.network.get_parameter(name)):
            parameters[name] = Substitute(digest, values.to(model.device, torch.float32))
    kv_cache = None
    if asked := narrowed(setup.kv_cache):
        kv_cache = CacheCast(asked)
    elif contents.kv_cast and not setup.kv_cache:
        kv_cache = CacheCast(digest, contents.kv_cast)
    return Config(settings, kv_cache if model.has_kv_cache else None, parameters, is_given=True)


def _is_unchanged(theirs: Tensor, original: Tensor) -> bool:
    return all(torch.equal(*pair) for pair in in_slices(theirs, original))


def _check_origin(model: LanguageModel, config: Config, source: str) -> bool:
    """Raises if it is another model of the same shape. Returns whether it is this one, rotated."""
    refusal = f"{source} was not made from {model.inventory.model}"
    given = [matrix for matrix in model.matrices.values() if matrix in config.settings]
    sampled = given[:: max(1, len(given) // _SAMPLED_MATRICES)]
    cosines = [_cosine(*_first_rows(matrix, config)) for matrix in sampled]
    if cosines and statistics.median(cosines) < _UNRELATED:
        if model.inventory.embedding and _keeps_lengths(*_first_rows(model.embedding, config)):
            return True
        raise InputError(f"{refusal}: their weights are unrelated. Give its own --model")
    if name := _trained_further(model, config):
        raise InputError(
            f"{refusal}: most of its norms differ, {name} too, as after other training. "
            "Give its own --model"
        )
    return False


def _first_rows(matrix: Matrix, config: Config) -> tuple[Tensor, Tensor]:
    """Of the original, and of the checkpoint."""
    casts = None, config.settings.get(matrix, Setting()).cast
    original, theirs = (next(matrix.slices(0, cast, rows=_SAMPLED_ROWS))[1] for cast in casts)
    return original, theirs.nan_to_num(0, 0, 0)


def _cosine(one: Tensor, other: Tensor) -> float:
    return float(torch.cosine_similarity(one.flatten().double(), other.flatten().double(), 0))


def _keeps_lengths(one: Tensor, other: Tensor) -> bool:
    return bool(torch.corrcoef(torch.stack([one.norm(dim=1), other.norm(dim=1)]))[0, 1] > _ROTATED)


def _trained_further(model: LanguageModel, config: Config) -> str:
    """The name of the last norm, if that and most others differ. No quantiser changes the last."""

    def differs(name: str) -> bool:
        if name not in config.parameters:
            return False
        theirs, original = config.parameters[name].values, model.network.get_parameter(name)
        return not torch.allclose(theirs, original, rtol=_SAME_WITHIN, atol=_SAME_WITHIN**2)

    named = model.network.named_parameters()
    norms: list[str] = [name for name, each in named if each.ndim == 1 and name.endswith(".weight")]
    outside = [name for name in norms if model.layer_of(name) is None]
    if outside and differs(outside[-1]) and sum(map(differs, norms)) > len(norms) / 2:
        return outside[-1]
    return ""
