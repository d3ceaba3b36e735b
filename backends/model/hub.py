"""Getting a model's files: only those that are needed, and from the cache where it has them."""

import difflib
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB, read_text
from mpconsole.core.measure.models import (
    CONFIG,
    SHARD_INDEX,
    SINGLE_FILE,
    catalog,
    describes_model,
    hub_cache,
    is_folder,
    local_folder,
    local_revision,
    weight_bytes,
    weight_files,
)
from mpconsole.core.measure.preflight import GIB
from mpconsole.core.measure.protocol import Setup

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_TIMEOUT_SECONDS = 30


def fetch_description(setup: Setup) -> Path:
    """The model's folder, with its config and tokenizer in it."""
    folder = local_folder(setup.model, setup.revision)
    if is_folder(setup.model):
        if folder is None:
            raise InputError(f"{setup.model} holds no {CONFIG} on this host")
        if setup.revision not in ("", local_revision(setup.model)):
            raise InputError(f"{setup.model} has changed since this run began: start a new run")
        return folder
    if folder and _is_described(folder, setup.trust_remote_code):
        return folder
    revision = folder.name if folder else setup.revision or None
    with _explained(setup.model):
        files = _remote_files(setup.model, revision)
        if CONFIG not in files:
            raise InputError(f"{setup.model} has no {CONFIG}, so transformers cannot load it")
        for name in files.keys() - {CONFIG}:
            is_code = name.endswith(".py") and "/" not in name
            if describes_model(name) or (is_code and setup.trust_remote_code):
                hf_hub_download(setup.model, name, revision=revision)
        # Last, so that a download that was cut short is not taken for a whole one.
        return Path(hf_hub_download(setup.model, CONFIG, revision=revision)).parent


def revision_of(model: str, folder: Path) -> str:
    return local_revision(model) if is_folder(model) else folder.name


def missing_weights(model: str, folder: Path) -> dict[str, int]:
    """The size of each safetensors file that is yet to be downloaded."""
    if weight_bytes(folder) is not None:
        return {}
    files: dict[str, int] = {}
    if not is_folder(model):
        with _explained(model):
            files = _remote_files(model, folder.name)
            if SHARD_INDEX in files and SINGLE_FILE not in files:
                hf_hub_download(model, SHARD_INDEX, revision=folder.name)
    missing = [path.name for path in weight_files(folder) if not path.is_file()]
    if absent := [name for name in missing if name not in files]:
        raise InputError(
            f"{model} has no {absent[0]}: only safetensors are loaded, as pickled weights can "
            "run code"
        )
    sizes = {name: files[name] for name in missing}
    needed, free = sum(sizes.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{model} is a download of {needed / GIB:.1f} GiB, and {hub_cache()} has "
            f"{free / GIB:.1f} GiB free: make room, or set HF_HUB_CACHE"
        )
    return sizes


def fetch_model(setup: Setup) -> Path:
    """The model's folder, with its weights too."""
    folder = fetch_description(setup)
    missing = missing_weights(setup.model, folder)
    done, total = 0, sum(missing.values())
    for name, size in missing.items():
        with _explained(setup.model):
            bar = _reporting_bar(done, total)
            hf_hub_download(setup.model, name, revision=folder.name, tqdm_class=bar)
        done += size
    return folder


def _is_described(folder: Path, trust_remote_code: bool) -> bool:
    wants_code = trust_remote_code and '"auto_map"' in read_text(folder / CONFIG)
    has_vocabulary = any(any(folder.glob(glob)) for glob in _VOCABULARIES)
    return has_vocabulary and (not wants_code or any(folder.glob("*.py")))


def _remote_files(model: str, revision: str | None) -> dict[str, int]:
    info = HfApi().model_info(
        model, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
    )
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _reporting_bar(before: int, total: int) -> type[tqdm]:
    """The hub client reports progress only to a progress bar, so this one draws nothing."""

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            unseen = options | {"disable": False, "file": io.StringIO()}
            super().__init__(**unseen)  # type: ignore[no-untyped-call]
            self.received = before + options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.received += int(n or 0)
            progress("downloading, MiB", -(-self.received // MIB), -(-total // MIB))

    return Bar


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated: accept its terms on its Hugging Face page, then run `hf auth login`"
        ) from None
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            nearest = difflib.get_close_matches(model, [entry.model for entry in catalog()], 1, 0.7)
            fix = "check the name, or run `hf auth login` if it is private"
            if nearest and nearest != [model]:
                fix = f"did you mean {nearest[0]!r}?"
            raise InputError(f"unknown model {model!r}: {fix}") from None
        # Not the error's own text, which can hold a signed address.
        cause = getattr(error, "strerror", None) or (status and f"HTTP {status}")
        raise InputError(
            f"cannot download {model} ({cause or type(error).__name__}): check the network and "
            "HF_HUB_OFFLINE, or give a folder"
        ) from None
