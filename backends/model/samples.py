"""The `Sample` request: what two models write, and where their predictions differ most."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.calibration import row_bytes, rows_at_once
from mpconsole.backends.model.comparing import token_figures
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.references import float32_reference
from mpconsole.backends.model.seeds import token_seeds
from mpconsole.backends.model.windows import prompt_tokens
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.protocol import (
    LOWERED_WRITES,
    ORIGINAL_WRITES,
    PASSAGES,
    Continuations,
    Passage,
    Sample,
    Samples,
)

_CONTEXT_TOKENS = 40
_LIKELIEST = 3


def sample(runner: Runner, lane: Lane, request: Sample, tokenizer: Any) -> Samples:
    prompts = [prompt_tokens(text, tokenizer, chat=request.chat) for text in request.prompts]
    original, lowered = (
        _likeliest_texts(runner, config, prompts, request.tokens, tokenizer, label)
        for label, config in ((ORIGINAL_WRITES, Config()), (LOWERED_WRITES, lane.config))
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
    model, budget = runner.model, runner.budget
    assert isinstance(model, LanguageModel)
    longest = max(map(len, prompts), default=0)
    if 0 < model.longest_window < longest + most:
        raise InputError(
            f"{model.inventory.name} reads at most {model.longest_window} tokens, and the prompt "
            f"has {longest}: shorten it, or lower --tokens"
        )
    groups = _written_together(prompts, most, rows_at_once(runner, longest + most))
    for_rows = max(map(len, groups), default=0) * row_bytes(model, longest + most)
    ends = _end_tokens(model, tokenizer)
    texts: dict[int, list[int]] = {}

    def show(done: int, share: float) -> None:
        progress(label, int((done + share) * most), len(groups) * most)

    model.apply(config)
    with runner.holding_all(max(0, budget.idle + budget.spare - for_rows)):
        for done, group in enumerate(groups):
            written = _written(model, [prompts[n] for n in group], most, ends, partial(show, done))
            texts |= dict(zip(group, written, strict=True))
    show(len(groups), 0)
    return [texts[number] for number in range(len(prompts))]


def _written_together(prompts: list[list[int]], most: int, rows: int) -> list[list[int]]:
    """The prompts' numbers, in groups that share each reading of the model.

    A group starts where its shortest prompt ends, so one that is far longer does better alone.
    """
    groups: list[list[int]] = []
    for number in sorted(range(len(prompts)), key=lambda each: len(prompts[each])):
        last = groups[-1] if groups else []
        if 0 < len(last) < rows and len(prompts[number]) - len(prompts[last[-1]]) < most:
            last.append(number)
        else:
            groups.append([number])
    return groups


def _written(
    model: LanguageModel,
    prompts: list[list[int]],
    most: int,
    ends: set[int],
    show: Callable[[float], None],
) -> list[list[int]]:
    """The longer prompts are handed their last tokens one at a time, so none is padded."""
    start, stop = min(map(len, prompts)), max(map(len, prompts)) + most
    texts: list[list[int]] = [[] for _ in prompts]
    going = set(range(len(prompts)))

    def choose(place: int, logits: Tensor) -> Tensor:
        show((place - start) / (stop - start))
        tokens = logits.argmax(-1).tolist()
        for row in sorted(going):
            if place < len(prompts[row]):
                tokens[row] = prompts[row][place]
            elif tokens[row] in ends or len(texts[row]) == most:
                going.remove(row)
            else:
                texts[row].append(tokens[row])
        return torch.tensor(tokens if going else [], device=logits.device)

    model.write(torch.tensor([prompt[:start] for prompt in prompts]), stop, choose)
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
    theirs, ours = runner.forward([Lane(Config(), windows), lane], PASSAGES)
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
