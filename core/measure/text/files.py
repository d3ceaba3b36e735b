"""A text file of any size, compressed or not, read a little at a time."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MAX_TEXT_BYTES
from mpconsole.core.measure.text.data_sets import open_zstd

PIECE = 1 << 16  # characters

_OPENERS: dict[str, Callable[[Path], Any]] = {
    "": lambda path: path.open("rb"),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstd,
    ".zstd": open_zstd,
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class NotText(InputError):
    """A folder may hold such files beside its text."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    max_record: int = MAX_TEXT_BYTES  # characters that may be held at once

    @property
    def compression(self) -> str:
        """Its suffix, or nothing."""
        suffix = self.path.suffix.lower()
        return suffix if suffix in _OPENERS else ""

    @property
    def suffix(self) -> str:
        """The one before any compression's."""
        return Path(self.path.name.lower().removesuffix(self.compression)).suffix

    @property
    def has_utf8_mark(self) -> bool:
        with self._unpacked() as file:
            return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8

    def pieces(self) -> Iterator[str]:
        line = 1
        with self.opened() as file:
            while piece := file.read(PIECE):
                yield self.checked(piece, line)
                line += piece.count("\n")

    def lines(self) -> Iterator[str]:
        with self.opened() as file:
            for number, line in enumerate(iter(lambda: file.readline(self.max_record + 1), ""), 1):
                if len(line) > self.max_record:
                    raise self.too_long(number)
                yield self.checked(line, number)

    @contextmanager
    def opened(self) -> Iterator[IO[str]]:
        """Bad bytes are left for `checked` to find, since a log may be cut inside a character."""
        with self._unpacked() as file:
            encoding = json.detect_encoding(file.read(4))
        with self._unpacked() as file:
            try:
                yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
            except UnicodeDecodeError:
                raise NotText(
                    f"{self.path} is not valid {encoding.upper()} text; save it as UTF-8"
                ) from None

    def checked(self, text: str, line: int) -> str:
        """`line` is that of the text's start."""
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise NotText(
                f"{self.path} is not a text file (line {line} has a NUL): unpack an archive, or "
                "give a compressed or Parquet file its suffix"
            )
        if not text.isascii() and (wrong := _UNDECODED.search(text)):
            line += text.count("\n", 0, wrong.start())
            raise NotText(f"{self.path}, line {line}: not valid UTF-8 text; save it as UTF-8")
        return text

    def too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line}: one record is over {self.max_record:,} characters, too "
            "long for the memory: split it, save its text as a plain file, or raise --memory"
        )

    @contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        try:
            with _OPENERS[self.compression](self.path) as file:
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(f"cannot read {self.path}: {error.strerror}") from None
            raise InputError(
                f"{self.path} is a damaged or incomplete {self.compression} file"
            ) from None
