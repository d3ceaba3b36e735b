"""Has the user's own process load our checkpoint where it asks for the model by name.

Each load is logged, with a digest of its call stack: its *site*.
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

_FOLDER = Path(__file__).parent.parent
_QUANTISATION = "quantization_config"


def _instead_of(asked: object) -> str | None:
    """The folder to load in its place, if any."""
    settings = json.loads((_FOLDER / "redirect.json").read_text())
    stack = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_stack()]
    theirs = [(file.name, line) for file, line in stack if _FOLDER not in file.parents]
    site = hashlib.sha256(repr(theirs).encode())
    load = {"asked": str(asked), "site": site.hexdigest()[:12]}
    is_model = _names(str(asked), settings["model"])
    at_its_site = settings["sites"] is None or load["site"] in settings["sites"]
    folder = settings["folder"] if is_model and at_its_site else None
    with (_FOLDER / "loads.jsonl").open("a") as log:
        print(json.dumps({**load, "is_model": is_model, "redirected": bool(folder)}), file=log)
    return folder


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
            return original(cls, asked, *args, **kwargs)
        _describe_ours(kwargs, Path(folder))
        loaded = original(cls, folder, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(asked)  # files are named after it
        return loaded

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _describe_ours(kwargs: dict[str, Any], folder: Path) -> None:
    """The caller has read the original's config, which may be quantised where ours is not."""
    ours = json.loads((folder / "config.json").read_text()).get(_QUANTISATION)
    if not ours and getattr(kwargs.get(_QUANTISATION), "dequantize", False):
        del kwargs[_QUANTISATION]
    if hasattr(kwargs.get("config"), "to_dict"):
        config = kwargs["config"] = copy.deepcopy(kwargs["config"])
        vars(config).pop(_QUANTISATION, None)
        vars(config).update({_QUANTISATION: ours} if ours else {})


def _patch_hub(module: Any) -> None:
    """vLLM asks the hub for a folder, and reads the weights itself."""
    original = module.snapshot_download

    @functools.wraps(original)
    def snapshot_download(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        patterns = kwargs.get("allow_patterns") or "*"
        listed = [patterns] if isinstance(patterns, str) else patterns
        wants_weights = any(fnmatch("any.safetensors", pattern) for pattern in listed)
        folder = wants_weights and not kwargs.get("local_dir") and _instead_of(repo_id)
        return folder or original(repo_id, *args, **kwargs)

    module.snapshot_download = snapshot_download


PATCHES: dict[str, Callable[[Any], None]] = {
    "transformers.modeling_utils": _patch_transformers,
    "huggingface_hub._snapshot_download": _patch_hub,
}
