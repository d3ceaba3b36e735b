"""Slots of this host. Each runs one job at a time, and keeps its last worker warm."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from mpconsole.core.devices import processes
from mpconsole.core.devices.jobs import DEVICE, SCRATCH, Exit, Job
from mpconsole.core.devices.processes import Child, ProcessId
from mpconsole.core.devices.workers import HUNG_UP, Channel, unanswered

_LEAVING_SECONDS = 0.2

# Variables for a child. `{ids}` stands for its cards, and `{places}` counts them from 0.
# None removes a variable.
Pins = Mapping[str, Optional[str]]


@dataclass(frozen=True)
class Slot:
    name: str
    id: str  # what `{ids}` stands for in `pins`
    locks: Mapping[str, str]  # each with the device that it guards
    pins: Pins
    hardware: str = ""
    number: str = ""  # as the vendor's tool has it, where `id` is a UUID or an address


def pinned(pins: Pins, ids: str) -> Pins:
    places = ",".join(str(place) for place, card in enumerate(ids.split(",")) if card)
    return {name: value and value.format(ids=ids, places=places) for name, value in pins.items()}


def hardware(models: Iterable[str]) -> str:
    """One name for a job's cards."""
    return " + ".join(sorted(set(models)))


def locks_of(slots: Iterable[Slot]) -> dict[str, str]:
    return {name: device for slot in slots for name, device in slot.locks.items()}


class Supervisors:
    """One for each set of slots that jobs take together. `locks` has the descriptors by name."""

    def __init__(
        self,
        slots: Sequence[Slot],
        locks: Mapping[str, int],
        on_spawn: Callable[[ProcessId], None] = lambda _: None,
    ) -> None:
        self._slots, self._locks, self._on_spawn = slots, locks, on_spawn
        self._made: dict[frozenset[int], Supervisor] = {}

    async def of(self, taken: frozenset[int]) -> Supervisor:
        overlapping = [other for other in self._made if other & taken and other != taken]
        for supervisor in [self._made.pop(other) for other in overlapping]:
            await supervisor.close()
        if taken not in self._made:
            slots = [self._slots[index] for index in sorted(taken)]
            pins = pinned(slots[0].pins, ",".join(slot.id for slot in slots))
            numbers = ",".join(slot.number or slot.id for slot in slots)
            locks = sorted(self._locks[name] for name in locks_of(slots))
            self._made[taken] = Supervisor(numbers, pins, locks, self._on_spawn)
        return self._made[taken]

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._made.values()))


class _NotStarted(Exception):
    pass


@dataclass
class _WarmWorker:
    started_as: object
    child: Child
    channel: Channel


class Supervisor:
    """Its children get the `pins` to the cards with these `numbers`, and the `locks` on them."""

    def __init__(
        self, numbers: str, pins: Pins, locks: Sequence[int], on_spawn: Callable[[ProcessId], None]
    ) -> None:
        self._numbers = numbers
        self._pins = pins
        self._locks = locks
        self._on_spawn = on_spawn
        self._worker: _WarmWorker | None = None

    async def execute(
        self, job: Job, log: Path, scratch: Path, stdin: socket.socket | None
    ) -> Exit:
        """Cancelling this ends the child and all that it started."""
        if job.names(SCRATCH):
            scratch.mkdir(parents=True, exist_ok=True)
        for name, content in job.inputs.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        job = job.rewritten({SCRATCH: str(scratch), DEVICE: self._numbers})
        try:
            if job.request is None:
                return await self._run(job, log, stdin)
            return await self._call(job, log)
        except _NotStarted as error:
            return Exit(error=str(error))

    async def close(self) -> None:
        """End the warm worker, which frees the device's memory."""
        worker, self._worker = self._worker, None
        if worker:
            worker.channel.close()
            try:  # an idle worker leaves by itself, in good order
                leaving = asyncio.ensure_future(worker.child.process.wait())
                await asyncio.wait([leaving], timeout=_LEAVING_SECONDS)
            finally:
                await processes.end(worker.child)

    async def _run(self, job: Job, log: Path, stdin: socket.socket | None) -> Exit:
        await self.close()
        child = await self._spawn(job, log, stdin.fileno() if stdin else asyncio.subprocess.DEVNULL)
        try:
            return Exit(code=await child.process.wait())
        finally:
            await processes.end(child)

    async def _call(self, job: Job, log: Path) -> Exit:
        worker = await self._warm_worker(job, log)
        ended = Exit(error="cancelled")
        try:
            ended = await _answer(worker, job.request, log)
            return ended
        finally:
            if not (ended.ok or ended.bad_input):  # a CUDA error poisons its process for good
                await self.close()

    async def _warm_worker(self, job: Job, log: Path) -> _WarmWorker:
        started_as = (job.argv, job.env, job.cwd)
        worker = self._worker
        if worker and worker.started_as == started_as and worker.child.process.returncode is None:
            return worker
        await self.close()
        channel = Channel()
        with channel.theirs:
            try:
                child = await self._spawn(job, log, channel.theirs.fileno())
            except BaseException:
                channel.close()
                raise
        self._worker = _WarmWorker(started_as, child, channel)
        return self._worker

    async def _spawn(self, job: Job, log: Path, stdin: int) -> Child:
        env = {
            **job.env,
            **self._pins,
            **dict.fromkeys(job.unset),
            "MPCONSOLE_DEVICE": self._numbers,
        }
        try:
            child = await processes.spawn(
                job.argv, cwd=job.cwd, env=env, log=log, locks=self._locks, stdin=stdin
            )
        except OSError as error:
            where = error.filename or job.argv[0]
            raise _NotStarted(f"cannot start {where}: {error.strerror}") from None
        except ValueError as error:  # a null byte in an argument
            raise _NotStarted(f"cannot start {job.argv[0]}: {error}") from None
        self._on_spawn(ProcessId.of(child.process.pid))
        return child


async def _answer(worker: _WarmWorker, request: object, log: Path) -> Exit:
    # A grandchild may keep the socket open, so the worker's death is watched for too.
    reply = asyncio.wrap_future(worker.channel.ask(request, log))
    death = asyncio.ensure_future(worker.child.process.wait())
    try:
        either: list[asyncio.Future[Any]] = [reply, death]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():  # it may have answered just before it ended
            await asyncio.wait([reply], timeout=_LEAVING_SECONDS)
        answer = reply.result() if reply.done() else HUNG_UP
        return unanswered(await death) if answer is HUNG_UP else answer
    finally:
        reply.cancel()
        death.cancel()
