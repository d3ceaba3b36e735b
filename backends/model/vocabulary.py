"""A tokenizer against the embedding that its tokens are looked up in."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from mpconsole.core.errors import InputError

_FILLED = 0.75  # of an embedding's rows; the rest of a model's own are only padding


def check_tokenizer(model: str, tokenizer: Any, network: Any, windows: Iterable[Tensor]) -> None:
    """Many tokenizers have added tokens that have no row, which is harmless until one is used."""
    rows, tokens = embedding_rows(network), len(tokenizer)
    ordinary = tokens - len(tokenizer.get_added_vocab())
    ends = getattr(network.config.get_text_config(), "eos_token_id", None)
    lacks_end = isinstance(ends, int) and tokens <= ends < rows
    if ordinary > rows or (lacks_end and tokens < _FILLED * rows):
        raise InputError(
            f"the tokenizer of {model} has {tokens:,} tokens, and its embedding {rows:,} rows, so "
            "it is another model's: save the model's own in the same folder"
        )
    if (highest := max(int(each.max()) for each in windows if each.numel())) >= rows:
        raise InputError(
            f"the tokenizer of {model} makes {tokenizer.convert_ids_to_tokens(highest)!r} token "
            f"{highest:,}, and its embedding has only {rows:,} rows: take that token out of the "
            "text, or give the tokenizer that the model was trained with"
        )


def tokenizer_notes(name: str, tokenizer: Any, network: Any) -> list[str]:
    """Some models do leave most rows unused, so this is no proof."""
    if len(tokenizer) >= _FILLED * (rows := embedding_rows(network)):
        return []
    return [
        f"The tokenizer of {name} has {len(tokenizer):,} tokens for an embedding of {rows:,} rows: "
        "check that it is the model's own."
    ]


def embedding_rows(network: Any) -> int:
    return len(network.get_input_embeddings().weight)
