"""One parser for live output and saved logs, in constant memory."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.streams.accuracy import AccuracyRecogniser
from mpconsole.core.streams.autotuning import InductorRecogniser, TritonRecogniser
from mpconsole.core.streams.events import Event, ProgressRecogniser, Recogniser
from mpconsole.core.streams.figures import BenchmarkRecogniser
from mpconsole.core.streams.lines import decoded, log_encoding, shortened
from mpconsole.core.streams.overrides import OverridesRecogniser

CHUNK_BYTES = 1 << 20

RECOGNISERS: tuple[type[Recogniser], ...] = (
    AccuracyRecogniser,
    BenchmarkRecogniser,
    OverridesRecogniser,
    ProgressRecogniser,
    TritonRecogniser,
    InductorRecogniser,
)


class StreamParser:
    """Gives the same events however the bytes are cut into chunks."""

    def __init__(self, extra: Iterable[Recogniser] = ()) -> None:
        self._recognisers = [*(kind() for kind in RECOGNISERS), *extra]
        self._unfinished = b""

    def feed(self, chunk: bytes) -> list[Event]:
        text = self._unfinished + chunk.replace(b"\r", b"\n")
        end = text.rfind(b"\n") + 1
        self._unfinished = shortened(text[end:])
        return list(self._scan(text[:end]))

    def finish(self) -> list[Event]:
        events = self.feed(b"\n")
        return events + [event for reader in self._recognisers for event in reader.finish()]

    def _scan(self, text: bytes) -> Iterator[Event]:
        """Jump from trigger to trigger: most lines are never split out or decoded."""
        ahead = {word: -1 for reader in self._recognisers for word in reader.triggers}
        start = 0
        while start < len(text):
            if not any(reader.hungry for reader in self._recognisers):
                for word, place in ahead.items():
                    if place < start:
                        found = text.find(word, start)
                        ahead[word] = len(text) if found < 0 else found
                nearest = min(ahead.values())
                if nearest == len(text):
                    return
                start = text.rfind(b"\n", 0, nearest) + 1
            end = text.index(b"\n", start)
            yield from self._read(shortened(text[start:end]))
            start = end + 1

    def _read(self, raw: bytes) -> Iterator[Event]:
        if line := decoded(raw):
            for reader in self._recognisers:
                if reader.hungry or any(word in raw for word in reader.triggers):
                    yield from reader.feed(line)


def parse_file(path: Path, extra: Iterable[Recogniser] = ()) -> Iterator[Event]:
    parser = StreamParser(extra)
    try:
        for chunk in _utf8_chunks(path):
            yield from parser.feed(chunk)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    yield from parser.finish()


def _utf8_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        encoding = log_encoding(file.peek(64))
        chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
        if encoding == "utf-8":
            yield from chunks
        else:
            yield from (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
