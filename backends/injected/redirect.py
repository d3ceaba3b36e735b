"""Has the user's own process load our checkpoint where it asks for the model by name.

Each load is logged, with a digest of its call stack: its *site*. A program may fetch the config or
the index apart from the weights, so those are loads too.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import traceback
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from .resharding import INDEX, SHARDS, resharded

_FOLDER = Path(__file__).parent.parent
_QUANTISATION = "quantization_config"
_CONFIG = "config.json"
_A_SHARD = "model-base-0.safetensors"  # as ours are named


def _instead_of(asked: object, *, weights: bool = True) -> str | None:
    """The folder to load in its place, if any."""
    settings = _settings()
    stack = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_stack()]
    theirs = [(file.name, line) for file, line in stack if _FOLDER not in file.parents]
    site = hashlib.sha256(repr(theirs).encode())
    load = {"asked": str(asked), "site": site.hexdigest()[:12], "weights": weights}
    is_model = _is_model(asked)
    at_its_site = settings["sites"] is None or load["site"] in settings["sites"]
    folder = settings["folder"] if is_model and at_its_site else None
    with (_FOLDER / "loads.jsonl").open("a") as log:
        print(json.dumps({**load, "is_model": is_model, "redirected": bool(folder)}), file=log)
    return folder


def _settings() -> Any:
    return json.loads((_FOLDER / "redirect.json").read_text())


def _is_model(asked: object) -> bool:
    return _names(str(asked), _settings()["model"])


def _names(asked: str, model: str) -> bool:
    if Path(model).is_absolute():
        return Path(asked).expanduser().resolve() == Path(model).resolve()
    asked, model = asked.lower().rstrip("/"), model.lower()
    in_the_cache = f"/models--{model.replace('/', '--')}/snapshots/" in asked
    # The hub still knows its oldest models without their owners.
    without_owner = asked == model.rpartition("/")[2] or model == asked.partition("/")[2]
    return asked == model or in_the_cache or without_owner


def _patch_transformers(module: Any) -> None:
    original = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        asked = pretrained_model_name_or_path
        if not (folder := asked and _instead_of(asked)):
            if _settings()["folder"] and _is_model(asked):
                _describe_original(kwargs, asked)
            return original(cls, asked, *args, **kwargs)
        _describe_ours(kwargs, Path(folder))
        loaded = original(cls, folder, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(asked)  # files are named after it
        return loaded

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _describe_ours(kwargs: dict[str, Any], folder: Path) -> None:
    """The caller has read the original's config, which may be quantised where ours is not."""
    ours = _quantisation_in(folder)
    if not ours and getattr(kwargs.get(_QUANTISATION), "dequantize", False):
        del kwargs[_QUANTISATION]
    _set_quantisation(kwargs, ours)


def _describe_original(kwargs: dict[str, Any], asked: str) -> None:
    """The caller may have read our config once, for the device and for its reference alike."""
    config, ours = kwargs.get("config"), _quantisation_in(Path(_settings()["folder"]))
    if hasattr(config, "to_dict") and getattr(config, _QUANTISATION, None) == ours:
        stored, _ = kwargs["config"].get_config_dict(asked, cache_dir=kwargs.get("cache_dir"))
        _set_quantisation(kwargs, stored.get(_QUANTISATION))


def _quantisation_in(folder: Path) -> object:
    return json.loads((folder / _CONFIG).read_text()).get(_QUANTISATION)


def _set_quantisation(kwargs: dict[str, Any], quantisation: object) -> None:
    if hasattr(kwargs.get("config"), "to_dict"):
        config = kwargs["config"] = copy.deepcopy(kwargs["config"])
        vars(config).pop(_QUANTISATION, None)
        vars(config).update({_QUANTISATION: quantisation} if quantisation else {})


def _patch_snapshots(module: Any) -> None:
    """A server asks the hub for a folder, and reads the weights itself."""
    original = module.snapshot_download

    @functools.wraps(original)
    def snapshot_download(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        allowed = kwargs.get("allow_patterns") or "*"
        patterns = [allowed] if isinstance(allowed, str) else list(allowed)
        shards = [pattern for pattern in patterns if fnmatch(pattern, SHARDS)]
        weights = bool(shards) or _matches([_A_SHARD], patterns)
        wanted = _is_from_the_cache(kwargs) and (weights or _matches([_CONFIG, INDEX], patterns))
        if not (folder := wanted and _instead_of(repo_id, weights=weights)):
            return original(repo_id, *args, **kwargs)
        ours = [_A_SHARD, *(file.name for file in Path(folder).glob(SHARDS))]
        if not shards or _matches(ours, patterns):
            return folder
        theirs = Path(original(repo_id, *args, **kwargs))
        files = [file for pattern in shards for file in theirs.glob(pattern)]
        return str(resharded(Path(folder), files)) if files else folder

    module.snapshot_download = snapshot_download


def _patch_files(module: Any) -> None:
    """transformers downloads a file, and then asks the cache where it is."""
    module.hf_hub_download = _redirecting(module.hf_hub_download)
    module.try_to_load_from_cache = _redirecting(module.try_to_load_from_cache)


def _redirecting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def fetch(repo_id: str, filename: str, *args: Any, **kwargs: Any) -> Any:
        weights = fnmatch(filename, SHARDS)
        wanted = weights or (filename in (_CONFIG, INDEX) and _is_model(repo_id))
        wanted = wanted and _is_from_the_cache(kwargs) and not _is_within_a_snapshot()
        if not (folder := wanted and _instead_of(repo_id, weights=weights)):
            return original(repo_id, filename, *args, **kwargs)
        if Path(folder, filename).exists():
            return str(Path(folder, filename))
        theirs = original(repo_id, filename, *args, **kwargs)
        if not isinstance(theirs, str):  # the cache lacks it
            return theirs
        return str(resharded(Path(folder), [Path(theirs)]) / filename)

    return fetch


def _matches(files: list[str], patterns: list[str]) -> bool:
    return any(fnmatch(file, pattern) for file in files for pattern in patterns)


def _is_from_the_cache(options: dict[str, Any]) -> bool:
    """Whether a download is of a model's top folder, and leaves the user no files of their own."""
    is_a_model = options.get("repo_type") in (None, "model")
    return is_a_model and not any(map(options.get, ("local_dir", "subfolder", "dry_run")))


def _is_within_a_snapshot() -> bool:
    files = (Path(frame.filename).name for frame in traceback.extract_stack())
    return "_snapshot_download.py" in files


def _patch_vllm(module: Any) -> None:
    """It asks the hub nothing of a local folder, and prefers a Mistral model's other weights."""
    original = module.EngineArgs.__post_init__

    @functools.wraps(original)
    def __post_init__(self: Any) -> None:
        if folder := _instead_of(self.model):
            self.served_model_name = self.served_model_name or self.model
            self.model = folder
        original(self)

    module.EngineArgs.__post_init__ = __post_init__


PATCHES: dict[str, Callable[[Any], None]] = {
    "transformers.modeling_utils": _patch_transformers,
    "huggingface_hub._snapshot_download": _patch_snapshots,
    "huggingface_hub.file_download": _patch_files,
    "vllm.engine.arg_utils": _patch_vllm,
}
