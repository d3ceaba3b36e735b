"""The `Sample` request: what two models write, and where their predictions differ most."""

import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.comparing import token_figures
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.references import float32_reference
from mpconsole.backends.model.seeds import token_seeds
from mpconsole.backends.model.windows import prompt_tokens
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.protocol import Continuations, Passage, Sample, Samples

_CONTEXT_TOKENS = 40
_LIKELIEST = 3


def sample(runner: Runner, lane: Lane, request: Sample, tokenizer: Any) -> Samples:
    prompts = [prompt_tokens(text, tokenizer, chat=request.chat) for text in request.prompts]
    original, lowered = (
        _likeliest_texts(runner, config, prompts, request.tokens, tokenizer, f"{name} writes")
        for name, config in (("the original", Config()), ("the lowered model", lane.config))
    )
    continuations = (
        _compared(text, prompt, one, other, tokenizer)
        for text, prompt, one, other in zip(
            request.prompts, prompts, original, lowered, strict=True
        )
    )
    passages: tuple[Passage, ...] = ()
    if request.passages and len(lane.windows):
        passages = _passages(runner, lane, request.passages, tokenizer)
    return Samples(tuple(continuations), passages)


def _likeliest_texts(
    runner: Runner, config: Config, prompts: list[list[int]], most: int, tokenizer: Any, label: str
) -> list[list[int]]:
    model = runner.model
    texts: list[list[int]] = []
    assert isinstance(model, LanguageModel)
    ends = _end_tokens(model, tokenizer)
    longest = model.longest_window

    def choose(place: int, logits: Tensor) -> Tensor:
        progress(label, len(texts) * most + place - len(prompts[len(texts)]), len(prompts) * most)
        token = logits.argmax(-1)
        return token[:0] if token.item() in ends else token

    model.apply(config)
    with runner.holding_all():
        for prompt in prompts:
            if 0 < longest < len(prompt) + most:
                raise InputError(
                    f"{model.inventory.name} reads at most {longest} tokens, and the prompt has "
                    f"{len(prompt)}: shorten it, or lower --tokens"
                )
            written = model.write(torch.tensor([prompt]), len(prompt) + most, choose)
            texts.append(written[0, len(prompt) :].tolist())
    progress(label, 1, 1)
    return texts


def _end_tokens(model: LanguageModel, tokenizer: Any) -> set[int]:
    """A chat's turn may end with another token than a text does."""
    file = model.folder / "generation_config.json"
    named = read_json(file).get("eos_token_id") if file.is_file() else None
    return {tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])}


def _compared(
    text: str, prompt: list[int], original: list[int], lowered: list[int], tokenizer: Any
) -> Continuations:
    def decoded(tokens: list[int]) -> str:  # with the prompt, as a first word may lose its space
        asked, whole = tokenizer.batch_decode([prompt, prompt + tokens], skip_special_tokens=True)
        return str(whole[_alike(asked, whole) :])

    same, one, other = _alike(original, lowered), decoded(original), decoded(lowered)
    start = decoded(original[:same])  # which may end in half a character
    cut = min(_alike(start, one), _alike(start, other))
    return Continuations(text, one[:cut], one[cut:], other[cut:], same)


def _alike(one: Sequence[object], other: Sequence[object]) -> int:
    """For how long they start so."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, one, other)))


def _passages(runner: Runner, lane: Lane, count: int, tokenizer: Any) -> tuple[Passage, ...]:
    """The worst token of each of the worst windows."""
    model, windows = runner.model, lane.windows
    theirs, ours = runner.forward([Lane(Config(), windows), lane], "looking for passages")
    reference = float32_reference(model, theirs)
    kl = token_figures(runner, lane.config, windows, [ours], reference)[0].kl
    worst, places = kl.max(1)
    rows = worst.argsort(descending=True)[:count]
    picked = (rows * kl.shape[1] + places[rows]).to(model.device)
    seeds = token_seeds(windows)[windows.scored].to(model.device)
    (original,), (lowered,) = (
        model.logits([theirs[picked]], unrounded=True),
        model.logits([ours[picked]], [seeds[picked]]),
    )

    def likeliest(logits: Tensor) -> tuple[tuple[str, float], ...]:
        shares, tokens = (each.tolist() for each in logits.softmax(-1).topk(_LIKELIEST))
        return tuple(zip((token_text(token, tokenizer) for token in tokens), shares, strict=True))

    def before(row: int) -> str:
        stop = windows.scored[row].nonzero()[places[row]].item() + 1
        return str(tokenizer.decode(windows.tokens[row, :stop][-_CONTEXT_TOKENS:]))

    return tuple(
        Passage(before(row), worst[row].item(), likeliest(one), likeliest(other))
        for row, one, other in zip(rows.tolist(), original, lowered, strict=True)
    )


def token_text(token: int, tokenizer: Any) -> str:
    """Parts of characters all decode alike, so such a token goes by its name in the vocabulary."""
    text = tokenizer.decode([token])
    is_partial = "\N{REPLACEMENT CHARACTER}" in text
    return str(tokenizer.convert_ids_to_tokens(token) if is_partial else text)
