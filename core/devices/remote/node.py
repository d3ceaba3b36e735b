"""A run's side of another host: it runs jobs on that host's slots, as a local run would.

It and all that it imports need only Python 3.9, and its calls carry only JSON and bytes. Run as a
module, it ends the processes that the node with a given folder left behind.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import sys
from dataclasses import asdict, dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from mpconsole.core.devices import locks
from mpconsole.core.devices.jobs import Exit, Job
from mpconsole.core.devices.locks import Holder
from mpconsole.core.devices.machine import HERE
from mpconsole.core.devices.processes import end_all
from mpconsole.core.devices.remote import transfer
from mpconsole.core.devices.supervisor import Slot, Supervisors, locks_of

_POLL_SECONDS = 0.2
_PREEMPTION_SECONDS = 0.3

NODE_MARKER = "MPCONSOLE_NODE"


@dataclass
class _Started:
    folder: Path
    running: asyncio.Future[Exit]
    talk: socket.socket | None

    @property
    def log(self) -> Path:
        return self.folder / "log"


class Node:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._places: dict[str, str] = {}  # the runner's paths, and what stands for each here
        self._copies: dict[str, str] = {}  # the fingerprint of each file that was sent here
        self._jobs: dict[int, _Started] = {}
        self._numbers = count()
        self._locking: asyncio.Future[None] | None = None
        self._supervisors = Supervisors((), {})
        self._workdirs = Path("/"), Path("/")  # the runner's, and the folder that stands for it
        self._reason = ""

    async def ask(self, question: str, *arguments: object) -> Any:
        """Of its `Machine`."""
        return await asyncio.to_thread(getattr(HERE, question), *arguments)

    async def claim(self, prefix: str, amount: int) -> list[int]:
        """The lowest numbers that no other node of this host has, until this one ends."""
        free = (number for number in count() if locks.try_lock([f"{prefix}:{number}"], Holder()))
        return list(islice(free, amount))

    async def take(self, slots: list[Any], holder: Any, interpreter: str, code: list[str]) -> None:
        """Queue for these slots' locks. The interpreter and the code folders are the runner's."""
        own, holder = [Slot(**slot) for slot in slots], Holder.from_json(holder)
        self._places[interpreter] = sys.executable
        for folder in code:
            self._places[folder] = str(self._folder / "code" / "mpconsole" / Path(folder).name)

        async def waiting(name: str, other: Holder | None) -> None:
            self._reason = locks.wait_reason(locks_of(own)[name], other)

        async def lock() -> None:
            held = await locks.acquire(locks_of(own), holder, waiting)
            self._supervisors = Supervisors(own, held)

        self._locking = asyncio.ensure_future(lock())

    async def waiting(self) -> str | None:
        """Why the slots cannot work yet, or None once they can."""
        assert self._locking
        await asyncio.wait([self._locking], timeout=1.0)
        return self._locking.result() if self._locking.done() else self._reason

    async def work_in(self, workdir: str, folder: str) -> None:
        """Have a folder of this host stand for the run's working folder."""
        self._workdirs = Path(workdir), Path(folder).expanduser().resolve(strict=True)

    async def fingerprints(self, names: list[str]) -> list[str]:
        """Of this host's own files in those places. Empty for one that it lacks."""
        return await asyncio.to_thread(lambda: [transfer.fingerprint(self._own(n)) for n in names])

    async def lacking(
        self, paths: list[str], fingerprints: dict[str, str], copy: bool = False
    ) -> list[str]:
        """Which of these paths' files to send. None, if this host has the same in place."""
        if not copy and all(self._own(path).exists() for path in paths):
            own = await self.fingerprints(list(fingerprints))
            if own == list(fingerprints.values()):
                self._places.update({path: str(self._own(path)) for path in paths})
                return []
        for path in paths:
            self._places[path] = str(mirror := self._mirror(path))
            if path not in fingerprints:  # a folder
                mirror.mkdir(parents=True, exist_ok=True)
                for file in transfer.files_under(mirror):
                    if (name := str(path / file.relative_to(mirror))) not in fingerprints:
                        self._copies.pop(name, None)
                        file.unlink()
        return [name for name, mark in fingerprints.items() if self._copies.get(name) != mark]

    async def receive(self, name: str, offset: int, chunk: bytes) -> None:
        self._copies.pop(name, None)
        transfer.write_chunk(self._mirror(name), offset, chunk)

    async def received(self, name: str, fingerprint: str, mode: int) -> None:
        self._mirror(name).chmod(mode | 0o600)
        self._copies[name] = fingerprint

    async def start(self, taken: list[int], job: Any, talks: bool) -> int:
        """Run a job on the slots at these positions. Further calls name it by the number given."""
        supervisor = await self._supervisors.of(frozenset(taken))
        folder = self._folder / "jobs" / str(number := next(self._numbers))
        folder.mkdir(parents=True)
        (folder / "log").touch()
        ours, theirs = socket.socketpair() if talks else (None, None)
        running = asyncio.ensure_future(
            supervisor.execute(self._placed(Job(**job)), folder / "log", folder / "scratch", theirs)
        )
        if ours and theirs:
            ours.setblocking(False)
            running.add_done_callback(lambda _: theirs.close())
        self._jobs[number] = _Started(folder, running, ours)
        return number

    async def poll(self, number: int, offset: int) -> tuple[bytes, Any]:
        """More of its output; and its exit, once it has ended and all its output is given."""
        job = self._jobs[number]
        if job.log.stat().st_size - offset < transfer.CHUNK_BYTES:
            await asyncio.wait([job.running], timeout=_POLL_SECONDS)
        ended = job.running.done()
        output = transfer.read_chunk(job.log, offset)
        if not ended or len(output) == transfer.CHUNK_BYTES:
            return output, None
        how = Exit(error="cancelled") if job.running.cancelled() else job.running.result()
        if how.code:  # a scheduler signals the job and us together, and then it has not failed
            await asyncio.sleep(_PREEMPTION_SECONDS)
        return output, asdict(how)

    async def hear(self, number: int) -> bytes:
        """What the job says next in its talk. Empty at the end."""
        talk = self._jobs[number].talk
        assert talk
        return await asyncio.get_running_loop().sock_recv(talk, transfer.CHUNK_BYTES)

    async def tell(self, number: int, words: bytes) -> None:
        talk = self._jobs[number].talk
        assert talk
        if words:
            await asyncio.get_running_loop().sock_sendall(talk, words)
        else:
            talk.shutdown(socket.SHUT_WR)

    async def stop(self, number: int) -> None:
        self._jobs[number].running.cancel()

    async def files(self, number: int, product: str | None) -> tuple[str, dict[str, int]]:
        """Where one of the job's products or its scratch folder is, and the sizes of its files."""
        folder = self._mirror(product) if product else self._jobs[number].folder / "scratch"
        found = transfer.files_under(folder)
        return str(folder), {str(file.relative_to(folder)): file.stat().st_size for file in found}

    async def send(self, path: str, offset: int) -> bytes:
        return transfer.read_chunk(Path(path), offset)

    async def forget(self, number: int) -> None:
        job = self._jobs.pop(number)
        job.running.cancel()
        await asyncio.wait([job.running])
        if job.talk:
            asyncio.get_running_loop().remove_reader(job.talk)
            job.talk.close()
        shutil.rmtree(job.folder, ignore_errors=True)

    async def close(self) -> None:
        if self._locking:
            self._locking.cancel()
        await asyncio.gather(*map(self.forget, list(self._jobs)), return_exceptions=True)
        await self._supervisors.close()

    def remove(self) -> None:
        end_all([], NODE_MARKER, str(self._folder))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _placed(self, job: Job) -> Job:
        cwd = self._own(job.cwd)
        if not cwd.is_dir():
            cwd = self._mirror(job.cwd)
            cwd.mkdir(parents=True, exist_ok=True)
        job = job.rewritten(self._places | ({job.cwd: str(cwd)} if job.cwd != str(cwd) else {}))
        path = [str(self._folder / "code"), job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
        env = job.env | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            NODE_MARKER: str(self._folder),
        }
        return replace(job, argv=tuple(job.argv), cwd=str(cwd), env=env)

    def _own(self, path: str) -> Path:
        """This host's counterpart of a path of the runner's."""
        theirs, ours = self._workdirs
        inside = Path(path).is_relative_to(theirs)
        return ours / Path(path).relative_to(theirs) if inside else Path(path)

    def _mirror(self, path: str) -> Path:
        """Copies keep their places, so a path from the working folder still leads to them."""
        return self._folder / "files" / os.path.normpath(path).lstrip("/")


if __name__ == "__main__":
    Node(sys.argv[1]).remove()
