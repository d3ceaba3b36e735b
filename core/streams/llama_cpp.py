"""The figures that llama-perplexity and llama-bench print."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

import msgspec

from mpconsole.core.streams.events import Event, Recogniser

# A chunk's number, and then five figures with their errors: perplexity, its ratio to the
# reference's, KL, the change in probability, and how often the top token is the same.
_ROW = re.compile(r"\s*(\d+)" + 5 * r"\s+(\S+) ±\s+\S+(?: %)?" + r"\s*$")


class Chunk(Event, frozen=True, tag="chunk"):
    """The means over all chunks so far."""

    most_kept: ClassVar[int] = sys.maxsize  # each one's own figures follow from the one before

    number: int  # from 1
    kl: float
    top1: float


class Benched(Event, frozen=True, tag="benched"):
    """Of reading a prompt, or of generating tokens."""

    most_kept: ClassVar[int] = sys.maxsize  # files that are timed in turns go by their order

    prompt_tokens: int
    tokens_per_second: float


class _BenchLine(msgspec.Struct):
    n_prompt: int
    avg_ts: float


class LlamaCppRecogniser(Recogniser):
    triggers = ("±".encode(), b'"avg_ts"')

    def feed(self, line: str) -> Iterator[Event]:
        with suppress(ValueError, msgspec.MsgspecError):  # another line with a trigger in it
            if row := _ROW.match(line):
                yield Chunk(int(row[1]), float(row[4]), float(row[6]))
            else:
                timed = msgspec.json.decode(line[line.index("{") :], type=_BenchLine)
                yield Benched(timed.n_prompt, timed.avg_ts)
