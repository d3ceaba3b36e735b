"""A tokenizer as GGUF metadata.

llama.cpp has tokenizers of its own, and a file gives only their tokens and a few settings. With the
wrong settings it runs without complaint, on other tokens than the model was trained on. So we
refuse any tokenizer whose every step we do not recognise.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from mpconsole.backends.model.windows import prompt_tokens
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.precision.gguf import known

Step = dict[str, Any]  # of a tokenizer.json

_SPACE = "▁"  # as SentencePiece writes one
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "no merge"  # llama.cpp needs one, and no text is ever cut into these two pieces


def add_vocabulary(metadata: gguf.GGUFWriter, tokenizer: Any, folder: Path, config: Any) -> None:
    described = _description(tokenizer, folder)
    model = described["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise InputError(f"its tokenizer is a {model.get('type')} one, and no BPE")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise InputError(f"its tokenizer sets {setting}")
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(config.vocab_size)]
    types = [TokenType.NORMAL if n in by_id else TokenType.UNUSED for n in range(len(tokens))]
    for number, added in tokenizer.added_tokens_decoder.items():
        if number < len(tokens):
            is_control = added.special or re.fullmatch(r"<\|.*\|>", added.content)
            types[number] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    if model.get("byte_fallback"):
        _add_sentencepiece(metadata, described, tokens, merges)
        for number, token in enumerate(tokens):
            if _BYTE_TOKEN.fullmatch(token):
                types[number] = TokenType.BYTE
            elif number == tokenizer.unk_token_id:
                types[number] = TokenType.UNKNOWN
    else:
        metadata.add_tokenizer_model("gpt2")
        metadata.add_tokenizer_pre(_pre_tokenizer(described))
        metadata.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
    metadata.add_token_list(tokens)
    metadata.add_token_types(types)
    # Without this, llama.cpp drops the spaces before punctuation as it decodes some vocabularies.
    metadata.add_bool("tokenizer.ggml.clean_spaces", bool(tokenizer.clean_up_tokenization_spaces))
    _add_special_tokens(metadata, tokenizer, folder, config)
    _add_chat_template(metadata, tokenizer.chat_template)


def _description(tokenizer: Any, folder: Path) -> dict[str, Any]:
    """The model's own file comes first, as transformers may leave out some of its steps."""
    if (file := folder / "tokenizer.json").is_file():
        return convert(read_json(file), dict[str, Any], file)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("it has no tokenizer.json")
    return dict(json.loads(tokenizer.backend_tokenizer.to_str()))


def _steps(step: Step | None) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for each in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(each)
    elif step:
        yield step


def _pre_tokenizer(described: dict[str, Any]) -> str:
    """llama.cpp's name for the way in which this tokenizer splits text into words."""
    steps = list(_steps(described.get("pre_tokenizer")))
    normalizers = {step["type"] for step in _steps(described.get("normalizer"))}
    if steps and steps[-1]["type"] == "ByteLevel" and not steps[-1].get("add_prefix_space"):
        patterns = list(map(_pattern, steps[:-1]))
        if steps[-1].get("use_regex", True):
            patterns.append("words")
        for name, each in known().pre_tokenizers.items():
            merges_alike = each.whole_words or not described["model"].get("ignore_merges")
            if each.steps == patterns and merges_alike and normalizers <= {each.normalizer}:
                return name
    raise InputError("we cannot vouch that llama.cpp splits text as its tokenizer does")


def _pattern(step: Step) -> str | None:
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        pattern: str | None = step["pattern"].get("Regex")
        return pattern
    return None


def _add_sentencepiece(
    metadata: gguf.GGUFWriter, described: dict[str, Any], tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp first makes the token with the highest score, so scores stand for merges' ranks."""
    marks_spaces = adds_space = False
    for step in (*_steps(described.get("normalizer")), *_steps(described.get("pre_tokenizer"))):
        if step == {"type": "Prepend", "prepend": _SPACE}:
            adds_space = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}:
            marks_spaces = True
        elif step.get("replacement") == _SPACE and not step.get("split", True):  # Metaspace
            marks_spaces, adds_space = True, step.get("prepend_scheme") != "never"
        else:
            raise InputError(f"its tokenizer has a {step['type']} step, which llama.cpp's lacks")
    if not marks_spaces or sum(bool(_BYTE_TOKEN.fullmatch(token)) for token in tokens) < 256:
        raise InputError("its tokenizer is neither byte-level nor SentencePiece's")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    metadata.add_tokenizer_model("llama")
    metadata.add_tokenizer_pre("default")
    metadata.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    metadata.add_add_space_prefix(adds_space)


def _add_special_tokens(
    metadata: gguf.GGUFWriter, tokenizer: Any, folder: Path, config: Any
) -> None:
    start = prompt_tokens("", tokenizer, chat=False)
    if len(start) > 1:
        raise InputError(f"its tokenizer starts a text with {len(start)} tokens")
    metadata.add_add_bos_token(bool(start))
    metadata.add_add_eos_token(False)
    generation = folder / "generation_config.json"
    stops = read_json(generation).get("eos_token_id") if generation.is_file() else None
    ends = _ids(config, tokenizer.eos_token_id, stops, config.eos_token_id)
    # Without these, llama.cpp would take ordinary tokens for the start and the end of a text.
    if not ends:
        raise InputError("its tokenizer has no token that ends a text")
    metadata.add_eos_token_id(ends[0])
    metadata.add_bos_token_id(
        _ids(config, start, tokenizer.bos_token_id, config.bos_token_id, ends)[0]
    )
    for add, number in zip(
        (metadata.add_eot_token_id, metadata.add_eom_token_id), ends[1:], strict=False
    ):
        add(number)
    for number in _ids(config, tokenizer.unk_token_id):
        metadata.add_unk_token_id(number)
    for number in _ids(config, tokenizer.pad_token_id):
        metadata.add_pad_token_id(number)


def _ids(config: Any, *given: int | list[int] | None) -> list[int]:
    """Those that the model has rows for, each once."""
    lists = (each if isinstance(each, list) else [each] for each in given if each is not None)
    return list(dict.fromkeys(n for each in lists for n in each if 0 <= n < config.vocab_size))


def _add_chat_template(metadata: gguf.GGUFWriter, template: str | dict[str, str] | None) -> None:
    if isinstance(template, dict):
        metadata.add_chat_template([{"name": n, "template": t} for n, t in template.items()])
    elif template:
        metadata.add_chat_template(template)
