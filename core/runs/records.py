"""The lines of a journal. This is a stored format: add fields with defaults, and remove none."""

import time
from typing import Any, Literal

import msgspec

from mpconsole.core.devices.identity import ProcessId

JOURNAL_VERSION = 1

Status = Literal["queued", "running", "done", "unmet", "failed", "cancelled", "interrupted"]
# Only the first says anything about accuracy or speed.
Outcome = Literal["measured", "crashed", "timed_out", "no_result"]


class _Record(msgspec.Struct, frozen=True, kw_only=True, tag_field="record"):
    at: float = msgspec.field(default_factory=time.time)


class Created(_Record, frozen=True, kw_only=True, tag="created"):
    version: int
    spec: dict[str, Any]  # for showing: tokens are masked here, so runs start from spec.yaml
    creator: ProcessId
    parent: str | None = None  # the run that this one is a rerun of


class Started(_Record, frozen=True, kw_only=True, tag="started"):
    runner: ProcessId
    toolchain: dict[str, str]


class Queued(_Record, frozen=True, kw_only=True, tag="queued"):
    reason: str  # empty once the wait is over


class Spawned(_Record, frozen=True, kw_only=True, tag="spawned"):
    child: ProcessId


class Launched(_Record, frozen=True, kw_only=True, tag="launched"):
    """A job has its slot. It is a trial's attempt if it has a `point`, or else a preparation."""

    job: int
    label: str
    device: str
    hardware: str = ""  # the cards' model, where one is known
    point: Any = None


class Returned(_Record, frozen=True, kw_only=True, tag="returned"):
    """A job has ended without making a trial."""

    job: int
    failure: str = ""


class Trial(_Record, frozen=True, kw_only=True, tag="trial"):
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


class Advanced(_Record, frozen=True, kw_only=True, tag="progress"):
    label: str
    done: float
    total: float


class Noted(_Record, frozen=True, kw_only=True, tag="note"):
    """A fact of the run, by name. A later one replaces it."""

    name: str
    value: msgspec.Raw  # decoded on demand, which keeps a list of many runs quick


class Warned(_Record, frozen=True, kw_only=True, tag="warning"):
    text: str


class Ended(_Record, frozen=True, kw_only=True, tag="ended"):
    status: Status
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
