"""A run's journal: append-only JSON lines, with one writer, any readers and no lock between them.

The records are a stored format: add fields with defaults, and remove none.
"""

import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.errors import InputError
from mpconsole.core.runs.secrets import masked_json, secret_pattern

JOURNAL_VERSION = 1

RunStatus = Literal["queued", "running", "done", "unmet", "failed", "cancelled", "interrupted"]
# Only the first says anything about accuracy or speed.
Outcome = Literal["measured", "crashed", "timed_out", "no_result"]


class _Timestamped(msgspec.Struct, frozen=True, kw_only=True, tag_field="record"):
    at: float = msgspec.field(default_factory=time.time)


class Created(_Timestamped, frozen=True, kw_only=True, tag="created"):
    version: int
    spec: dict[str, Any]  # for showing: tokens are masked here, so runs start from spec.yaml
    creator: ProcessId
    parent: str | None = None  # the run that this one is a rerun of


class Started(_Timestamped, frozen=True, kw_only=True, tag="started"):
    runner: ProcessId
    toolchain: dict[str, str]


class Queued(_Timestamped, frozen=True, kw_only=True, tag="queued"):
    reason: str  # empty once the wait is over


class Spawned(_Timestamped, frozen=True, kw_only=True, tag="spawned"):
    child: ProcessId


class Launched(_Timestamped, frozen=True, kw_only=True, tag="launched"):
    """A job has its slot. It is a trial's attempt if it has a `point`, or else a preparation."""

    job: int
    label: str
    device: str
    hardware: str = ""  # the cards' model, where one is known
    point: Any = None


class Returned(_Timestamped, frozen=True, kw_only=True, tag="returned"):
    """A job has ended without making a trial."""

    job: int
    failure: str = ""


class Trial(_Timestamped, frozen=True, kw_only=True, tag="trial"):
    """What became of one point. `point` and `result` are the kind's own data."""

    label: str
    point: Any
    outcome: Outcome
    result: Any = None
    detail: str = ""  # the cause of a failure
    seconds: float = 0.0
    job: int | None = None  # names its log; None if no process ran for it
    device: str = ""
    hardware: str = ""
    attempts: int = 1
    reused: bool = False  # measured by an earlier run

    @property
    def measured(self) -> bool:
        return self.outcome == "measured"


class Advanced(_Timestamped, frozen=True, kw_only=True, tag="progress"):
    label: str
    done: float
    total: float


class Noted(_Timestamped, frozen=True, kw_only=True, tag="note"):
    """A fact of the run, by name. A later one replaces it."""

    name: str
    value: msgspec.Raw  # decoded on demand, which keeps a list of many runs quick


class Warned(_Timestamped, frozen=True, kw_only=True, tag="warning"):
    text: str


class Ended(_Timestamped, frozen=True, kw_only=True, tag="ended"):
    status: RunStatus
    reason: str = ""
    bad_input: bool = False


Record = (
    Created
    | Started
    | Queued
    | Spawned
    | Launched
    | Returned
    | Trial
    | Advanced
    | Noted
    | Warned
    | Ended
)

_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class _Versioned(msgspec.Struct):
    version: int


class JournalWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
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

    @property
    def deleted(self) -> bool:
        """Whether the path no longer leads to the file that is being written."""
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._file))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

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
            version = msgspec.json.decode(first_line, type=_Versioned).version
        except (msgspec.MsgspecError, UnicodeDecodeError):
            raise InputError(f"run {run} has a damaged journal: {self._path}") from None
        if version > JOURNAL_VERSION:
            raise InputError(
                f"run {run} is from a newer mpconsole (format {version}; this one reads up to "
                f"{JOURNAL_VERSION}): upgrade to open it"
            )
