"""The check that a GGUF file's metadata has llama.cpp run the model that transformers runs.

The emulator runs a file's tensors in the original's code, with the original's config. So it would
not see a wrong rope base or epsilon, which llama.cpp would obey.
"""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import gguf
import torch

from mpconsole.backends.model.llama_cpp.families import frequency_divisors, head_size
from mpconsole.backends.model.llama_cpp.reading import GgufFile
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import known
from mpconsole.core.precision.plan import some_of

_SAME_WITHIN = 1e-5  # a file's numbers are float32
_OTHER_TOKENS = 0.01  # of a vocabulary: the converter respells a few added ones
_USUAL_ROPE_BASE = 10000.0  # that llama.cpp takes where a file names none

Compared = tuple[str, Any, Any]  # a key, what llama.cpp takes it to be, and the model's own value


def check_architecture(file: GgufFile, config: Any) -> None:
    """Raises InputError with a bare reason, as all here do."""
    names = set(gguf.MODEL_ARCH_NAMES.values())
    if file.architecture not in names:
        raise InputError(
            f"its architecture is {file.architecture or 'unnamed'}, which the gguf package that is "
            "installed does not know"
        )
    family = known().families.get(config.model_type)
    own = family.architecture if family else config.model_type.replace("_", "")
    if own in names and own != file.architecture:
        raise InputError(f"its architecture is {file.architecture}, where the model's is {own}")


def check_settings(file: GgufFile, config: Any) -> list[str]:
    """Returns notes on what could not be compared."""
    prefix = f"{file.architecture}."
    stated = {
        key.removeprefix(prefix): field.value
        for key, field in file.fields.items()
        if key.startswith(prefix)
    }
    if isinstance(drafting := stated.pop("nextn_predict_layers", 0), int) and drafting:
        stated["block_count"] = stated.get("block_count", 0) - drafting
    compared = [*_plain(stated, config), *_heads(stated, config), *_rope(stated, config)]
    for key, theirs, ours in compared:
        if not _is_same(theirs, ours):
            raise InputError(
                f"its {prefix}{key} is {_shown(theirs)}, where the model's is {_shown(ours)}"
            )
    _check_frequencies(file, config)
    notes = []
    unchecked = [
        prefix + key
        for key in sorted(stated.keys() - {key for key, *_ in compared})
        if not any(fnmatchcase(key, glob) for glob in known().harmless_settings)
    ]
    if unchecked:
        notes.append(
            f"the file's {some_of(unchecked)} could not be compared with the model's config, "
            "which the emulator goes by"
        )
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and not stated.get("attention.sliding_window"):
        notes.append(
            f"the file has no sliding window, so beyond {window} tokens llama.cpp attends to more "
            "than the model and the emulator do"
        )
    return notes


def has_tokens(file: GgufFile, tokenizer: Any, rows: int) -> bool:
    """Whether its tokens are the tokenizer's, as far as the model's embedding has `rows`."""
    listed = file.get(gguf.Keys.Tokenizer.LIST)
    theirs = dict(enumerate(listed)) if isinstance(listed, list) else {}
    ours = {number: token for token, number in tokenizer.get_vocab().items() if number < rows}
    others = sum(theirs.get(number) != token for number, token in ours.items())
    return others <= _OTHER_TOKENS * len(ours)


def _plain(stated: dict[str, Any], config: Any) -> Iterator[Compared]:
    for key, setting in known().settings.items():
        values = (getattr(config, name, None) for name in setting.config)
        ours = next((value for value in values if value is not None), setting.default)
        theirs = stated.get(key, setting.default)
        if setting.default is not None:
            theirs, ours = theirs or setting.default, ours or setting.default
        if theirs is not None and ours is not None:
            yield key, theirs, ours


def _heads(stated: dict[str, Any], config: Any) -> Iterator[Compared]:
    """Latent attention has other heads in llama.cpp than in transformers."""
    if not hasattr(config, "num_attention_heads") or getattr(config, "kv_lora_rank", None):
        return
    ours = {
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": head_size(config),
        "attention.value_length": getattr(config, "v_head_dim", None) or head_size(config),
        "attention.sliding_window": getattr(config, "sliding_window", None),
    }
    for key, value in ours.items():
        theirs = stated.get(key)
        if isinstance(theirs, list):  # for each layer, with 0 for one that has no attention
            theirs = max(theirs, default=0)
        if theirs is not None and value is not None:
            yield key, theirs or value, value


def _rope_of(config: Any, layers: str = "full_attention") -> dict[str, Any]:
    """Some models have settings for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {name: value for name, value in rope.get(layers, rope).items() if value is not None}


def _rope(stated: dict[str, Any], config: Any) -> Iterator[Compared]:
    rope = _rope_of(config)
    if "rope_theta" not in rope:
        return
    yield "rope.freq_base", stated.get("rope.freq_base", _USUAL_ROPE_BASE), rope["rope_theta"]
    if base := stated.get("rope.freq_base_swa"):
        yield "rope.freq_base_swa", base, _rope_of(config, "sliding_attention").get("rope_theta")
    if "rope.dimension_count" in stated:
        turned = int(head_size(config) * rope.get("partial_rotary_factor", 1))
        turned = getattr(config, "qk_rope_head_dim", turned)
        yield "rope.dimension_count", stated["rope.dimension_count"], turned
    # The other types of scaling are tensors of divisors, or start only beyond the context.
    kind = stated.get("rope.scaling.type", "linear")
    factor = 1.0 if kind == "none" else stated.get("rope.scaling.factor") or 1.0
    is_scaled = rope.get("rope_type") in ("linear", "yarn")
    yield "rope.scaling.factor", factor, rope.get("factor", 1.0) if is_scaled else 1.0
    yield "rope.scaling.type", kind, rope["rope_type"] if is_scaled and factor != 1 else kind
    if rope.get("rope_type") in ("yarn", "longrope"):
        key, ours = "rope.scaling.original_context_length", rope["original_max_position_embeddings"]
        yield key, stated.get(key, stated.get("context_length")), ours
    for name, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
        key = f"rope.scaling.yarn_{name}"
        yield key, stated.get(key, usual), rope.get(name, usual)


def _check_frequencies(file: GgufFile, config: Any) -> None:
    rope = _rope_of(config)
    ours = {
        "rope_factors_long.weight": rope.get("long_factor", 1.0),
        "rope_factors_short.weight": rope.get("short_factor", 1.0),
        "rope_freqs.weight": 1.0,
    }
    if rope.get("rope_type") == "llama3":
        ours["rope_freqs.weight"] = frequency_divisors(config).tolist()
    for name, divisors in ours.items():
        theirs = file.tensors[name].decode()[0] if name in file.tensors else torch.ones(1)
        if not _is_same(theirs.tolist(), divisors):
            state = "differs from" if name in file.tensors else "is missing, and so is"
            raise InputError(f"its {name} {state} the model's scaling of its rotary embedding")


def _is_same(theirs: Any, ours: Any) -> bool:
    """A list is the same as one value if each of its own is."""
    if isinstance(theirs, list) and isinstance(ours, list | tuple):
        return len(theirs) == len(ours) and all(map(_is_same, theirs, ours))
    if isinstance(theirs, list):
        return all(_is_same(each, ours) for each in theirs)
    if isinstance(ours, list | tuple):
        return all(_is_same(theirs, each) for each in ours)
    if isinstance(theirs, int | float) and isinstance(ours, int | float):
        return math.isclose(theirs, ours, rel_tol=_SAME_WITHIN)
    return bool(theirs == ours)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
