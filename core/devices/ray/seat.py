"""The runner's side of one slot on a cluster: a lease whose jobs run on a node."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError

from mpconsole.core.devices.job import Exit, Job
from mpconsole.core.devices.ray import transfer
from mpconsole.core.devices.ray.node import Poll
from mpconsole.core.errors import RunError

_STOP_SECONDS = 20.0


class Seat:
    """An actor that holds `slots` slots of one node, from when Ray finds room until `dismiss`."""

    def __init__(self, actor: Any, slots: int) -> None:
        self.slots = slots
        self.name = self.hardware = self.node = ""
        self.reason = ""  # why it is not ready, if the node knows
        self.lost = False
        self._actor = actor
        self._started = False

    async def open(self, code: Any, resource: str, order: bytes) -> None:
        """Return once the slot can work, or is lost."""
        try:
            self.node = await self._actor.open.remote(code, resource, order)
            while (reason := await self._call("waiting")) is not None:
                self.reason = reason
            self.name, self.hardware = await self._call("describe")
        except RayTaskError as error:
            cause = error.cause
            lacks = isinstance(cause, ModuleNotFoundError)
            hint = ": install mpconsole's dependencies on every node" if lacks else ""
            raise RunError(f"a Ray node cannot run jobs ({cause}){hint}") from None
        except RayError:
            self.lost = True

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        self._started = False
        stop = asyncio.Event()
        relay = asyncio.ensure_future(self._relay(job, log, scratch, stop))
        try:
            return await asyncio.shield(relay)
        except asyncio.CancelledError:
            stop.set()
            # What the job printed or wrote before it was stopped may hold its result.
            await asyncio.wait([relay], timeout=_STOP_SECONDS if self._started else 0)
            raise
        finally:
            if relay.cancel():
                self.lost = True  # nobody knows what it is doing, so it gets no other job

    async def dismiss(self) -> None:
        """Give the slots back to the cluster."""
        try:
            if self.node and not self.lost:
                with suppress(RayError, TimeoutError):
                    await asyncio.wait_for(self._call("close"), _STOP_SECONDS)
        finally:
            ray.kill(self._actor)

    async def _relay(self, job: Job, log: Path, scratch: Path, stop: asyncio.Event) -> Exit:
        try:
            if self.lost:
                raise RayError
            for siblings in _by_folder(job.attachments):
                await self._attach(siblings)
            self._started = True
            await self._call("start", msgspec.msgpack.encode(job))
            ended, files = await self._follow(log, stop)
            for name, size in files.items():
                for offset in range(0, size or 1, transfer.CHUNK_BYTES):
                    chunk = await self._call("send", name, offset)
                    transfer.write_chunk(scratch / name, offset, chunk)
        except RayTaskError as error:
            self.lost = True
            return Exit(error=f"on {self.name}: {error.cause}")
        except RayError:
            self.lost = True
            return Exit(error=f"{self.name} was lost", lost=True)
        return ended

    async def _follow(self, log: Path, stop: asyncio.Event) -> tuple[Exit, dict[str, int]]:
        offset = 0
        with log.open("ab") as output:
            while True:
                if stop.is_set():
                    stop.clear()
                    await self._call("stop")
                poll = msgspec.msgpack.decode(await self._call("poll", offset), type=Poll)
                offset += output.write(poll.output)
                output.flush()
                if poll.exit is not None:
                    return poll.exit, poll.files

    async def _attach(self, paths: list[str]) -> None:
        def survey() -> dict[str, str]:
            files = (file for path in paths for file in transfer.files_under(Path(path)))
            return {str(file): transfer.fingerprint(file) for file in files}

        fingerprints = await asyncio.to_thread(survey)
        for name in await self._call("lacking", paths, fingerprints):
            status = Path(name).stat()
            for offset in range(0, status.st_size or 1, transfer.CHUNK_BYTES):
                await self._call("receive", name, offset, transfer.read_chunk(Path(name), offset))
            await self._call("received", name, fingerprints[name], status.st_mode & 0o777)

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._actor.call.remote(method, *arguments)


def _by_folder(attachments: Iterable[str]) -> Iterable[list[str]]:
    """A folder's attachments stay or travel together, so a module still finds its neighbours."""
    folders: dict[Path, list[str]] = {}
    for path in attachments:
        if Path(path).exists():  # or else it is the node's own
            folders.setdefault(Path(path).parent, []).append(path)
    return folders.values()
