"""The models of this host: in a folder of their own, or in the Hugging Face cache."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.reading import user_path
from mpconsole.core.measure.adapters import ADAPTER_FILES, check_no_adapter
from mpconsole.core.precision.inventory import presets

T = TypeVar("T")

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
IMAGE_PROCESSOR = "preprocessor_config.json"
SHARD_INDEX = "model.safetensors.index.json"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
DESCRIPTION = (
    CONFIG,
    "generation_config.json",
    IMAGE_PROCESSOR,
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)

# Paths in a model's folder that hold its weights in any format, say how they were quantised,
# adapt them, or hold their training's state.
_STEMS = "model model-* model.* pytorch_model* tf_model* flax_model* rust_model consolidated*"
_FORMATS = "safetensors bin pt pth ckpt h5 msgpack ot index.json"
_WEIGHTS = "*.gguf *.onnx *.onnx_data *.tflite optimizer.*"
_QUANTISERS = "hf_quant quantize quant quantization"
_FOLDERS = "original onnx openvino coreml metal checkpoint-* global_step*"
WEIGHTS = (
    *(f"{stem}.{ending}" for stem in _STEMS.split() for ending in _FORMATS.split()),
    *_WEIGHTS.split(),
    *(f"{name}_config.json" for name in _QUANTISERS.split()),
    *ADAPTER_FILES,
    *(f"*/{glob}" for glob in ADAPTER_FILES),
    *(f"{folder}/*" for folder in _FOLDERS.split()),
)

# Class names of checkpoints that hold a head for predicting tokens.
LANGUAGE_MODEL = re.compile("CausalLM|LMHead|MaskedLM|PreTraining|ConditionalGeneration")
IMAGE_CLASSIFIER = re.compile("ForImageClassification")
AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "image": "AutoModelForImageClassification",
}


def model_source(model: str, workdir: str | Path = "") -> str:
    """What a person typed, as an absolute folder or a hub name. A folder that exists wins."""
    model = model.strip()
    if not model:
        raise InputError("no model is named: give a Hugging Face name or a folder")
    folder = user_path(model, workdir)
    if not (folder / CONFIG).is_file():
        check_no_adapter(str(folder), folder)
    if (folder / CONFIG).is_file() or any(folder.glob("*.safetensors")):
        return str(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file: give the folder that holds the model")
    if folder.is_dir():
        raise InputError(f"{folder} holds no {CONFIG} and no safetensors, so it is not a model")
    if not _HUB_NAME.fullmatch(model) or "--" in model or ".." in model:
        raise InputError(f"unknown model {model!r}: it is neither a folder nor an OWNER/NAME")
    return model


def is_folder(source: str) -> bool:
    return Path(source).is_absolute()


def describes_model(file_name: str) -> bool:
    """Whether this is one of a model's small files: its config, or what prepares its inputs."""
    return "/" not in file_name and any(fnmatchcase(file_name, glob) for glob in DESCRIPTION)


def holds_weights(relative_path: str) -> bool:
    return any(fnmatchcase(relative_path, glob) for glob in WEIGHTS)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def local_revision(source: str) -> str:
    """The revision that this host has, found without the network. Empty if it has none."""
    if is_folder(source):
        files = [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns)
            for path in sorted(Path(source).iterdir())
            if path.is_file()
            and (describes_model(path.name) or path.suffix in (".safetensors", ".py"))
        ]
        return cache.digest(files)
    reference = _repository(source) / "refs" / "main"
    return reference.read_text().strip() if reference.is_file() else ""


def index_digest(source: str) -> str:
    """Of a folder's index, which chooses among tensors but is no part of a stored revision."""
    index = Path(source, SHARD_INDEX)
    return cache.digest(index.read_bytes()) if is_folder(source) and index.is_file() else ""


def local_folder(source: str, revision: str = "") -> Path | None:
    """The folder with the model's config, if this host has it."""
    if is_folder(source):
        folder = Path(source)
    else:
        folder = _repository(source) / "snapshots" / (revision or local_revision(source))
    return folder if (folder / CONFIG).is_file() else None


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, which need not all have been downloaded."""
    single = folder / SINGLE_FILE
    shards = [folder / name for name in sorted(set(weight_map(folder).values()))]
    # Saving one file over several removes the shards, and may leave their index.
    is_left_over = single.is_file() and not all(map(Path.is_file, shards))
    return [single] if is_left_over or not shards else shards


def weight_map(folder: Path) -> dict[str, str]:
    """The file that the index assigns each tensor to. Empty if there is no index."""
    index = folder / SHARD_INDEX
    if not index.is_file():
        return {}
    document = convert(read_json(index), dict[str, object], index)
    places = convert(document.get("weight_map"), dict[str, str], index)
    for shard in sorted(set(places.values())):
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise InputError(f"{index} names {shard!r}, which is not a safetensors file beside it")
    return places


def by_index(model: object, files: Mapping[str, Mapping[str, T]], folder: Path) -> dict[str, T]:
    """The tensors of these files, by key. Where several files hold one, the index decides."""
    places = weight_map(folder)
    holders: dict[str, list[str]] = {}
    for file, tensors in files.items():
        for key in tensors:
            holders.setdefault(key, []).append(file)
    chosen = {}
    for key, (first, *others) in holders.items():
        if others and places.get(key) not in (first, *others):
            raise InputError(
                f"{model} holds {key} in {others[0]} and in another file, {first}, and no index "
                "chooses between them: give a folder with one checkpoint"
            )
        chosen[key] = files[places[key] if others else first][key]
    return chosen


def weight_bytes(folder: Path) -> int | None:
    """The size of the checkpoint, or None unless all of it is there."""
    files = weight_files(folder)
    return sum(path.stat().st_size for path in files) if all(map(Path.is_file, files)) else None


def has_weights(source: str, revision: str = "") -> bool:
    """Whether all of the checkpoint is on this host."""
    folder = local_folder(source, revision)
    return folder is not None and weight_bytes(folder) is not None


def _repository(name: str) -> Path:
    return hub_cache() / f"models--{name.replace('/', '--')}"


class CatalogEntry(msgspec.Struct, frozen=True):
    model: str
    bytes: int  # of the checkpoint
    cached: bool  # whether its weights are on this host
    about: str = ""


class _ModelConfig(msgspec.Struct):
    architectures: list[str] = []
    is_encoder_decoder: bool = False


def default_model() -> str:
    return presets()[0].model


def catalog() -> list[CatalogEntry]:
    """Reads a few small files a model, and never the network."""
    folders = sorted(hub_cache().glob("models--*"), key=lambda path: path.name.lower())
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    cached = {name: entry for name in names if (entry := _cached(name))}
    offered = [
        CatalogEntry(preset.model, preset.bytes, bool(cached.pop(preset.model, None)), preset.about)
        for preset in presets()
    ]
    return [*offered, *cached.values()]


def _cached(name: str) -> CatalogEntry | None:
    try:
        folder = local_folder(name)
        if folder is None or (size := weight_bytes(folder)) is None:
            return None
        config = convert(read_json(folder / CONFIG), _ModelConfig, name)
    except (InputError, OSError):  # the cache is other programs' too
        return None
    kinds = config.architectures
    usable = [*filter(LANGUAGE_MODEL.search, kinds), *filter(IMAGE_CLASSIFIER.search, kinds)]
    if not usable or config.is_encoder_decoder:
        return None
    return CatalogEntry(name, size, True, usable[0])
