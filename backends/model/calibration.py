"""Calibration on the unrounded model: the text that rounding fits."""

import random
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from mpconsole.backends.model import loading
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.windows import Splits, Windows, prompt_tokens
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.corpus import openings
from mpconsole.core.measure.memory import rounding_tokens
from mpconsole.core.measure.preflight import setup_key
from mpconsole.core.measure.protocol import WRITING_TEXT, Effort, Setup

_BORROWED_TOKENS = 8  # from the corpus, to start a text with
_SHARED_RUN = 32  # tokens in a row, by which a text repeats another
_MOST_ROWS = {"cpu": 256, "cuda": 4096}  # written at once; more are no faster

Start = tuple[list[int], int]  # the first tokens, and the seed for those that follow


def fitted_windows(runner: Runner, splits: Splits, setup: Setup, effort: Effort) -> Windows:
    """The corpus's and, where those are too few for the model's width, its own."""
    # Scores from windows that the rounding was fitted to would be too hopeful.
    can_spare = len(splits.calibration) >= 4 * setup.score_windows
    windows = splits.calibration[setup.score_windows :] if can_spare else splits.calibration
    inventory, tokens = runner.model.inventory, windows.tokens
    if inventory.task != "causal":
        return windows
    if (lacking := rounding_tokens(inventory, effort) // setup.window_tokens - len(windows)) > 0:
        tokens = torch.cat([tokens, own_text(runner, splits, setup, lacking)])
    return Windows(tokens, torch.ones_like(tokens, dtype=torch.bool))  # each predicts the next


def own_text(runner: Runner, splits: Splits, setup: Setup, wanted: int) -> Tensor:
    """Up to `wanted` windows that the model has written, none of which repeats a measured one."""
    model, length, key = runner.model, setup.window_tokens, setup_key(setup.for_text())
    assert isinstance(model, LanguageModel)
    written = cache.load("texts", key, list[list[int]]) or []
    tokenizer = loading.load_tokenizer(setup, model.folder)
    starts = list(islice(_starts(splits.calibration, tokenizer, setup.seed), wanted))
    with model.halved():  # with no autocast, as a CPU attends one token far sooner in float32
        model.apply(Config())
        with runner.holding_all():
            while len(written) < wanted:
                some = starts[len(written) :][: rows_at_once(runner, length)]
                written += _written(model, some, length, len(written), wanted).tolist()
                cache.store("texts", key, written)
    progress(WRITING_TEXT, wanted, wanted)
    measured = splits.measured.tokens.tolist()
    run = min(_SHARED_RUN, length // 2)
    taken = {each for tokens in measured for each in _runs(tokens, run)}
    pairs = zip(written[:wanted], starts, strict=True)
    apart = [own for own, (start, _) in pairs if taken.isdisjoint(_runs(own[len(start) :], run))]
    return torch.tensor(apart, dtype=torch.long).view(-1, length)


def _starts(corpus: Windows, tokenizer: Any, seed: int) -> Iterator[Start]:
    """In turn: a few words of the corpus, any one token, and a request in a chat."""
    draw, rows = random.Random(seed), corpus.tokens.tolist()
    text = " ".join(tokenizer.batch_decode(rows, skip_special_tokens=True))
    words = sorted(set(re.findall(r"\b[^\W\d_]{5,}\b", text))) or ["something"]
    before = prompt_tokens("", tokenizer, chat=False)
    for number in count():
        if number % 3 == 0:
            row = draw.choice(rows)[len(before) :]
            tokens = before + row[draw.randrange(len(row)) :][:_BORROWED_TOKENS]
        elif number % 3 == 1:
            tokens = [*before, draw.randrange(tokenizer.vocab_size)]
        else:
            request = draw.choice(openings().requests).format(word=draw.choice(words))
            tokens = prompt_tokens(request, tokenizer, chat=True)
        yield tokens, draw.getrandbits(62)


def _written(
    model: LanguageModel, starts: list[Start], length: int, done: int, total: int
) -> Tensor:
    """All rows start from one token, and are handed the rest of their starts, so none is padded."""
    given = torch.tensor([(tokens + [-1] * length)[:length] for tokens, _ in starts])
    generators = (torch.Generator().manual_seed(seed) for _, seed in starts)
    draws = torch.stack([torch.rand(length, generator=own) for own in generators])
    given, draws = given.to(model.device), draws.to(model.device)

    def choose(place: int, logits: Tensor) -> Tensor:
        progress(WRITING_TEXT, done + len(starts) * place // length, total)
        sums = logits.softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(sums, draws[:, place, None] * sums[:, -1:])[:, 0]
        drawn = drawn.clamp_(max=logits.shape[1] - 1)
        return torch.where(given[:, place] < 0, drawn, given[:, place])

    return model.write(given[:, :1], length, choose)


def rows_at_once(runner: Runner, length: int) -> int:
    """That there is room to write, of this length."""
    model, budget = runner.model, runner.budget
    room = budget.spare if budget.resident else budget.total
    return max(1, min(room // row_bytes(model, length), _MOST_ROWS[model.device.type]))


def row_bytes(model: LoadedModel, length: int) -> int:
    """A row has its KV cache, which is copied as it grows, and a few copies of its logits."""
    assert model.head
    states = model.inventory.kv_elements or model.inventory.layers * model.head.inputs
    return torch.float32.itemsize * (2 * states * length + 4 * model.head.outputs)


def _runs(tokens: list[int], length: int) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1))
