"""What a run needs of the place where its jobs go: this host's devices, or a cluster."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.devices.job import Exit, Job
from mpconsole.core.devices.locks import Holder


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
