"""A slot's side of a remote host: it runs one job at a time, as a local slot would.

Calls carry only bytes, text and numbers. Run as a module, it ends the processes that the slot with
a given folder left behind.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import msgspec

from mpconsole.core.devices import locks
from mpconsole.core.devices.cards import find_cards, hardware
from mpconsole.core.devices.jobs import Exit, Job
from mpconsole.core.devices.locks import Holder
from mpconsole.core.devices.processes import end_all
from mpconsole.core.devices.remote import transfer
from mpconsole.core.devices.supervisor import Supervisor
from mpconsole.core.devices.vendors import Resource, pinned

_POLL_SECONDS = 0.2

SLOT_MARKER = "MPCONSOLE_SLOT"


class NodeSetup(msgspec.Struct, frozen=True):
    """What a node must know of the run that it works for."""

    holder: Holder
    resource: Resource
    slots: int
    interpreter: str  # the runner's
    code_folders: list[str]  # likewise


class Poll(msgspec.Struct, frozen=True):
    output: bytes
    exit: Exit | None = None  # once the job has ended, and all its output has been given
    files: dict[str, int] = {}  # the sizes of those in its scratch folder


class Node:
    def __init__(
        self, folder: str, node_id: str, host: str, assigned: list[str], setup: bytes
    ) -> None:
        self._folder = Path(folder)
        self._log, self._scratch = self._folder / "job.log", self._folder / "scratch"
        self._setup = msgspec.msgpack.decode(setup, type=NodeSetup)
        self._held: list[int] = []
        # Ray gives them in any order, and a slot is known again by its name after a resume.
        in_order = sorted(map(str, assigned), key=lambda number: (len(number), number))
        self._ids = in_order or self._claim_numbers(node_id)
        self._places = {self._setup.interpreter: sys.executable} | {
            theirs: str(self._folder / "code" / "mpconsole" / Path(theirs).name)
            for theirs in self._setup.code_folders
        }
        self._copies: dict[str, str] = {}  # the fingerprint of each file that was sent here
        unit = self._setup.resource.resource.lower()
        self._name = f"{host}/{unit}:{','.join(self._ids)}"
        self._reason = self._hardware = ""
        self._locking = asyncio.ensure_future(self._lock_cards(bool(assigned)))
        self._supervisor = Supervisor(",".join(self._ids), self._setup.resource.pins, self._held)

    async def describe(self) -> tuple[str, str]:
        """The slot's name, and its cards' model."""
        return self._name, self._hardware

    async def waiting(self) -> str | None:
        """Why the slot cannot work yet, or None once it can."""
        await asyncio.wait([self._locking], timeout=1.0)
        return self._locking.result() if self._locking.done() else self._reason

    async def lacking(self, paths: list[str], fingerprints: dict[str, str]) -> list[str]:
        """Which files of some attachments to send. None, if this node has the same in place."""

        def in_place() -> bool:
            return all(Path(path).exists() for path in paths) and all(
                transfer.fingerprint(Path(name)) == mark for name, mark in fingerprints.items()
            )

        if await asyncio.to_thread(in_place):
            self._places = {old: new for old, new in self._places.items() if old not in paths}
            return []
        for path in paths:
            self._places[path] = str(self._mirror(path))
            if path not in fingerprints:  # a folder
                self._mirror(path).mkdir(parents=True, exist_ok=True)
        return [name for name, mark in fingerprints.items() if self._copies.get(name) != mark]

    async def receive(self, name: str, offset: int, chunk: bytes) -> None:
        self._copies.pop(name, None)
        transfer.write_chunk(self._mirror(name), offset, chunk)

    async def received(self, name: str, fingerprint: str, mode: int) -> None:
        self._mirror(name).chmod(mode | 0o600)
        self._copies[name] = fingerprint

    async def start(self, packed: bytes) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._log.write_bytes(b"")
        job = self._placed(msgspec.msgpack.decode(packed, type=Job))
        self._running = asyncio.ensure_future(
            self._supervisor.execute(job, self._log, self._scratch)
        )

    async def stop(self) -> None:
        self._running.cancel()

    async def poll(self, offset: int) -> bytes:
        if self._log.stat().st_size - offset < transfer.CHUNK_BYTES:
            await asyncio.wait([self._running], timeout=_POLL_SECONDS)
        ended = self._running.done()
        output = transfer.read_chunk(self._log, offset)
        if not ended or len(output) == transfer.CHUNK_BYTES:
            return msgspec.msgpack.encode(Poll(output))
        how = Exit(error="cancelled") if self._running.cancelled() else self._running.result()
        sizes = {
            str(file.relative_to(self._scratch)): file.stat().st_size
            for file in transfer.files_under(self._scratch)
        }
        return msgspec.msgpack.encode(Poll(output, how, sizes))

    async def send(self, name: str, offset: int) -> bytes:
        return transfer.read_chunk(self._scratch / name, offset)

    async def close(self) -> None:
        await self._supervisor.close()

    def _claim_numbers(self, node_id: str) -> list[str]:
        """Ray numbers only the accelerators that it knows. Locks number the units of the rest."""
        resource, numbers = self._setup.resource, list[str]()
        # A node that was started on some of its host's cards has only those to give.
        variables = (name for name, value in resource.pins.items() if value == "{ids}")
        offered = os.environ.get(next(variables, ""), "").replace(",", " ").split()
        candidate = 0
        while len(numbers) < resource.units * self._setup.slots:
            name = f"ray-{node_id[:12]}-{resource.resource}:{candidate}"
            if locks.try_lock([name], self._setup.holder):  # held until this process ends
                numbers.append(offered[candidate] if candidate < len(offered) else str(candidate))
            candidate += 1
        return numbers

    async def _lock_cards(self, assigned: bool) -> None:
        """Ray knows nothing of the runs that were started on this host without it."""

        async def waiting(name: str, holder: Holder | None) -> None:
            self._reason = locks.wait_reason(self._name, holder)

        resource = self._setup.resource
        if assigned or "{ids}" in resource.pins.values():
            pins = pinned(resource.pins, ",".join(self._ids))
            env = os.environ | {name: value for name, value in pins.items() if value is not None}
            found = await asyncio.to_thread(find_cards, env)
            cards = [card for card in found.visible if card.vendor in resource.aliases]
            self._hardware, names = hardware(card.model for card in cards), [c.lock for c in cards]
            self._held += (await locks.acquire(names, self._setup.holder, waiting)).values()

    def _placed(self, job: Job) -> Job:
        cwd, places = Path(job.cwd), self._places
        if not cwd.is_dir():
            cwd = self._mirror(job.cwd)
            cwd.mkdir(parents=True, exist_ok=True)
            places = places | {job.cwd: str(cwd)}
        job = job.rewritten(places)
        path = [str(self._folder / "code"), job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
        env = job.env | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            SLOT_MARKER: str(self._folder),
        }
        return msgspec.structs.replace(job, cwd=str(cwd), env=env)

    def _mirror(self, path: str) -> Path:
        """Copies keep their places, so a path from the working folder still leads to them."""
        return self._folder / "files" / os.path.normpath(path).lstrip("/")


if __name__ == "__main__":
    end_all([], SLOT_MARKER, sys.argv[1])
