"""Where runs live, and what a run's folder holds."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.home import private_folder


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
    def cancel_request(self) -> Path:
        """A file rather than a signal, so that it reaches a runner on another host."""
        return self.path / "cancel"

    @property
    def unsettled_mark(self) -> Path:
        """There from a run's start until its children are gone and the user's files are right."""
        return private_folder("unsettled") / self.id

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
    def owned(self, *, wait: bool) -> Iterator[bool]:
        """Whether this process may act for the run: as its runner, or to clean up after one."""
        descriptor = os.open(self.path / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            held = False
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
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
            write_atomically(counter, str(number))
            return RunFolder(runs / str(number))


def all_folders() -> list[RunFolder]:
    """Newest first."""
    runs = private_folder("runs")
    folders = (RunFolder(runs / str(number)) for number in sorted(_numbers(runs), reverse=True))
    return [folder for folder in folders if folder.journal.exists()]


def unsettled_folders() -> list[RunFolder]:
    runs = private_folder("runs")
    folders = (RunFolder(runs / mark.name) for mark in private_folder("unsettled").iterdir())
    return [folder for folder in folders if folder.journal.exists()]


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
