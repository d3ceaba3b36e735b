"""Where runs live, and what a run's folder holds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.devices.locks import try_flock
from mpconsole.core.errors import InputError
from mpconsole.core.files.home import home, private_folder
from mpconsole.core.files.writing import write_atomically

_UNSETTLED = "unsettled"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def spec(self) -> Path:
        return self.path / "spec.yaml"

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def runner_log(self) -> Path:
        return self.path / "runner.log"

    @property
    def replaced(self) -> Path:
        """Copies of the user's files that this run wrote over."""
        return self.path / "replaced"

    @property
    def replacements(self) -> Path:
        """Which file each of those copies is of."""
        return self.path / "replaced.jsonl"

    @property
    def inputs(self) -> Path:
        """The list of the files that this run reads."""
        return self.path / "inputs.json"

    @property
    def outputs(self) -> Path:
        """Copies of the files that this run names as its result."""
        return self.path / "outputs"

    @property
    def yardsticks(self) -> Path:
        """Holds a copy of the run that `--against` named, in a folder with that run's id."""
        return self.path / "against"

    @property
    def reserve(self) -> Path:
        """Room that is held while a run goes, so that it can end in order on a full disk."""
        return self.path / "reserve"

    @property
    def mark(self) -> str:
        """What this run's processes carry in their environment, however the home is reached."""
        return str(self.path.resolve())

    @property
    def cancel_request(self) -> Path:
        """A file rather than a signal, so that it reaches a runner on another host."""
        return self.path / "cancel"

    @property
    def unsettled_mark(self) -> Path:
        """There from a run's start until its children are gone and the user's files are right."""
        return self.path.parent.with_name(_UNSETTLED) / self.id

    @property
    def ledger(self) -> Path:
        """The user's files that are out on loan. Outside the folder, which may be deleted."""
        return self.path.parent.with_name("borrowed") / f"{self.id}.json"

    @property
    def gone(self) -> bool:
        return not (self.journal.exists() or self.spec.exists())

    def log(self, job: int) -> Path:
        return self.path / "logs" / f"{job:04d}.log"

    def scratch(self, job: int) -> Path:
        return self.path / "scratch" / str(job)

    @property
    def name(self) -> str:
        """What the user calls this run, if anything."""
        try:
            return (self.path / "name").read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError):
            return ""

    def rename(self, name: str) -> None:
        write_atomically(self.path / "name", " ".join(name.split()))

    @contextmanager
    def owned(self, *, patience: float = 0.0) -> Iterator[bool]:
        """Whether this process may act for the run: as its runner, or to clean up after one."""
        descriptor = os.open(self.path / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + patience
            while not (held := try_flock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield held
        finally:
            os.close(descriptor)


def new_folder() -> RunFolder:
    """The next id. That of a deleted run is never used again."""
    runs = private_folder("runs")
    counter = runs / "last-id"
    number = max(_numbers(runs), default=0)
    with suppress(OSError, ValueError):
        number = max(number, int(counter.read_text()))
    while True:
        number += 1
        with suppress(FileExistsError):
            (runs / str(number)).mkdir(mode=0o700)
            with suppress(OSError):  # on a full disk, the next write says so
                write_atomically(counter, str(number))
            return RunFolder(runs / str(number))


def all_folders() -> list[RunFolder]:
    """Newest first."""
    runs = private_folder("runs")
    folders = (RunFolder(runs / str(number)) for number in sorted(_numbers(runs), reverse=True))
    return [folder for folder in folders if folder.journal.exists()]


def unsettled_folders() -> list[RunFolder]:
    """Deleted ones too."""
    marks = (home() / _UNSETTLED).glob("[0-9]*")  # every command looks, so this makes no folder
    return [RunFolder(home() / "runs" / mark.name) for mark in marks]


def find_folder(reference: str) -> RunFolder:
    """A run by its id, its name, or `last`."""
    by_id = RunFolder(private_folder("runs") / reference)
    if reference.isdecimal() and by_id.journal.exists():
        return by_id
    for folder in all_folders():
        if reference == "last" or (reference and folder.name == reference):
            return folder
    raise InputError(f"no run {reference!r}: `mpconsole runs` lists them")


def _numbers(runs: Path) -> list[int]:
    return [int(entry.name) for entry in runs.iterdir() if entry.name.isdecimal()]
