"""Slots on a Ray cluster, which follow its nodes as they come and go."""

import asyncio
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
import ray.cloudpickle
from ray.exceptions import RayError, RayTaskError

from mpconsole.core.devices.cards import find_cards
from mpconsole.core.devices.jobs import Client
from mpconsole.core.devices.remote import bootstrap, ray_actor, transfer
from mpconsole.core.devices.remote.lease import (
    STOP_SECONDS,
    Lost,
    NodeError,
    RemoteLease,
    RemoteNode,
    pending,
)
from mpconsole.core.devices.remote.ray_options import Demand, choose_resource, ray_address
from mpconsole.core.devices.slots import inherited
from mpconsole.core.devices.supervisor import Slot, hardware, pinned
from mpconsole.core.devices.vendors import Resource
from mpconsole.core.errors import InputError, RunError

_CONNECT_SECONDS = 60.0
_RECOUNT_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0  # an actor takes a while to start even where there is room
_MAX_FAILED_STARTS = 20


class RayLease(RemoteLease):
    """An actor that holds `slots` slots of one node, from when Ray finds room until `release`."""

    def __init__(self, actor: Any, slots: int, client: Client) -> None:
        super().__init__(RemoteNode(self._submit, client), [0], "", "")
        self.slots = slots
        self.node_id = ""
        self._actor = actor

    @property
    def lost(self) -> bool:
        return self.node.lost.is_set()

    async def open(self, code: Any, resource: Resource) -> None:
        """Return once the slot can work, or is lost."""
        try:
            opening = _translated(self._actor.open.remote(code, resource.resource))
            self.node_id, self.node.name, assigned = await asyncio.wrap_future(opening)
            # Ray gives them in any order, and a slot is known again by its name after a resume.
            numbers = sorted(assigned, key=lambda number: (len(number), number))
            ids = ",".join(numbers or await self._claim_numbers(resource))
            slot = await asyncio.to_thread(self._slot, resource, ids, bool(assigned))
            self.name, self.hardware = slot.name, slot.hardware
            await self.node.take([slot])
        except NodeError as error:
            raise RunError(f"a Ray node cannot run jobs: {error}") from None
        except Lost:
            self.node.lost.set()

    async def release(self) -> None:
        """Give the slots back to the cluster."""
        try:
            if self.node_id:
                with suppress(Lost, NodeError, TimeoutError):
                    await asyncio.wait_for(self.node.call("close"), STOP_SECONDS)
        finally:
            ray.kill(self._actor)

    def _submit(self, method: str, *arguments: object) -> Future[Any]:
        return _translated(self._actor.call.remote(method, *arguments))

    async def _claim_numbers(self, resource: Resource) -> list[str]:
        """Ray numbers only the accelerators that it knows. Locks number the units of the rest."""
        # A node that was started on some of its host's cards has only those to give.
        variables = [name for name, value in resource.pins.items() if value == "{ids}"]
        settings = await self.node.call("ask", "variables", variables[:1])
        offered = "".join(settings.values()).replace(",", " ").split()
        prefix = f"ray-{self.node_id[:12]}-{resource.resource}"
        numbers = await self.node.call("claim", prefix, resource.units * self.slots)
        return [offered[number] if number < len(offered) else str(number) for number in numbers]

    def _slot(self, resource: Resource, ids: str, assigned: bool) -> Slot:
        """With its cards' locks: Ray knows nothing of the runs that were started without it."""
        name, cards = f"{self.node.name}/{resource.resource.lower()}:{ids}", []
        if assigned or "{ids}" in resource.pins.values():
            pins = {k: v for k, v in pinned(resource.pins, ids).items() if v is not None}
            found = find_cards(inherited(self.node.machine) | pins, self.node.machine)
            cards = [card for card in found.visible if card.vendor in resource.aliases]
        locks = {card.lock: name for card in cards}
        return Slot(name, ids, locks, resource.pins, hardware(card.model for card in cards))


def _translated(reference: Any) -> Future[Any]:
    """A call's future, with our errors in place of Ray's."""
    ours = pending()

    def settle(theirs: Future[Any]) -> None:
        try:
            ours.set_result(theirs.result())
        except RayTaskError as error:
            ours.set_exception(NodeError(error.cause))
        except RayError:
            ours.set_exception(Lost())

    reference.future().add_done_callback(settle)
    return ours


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
        for module in (bootstrap, ray_actor):
            ray.cloudpickle.register_pickle_by_value(module)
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
            while lost := {lease.node_id for lease in self._idle if lease.lost}:
                await self._release([lease for lease in self._idle if lease.node_id in lost])
            if lease := next((lease for lease in self._idle if lease.slots == slots), None):
                self._idle.remove(lease)
                self._client.waiting("")
                return lease
            await self._release([s for s in (*self._opening, *self._idle) if s.slots != slots])
            self._start_actors(slots)
            if not self._busy and time.monotonic() - asked > _PATIENCE_SECONDS:
                told = next(filter(None, (lease.node.reason for lease in self._opening)), "")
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
        while len(self._opening) < min(self._wanted[slots], max(1, fitting) - alike, allowed):
            lease = RayLease(self._actor_class.options(**needs).remote(), slots, self._client)
            self._opening[lease] = asyncio.ensure_future(lease.open(self._code, self._resource))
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
