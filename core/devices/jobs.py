"""A job, as plain data that can travel to another host, and what a run needs of its executor."""

from __future__ import annotations

import json
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from mpconsole.core.devices.locks import Holder
from mpconsole.core.devices.processes import ProcessId

# Stands for the job's own folder, on the host where it runs, in `argv`, `env` and `request`.
SCRATCH = "{mpconsole-scratch}"
# Likewise for the host's numbers of the job's cards, such as `2,3`.
DEVICE = "{mpconsole-device}"

_LAST_WORDS_SECONDS = 1.0  # for a talk that was cut short to keep what it has learnt


@dataclass(frozen=True)
class Job:
    """A command that runs to its end or, with a `request`, one call to a warm worker.

    A slot keeps its worker for as long as jobs bring the same `argv` and `env`. The run adds its
    working folder and the user's `--env`.
    """

    label: str
    argv: tuple[str, ...]
    request: Any = None
    env: dict[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()  # variables that it must not get, though its slot would set them
    cwd: str = ""
    slots: int = 1
    inputs: dict[str, bytes] = field(default_factory=dict)  # put into the scratch folder first
    attachments: tuple[str, ...] = ()  # absolute paths that the job names, and another host needs
    products: tuple[str, ...] = ()  # folders that it names and writes, which belong on this host
    # Runs in a thread of the run, and closes a socket that leads to the command's standard input.
    talk: Callable[[socket.socket], None] | None = None
    timeout: float | None = None  # seconds; a trial without one gets the run's
    retries: int | None = None  # likewise

    def names(self, text: str) -> bool:
        return _escaped(text) in self._words()

    def rewritten(self, replacements: Mapping[str, str]) -> Job:
        """The job with placeholders, or whole paths and what lies under them, replaced."""
        new = {_escaped(old): _escaped(text) for old, text in replacements.items()}
        pattern = "|".join(
            rf"(?<![\w./-]){re.escape(old)}(?![\w.-])" if old.startswith("/") else re.escape(old)
            for old in sorted(new, key=len, reverse=True)
        )
        words, count = re.subn(pattern, lambda found: new[found[0]], self._words())
        if not count:
            return self
        argv, env, request = json.loads(words)
        return replace(self, argv=tuple(argv), env=env, request=request)

    def _words(self) -> str:
        return json.dumps((self.argv, self.env, self.request))


@dataclass(frozen=True)
class Exit:
    """How a job ended."""

    code: int | None = None  # of the process; None while a worker lives on
    reply: Any = None
    error: str = ""  # a worker's exception, or why the process could not start
    bad_input: bool = False
    lost: bool = False  # its host went away, which says nothing about the job

    @property
    def ok(self) -> bool:
        return not (self.code or self.error or self.lost)


def module_command(module: str) -> tuple[str, ...]:
    """Runs one of our modules, without the working folder on its import path."""
    return (sys.executable, "-P", "-m", module)


@contextmanager
def talking(job: Job) -> Iterator[socket.socket | None]:
    """The command's end of the job's talk, if it has one."""
    if job.talk is None:
        yield None
        return
    ours, theirs = socket.socketpair()
    thread = threading.Thread(target=job.talk, args=(ours,), daemon=True)
    thread.start()
    try:
        yield theirs
    finally:
        theirs.close()
        thread.join(_LAST_WORDS_SECONDS)


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


class Client(Protocol):
    """What an executor needs of its run."""

    holder: Holder

    async def lock(self, names: Mapping[str, str]) -> dict[str, int]:
        """Queue for this host's locks, each with what it guards. They last until the run ends."""

    def waiting(self, reason: str) -> None:
        """Show the run as queued or, with no reason, as running again."""

    def warn(self, text: str) -> None: ...

    def spawned(self, child: ProcessId) -> None:
        """Remember a local child, so that it can be ended if the runner is killed."""


class Lease(Protocol):
    """Slots that no other job uses while it is held."""

    @property
    def name(self) -> str: ...

    @property
    def hardware(self) -> str:
        """The cards' model, or nothing where no card is known."""

    async def stage(self, job: Job) -> Job:
        """Bring the job's files to its host, which is no part of its time."""

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        """Run a job. Its output grows in `log`, and its files end up in `scratch`, both here.

        Cancelling the call ends the job and all that it started.
        """


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many one-slot jobs can run at once."""

    @property
    def widest(self) -> int:
        """The most slots that one job can have."""

    def lease(self, slots: int) -> AbstractAsyncContextManager[Lease]:
        """Wait for this many slots of one host, taken together: `widest` at most."""

    async def close(self) -> None: ...
