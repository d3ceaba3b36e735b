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
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mpconsole.backends.model.llama_cpp.families import frequency_divisors, head_size, layer_configs
from mpconsole.backends.model.llama_cpp.reading import GgufFile
from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import known
from mpconsole.core.precision.plan import some_of

_SAME_WITHIN = 1e-5  # a file's numbers are float32
_OTHER_TOKENS = 0.01  # of a vocabulary: the converter respells a few added ones
_USUAL_ROPE_BASE = 10000.0  # that llama.cpp takes where a file names none

_FULL, _SLIDING = "full_attention", "sliding_attention"  # among a config's `layer_types`
_NEVER_TURNED = 1e30  # the converter's divisor for a frequency of 0

Compared = tuple[str, Any, Any]  # a key, what llama.cpp takes it to be, and the model's own value


def check_architecture(file: GgufFile, whole_config: Any) -> None:
    """Raises InputError with a bare reason, as all here do."""
    config = whole_config.get_text_config()
    names = set(gguf.MODEL_ARCH_NAMES.values())
    if file.architecture not in names:
        raise InputError(
            f"its architecture is {file.architecture or 'unnamed'}, which the gguf package that is "
            "installed does not know"
        )
    family = known().families.get(config.model_type)
    own = family.architecture if family else config.model_type.replace("_", "")
    if own in names and file.architecture not in (own, whole_config.model_type):
        raise InputError(f"its architecture is {file.architecture}, where the model's is {own}")


def check_settings(file: GgufFile, whole_config: Any) -> list[str]:
    """Returns notes on what could not be compared."""
    layers = layer_configs(whole_config.get_text_config())
    kinds = getattr(layers[0], "layer_types", None) or []
    # A file's plain keys are of the layers that attend to everything.
    config = layers[kinds.index(_FULL) if _FULL in kinds else 0]
    prefix = f"{file.architecture}."
    stated = {
        key.removeprefix(prefix): field.value
        for key, field in file.fields.items()
        if key.startswith(prefix)
    }
    if drafting := stated.pop("nextn_predict_layers", 0):  # which change no logit
        stated["block_count"] -= drafting
    compared = [*_plain(stated, config), *_heads(stated, config), *_rope(stated, config)]
    compared += _by_layer(stated, layers, kinds)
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
        if stated[key] and not any(fnmatchcase(key, glob) for glob in known().harmless_settings)
    ]
    if unchecked:
        notes.append(
            f"the file's {some_of(unchecked)} could not be compared with the model's config, "
            "which the emulator goes by"
        )
    window = getattr(layers[0], "sliding_window", None)
    if window and (_SLIDING in kinds or not kinds) and not stated.get("attention.sliding_window"):
        notes.append(
            f"the file has no sliding window, so beyond {window} tokens llama.cpp attends to more "
            "than the model and the emulator do"
        )
    return notes


def has_tokens(file: GgufFile, tokenizer: Any, rows: int) -> bool:
    """Whether its tokens are the tokenizer's, as far as the model's embedding has `rows`."""
    theirs = dict(enumerate(file.tokens))
    ours = {number: token for token, number in tokenizer.get_vocab().items() if number < rows}
    others = sum(theirs.get(number) != token for number, token in ours.items())
    return bool(theirs) and others <= _OTHER_TOKENS * len(ours)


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
    if not hasattr(config, "num_attention_heads"):
        return
    ours = {"attention.head_count": config.num_attention_heads}
    if rank := getattr(config, "kv_lora_rank", None):
        # llama.cpp runs latent attention on the latents, unless the file is an early one.
        key, value = config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
        if "attention.key_length_mla" in stated:
            ours |= {"attention.key_length_mla": key, "attention.value_length_mla": value}
            key, value = rank + config.qk_rope_head_dim, rank
    else:
        key, value = head_size(config), getattr(config, "v_head_dim", None) or head_size(config)
    ours |= {"attention.key_length": key, "attention.value_length": value}
    for name in sorted(ours.keys() & stated.keys()):
        yield name, _or_else(stated[name], ours[name]), ours[name]


def _by_layer(stated: dict[str, Any], layers: list[Any], kinds: list[str]) -> Iterator[Compared]:
    first, key = layers[0], "attention.head_count_kv"
    if key in stated and hasattr(first, "num_key_value_heads"):
        is_latent = "attention.key_length_mla" in stated
        heads = [1 if is_latent else layer.num_key_value_heads for layer in layers]
        ours = heads if len(set(heads)) > 1 else heads[0]
        yield key, _or_else(stated[key], heads[0]), ours
    sliding = layers[kinds.index(_SLIDING)] if _SLIDING in kinds else first
    key = "attention.sliding_window"
    if stated.get(key) and (window := getattr(sliding, "sliding_window", None)):
        yield key, stated[key], window
    for key in ("attention.key_length_swa", "attention.value_length_swa"):
        if key in stated:
            yield key, stated[key], head_size(sliding)
    if (key := "rope.dimension_count_swa") in stated:
        yield key, stated[key], _turned(sliding, _SLIDING)
    patterns = {
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in kinds],
        "attention.rope_pattern": getattr(first, "no_rope_layers", None),  # despite its name
    }
    for key, pattern in patterns.items():
        if pattern and isinstance(stated.get(key), list):
            yield key, stated[key][: len(layers)], pattern


def _or_else(stated: Any, ours: int) -> Any:
    """A file gives 0 heads to a layer that has no attention."""
    return [each or ours for each in stated] if isinstance(stated, list) else stated or ours


def _turned(config: Any, layers: str = _FULL) -> int:
    """How many of a head's outputs llama.cpp should give to the rotary embedding."""
    rope = _rope_of(config, layers)
    share = 1 if rope.get("rope_type") == "proportional" else rope.get("partial_rotary_factor", 1)
    return getattr(config, "qk_rope_head_dim", None) or int(head_size(config) * share)


def _rope_of(config: Any, layers: str = _FULL) -> dict[str, Any]:
    """Some models have settings for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {name: value for name, value in rope.get(layers, rope).items() if value is not None}


def _rope(stated: dict[str, Any], config: Any) -> Iterator[Compared]:
    rope = _rope_of(config)
    if "rope_theta" not in rope:
        return
    yield "rope.freq_base", stated.get("rope.freq_base", _USUAL_ROPE_BASE), rope["rope_theta"]
    if base := stated.get("rope.freq_base_swa"):
        yield "rope.freq_base_swa", base, _rope_of(config, _SLIDING).get("rope_theta")
    if "rope.dimension_count" in stated:
        yield "rope.dimension_count", stated["rope.dimension_count"], _turned(config)
    # The other types of scaling are tensors of divisors, or start only beyond the context.
    kind = stated.get("rope.scaling.type", "linear")
    factor = 1.0 if kind == "none" else stated.get("rope.scaling.factor") or 1.0
    is_scaled = rope.get("rope_type") in ("linear", "yarn")
    yield "rope.scaling.factor", factor, rope.get("factor", 1.0) if is_scaled else 1.0
    yield "rope.scaling.type", kind, rope["rope_type"] if is_scaled and factor != 1 else kind
    if rope.get("rope_type") in ("yarn", "longrope"):
        key, ours = "rope.scaling.original_context_length", rope["original_max_position_embeddings"]
        yield key, stated.get(key, stated.get("context_length")), ours
    if rope.get("rope_type") == "longrope":
        ours = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        yield "rope.scaling.attn_factor", stated.get("rope.scaling.attn_factor", 1.0), ours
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
    elif rope.get("rope_type") == "proportional":
        pairs = head_size(config) // 2
        turned = int(pairs * rope.get("partial_rotary_factor", 1))
        ours["rope_freqs.weight"] = [1.0] * turned + [_NEVER_TURNED] * (pairs - turned)
    for name, divisors in ours.items():
        theirs = file.tensors[name].decode()[0] if name in file.tensors else torch.ones(1)
        if not _is_same(theirs.tolist(), divisors):
            state = "differs" if name in file.tensors else "is missing"
            raise InputError(f"its rope scaling is not the model's, as {name} {state}")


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
