"""The executor for this host's devices, and the choice between it and a remote one."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.devices.jobs import Client, Executor, Exit, Job, talking
from mpconsole.core.devices.remote.hosts import routes
from mpconsole.core.devices.remote.ray_options import check_cluster, read_demand
from mpconsole.core.devices.slots import device_words, slots_for
from mpconsole.core.devices.supervisor import Slot, Supervisor, Supervisors, hardware, locks_of
from mpconsole.core.errors import InputError


@dataclass(frozen=True)
class LocalLease:
    name: str
    hardware: str
    supervisor: Supervisor

    async def stage(self, job: Job) -> Job:
        return job

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        with talking(job) as stdin:
            return await self.supervisor.execute(job, log, scratch, stdin)


class LocalExecutor:
    """Locks its devices when the first job needs one, and keeps them until the run ends."""

    def __init__(self, slots: Sequence[Slot], client: Client) -> None:
        self._slots = slots
        self._client = client
        self._free = set(range(len(slots)))
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()  # first come, first served: a wide job is never starved
        self._supervisors: Supervisors | None = None

    @property
    def width(self) -> int:
        return len(self._slots)

    @property
    def widest(self) -> int:
        return self.width

    @asynccontextmanager
    async def lease(self, slots: int) -> AsyncIterator[LocalLease]:
        async with self._turn:
            if self._supervisors is None:
                locks = await self._client.lock(locks_of(self._slots))
                self._supervisors = Supervisors(self._slots, locks, self._client.spawned)
            while len(self._free) < slots:
                self._freed.clear()
                await self._freed.wait()
            taken = frozenset(sorted(self._free)[:slots])
            self._free -= taken
        try:
            chosen = [self._slots[index] for index in sorted(taken)]
            name, models = ",".join(slot.name for slot in chosen), (s.hardware for s in chosen)
            yield LocalLease(name, hardware(models), await self._supervisors.of(taken))
        finally:
            self._free |= taken
            self._freed.set()

    async def close(self) -> None:
        if self._supervisors:
            await self._supervisors.close()


@dataclass(frozen=True)
class Placement:
    """Where a run's jobs go, as its options have it."""

    devices: str | None
    ray: str | None
    hosts: str | None
    launcher: str | None
    python: str | None
    workdir: str
    env: Mapping[str, str]

    @property
    def by_link(self) -> bool:
        return self.hosts is not None or self.launcher is not None

    def check(self) -> None:
        """Refuse what `open` would, as far as that is known without reaching another host."""
        if self.by_link:
            if self.ray is not None:
                raise InputError("--ray has hosts of its own: leave out --hosts and --launcher")
            device_words(self.devices or "all")
            for route in routes(self.hosts, self.launcher):
                route.check(self.workdir)
        elif self.ray is not None:
            read_demand(self.devices)
            check_cluster(self.ray)
        elif self.devices is not None:
            slots_for(self.devices, {**os.environ, **self.env})

    async def open(self, client: Client) -> Executor:
        if self.by_link:
            from mpconsole.core.devices.remote.hosts_executor import HostsExecutor

            found = routes(self.hosts, self.launcher, self.devices, self.python)
            return await HostsExecutor(found, self.workdir, self.env, client).opened()
        if self.ray is not None:
            # Ray is an extra, and slow to load.
            from mpconsole.core.devices.remote.ray_executor import connect

            return await connect(self.ray, read_demand(self.devices), client)
        local = await asyncio.to_thread(slots_for, self.devices, {**os.environ, **self.env})
        for warning in local.warnings:
            client.warn(warning)
        return LocalExecutor(local.slots, client)
