"""Slots on hosts that ssh or a launcher reaches. One that is lost is reached again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from mpconsole.core.devices.jobs import Client
from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.devices.remote.connection import Connection, patience
from mpconsole.core.devices.remote.hosts import Route
from mpconsole.core.devices.remote.lease import Lost, NodeError, RemoteLease, RemoteNode
from mpconsole.core.devices.slots import inherited, slots_for
from mpconsole.core.devices.supervisor import Slot, hardware
from mpconsole.core.errors import InputError, RunError

_LOOK_SECONDS = 0.5
_QUIET_SECONDS = 3.0  # a login takes a moment even where nothing queues
_MAX_FAILURES = 8  # in a row, of every host, before the run gives up


@dataclass
class _Host:
    route: Route
    slots: list[Slot] = field(default_factory=list)  # as it last had them
    free: set[int] = field(default_factory=set)
    connection: Connection | None = None
    node: RemoteNode | None = None
    failures: int = 0
    problem: str = ""

    @property
    def left_out(self) -> bool:
        """It never worked. Asking again with a wrong key could get this host banned."""
        return bool(self.failures and not self.slots)

    @property
    def reason(self) -> str:
        if self.node and self.node.reason:
            return f"{self.node.name}: {self.node.reason}"
        said = self.connection and self.connection.last_words
        return ": ".join(filter(None, (f"waiting for {self.route.label}", said or self.problem)))


class HostsExecutor:
    """Each host's devices are locked together when a job first needs one, as on this host."""

    def __init__(
        self, routes: Sequence[Route], workdir: str, env: Mapping[str, str], client: Client
    ) -> None:
        self._workdir, self._env, self._client = workdir, env, client
        self._hosts = [_Host(route) for route in routes]
        self._needed, self._changed = asyncio.Event(), asyncio.Event()
        self._turn = asyncio.Lock()  # first come, first served: a wide job is never starved
        self._busy = 0
        self._keepers = [asyncio.ensure_future(self._keep(host)) for host in self._hosts]

    @property
    def width(self) -> int:
        return sum(len(host.slots) for host in self._hosts)

    @property
    def widest(self) -> int:
        return max(len(host.slots) for host in self._hosts)

    async def opened(self) -> "HostsExecutor":
        """Once some slots are known. Launchers that still queue join later."""

        def known() -> bool:
            if all(host.left_out for host in self._hosts):
                raise InputError("; ".join(map(_unusable, self._hosts)))
            unknown = (host for host in self._hosts if not (host.slots or host.left_out))
            return self.width > 0 and all(host.route.may_queue for host in unknown)

        try:
            await self._until(known)
        except BaseException:
            await self.close()
            raise
        return self

    @asynccontextmanager
    async def lease(self, slots: int) -> AsyncIterator[RemoteLease]:
        def ready() -> list[_Host]:
            able = [host for host in self._hosts if len(host.slots) >= slots or not host.slots]
            if all(host.left_out or host.failures >= _MAX_FAILURES for host in able):
                raise RunError(f"no host is left: {'; '.join(map(_unusable, able))}")
            return [h for h in able if len(h.free) >= slots and h.node and not h.node.lost.is_set()]

        self._needed.set()
        async with self._turn:
            await self._until(ready)
            host = ready()[0]
            node, free, taken = host.node, host.free, sorted(host.free)[:slots]
            free -= {*taken}
        assert node
        chosen = [host.slots[index] for index in taken]
        name = f"{node.name}/{','.join(slot.name for slot in chosen)}"
        self._busy += 1
        try:
            yield RemoteLease(node, taken, name, hardware(slot.hardware for slot in chosen))
        finally:
            self._busy -= 1
            free |= {*taken}  # a host that was lost meanwhile has another set by now
            self._changed.set()

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.wait(self._keepers)

    async def _until(self, condition: Callable[[], object]) -> None:
        """Meanwhile, if no job runs, the run shows as queued."""
        quiet_until = asyncio.get_running_loop().time() + _QUIET_SECONDS
        while not condition():
            for keeper in filter(asyncio.Future.done, self._keepers):
                keeper.result()
            if not self._busy and asyncio.get_running_loop().time() > quiet_until:
                self._client.waiting(next(h.reason for h in self._hosts if not h.left_out))
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LOOK_SECONDS)
        self._client.waiting("")

    async def _keep(self, host: _Host) -> None:
        while True:
            try:
                await self._use(host)
            except (Lost, NodeError, InputError) as error:
                host.problem = str(error) or "it stopped answering"
            host.failures += 1
            self._changed.set()
            if host.left_out:
                if not all(other.left_out for other in self._hosts):
                    self._client.warn(_unusable(host))
                return
            if host.failures == 1:
                self._client.warn(f"{host.route.label} was lost: {host.problem}")
            await asyncio.sleep(min(2.0 ** min(host.failures - 1, 10), patience()))

    async def _use(self, host: _Host) -> None:
        """Raises when the host is lost, or cannot be used."""
        host.connection = connection = Connection(host.route, self._workdir)
        host.node = node = RemoteNode(connection.submit, self._client)
        asyncio.wrap_future(connection.ended).add_done_callback(lambda _: node.lost.set())
        try:
            self._client.spawned(ProcessId.of(connection.process.pid))
            await self._survey(host, node)
            await self._needed.wait()
            await node.take(host.slots)
            host.free = set(range(len(host.slots)))
            self._changed.set()
            await node.lost.wait()
            raise Lost
        except Lost:
            raise Lost(connection.ended.result() if connection.ended.done() else "") from None
        finally:
            host.free, host.node, host.connection = set(), None, None
            closing = asyncio.ensure_future(asyncio.to_thread(connection.close))
            try:
                await asyncio.shield(closing)
            finally:
                await closing  # a cancel must leave no job behind

    async def _survey(self, host: _Host, node: RemoteNode) -> None:
        route, machine = host.route, node.machine
        own_name = (await node.call("ask", "name")).partition(".")[0]
        node.name = "@".join(filter(None, (route.name, own_name if route.may_queue else "")))
        if route.host.folder:
            await node.call("work_in", self._workdir, route.host.folder)
        found = await asyncio.to_thread(
            lambda: slots_for(route.devices, {**inherited(machine), **self._env}, machine)
        )
        for warning in found.warnings:
            self._client.warn(f"{node.name}: {warning}")
        host.slots, host.failures, host.problem = found.slots, 0, ""
        self._changed.set()


def _unusable(host: _Host) -> str:
    return f"cannot use {host.route.label}: {host.problem}"
