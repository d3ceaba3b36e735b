"""A corpus as runs of tokens, in little memory however large it is.

One pass counts it. A second takes the sample that those counts allow, and what is tokenised waits
on disk until it is chosen.
"""

import hashlib
import math
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mpconsole.backends.model.templates import NO_TEMPLATE, Template
from mpconsole.core.errors import InputError
from mpconsole.core.measure.corpus import BETWEEN_DOCUMENTS, Corpus, More, joined
from mpconsole.core.measure.text.chats import Chat
from mpconsole.core.measure.text.files import PIECE
from mpconsole.core.measure.text.records import Document
from mpconsole.core.measure.text.tally import Tally
from mpconsole.core.runs.intake import Intake

SAMPLE_CHARACTERS = 1 << 19  # a longer corpus is sampled, not tokenised whole
CHARACTERS_PER_TOKEN = 8  # generously
AT_ONCE = 1 << 15  # characters; a tokenizer takes some hundred bytes for each

_CONTEXT = 256  # characters before a cut, from which the tokenizer learns that a text goes on
_MAX_UNKNOWN_SHARE = 0.2
_LEFT = -1  # the rank of what is not in a sample
_TOKEN = "i"  # as `array` names int32

Excerpt = tuple[int, Iterable[str]]  # its rank in the sample, and its text in pieces


class Runs(msgspec.Struct, frozen=True):
    """Different runs of tokens, of which no two share a place in the corpus. In random order."""

    tokens: bytes  # of those that were wanted, as int32
    found: int
    intake: Intake
    places: list[int]  # where each of the wanted starts, among all the tokens that were cut


class Cutter:
    def __init__(
        self, tokenizer: Any, length: int, wanted: int, generator: random.Random, at_once: int
    ) -> None:
        self._tokenizer, self._length, self._wanted = tokenizer, length, wanted
        self._generator, self._at_once = generator, at_once
        self._budget = max(SAMPLE_CHARACTERS, wanted * length * CHARACTERS_PER_TOKEN)
        self._template = Template(tokenizer)
        self._share = 1.0  # of the corpus, that is tokenised
        self._tokens = self._unknown = 0

    def cut(self, corpus: Corpus) -> Runs:
        tally = corpus.new_tally()
        lengths = (len(each) for each in corpus.stream(tally) if isinstance(each, str))
        fitting = _count_and_sum(length for length in lengths if length >= self._length)
        with TemporaryFile("w+", encoding="utf-8", newline="") as text, TemporaryFile() as runs:
            if tally.unit == "sequence":
                tally.skipped["sequence (shorter than a window)"] = tally.records - fitting[0]
                tally.records = fitting[0]
                excerpts = self._sequences(corpus, *fitting)
            elif tally.chats and self._tokenizer.chat_template:
                excerpts = self._stretches(*self._rendered(corpus, tally, text))
            else:
                self._template.adapted[NO_TEMPLATE] = tally.chats
                between = len(BETWEEN_DOCUMENTS) * (tally.documents - 1)
                excerpts = self._stretches(joined(corpus.stream()), tally.characters + between)
            places = self._write_runs(excerpts, runs)
            self._check_known(corpus)
            self._generator.shuffle(places)
            tokens = b"".join(self._run_at(runs, place) for place in places[: self._wanted])
        intake = replace(
            tally.intake(corpus.name),
            tokens=round(self._tokens / self._share),
            sampled_tokens=self._tokens if self._share < 1 else None,
            adapted=dict(+self._template.adapted),
        )
        starts = [place // array(_TOKEN).itemsize for place in places[: self._wanted]]
        return Runs(tokens, len(places), intake, starts)

    def _sample(self, count: int, characters: int, budget: int) -> Sequence[int]:
        """For each index, its rank in a sample of about `budget` of the characters, or _LEFT."""
        if characters <= budget:
            return range(count)
        ranks = array("q", [_LEFT]) * count
        chosen = self._generator.sample(range(count), math.ceil(count * budget / characters))
        for rank, index in enumerate(chosen):
            ranks[index] = rank
        return ranks

    def _sequences(self, corpus: Corpus, count: int, characters: int) -> Iterator[Excerpt]:
        ranks, taken = self._sample(count, characters, self._budget), 0
        fitting = (text for text in map(str, corpus.stream()) if len(text) >= self._length)
        for rank, text in zip(ranks, fitting, strict=False):
            if rank != _LEFT:
                taken += min(len(text), self._budget)
                yield rank, [text[: self._budget]]
        self._share = taken / characters if characters else 1.0

    def _rendered(self, corpus: Corpus, tally: Tally, file: IO[str]) -> tuple[Iterator[str], int]:
        """A sample with its chats as the model is used to seeing them, and its length."""
        ranks = self._sample(tally.documents, tally.characters, 2 * self._budget)
        spans, taken = self._write_documents(corpus, ranks, file)
        if taken < min(self._budget, tally.characters):  # a few long ones hold most of the text
            self._template.adapted.clear()
            spans, taken = self._write_documents(corpus, range(tally.documents), file)
        self._share = taken / tally.characters

        def pieces() -> Iterator[str]:
            for number, (start, left) in enumerate(span.tolist() for span in spans):
                yield BETWEEN_DOCUMENTS if number else ""
                file.seek(start)
                while left and (piece := file.read(min(left, PIECE))):
                    left -= len(piece)
                    yield piece

        between = len(BETWEEN_DOCUMENTS) * (len(spans) - 1)
        return pieces(), int(spans[:, 1].sum()) + between

    def _write_documents(
        self, corpus: Corpus, ranks: Sequence[int], file: IO[str]
    ) -> tuple[NDArray[np.int64], int]:
        """By rank, each one's start and length there; and how many characters they had as read."""
        spans, taken = np.zeros((max(ranks) + 1, 2), np.int64), 0
        for rank, (_, pieces) in zip(ranks, _numbered(corpus.stream()), strict=False):
            if rank != _LEFT:
                start, length = file.tell(), 0
                for piece in pieces:
                    taken += len(str(piece))
                    text = self._template.text(piece) if isinstance(piece, Chat) else piece
                    length += file.write(text)
                spans[rank] = start, length
        return spans, taken

    def _stretches(self, text: Iterable[str], characters: int) -> Iterator[Excerpt]:
        """All of the text, or stretches of it from throughout."""
        if characters <= self._budget:
            yield 0, text
            return
        step = 4 * self._length * CHARACTERS_PER_TOKEN
        ranks = self._sample(math.ceil(characters / step), characters, self._budget)
        starts = (index * step for index, rank in enumerate(ranks) if rank != _LEFT)
        self._share *= sum(min(step, characters - start) for start in starts) / characters
        stretches = groupby(_sliced(text, step), itemgetter(0))
        for rank, (_, pieces) in zip(ranks, stretches, strict=False):
            if rank != _LEFT:
                yield rank, map(itemgetter(1), pieces)

    def _write_runs(self, excerpts: Iterable[Excerpt], file: IO[bytes]) -> list[int]:
        """Where each different run starts there, in the sample's order."""
        written = []
        for rank, text in excerpts:
            tokens = array(_TOKEN)
            for ids in self._encoded(text):
                self._tokens += len(ids)
                self._unknown += ids.count(self._tokenizer.unk_token_id)
                tokens.extend(ids)
                whole = len(tokens) - len(tokens) % self._length
                for start in range(0, whole, self._length):
                    run = tokens[start : start + self._length].tobytes()
                    written.append((rank, file.tell(), hashlib.sha256(run).digest()))
                    file.write(run)
                del tokens[:whole]
        first: dict[bytes, int] = {}
        for _, place, digest in sorted(written):
            first.setdefault(digest, place)
        return list(first.values())

    def _run_at(self, file: IO[bytes], place: int) -> bytes:
        file.seek(place)
        return file.read(self._length * array(_TOKEN).itemsize)

    def _encoded(self, text: Iterable[str]) -> Iterator[list[Any]]:
        """Its tokens, a part at a time. Many tokenizers would mark each part as a text's start."""
        before = ""
        for part in _parts(text, self._at_once):
            context = self._ids(before)
            ids = self._ids(before + part)
            yield ids[len(context) :] if ids[: len(context)] == context else self._ids(part)
            before = part[-_CONTEXT:]

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return ids

    def _check_known(self, corpus: Corpus) -> None:
        if self._unknown > _MAX_UNKNOWN_SHARE * self._tokens:
            raise InputError(
                f"the model's tokenizer does not know {self._unknown / self._tokens:.0%} of "
                f"{corpus.name}: give --corpus a text of the kind that it reads (FASTA for a "
                "protein model)"
            )


def _count_and_sum(numbers: Iterable[int]) -> tuple[int, int]:
    count = total = 0
    for number in numbers:
        count, total = count + 1, total + number
    return count, total


def _numbered(stream: Iterable[Document]) -> Iterator[tuple[int, Iterator[Document]]]:
    """Each document's index, with its pieces."""
    index = -1

    def index_of(piece: Document) -> int:
        nonlocal index
        index += not isinstance(piece, More)
        return index

    return groupby(stream, index_of)


def _sliced(text: Iterable[str], step: int) -> Iterator[tuple[int, str]]:
    """Its pieces, cut at each multiple of `step`, with the index of the stretch they are in."""
    passed = 0
    for piece in text:
        at = 0
        while at < len(piece):
            index, within = divmod(passed + at, step)
            yield index, piece[at : at + step - within]
            at += step - within
        passed += len(piece)


def _parts(text: Iterable[str], most: int) -> Iterator[str]:
    """Of at most so many characters, cut where tokenizers cut: between a word and a space."""
    held = ""
    for _, piece in _sliced(text, most):
        held += piece
        while len(held) > most:
            spaces = (at for at in range(most, most // 2, -1) if held[at].isspace())
            cut = next((at for at in spaces if held[at - 1].isalnum()), most)
            yield held[:cut]
            held = held[cut:]
    yield held
