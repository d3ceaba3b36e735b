"""A checkpoint's config and tokenizer against the original's.

The emulator runs the checkpoint's weights in the original's network, on the original's tokens. So
whatever else the checkpoint would do differently in its runtime has to be refused.
"""

import inspect
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mpconsole.backends.model import loading
from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import CONFIG
from mpconsole.core.precision.exports.recipe_file import QUANTISATION

_TOKENIZER = "tokenizer.json"
_HARMLESS = re.compile(
    # Of saving, training and generating.
    r"_.*|.*_version|architectures|(torch_)?dtype|use_cache|cache_implementation|return_dict|"
    r"output_\w+|.*_token_(id|index)|.*dropout.*|.*drop|drop_path_rate|initializer_\w+|init_std|"
    r".*_loss.*|router_jitter_noise|pretraining_tp|chunk_size_feed_forward|problem_type|"
    r"id2label.*|label2id.*|summary_\w+|num_nextn_predict_layers|mtp_\w+|use_mamba_kernels|"
    # The tensors say these.
    r"vocab_size|tie_word_embeddings|"
    # transformers works these into `sliding_window`, `layer_types` and `rope_type`.
    r"use_sliding_window|max_window_layers|rope_\w+\.type"
)
# Runtimes obey these, though a model's config class may not declare them.
_ALWAYS_READ = re.compile(r"rope_(parameters|scaling|theta)|sliding_window|partial_rotary_factor")
_AS_IF_ABSENT = {"partial_rotary_factor": 1.0}
_LENGTH = "max_position_embeddings"
_STRETCHED_BY_LENGTH = ("dynamic", "yarn", "longrope")  # of RoPE's types; to others it is a limit


def stated_config(original: Any, folder: Path) -> Any:
    """The checkpoint's, read by the original's class, so that none of its own code runs."""
    with loading.explained(f"cannot read the config of {folder}"):
        stated, _ = type(original).get_config_dict(folder)
    for part in (stated, stated.get("text_config") or {}):
        part.pop(QUANTISATION, None)
    kind = stated.get("model_type")
    own = next((c for c in (original, original.get_text_config()) if c.model_type == kind), None)
    if own is None:
        raise InputError(
            f"{folder} is of another architecture: its model_type is {kind}, and the "
            f"original's {original.model_type}"
        )
    with loading.explained(f"cannot read the config of {folder}"):
        return type(own).from_dict(stated)


def check_settings(original: Any, given: Any, folder: Path) -> None:
    """Both are configs. Only the half that reads text counts, as no other is measured."""
    task = loading.objective_of(original)
    if given.architectures and loading.objective_of(given) != task:
        raise InputError(
            f"{folder} is of another architecture: it is a {given.architectures[0]}, and the "
            f"original a {(original.architectures or [original.model_type])[0]}"
        )
    ours, theirs = _settings(original.get_text_config()), _settings(given.get_text_config())
    if task == "masked":  # some of these number their positions from the padding token
        ours["pad_token_id"], theirs["pad_token_id"] = original.pad_token_id, given.pad_token_id
    for name in dict.fromkeys([*ours, *theirs]):
        if not _is_same(ours.get(name), theirs.get(name)):
            raise InputError(
                f"{folder} is not the same model: its {CONFIG} has {name} "
                f"{_shown(theirs.get(name))}, and the original's {_shown(ours.get(name))}; give "
                "the model that it was made from, or mend its config"
            )


def check_vocabulary(original: Path, folder: Path) -> None:
    """Added tokens do not count: quantisers often add or rename one for padding."""
    files = original / _TOKENIZER, folder / _TOKENIZER
    if not all(map(Path.is_file, files)) or files[0].read_bytes() == files[1].read_bytes():
        return
    with loading.explained(f"cannot load the tokenizer of {folder}"):
        ours, theirs = (Tokenizer.from_file(str(file)) for file in files)
    added = ours.get_added_tokens_decoder()
    for token, number in sorted(ours.get_vocab().items(), key=lambda each: each[1]):
        if number not in added and (other := theirs.id_to_token(number)) != token:
            raise InputError(
                f"{folder} has another vocabulary: its token {number:,} is {other!r}, and the "
                f"original's {token!r}"
            )


def _settings(config: Any) -> dict[str, Any]:
    """Those that decide the output. Reading a config has already respelt an older version's."""
    stated, declared = config.to_dict(), inspect.signature(type(config).__init__).parameters
    names = [*filter(stated.__contains__, declared), *filter(_ALWAYS_READ.fullmatch, stated)]
    settings = {
        name: value
        for name, value in _flattened({name: stated[name] for name in names})
        if not _HARMLESS.fullmatch(name) and value != _AS_IF_ABSENT.get(name.rpartition(".")[2])
    }
    rope_types = (value for name, value in settings.items() if name.endswith("rope_type"))
    if not any(each in _STRETCHED_BY_LENGTH for each in rope_types):
        settings.pop(_LENGTH, None)
    return settings


def _flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-7)  # it may have been through float32
    return bool(one == other)


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
