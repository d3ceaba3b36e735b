"""A corpus as windows of tokens, dealt into splits that never overlap."""

import hashlib
import math
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from statistics import geometric_mean
from typing import Any, TypeVar

import torch
from torch import Tensor

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure.corpus import Chat, Corpus, read_corpus, read_verbatim
from mpconsole.core.measure.memory import BATCH_TOKENS, IMAGE_TOKENS
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.inventory import Objective
from mpconsole.core.runs.intake import Intake

T = TypeVar("T")

_MIN_CALIBRATION_WINDOWS = 8
_MAX_UNKNOWN_SHARE = 0.2
_MASKED_SHARE = 0.15  # of a window in one pass, as masked models are trained
_SAMPLE_CHARACTERS = 1 << 19  # a longer corpus is sampled, not tokenised whole
_CHARACTERS_PER_TOKEN = 8  # generously
# Some chat templates give today's date, but a resumed run must have the same windows.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime(2025, 1, 1)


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
        content = hashlib.sha256(self.tokens.numpy().tobytes() + self.scored.numpy().tobytes())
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
        rows = chosen.repeat_interleave(self.rows_each)
        return Windows(self.tokens[rows], self.scored[rows], self.rows_each)


@dataclass(frozen=True)
class Splits:
    measured: Windows
    calibration: Windows
    intake: Intake | None = None


def windows_needed(setup: Setup) -> int:
    return 2 * setup.windows + min(_MIN_CALIBRATION_WINDOWS, setup.calibration_windows)


def windows_wanted(setup: Setup) -> int:
    return setup.most_windows + setup.calibration_windows


def deal(windows: Windows, setup: Setup) -> Splits:
    """Beyond the fewest that are measured, each split gets half, and what the other cannot use."""
    remainder = len(windows) - 2 * setup.windows
    offered = max(_MIN_CALIBRATION_WINDOWS, remainder // 2, len(windows) - setup.most_windows)
    calibration = min(offered, setup.calibration_windows)
    measured = min(len(windows) - calibration, setup.most_windows)
    return Splits(windows[:measured], windows[measured : measured + calibration])


def cut_splits(setup: Setup, tokenizer: Any, task: Objective) -> Splits:
    corpus = read_corpus(setup.corpus)
    if corpus.images:
        raise InputError(f"{setup.model} reads text, not a folder of images: give --corpus a file")
    if setup.protocol == "tt-xla":
        window = _first_window(setup, tokenizer, task)
        return replace(cut_splits(setup.on_default_text(), tokenizer, task), measured=window)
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
    wanted = windows_wanted(setup)
    pieces = _pieces(corpus, tokenizer, length, wanted, generator)
    if len(pieces) < (needed := windows_needed(setup)):
        source = ", each within one sequence" if corpus.sequences else ""
        raise InputError(
            f"{corpus.name} is too short: it gives {len(pieces)} different windows of "
            f"{setup.window_tokens} tokens{source}, and {needed} are needed; give a longer corpus"
        )
    generator.shuffle(pieces)
    tokens = torch.tensor([[*before, *piece, *after] for piece in pieces[:wanted]])
    if task == "masked":
        text = range(len(before), len(before) + length)
        windows = _masked(tokens, text, setup.scored_tokens, tokenizer.mask_token_id, generator)
    else:
        last = torch.arange(setup.window_tokens) >= setup.window_tokens - setup.scored_tokens
        windows = Windows(tokens, last.expand_as(tokens))
    return deal(windows, setup)


def _first_window(setup: Setup, tokenizer: Any, task: Objective) -> Windows:
    """tt-xla scores the predictions of a window's last tokens, so the very last is never read."""
    if task != "causal":
        raise InputError(f"--protocol tt-xla needs a causal model, and {setup.model} is masked")
    length, scored = setup.window_tokens, setup.scored_tokens
    if scored >= length:
        raise InputError(
            f"--protocol tt-xla prefills what it does not score: score fewer than {length} tokens"
        )
    text = read_verbatim(setup.corpus)[: max(_SAMPLE_CHARACTERS, length * _CHARACTERS_PER_TOKEN)]
    ids = tokenizer.encode(text)
    if len(ids) < length:
        raise InputError(
            f"{setup.corpus} is too short: it has {len(ids)} tokens, and a window needs {length}"
        )
    tokens = torch.tensor([ids[: length - 1]])
    return Windows(tokens, torch.arange(length - 1)[None] >= length - 1 - scored)


def prompt_tokens(text: str, tokenizer: Any, *, chat: bool) -> list[int]:
    """For a causal model to carry on from. With `chat`, as a user's turn, if it has a template."""
    asked = _rendered(Chat((("user", text),)), tokenizer, awaits_reply=True) if chat else None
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
    chat = _rendered(Chat((("user", "A"), ("assistant", "B"))), tokenizer) or ""
    return [] if chat.count(tokenizer.bos_token) > 1 else [tokenizer.bos_token_id]


def _rendered(chat: Chat, tokenizer: Any, *, awaits_reply: bool = False) -> str | None:
    """None if the model has no chat template, or that refuses these turns."""
    messages = [{"role": role, "content": content} for role, content in chat.turns]
    try:
        dated = _NOW.sub(lambda call: repr(_DATE.strftime(call[2])), tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            messages, chat_template=dated, tokenize=False, add_generation_prompt=awaits_reply
        )
    except Exception:  # a template raises what it likes
        if len(chat.turns) < 2 or chat.turns[0][0] != "system":
            return None
        (_, system), (role, first), *rest = chat.turns
        return _rendered(Chat(((role, f"{system}\n\n{first}"), *rest)), tokenizer)
    return str(text)


def _texts(corpus: Corpus, tokenizer: Any, budget: int, generator: random.Random) -> list[str]:
    """Its documents, with chats as the model is used to seeing them."""
    documents = list(corpus.documents)
    if not (tokenizer.chat_template and any(isinstance(each, Chat) for each in documents)):
        return list(map(str, documents))
    some = _sample(documents, 2 * budget, generator)
    return [(isinstance(each, Chat) and _rendered(each, tokenizer)) or str(each) for each in some]


def _pieces(
    corpus: Corpus, tokenizer: Any, length: int, wanted: int, generator: random.Random
) -> list[tuple[int, ...]]:
    """Different runs of `length` tokens, of which no two share a place in the corpus."""
    budget = max(_SAMPLE_CHARACTERS, wanted * length * _CHARACTERS_PER_TOKEN)
    if corpus.sequences:
        texts = _sample(
            [text for text in map(str, corpus.documents) if len(text) >= length], budget, generator
        )
    else:
        whole = "\n\n".join(_texts(corpus, tokenizer, budget, generator))
        step = 4 * length * _CHARACTERS_PER_TOKEN if len(whole) > budget else len(whole) + 1
        texts = _sample(
            [whole[at : at + step] for at in range(0, len(whole), step)], budget, generator
        )
    encoded = tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
    total = sum(map(len, encoded))
    unknown = sum(ids.count(tokenizer.unk_token_id) for ids in encoded)
    if unknown > _MAX_UNKNOWN_SHARE * total:
        raise InputError(
            f"the model's tokenizer does not know {unknown / total:.0%} of {corpus.name}: "
            "give --corpus a text of the kind that it reads (FASTA for a protein model)"
        )
    pieces = (
        tuple(ids[at : at + length])
        for ids in encoded
        for at in range(0, len(ids) - length + 1, length)
    )
    return list(dict.fromkeys(pieces))


def _sample(texts: list[T], budget: int, generator: random.Random) -> list[T]:
    total = sum(len(str(text)) for text in texts)
    return (
        texts
        if total <= budget
        else generator.sample(texts, math.ceil(len(texts) * budget / total))
    )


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
