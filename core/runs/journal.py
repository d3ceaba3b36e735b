"""Append-only JSON lines: one writer, any number of readers, no lock between them."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.runs.records import JOURNAL_VERSION, Record, Warned
from mpconsole.core.runs.secrets import masked_json, secret_pattern

_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class _Header(msgspec.Struct):
    version: int


class JournalWriter:
    def __init__(self, path: Path) -> None:
        self._secrets = secret_pattern()
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._size = path.read_bytes().rfind(b"\n") + 1
        os.ftruncate(self._file, self._size)  # drops a torn last line

    def append(self, record: Record) -> Record:
        """Write a record, and return it as every reader will see it."""
        line = masked_json(msgspec.json.encode(record), self._secrets) + b"\n"
        try:
            written = 0
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError:
            os.ftruncate(self._file, self._size)
            raise
        self._size += len(line)
        return _DECODER.decode(line)

    def sync(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)


class JournalReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._lines = 0

    def read_new(self) -> Iterator[Record]:
        """The records since the last call. A line without its end is left for the next."""
        if self._path.stat().st_size == self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                if self._offset == 0:
                    self._check_version(line)
                self._offset += len(line)
                self._lines += 1
                try:
                    record = _DECODER.decode(line)
                except (msgspec.MsgspecError, UnicodeDecodeError):
                    record = Warned(text=f"line {self._lines} of the journal is damaged: skipped")
                yield record

    def _check_version(self, first_line: bytes) -> None:
        run = self._path.parent.name
        try:
            version = msgspec.json.decode(first_line, type=_Header).version
        except (msgspec.MsgspecError, UnicodeDecodeError):
            raise InputError(f"run {run} has a damaged journal: {self._path}") from None
        if version > JOURNAL_VERSION:
            raise InputError(
                f"run {run} is from a newer mpconsole (format {version}; this one reads up to "
                f"{JOURNAL_VERSION}): upgrade to open it"
            )
