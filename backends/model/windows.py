"""A corpus as windows of tokens, dealt into splits that never overlap."""

import hashlib
import math
import random
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from statistics import geometric_mean
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from mpconsole.backends.model.templates import Template
from mpconsole.backends.model.tokenising import (
    AT_ONCE,
    CHARACTERS_PER_TOKEN,
    SAMPLE_CHARACTERS,
    Cutter,
    Runs,
)
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure.corpus import Corpus, read_corpus, read_verbatim
from mpconsole.core.measure.memory import BATCH_TOKENS, IMAGE_TOKENS
from mpconsole.core.measure.preflight import setup_key
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.measure.text.chats import Chat
from mpconsole.core.precision.inventory import Objective
from mpconsole.core.runs.intake import Intake

_MIN_CALIBRATION_WINDOWS = 8
_MASKED_SHARE = 0.15  # of a window in one pass, as masked models are trained


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows, window_tokens]; or a classifier's pixels, [rows, 3, height, width]
    scored: Tensor  # [rows, predictions]: True where the model's prediction counts

    @property
    def size(self) -> int:
        """In tokens."""
        return self.tokens.numel() if self.tokens.ndim == 2 else len(self.tokens) * IMAGE_TOKENS

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256(self.tokens.contiguous().numpy().data)
        content.update(self.scored.contiguous().numpy().data)
        return cache.digest(content.hexdigest(), list(self.tokens.shape))


@dataclass(frozen=True)
class Windows(Batch):
    """A window is one row; for a masked model, a few in a row, each with other tokens masked."""

    rows_each: int = 1

    def __len__(self) -> int:
        return len(self.tokens) // self.rows_each

    def __getitem__(self, part: slice) -> "Windows":
        start, stop, _ = part.indices(len(self))
        rows = slice(start * self.rows_each, stop * self.rows_each)
        return Windows(self.tokens[rows], self.scored[rows], self.rows_each)

    def batches(self, tokens: int = BATCH_TOKENS) -> list[Batch]:
        """In order, each of about this many tokens."""
        rows = max(1, tokens * len(self.tokens) // self.size)
        pairs = zip(self.tokens.split(rows), self.scored.split(rows), strict=True)
        return [Batch(*pair) for pair in pairs]

    def picked(self, numbers: Sequence[int]) -> "Windows":
        rows = torch.arange(len(self.tokens)).view(len(self), -1)[list(numbers)].flatten()
        return Windows(self.tokens[rows], self.scored[rows], self.rows_each)

    def end_to_end(self, count: int) -> "Windows":
        """Long windows of `count` of these each, in which the very same tokens are scored.

        A token that all start with marks the start of a text, so only the first keeps it.
        """
        is_mark = (self.tokens == self.tokens[0]).all(0) & ~self.scored[0]
        kept = ~is_mark.cumprod(0).bool().repeat(count, 1)
        kept[0] = True
        whole = self[: len(self) - len(self) % count]
        tokens, scored = (
            each.unflatten(0, (-1, count))[:, kept] for each in (whole.tokens, whole.scored)
        )
        return Windows(tokens, scored)

    def second_halves(self) -> "Windows":
        """With those scored, and nothing else."""
        length = self.tokens.shape[1]
        return Windows(self.tokens, _last(length // 2, length).expand_as(self.tokens))

    def most_unusual(self, count: int) -> "Windows":
        """Those whose tokens the fewest other windows have, in their present order."""
        left = {
            index: set(rows.flatten().tolist())
            for index, rows in enumerate(self.tokens.split(self.rows_each))
        }
        holders = Counter(chain.from_iterable(left.values()))
        chosen = torch.zeros(len(self), dtype=torch.bool)
        for _ in range(min(count, len(self))):
            rarest = min(left, key=lambda index: geometric_mean(holders[t] for t in left[index]))
            chosen[rarest] = True
            # Its tokens now count as common, so that the next is unusual in another way.
            holders.update(dict.fromkeys(left.pop(rarest), len(self)))
        return self.picked(chosen.nonzero()[:, 0].tolist())


@dataclass(frozen=True)
class Splits:
    measured: Windows
    calibration: Windows
    intake: Intake | None = None
    kinds: tuple[str, ...] = ()  # of the default text, what each measured window is from


def _last(count: int, length: int) -> Tensor:
    return torch.arange(length) >= length - count


def windows_needed(setup: Setup) -> int:
    return 2 * setup.windows + min(_MIN_CALIBRATION_WINDOWS, setup.calibration_windows)


def windows_wanted(setup: Setup) -> int:
    return setup.most_windows + setup.calibration_windows


def deal(windows: Windows, setup: Setup, intake: Intake | None = None) -> Splits:
    """Beyond the fewest that are measured, each split gets half, and what the other cannot use."""
    remainder = len(windows) - 2 * setup.windows
    offered = max(_MIN_CALIBRATION_WINDOWS, remainder // 2, len(windows) - setup.most_windows)
    calibration = min(offered, setup.calibration_windows)
    measured = min(len(windows) - calibration, setup.most_windows)
    intake = intake and msgspec.structs.replace(intake, digest=windows.digest)
    return Splits(windows[:measured], windows[measured : measured + calibration], intake)


def cut_splits(setup: Setup, tokenizer: Any, task: Objective) -> Splits:
    corpus = read_corpus(setup.corpus, setup.corpus_field, setup.memory)
    if setup.protocol == "tt-xla":
        window, intake = _first_window(setup, corpus, tokenizer, task)
        calibration = cut_splits(setup.on_default_text(), tokenizer, task).calibration
        return Splits(window, calibration, intake)
    before, after = _special_tokens(tokenizer, task)
    length = setup.window_tokens - len(before) - len(after)
    if task == "masked" and tokenizer.mask_token_id is None:
        raise InputError(f"the tokenizer of {setup.model} has no mask token")
    if length < (setup.scored_tokens if task == "masked" else 1):
        raise InputError(
            f"a window of {setup.window_tokens} tokens holds only {max(length, 0)} of text, "
            f"too few to score {setup.scored_tokens}: make the windows longer"
        )
    generator = random.Random(setup.seed)
    runs = _runs(setup, corpus, tokenizer, length, generator)
    if runs.found < (needed := windows_needed(setup)):
        source = ", each within one sequence" if runs.intake.unit == "sequence" else ""
        raise InputError(
            f"{corpus.name} is too short: it gives {runs.found} different windows of "
            f"{setup.window_tokens} tokens{source}, and {needed} are needed; give a longer corpus"
        )
    rows = np.frombuffer(runs.tokens, np.int32).reshape(-1, length)
    tokens = torch.tensor([*before, *[0] * length, *after]).repeat(len(rows), 1)
    tokens.numpy()[:, len(before) : len(before) + length] = rows
    if task == "masked":
        text = range(len(before), len(before) + length)
        windows = _masked(tokens, text, setup.scored_tokens, tokenizer.mask_token_id, generator)
    else:
        last = _last(setup.scored_tokens, setup.window_tokens)
        windows = Windows(tokens, last.expand_as(tokens))
    splits = deal(windows, setup, runs.intake)
    if setup.corpus:
        return splits
    places = runs.places[: len(splits.measured)]
    return replace(splits, kinds=_kinds(corpus, tokenizer, places, setup.scored_tokens, length))


def _kinds(
    corpus: Corpus, tokenizer: Any, places: Sequence[int], scored: int, length: int
) -> tuple[str, ...]:
    """The file that most of each run's scored tokens are from. Each file holds one kind."""
    texts = [path.read_text(encoding="utf-8") for path in corpus.paths]
    ends = list(accumulate(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"])))
    middles = (place + length - min(scored, length) // 2 for place in places)
    return tuple(corpus.paths[bisect(ends[:-1], middle)].stem for middle in middles)


def _runs(
    setup: Setup, corpus: Corpus, tokenizer: Any, length: int, generator: random.Random
) -> Runs:
    """The user's are kept, with the generator's state. A large corpus is then read once, and all
    of a run's workers have the same windows, though a log grows meanwhile."""
    cutter = partial(Cutter, tokenizer, length, windows_wanted(setup), generator)
    if not setup.corpus:  # in one go, so that no figure on it depends on where it is cut
        return cutter(at_once=SAMPLE_CHARACTERS).cut(corpus)
    text = msgspec.structs.replace(setup.for_text(), score_windows=1)
    key = cache.digest(setup_key(text), corpus.name, length, tokenizer.chat_template)
    kept = cache.load("windows", key, tuple[Runs, tuple[int, tuple[int, ...], None]])
    runs, state = kept or (cutter(at_once=AT_ONCE).cut(corpus), generator.getstate())
    if not kept:
        cache.store("windows", key, (runs, state))
    generator.setstate(state)
    return runs


def _first_window(
    setup: Setup, corpus: Corpus, tokenizer: Any, task: Objective
) -> tuple[Windows, Intake]:
    """tt-xla scores the predictions of a window's last tokens, so the very last is never read."""
    if task != "causal":
        raise InputError(f"--protocol tt-xla needs a causal model, and {setup.model} is masked")
    length, scored = setup.window_tokens, setup.scored_tokens
    if scored >= length:
        raise InputError(
            f"--protocol tt-xla prefills what it does not score: score fewer than {length} tokens"
        )
    tally = corpus.new_tally()
    text = read_verbatim(corpus, max(AT_ONCE, length * CHARACTERS_PER_TOKEN), tally)
    ids = tokenizer.encode(text)
    if len(ids) < length:
        raise InputError(
            f"{setup.corpus} is too short: it has {len(ids)} tokens, and a window needs {length}"
        )
    tokens = torch.tensor([ids[: length - 1]])
    window = Windows(tokens, torch.arange(length - 1)[None] >= length - 1 - scored)
    intake = tally.intake(f"the start of {corpus.name}")
    return window, msgspec.structs.replace(intake, tokens=length, digest=window.digest)


def prompt_tokens(text: str, tokenizer: Any, *, chat: bool) -> list[int]:
    """For a causal model to carry on from. With `chat`, as a user's turn, if it has a template."""
    asked = Template(tokenizer).render(Chat.of(("user", text)), awaits_reply=True) if chat else None
    before, _ = _special_tokens(tokenizer, "causal")
    tokens: list[int] = tokenizer.encode(asked or text, add_special_tokens=False)
    return tokens if tokens[: len(before)] == before else before + tokens


def _special_tokens(tokenizer: Any, task: Objective) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text and, unless the text is to go on, after it."""
    bare = tokenizer.encode("A", add_special_tokens=False)
    whole = tokenizer.encode("A")
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    if task == "masked":
        return whole[:start], whole[start + len(bare) :]
    return whole[:start] or _unadded_start(tokenizer), []


def _unadded_start(tokenizer: Any) -> list[int]:
    """Gemma 4's tokenizer leaves its BOS token to the caller. One that also ends a text, or that
    opens every turn of a chat, is no token that each text starts with."""
    if tokenizer.bos_token_id in (None, tokenizer.eos_token_id, tokenizer.unk_token_id):
        return []
    chat = Template(tokenizer).render(Chat.of(("user", "A"), ("assistant", "B"))) or ""
    return [] if chat.count(tokenizer.bos_token) > 1 else [tokenizer.bos_token_id]


def _masked(
    tokens: Tensor, text: range, count: int, mask: int, generator: random.Random
) -> Windows:
    """`count` of each window's positions, masked a few at a time."""
    passes = min(count, math.ceil(count / (_MASKED_SHARE * len(text))))
    scored = torch.zeros(len(tokens), passes, tokens.shape[1], dtype=torch.bool)
    turns = torch.arange(count) % passes
    for window in scored:
        window[turns, generator.sample(text, count)] = True
    rows = tokens[:, None].masked_fill(scored, mask)
    return Windows(rows.flatten(0, 1), scored.flatten(0, 1), passes)
