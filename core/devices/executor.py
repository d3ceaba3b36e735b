"""What a run needs of the place where its jobs go: this host's devices, or a cluster."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.devices.job import Exit, Job


class Client(Protocol):
    """What an executor needs of its run."""

    async def lock(self, name: str) -> int:
        """Queue for a host-wide lock, and hold it until the run ends."""

    def spawned(self, child: ProcessId) -> None:
        """Remember a local child, so that it can be ended if the runner is killed."""


class Lease(Protocol):
    """Slots that no other job uses while it is held."""

    @property
    def name(self) -> str: ...

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        """Run a job. Its output grows in `log`, and its files end up in `scratch`, both here.

        Cancelling the call ends the job and all that it started.
        """


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many one-slot jobs can run at once."""

    def lease(self, slots: int) -> AbstractAsyncContextManager[Lease]:
        """Wait for this many slots of one host, taken together."""

    async def close(self) -> None: ...
