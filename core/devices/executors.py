"""The executor for this host's devices, and the choice between it and a remote one."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.devices.cards import hardware
from mpconsole.core.devices.jobs import Client, Executor, Exit, Job
from mpconsole.core.devices.remote.ray_options import check_cluster, read_demand
from mpconsole.core.devices.slots import Slot, slots_for
from mpconsole.core.devices.supervisor import Supervisor


@dataclass(frozen=True)
class LocalLease:
    name: str
    hardware: str
    supervisor: Supervisor

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        return await self.supervisor.execute(job, log, scratch)


class LocalExecutor:
    """Locks its devices when the first job needs one, and keeps them until the run ends."""

    def __init__(self, slots: Sequence[Slot], client: Client) -> None:
        self._slots = slots
        self._client = client
        self._locks: dict[str, int] = {}
        self._free = set(range(len(slots)))
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()  # first come, first served: a wide job is never starved
        self._supervisors: dict[frozenset[int], Supervisor] = {}

    @property
    def width(self) -> int:
        return len(self._slots)

    @property
    def widest(self) -> int:
        return self.width

    @asynccontextmanager
    async def lease(self, slots: int) -> AsyncIterator[LocalLease]:
        async with self._turn:
            if not self._locks:
                names = {name: what for slot in self._slots for name, what in slot.locks.items()}
                self._locks = await self._client.lock(names)
            while len(self._free) < slots:
                self._freed.clear()
                await self._freed.wait()
            taken = frozenset(sorted(self._free)[:slots])
            self._free -= taken
        try:
            chosen = [self._slots[index] for index in sorted(taken)]
            name, models = ",".join(slot.name for slot in chosen), (s.hardware for s in chosen)
            yield LocalLease(name, hardware(models), await self._supervisor(taken))
        finally:
            self._free |= taken
            self._freed.set()

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors.values()))

    async def _supervisor(self, taken: frozenset[int]) -> Supervisor:
        overlapping = [other for other in self._supervisors if other & taken and other != taken]
        for supervisor in [self._supervisors.pop(other) for other in overlapping]:
            await supervisor.close()
        if taken not in self._supervisors:
            slots = [self._slots[index] for index in sorted(taken)]
            ids = ",".join(slot.id for slot in slots)
            locks = sorted({self._locks[name] for slot in slots for name in slot.locks})
            self._supervisors[taken] = Supervisor(ids, slots[0].pins, locks, self._client.spawned)
        return self._supervisors[taken]


def check_placement(devices: str | None, ray: str | None, env: Mapping[str, str]) -> None:
    """Refuse what `open_executor` would, before a run is made."""
    if ray is not None:
        read_demand(devices)
        check_cluster(ray)
    elif devices is not None:
        slots_for(devices, {**os.environ, **env})


async def open_executor(
    devices: str | None, ray: str | None, env: Mapping[str, str], client: Client
) -> Executor:
    if ray is not None:
        # Ray is an extra, and slow to load.
        from mpconsole.core.devices.remote.ray_executor import connect

        return await connect(ray, read_demand(devices), client)
    found = await asyncio.to_thread(slots_for, devices, {**os.environ, **env})
    for warning in found.warnings:
        client.warn(warning)
    return LocalExecutor(found.slots, client)
