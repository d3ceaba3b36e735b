"""A run's journal: append-only JSON lines, with one writer, any readers and no lock between them.

The records are a stored format: add fields with defaults, and remove none.

The journal can be shared: every secret in it is masked. Where that hides part of what the run acts
on, such as a path, readers take the record from a private file beside it.
"""

import errno
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.errors import InputError
from mpconsole.core.runs.secrets import MASK, Secrets, stored_settings

JOURNAL_VERSION = 1

_MASK = MASK.encode()
_UNMASKED = "unmasked.log"
_PROSE = ("label", "detail", "failure", "text", "reason")
_DATA = ("point", "result", "value")

RunStatus = Literal["queued", "running", "done", "unmet", "failed", "cancelled", "interrupted"]
# Only the first says anything about accuracy or speed.
Outcome = Literal["measured", "crashed", "timed_out", "no_result"]


class _Timestamped(msgspec.Struct, frozen=True, kw_only=True, tag_field="record"):
    at: float = msgspec.field(default_factory=time.time)


class Created(_Timestamped, frozen=True, kw_only=True, tag="created"):
    version: int
    spec: dict[str, Any]  # its commands' secrets are masked, so runs start from spec.yaml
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


class _Lines:
    """A private file that only gains whole lines."""

    def __init__(self, path: Path) -> None:
        self.file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._size = path.read_bytes().rfind(b"\n") + 1
        os.ftruncate(self.file, self._size)  # drops a torn last line

    def add(self, line: bytes) -> None:
        try:
            written = 0
            while written < len(line):
                written += os.write(self.file, line[written:])
        except OSError:
            os.ftruncate(self.file, self._size)
            raise
        self._size += len(line)


class JournalWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = _Lines(path)
        self._unmasked: _Lines | None = None
        settings = stored_settings(path.parent)
        self._all = Secrets.of(settings)
        self._secrets = self._all.sparing_settings(settings)
        for record in JournalReader(path).read_new() if self._secrets.values else ():
            self._spare(record)

    def append(self, record: Record) -> Record:
        """Write a record, and return it as every reader will see it."""
        self._spare(record)
        fields = msgspec.json.decode(msgspec.json.encode(record))
        kept = _encoded(_for_readers(fields, self._secrets))
        line = _encoded(_for_sharing(fields, self._all))
        if line != kept:  # first, so that no reader finds the line without it
            self._unmasked = self._unmasked or _Lines(self._path.with_name(_UNMASKED))
            self._unmasked.add(_key(line) + b" " + kept)
            os.fsync(self._unmasked.file)
        self._lines.add(line)
        return _DECODER.decode(kept)

    def shown(self, text: str) -> str:
        """A label, a warning or a reason as readers will get it."""
        return self._secrets.mask(text)

    @property
    def deleted(self) -> bool:
        """Whether the path no longer leads to the file that is being written."""
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._lines.file))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def sync(self) -> None:
        os.fsync(self._lines.file)

    def close(self) -> None:
        for lines in filter(None, (self._lines, self._unmasked)):
            os.close(lines.file)

    def _spare(self, record: Record) -> None:
        if isinstance(record, Noted) and self._secrets.values:
            self._secrets = self._secrets.sparing(msgspec.json.decode(record.value))


def _for_sharing(fields: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    masked = secrets.mask_data({name: fields[name] for name in _PROSE if name in fields})
    masked |= {name: secrets.mask_data(fields[name], keys=True) for name in _DATA if name in fields}
    if "spec" in fields:
        masked["spec"] = secrets.mask_named(fields["spec"]) | {"kind": fields["spec"]["kind"]}
    return {**fields, **masked}


def _for_readers(fields: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    """Facts stay whole, and a short secret may be an ordinary word of a kind's own data."""
    masked = secrets.mask_data({name: fields[name] for name in _PROSE if name in fields})
    for name in fields.keys() & {"point", "result"}:
        masked[name] = secrets.distinctive.mask_data(fields[name])
    if "spec" in fields:
        masked["spec"] = secrets.mask_carriers(fields["spec"])
    return {**fields, **masked}


def _encoded(fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


def _key(line: bytes) -> bytes:
    return hashlib.sha256(line).hexdigest()[:16].encode()


class JournalReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._lines = 0
        self._unmasked: dict[bytes, bytes] = {}
        self._unmasked_offset = 0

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
                    record = _DECODER.decode(self._whole(line) if _MASK in line else line)
                except (msgspec.MsgspecError, UnicodeDecodeError):
                    record = Warned(text=f"line {self._lines} of the journal is damaged: skipped")
                yield record

    def _whole(self, line: bytes) -> bytes:
        with suppress(FileNotFoundError), self._path.with_name(_UNMASKED).open("rb") as file:
            file.seek(self._unmasked_offset)
            for entry in file:
                if entry.endswith(b"\n"):
                    self._unmasked_offset += len(entry)
                    key, _, self._unmasked[key] = entry.partition(b" ")
        return self._unmasked.pop(_key(line), line)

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
