"""Slots on a Ray cluster, which follow its nodes as they come and go."""

import asyncio
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import ray
import ray.cloudpickle
from ray.exceptions import RayError, RayTaskError

from mpconsole.core.devices.jobs import Client, Exit, Job
from mpconsole.core.devices.remote import ray_actor, transfer
from mpconsole.core.devices.remote.node import NodeSetup, Poll
from mpconsole.core.devices.remote.ray_options import Demand, choose_resource, ray_address
from mpconsole.core.errors import InputError, RunError

_STOP_SECONDS = 20.0

_CONNECT_SECONDS = 60.0
_RECOUNT_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0  # an actor takes a while to start even where there is room
_MAX_FAILED_STARTS = 20


class RayLease:
    """An actor that holds `slots` slots of one node, from when Ray finds room until `release`."""

    def __init__(self, actor: Any, slots: int) -> None:
        self.slots = slots
        self.name = self.hardware = self.node = ""
        self.reason = ""  # why it is not ready, if the node knows
        self.lost = False
        self._actor = actor
        self._started = False

    async def open(self, code: Any, resource: str, setup: bytes) -> None:
        """Return once the slot can work, or is lost."""
        try:
            self.node = await self._actor.open.remote(code, resource, setup)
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

    async def release(self) -> None:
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
        def fingerprinted() -> dict[str, str]:
            files = (file for path in paths for file in transfer.files_under(Path(path)))
            return {str(file): transfer.fingerprint(file) for file in files}

        fingerprints = await asyncio.to_thread(fingerprinted)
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


async def connect(typed: str, demand: Demand, client: Client) -> "RayExecutor":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    address = ray_address(typed)

    def join() -> None:  # not in the main thread, where Ray would take SIGTERM over
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)

    try:
        await asyncio.wait_for(asyncio.to_thread(join), _CONNECT_SECONDS)
    except Exception as error:  # Ray has many types for this
        cause = " ".join(str(error).split())[:500] or f"no answer in {_CONNECT_SECONDS:.0f} s"
        raise InputError(f"cannot join the Ray cluster at {address}: {cause}") from None
    return RayExecutor(demand, client)


class RayExecutor:
    """Takes slots from the cluster as jobs need them, and keeps them until the run ends."""

    def __init__(self, demand: Demand, client: Client) -> None:
        self._client = client
        self._most = demand.most or sys.maxsize
        nodes = _living_nodes()
        self._resource = choose_resource(demand, nodes)
        self._room: list[int] = []  # each node's slots
        self._widest = 0
        self._count(nodes)
        ray.cloudpickle.register_pickle_by_value(ray_actor)
        self._actor_class = ray.remote(ray_actor.Actor)
        self._code = ray.put(transfer.packed_code())
        self._opening: dict[RayLease, asyncio.Future[None]] = {}
        self._idle: list[RayLease] = []
        self._busy: set[RayLease] = set()
        self._wanted = Counter[int]()  # waiting jobs, by their number of slots
        self._failed_starts = 0
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()  # first come, first served: a wide job is never starved
        self._recounting = asyncio.ensure_future(self._recount())

    @property
    def width(self) -> int:
        return max(1, min(sum(self._room), self._most))

    @property
    def widest(self) -> int:
        return min(self._widest, self._most)

    @asynccontextmanager
    async def lease(self, slots: int) -> AsyncIterator[RayLease]:
        self._wanted[slots] += 1
        self._changed.set()
        try:
            async with self._turn:
                lease = await self._free_lease(slots)
        finally:
            self._wanted[slots] -= 1
        self._busy.add(lease)
        try:
            yield lease
        finally:
            self._busy.remove(lease)
            self._idle.append(lease)
            self._changed.set()

    async def close(self) -> None:
        self._recounting.cancel()
        await self._release([*self._opening, *self._idle])

    async def _free_lease(self, slots: int) -> RayLease:
        asked = time.monotonic()
        while True:
            self._changed.clear()
            self._collect_opened()
            # A lost lease's idle neighbours are as good as lost, and would each cost a job a try.
            # More may come back lost while these are released.
            while lost := {lease.node for lease in self._idle if lease.lost}:
                await self._release([lease for lease in self._idle if lease.node in lost])
            if lease := next((lease for lease in self._idle if lease.slots == slots), None):
                self._idle.remove(lease)
                self._client.waiting("")
                return lease
            await self._release([s for s in (*self._opening, *self._idle) if s.slots != slots])
            self._start_actors(slots)
            if not self._busy and time.monotonic() - asked > _PATIENCE_SECONDS:
                told = next((lease.reason for lease in self._opening if lease.reason), "")
                amount = f"{slots * self._resource.units} {self._resource.resource}"
                self._client.waiting(told or f"waiting for {amount} on the Ray cluster")
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECOUNT_SECONDS):
                    await self._changed.wait()

    def _start_actors(self, slots: int) -> None:
        """One actor takes all of a job's slots, so they come together or not at all."""
        fitting = sum(room // slots for room in self._room)
        alike = sum(lease.slots == slots for lease in self._busy)
        allowed = (self._most - sum(lease.slots for lease in self._busy)) // slots
        resource, amount = self._resource.resource, slots * self._resource.units
        option = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(resource)
        needs = {"num_cpus": 0} | (
            {option: amount} if option else {"resources": {resource: amount}}
        )
        setup = NodeSetup(
            self._client.holder, self._resource, slots, sys.executable, transfer.code_folders()
        )
        while len(self._opening) < min(self._wanted[slots], max(1, fitting) - alike, allowed):
            lease = RayLease(self._actor_class.options(**needs).remote(), slots)
            opening = lease.open(self._code, resource, msgspec.msgpack.encode(setup))
            self._opening[lease] = asyncio.ensure_future(opening)
            self._opening[lease].add_done_callback(lambda _: self._changed.set())

    def _collect_opened(self) -> None:
        for lease in [lease for lease, opening in self._opening.items() if opening.done()]:
            self._idle.append(lease)
            self._opening.pop(lease).result()
            self._failed_starts = self._failed_starts + 1 if lease.lost else 0
            if self._failed_starts > _MAX_FAILED_STARTS + self.width:
                raise RunError("Ray's workers keep dying as they start: see its logs on the nodes")

    async def _release(self, leases: list[RayLease]) -> None:
        for lease in leases:
            if lease in self._opening:
                self._opening.pop(lease).cancel()
            else:
                self._idle.remove(lease)
        await asyncio.gather(*(lease.release() for lease in leases))

    async def _recount(self) -> None:
        while True:
            await asyncio.sleep(_RECOUNT_SECONDS)
            with suppress(ray.exceptions.RayError):
                self._count(await asyncio.to_thread(_living_nodes))

    def _count(self, nodes: list[dict[str, float]]) -> None:
        resource = self._resource
        self._room = [int(node.get(resource.resource, 0)) // resource.units for node in nodes]
        self._widest = max([self._widest, *self._room])  # a lost node may come back


def _living_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
