"""Models to offer: the presets, then the language models in the Hugging Face cache."""

import re

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.models import source
from mpconsole.core.models.naming import presets

# Class names of checkpoints that hold a head for predicting tokens.
LANGUAGE_MODEL = re.compile("CausalLM|LMHead|MaskedLM|PreTraining|ConditionalGeneration")


class CatalogEntry(msgspec.Struct, frozen=True):
    model: str
    bytes: int  # of the checkpoint
    cached: bool  # whether its weights are on this host
    about: str = ""


class _Config(msgspec.Struct):
    architectures: list[str] = []
    is_encoder_decoder: bool = False


def default_model() -> str:
    return presets()[0].model


def catalog() -> list[CatalogEntry]:
    """Reads a few small files a model, and never the network."""
    folders = sorted(source.hub_cache().glob("models--*"), key=lambda path: path.name.lower())
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    cached = {name: entry for name in names if (entry := _cached(name))}
    offered = [
        CatalogEntry(preset.model, preset.bytes, bool(cached.pop(preset.model, None)), preset.about)
        for preset in presets()
    ]
    return [*offered, *cached.values()]


def _cached(name: str) -> CatalogEntry | None:
    try:
        folder = source.local_folder(name)
        if folder is None or (size := source.weight_bytes(folder)) is None:
            return None
        config = convert(read_json(folder / source.CONFIG), _Config, name)
    except (InputError, OSError):  # the cache is other programs' too
        return None
    usable = [kind for kind in config.architectures if LANGUAGE_MODEL.search(kind)]
    if not usable or config.is_encoder_decoder:
        return None
    return CatalogEntry(name, size, True, usable[0])
