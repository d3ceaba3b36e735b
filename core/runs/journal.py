"""A run's journal: append-only JSON lines, with one writer, any readers and no lock between them.

The records are a stored format. A new field needs a default, and any other change a migration in
`upgrade.py`. A `created` record gives the format of the records that follow it, so an old run gains
a second one when it is resumed.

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
from mpconsole.core.runs.upgrade import FORMAT, OldRun, upgraded_records

_MASK = MASK.encode()
_CREATED = b'{"record":"created",'  # how such a line begins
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
        self._format = _last_format(path)
        settings = stored_settings(path.parent)
        self._all = Secrets.of(settings)
        self._secrets = self._all.sparing_settings(settings)
        for record in JournalReader(path).read_new() if self._secrets.values else ():
            self._spare(record)

    def append(self, record: Record) -> Record:
        """Write a record, and return it as every reader will see it."""
        if self._format < FORMAT:
            self._lines.add(_change_of_format())
            self._format = FORMAT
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


def _last_format(path: Path) -> int:
    """That of a journal's last records. An empty one is about to get today's."""
    with path.open("rb") as file:
        headers = [line for line in file if line.startswith(_CREATED)]
    return _format_in(headers[-1], path) if headers else FORMAT


def _format_in(header: bytes, path: Path) -> int:
    """The format that a `created` line gives, if we can read it."""
    run = path.parent.name
    try:
        version = msgspec.json.decode(header, type=_Versioned).version
    except (msgspec.MsgspecError, UnicodeDecodeError):
        raise InputError(f"run {run} has a damaged journal: {path}") from None
    if version > FORMAT:
        raise InputError(
            f"run {run} is from a newer mpconsole (format {version}; this one reads up to "
            f"{FORMAT}): upgrade to open it"
        )
    return version


def _change_of_format() -> bytes:
    """Earlier releases check only the first line's version, but they refuse an unknown kind."""
    spec = {"kind": f"format {FORMAT}"}
    return msgspec.json.encode(Created(version=FORMAT, spec=spec, creator=ProcessId.own())) + b"\n"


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
        self._old_run: OldRun | None = None  # while the records are in an old format

    def read_new(self) -> Iterator[Record]:
        """The records since the last call. A line without its end is left for the next."""
        if self._path.stat().st_size == self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                first = self._offset == 0
                changes_format = not first and line.startswith(_CREATED)
                if first or changes_format:
                    self._take_format(line)
                self._offset += len(line)
                self._lines += 1
                if not changes_format:
                    yield from self._records(line)

    def _take_format(self, header: bytes) -> None:
        if _format_in(header, self._path) == FORMAT:
            self._old_run = None
        elif self._old_run is None:
            self._old_run = OldRun(self._path.parent)

    def _records(self, line: bytes) -> list[Record]:
        if _MASK in line:
            line = self._whole(line)
        try:
            if self._old_run is None:
                return [_DECODER.decode(line)]
            upgraded = upgraded_records(msgspec.json.decode(line), self._old_run)
            return [_DECODER.decode(msgspec.json.encode(record)) for record in upgraded]
        # A migration takes the shape of its record on trust, so damage shows as a failed look-up.
        except (msgspec.MsgspecError, UnicodeDecodeError, LookupError, TypeError):
            return [Warned(text=f"line {self._lines} of the journal is damaged: skipped")]

    def _whole(self, line: bytes) -> bytes:
        with suppress(FileNotFoundError), self._path.with_name(_UNMASKED).open("rb") as file:
            file.seek(self._unmasked_offset)
            for entry in file:
                if entry.endswith(b"\n"):
                    self._unmasked_offset += len(entry)
                    key, _, self._unmasked[key] = entry.partition(b" ")
        return self._unmasked.pop(_key(line), line)
