"""Getting a model's files: only those that are needed, and from the cache where it has them."""

import difflib
import math
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import errors, model_info, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from mpconsole.backends.model.quantised.config import SIDE_FILES
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB, read_text
from mpconsole.core.measure.adapters import ADAPTER_CONFIG, adapter_notes, check_no_adapter
from mpconsole.core.measure.models import (
    CONFIG,
    DESCRIPTION,
    IMAGE_PROCESSOR,
    SHARD_INDEX,
    SINGLE_FILE,
    WEIGHTS,
    catalog,
    hub_cache,
    is_folder,
    local_folder,
    local_revision,
    weight_bytes,
    weight_files,
    weight_map,
)
from mpconsole.core.measure.preflight import GIB
from mpconsole.core.measure.protocol import Setup

T = TypeVar("T")
Header = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype, as in BF16, and its shape

_PREPROCESSORS = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", IMAGE_PROCESSOR)
_TIMEOUT_SECONDS = 30
_WAITS = (2, 10, 30, 90, 180)  # seconds, which together outlast the five minutes of its limits


def fetch_description(setup: Setup) -> Path:
    """The model's folder, with its config and its tokenizer or image processor, if it has them."""
    folder = local_folder(setup.model, setup.revision)
    if is_folder(setup.model):
        folder = Path(setup.model)
        if not folder.is_dir():
            raise InputError(f"{setup.model} is not a folder on this host")
        if setup.revision not in ("", local_revision(setup.model)):
            raise InputError(f"{setup.model} has changed since this run began: start a new run")
        return folder
    if folder and _is_described(folder, setup.trust_remote_code):
        return folder
    revision = folder.name if folder else setup.revision or None
    _fetch_adapter_configs(setup.model, revision)
    others = [glob for glob in DESCRIPTION if glob != CONFIG] + ["*.py"] * setup.trust_remote_code
    folder = _download(setup.model, revision, [*others, *SIDE_FILES])
    _download(setup.model, folder.name, [CONFIG])  # last, since it marks the folder as whole
    return folder


def revision_of(model: str, folder: Path) -> str:
    return local_revision(model) if is_folder(model) else folder.name


def missing_weights(model: str, folder: Path) -> dict[str, int]:
    """The size of each safetensors file that is yet to be downloaded."""
    if weight_bytes(folder) is not None:
        return {}
    files: dict[str, int] = {}
    if not is_folder(model):
        names = _repository_files(model, folder.name)
        listed: Any = _asking(
            model,
            snapshot_download,
            revision=folder.name,
            allow_patterns="*.safetensors",
            tqdm_class=_reporting_bar(0),
            dry_run=True,
        )
        files = {file.filename: file.file_size or 0 for file in listed}
        if SHARD_INDEX in names:
            _download(model, folder.name, [SHARD_INDEX])
    missing = [name for name in _needed(model, folder, files) if not (folder / name).is_file()]
    if SINGLE_FILE in missing and SINGLE_FILE not in files:
        if other := min([*files, *(p.name for p in folder.glob("*.safetensors"))], default=None):
            raise InputError(
                f"{model} has {other}, but no {SINGLE_FILE} and no {SHARD_INDEX}, which loaders "
                "look for: rename a single file, or give shards their index"
            )
        raise InputError(
            f"{model} has no {SINGLE_FILE}: only safetensors are loaded, as pickled weights can "
            "run code"
        )
    if absent := [name for name in missing if name not in files]:
        raise InputError(f"{model} has no {absent[0]}, which its {SHARD_INDEX} names")
    sizes = {name: files[name] for name in missing}
    needed, free = sum(sizes.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{model} is a download of {needed / GIB:.1f} GiB, and {hub_cache()} has "
            f"{free / GIB:.1f} GiB free: make room, or set HF_HUB_CACHE"
        )
    return sizes


def _needed(model: str, folder: Path, listed: Collection[str]) -> list[str]:
    """The checkpoint's files, given those that the hub has."""
    shards = sorted(set(weight_map(folder).values()))
    if SINGLE_FILE not in listed or SINGLE_FILE in shards:
        return [path.name for path in weight_files(folder)]
    if shards and all(name in listed for name in shards):
        raise InputError(
            f"{model} has two checkpoints, {SINGLE_FILE} and the shards of {SHARD_INDEX}: "
            "download the one that you mean, and give its folder"
        )
    return [SINGLE_FILE]


def fetch_model(setup: Setup) -> Path:
    """The model's folder, with its weights too."""
    folder = fetch_description(setup)
    if missing := missing_weights(setup.model, folder):
        _download(setup.model, folder.name, list(missing), sum(missing.values()))
    return folder


@cache
def fetch_other_files(model: str, folder: Path) -> tuple[str, ...]:
    """Those that only a copy of the model needs, such as its processors. Gives any warning."""
    notes = []
    try:
        if not is_folder(model):
            _fetch_adapter_configs(model, folder.name)
            _download(model, folder.name, ["*"], skipped=WEIGHTS)
    except InputError as error:
        notes.append(f"the checkpoint has only those of the model's files that are cached: {error}")
    check_no_adapter(model, folder)  # what another program has cached may not have shown it
    return (*notes, *adapter_notes(model, folder))


def listed_files(model: str, folder: Path) -> list[str]:
    """Those at the top of the hub's repository. Any index of shards is fetched into `folder`."""
    names = [name for name in _repository_files(model, folder.name) if "/" not in name]
    if SHARD_INDEX in names:
        _download(model, folder.name, [SHARD_INDEX])
    return names


def read_header(model: str, folder: Path, file: str) -> Header:
    """From the first bytes of a safetensors file on the hub."""
    read = parse_safetensors_file_metadata
    tensors = _asking(model, read, filename=file, revision=folder.name).tensors
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def _repository_files(model: str, revision: str | None) -> list[str]:
    """Ask first: a download waits on a silent hub for ever, and offline gives half a folder."""
    info = _asking(model, model_info, revision=revision, timeout=_TIMEOUT_SECONDS)
    return [file.rfilename for file in info.siblings or ()]


def _fetch_adapter_configs(model: str, revision: str | None) -> None:
    """So that the cached folder shows which adapters the repository has."""
    names = _repository_files(model, revision)
    if configs := [name for name in names if Path(name).name == ADAPTER_CONFIG]:
        _download(model, revision, configs, skipped=())


def _download(
    model: str,
    revision: str | None,
    globs: list[str],
    size: int = 0,
    skipped: Sequence[str] = ("*/*",),
) -> Path:
    """With the files' `size`, it moves the run's progress bar."""
    patterns = {"allow_patterns": globs, "ignore_patterns": list(skipped)}
    bar = _reporting_bar(size)
    return Path(
        str(_asking(model, snapshot_download, revision=revision, tqdm_class=bar, **patterns))
    )


def _is_described(folder: Path, trust_remote_code: bool) -> bool:
    wants_code = trust_remote_code and '"auto_map"' in read_text(folder / CONFIG)
    has_preprocessor = any(any(folder.glob(glob)) for glob in _PREPROCESSORS)
    return has_preprocessor and (not wants_code or any(folder.glob("*.py")))


def _reporting_bar(total: int) -> type[tqdm]:
    """The hub client reports progress only to its bars, so these draw nothing, and tell us."""
    reported = 0
    lock = threading.Lock()  # each file has its own thread

    class Bar(tqdm):
        def __init__(self, *counted: Any, **options: Any) -> None:
            super().__init__(*counted, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal reported
            with lock:
                self.n += n or 0
                done = math.ceil(min(self.n, total) / MIB)
                if self.counts_bytes and done > reported:
                    reported = done
                    progress("downloading, MiB", done, math.ceil(total / MIB))

    return Bar


def _asking(model: str, request: Callable[..., T], **options: Any) -> T:
    """`request(model, **options)`, again if the hub is busy, and with its errors explained."""
    waits = list(_WAITS)
    while True:
        try:
            return request(model, **options)
        except Exception as error:  # the hub client lets its HTTP library's own errors through
            causes = list(_causes(error))
            answers = (getattr(cause, "response", None) for cause in causes)
            answer = next((each for each in answers if each is not None), None)
            status = getattr(answer, "status_code", None)
            if not (status == HTTPStatus.TOO_MANY_REQUESTS and answer is not None and waits):
                raise InputError(_explanation(model, causes, status)) from None
            asked, usual = answer.headers.get("Retry-After", ""), waits.pop(0)
            seconds = min(int(asked), _WAITS[-1]) if asked.isdecimal() else usual
            print(f"The hub is limiting requests: trying again in {seconds} s.", flush=True)
            time.sleep(seconds)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client reports a refusal as a file that is not in the cache, with the refusal behind."""
    while error:
        yield error
        error = error.__cause__


def _explanation(model: str, causes: list[BaseException], status: int | None) -> str:
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return (
            f"{model} is gated: accept its terms on its Hugging Face page, then run `hf auth login`"
        )
    if status == HTTPStatus.FORBIDDEN:
        return (
            f"the hub refuses you {model} (HTTP 403): if it is gated, accept its terms on its "
            "page, and run `hf auth login` with a token that may read gated models"
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"the hub is limiting requests for {model} (HTTP 429): try later, or run "
            "`hf auth login`, which raises the limit"
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
        nearest = difflib.get_close_matches(model, [entry.model for entry in catalog()], 1, 0.7)
        fix = "check the name, or run `hf auth login` if it is private"
        if nearest and nearest != [model]:
            fix = f"did you mean {nearest[0]!r}?"
        return f"unknown model {model!r}: {fix}"
    # Not the error's own text, which can hold a signed address.
    cause = getattr(causes[0], "strerror", None) or (status and f"HTTP {status}")
    return (
        f"cannot download {model} ({cause or type(causes[0]).__name__}): check the network and "
        "HF_HUB_OFFLINE, or give a folder"
    )
