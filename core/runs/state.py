"""A run as its journal tells it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.journal import (
    Advanced,
    Created,
    Ended,
    JournalReader,
    Launched,
    Noted,
    Queued,
    Record,
    Returned,
    RunStatus,
    Spawned,
    Started,
    Trial,
    Warned,
)
from mpconsole.core.runs.progress import Progress, Schedule, Stage, whole_progress
from mpconsole.core.runs.secrets import BY_FORM, Secrets, stored_settings

T = TypeVar("T")

OUTLOOK, SCHEDULE = "outlook", "schedule"  # facts


@dataclass
class RunState:
    """A fold over the journal. `refresh` reads only what is new."""

    folder: RunFolder
    values: dict[str, Any] = field(default_factory=dict)  # the spec's; see `spec`
    parent: str | None = None
    created: float = 0.0
    updated: float = 0.0
    owner: ProcessId | None = None  # the runner or, until that starts, whoever made the run
    toolchain: dict[str, str] = field(default_factory=dict)
    status: RunStatus = "queued"
    reason: str = ""  # why it waits, or why it ended as it did
    bad_input: bool = False
    trials: list[Trial] = field(default_factory=list)
    jobs: dict[int, Launched] = field(default_factory=dict)  # every job, by number
    running: dict[int, Launched] = field(default_factory=dict)
    abandoned: list[Launched] = field(default_factory=list)  # in flight when a runner stopped
    failures: dict[int, str] = field(default_factory=dict)  # of jobs, retried ones too
    children: list[ProcessId] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)  # in the order in which they last moved
    warnings: list[str] = field(default_factory=list)
    revision: int = 0  # grows with each change
    _facts: dict[str, msgspec.Raw] = field(default_factory=dict)
    _derived: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    _earlier_seconds: float = 0.0
    _started: float = 0.0

    def __post_init__(self) -> None:
        self._journal = JournalReader(self.folder.journal)

    @classmethod
    def load(cls, folder: RunFolder) -> "RunState":
        state = cls(folder)
        state.refresh()
        if not state.values:
            raise InputError(f"run {folder.id} has a damaged journal: {folder.journal}")
        return state

    @property
    def id(self) -> str:
        return self.folder.id

    @property
    def kind(self) -> str:
        return str(self.values["kind"])

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def seconds(self) -> float:
        """Time spent under a runner, over all resumes."""
        end = time.time() if self.active else self.updated
        return self._earlier_seconds + (end - self._started if self._started else 0.0)

    @property
    def latest_log(self) -> Path | None:
        """The log to follow: the oldest job still running, or else the last one."""
        job = next(iter(self.running), None) or next(reversed(self.jobs), None)
        return None if job is None else self.folder.log(job)

    @property
    def failure_log(self) -> Path | None:
        """The log that explains a failed run."""
        return self.folder.log(max(self.failures)) if self.failures else None

    @cached_property
    def secrets(self) -> Secrets:
        """What to mask in this run's logs when they are shown."""
        settings = stored_settings(self.folder.path)
        return Secrets.of(settings).sparing_settings(settings)

    @property
    def outlook(self) -> str:
        """A line on what the run is expected to take, if its kind has told."""
        return self.fact(OUTLOOK, str) or ""

    @property
    def schedule(self) -> Schedule:
        return self.fact(SCHEDULE, dict[str, float]) or {}

    @property
    def progress(self) -> Progress | None:
        """While it runs."""
        if self.status != "running":
            return None
        return whole_progress(self.schedule, self.stages, self.seconds)

    def spec(self, kind: type[T]) -> T:
        """Whole, but for the secrets in its commands and variables."""
        return convert(self.values, kind, "its spec")

    def fact(self, name: str, kind: type[T]) -> T | None:
        """What the run last noted under this name."""
        raw = self._facts.get(name)
        return None if raw is None else msgspec.json.decode(raw, type=kind)

    def derived(self, make: "Callable[[RunState], T]") -> T:
        """`make(self)`, made once: for a costly view of the run that keeps itself up to date."""
        if make not in self._derived:
            self._derived[make] = make(self)
        view: T = self._derived[make]
        return view

    def refresh(self) -> bool:
        """Catch up with the journal, and notice a dead runner. True if anything changed."""
        before = self.revision
        self._read()
        owner = self.owner
        if self.active and owner and not owner.alive():
            self._read()  # it may have ended well just now
            if self.active and self.owner == owner:
                self.apply(Ended(status="interrupted", at=self.updated))
        return self.revision != before

    def apply(self, record: Record) -> None:
        match record:
            case Created():
                self.values, self.parent = BY_FORM.mask_carriers(record.spec), record.parent
                self.created, self.owner = record.at, record.creator
            case Started():
                self._restart(record)
            case Queued():
                self.status, self.reason = "queued" if record.reason else "running", record.reason
            case Spawned():
                self.children.append(record.child)
            case Launched():
                self.jobs[record.job] = self.running[record.job] = record
            case Returned():
                self._close_job(record.job, record.failure)
            case Trial():
                self.trials.append(record)
                if record.job is not None:
                    self._close_job(record.job, "" if record.measured else record.detail)
            case Advanced():
                self._advance(record)
            case Noted():
                self._facts[record.name] = record.value
            case Warned():
                if record.text not in self.warnings:
                    self.warnings.append(record.text)
                self.revision += 1
                return  # the warning of a damaged line has no true time
            case Ended():
                self.status, self.reason = record.status, record.reason
                self.bad_input = record.bad_input
                self._abandon_jobs()
        self.updated = record.at
        self.revision += 1

    def _read(self) -> None:
        for record in self._journal.read_new():
            self.apply(record)

    def _restart(self, record: Started) -> None:
        if self.status == "failed":  # to resume a failed run is to try its failures again
            self.trials = [trial for trial in self.trials if trial.measured]
        if self._started:
            self._earlier_seconds += self.updated - self._started
        self._started, self.owner, self.toolchain = record.at, record.runner, record.toolchain
        self.status, self.reason, self.bad_input = "running", "", False
        self.children, self.failures, self.stages = [], {}, {}
        self._facts.pop(SCHEDULE, None)
        self._abandon_jobs()

    def _abandon_jobs(self) -> None:
        self.abandoned += self.running.values()
        self.running = {}

    def _close_job(self, job: int, failure: str) -> None:
        if self.running.pop(job, None) is None:
            self.abandoned = [launch for launch in self.abandoned if launch.job != job]
        if failure:
            self.failures[job] = failure

    def _advance(self, record: Advanced) -> None:
        stage = self.stages.pop(record.label, None)
        if stage is None or record.done < stage.done or not record.done:
            stage = Stage(
                record.label, record.done, record.total, record.at, record.done, record.at
            )
        elif record.done > stage.done:
            stage.done, stage.updated = record.done, record.at
        stage.total = record.total
        self.stages[record.label] = stage
