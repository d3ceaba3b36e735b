"""A node as its run sees it, whatever carries the calls: its files, its slots and its jobs."""

import asyncio
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from mpconsole.core.devices.jobs import Client, Exit, Job, module_command, talking
from mpconsole.core.devices.machine import Machine
from mpconsole.core.devices.remote import transfer
from mpconsole.core.devices.supervisor import Slot
from mpconsole.core.errors import RunError
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.walking import visible_files
from mpconsole.core.files.writing import replacing

STOP_SECONDS = 20.0

# Calls a method of the node. The future may raise `Lost` or `NodeError`.
Submit = Callable[..., Future[Any]]


class Lost(Exception):
    """The node, or the way to it, is gone."""


class NodeError(Exception):
    """A call has raised on the node."""


def pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # whoever waits for it may give up, but it is answered
    return future


class _FarMachine:
    def __init__(self, submit: Submit) -> None:
        self._submit = submit

    def __getattr__(self, question: str) -> Callable[..., Any]:
        return lambda *arguments: self._submit("ask", question, *arguments).result()


def machine_of(submit: Submit) -> Machine:
    """Its questions block."""
    return cast(Machine, _FarMachine(submit))


class RemoteNode:
    def __init__(self, submit: Submit, client: Client) -> None:
        self.name = ""
        self.reason = ""  # why its slots are not ready, if it knows
        self.lost = asyncio.Event()
        self.machine = machine_of(submit)
        self._submit, self._client = submit, client
        self._staging = asyncio.Lock()  # its slots share their copies
        self._runs_workers = False
        self._copied: set[str] = set()  # products whose place it does not share

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            if self.lost.is_set():
                raise Lost
            return await asyncio.wrap_future(self._submit(method, *arguments))
        except Lost:
            self.lost.set()
            raise

    async def take(self, slots: Sequence[Slot]) -> None:
        """Return once it holds their locks."""
        holder, code = asdict(self._client.holder), transfer.code_folders()
        await self.call("take", list(map(asdict, slots)), holder, sys.executable, code)
        while (reason := await self.call("waiting")) is not None:
            self.reason = reason
        self.reason = ""

    async def stage(self, job: Job) -> Job:
        async with self._staging:
            await self._check_python(job)
            job = await self._with_named_files(job)
            for siblings in _by_folder(job.attachments):
                await self._send(siblings)
            for product in job.products:
                if not await self._shares(Path(product)):
                    await self._send([product], copy=True)
                    self._copied.add(product)
        return job

    async def fetch(self, number: int, job: Job, scratch: Path, ended: Exit) -> None:
        """Bring home what a job has written."""
        await self._fetch(number, None, scratch)
        for product in self._copied.intersection(job.products) if ended.ok else ():
            kept = await self._fetch(number, product, Path(product))
            for file in set(transfer.files_under(Path(product))) - kept:  # it had a copy of each
                file.unlink()

    async def _check_python(self, job: Job) -> None:
        if self._runs_workers or job.argv[:-1] != module_command("")[:-1]:
            return
        if cause := await self.call("ask", "unfit_for_workers"):
            raise RunError(
                f"on {self.name}, {cause}: the emulator, our kernels and the built-in benchmarks "
                "need a Python with mpconsole's dependencies there"
            )
        self._runs_workers = True

    async def _with_named_files(self, job: Job) -> Job:
        """A file that the command names travels if the node lacks it, and a script's neighbours."""
        paths = {word: user_path(word, job.cwd) for word in job.argv if job.request is None}
        paths = {word: path for word, path in paths.items() if _is_users_file(path)}
        if not paths:
            return job
        marks = await self.call("fingerprints", list(map(str, paths.values())))
        absent, attachments = {}, list(job.attachments)
        for (word, path), mark in zip(paths.items(), marks, strict=True):
            if not mark:
                absent[word] = str(path)
                script = path.suffix == ".py"
                attachments += map(str, path.parent.glob("*.py") if script else [path])
            elif mark != transfer.fingerprint(path):
                self._client.warn(f"{self.name} uses its own {word}, which differs from ours")
        argv = tuple(absent.get(word, word) for word in job.argv)
        return replace(job, argv=argv, attachments=tuple(attachments))

    async def _shares(self, path: Path) -> bool:
        """Whether what the node writes there appears here."""
        nearest = next(folder for folder in path.parents if folder.is_dir())
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".", suffix=".tmp") as probe:
            return all(await self.call("fingerprints", [probe.name]))

    async def _send(self, paths: list[str], copy: bool = False) -> None:
        def fingerprinted() -> dict[str, str]:
            listed = transfer.files_under if copy else _attached_files
            files = (file for path in paths for file in listed(Path(path)))
            return {str(file): transfer.fingerprint(file) for file in files}

        fingerprints = await asyncio.to_thread(fingerprinted)
        for name in await self.call("lacking", paths, fingerprints, copy):
            status = Path(name).stat()
            for offset in range(0, status.st_size or 1, transfer.CHUNK_BYTES):
                await self.call("receive", name, offset, transfer.read_chunk(Path(name), offset))
            await self.call("received", name, fingerprints[name], status.st_mode & 0o777)

    async def _fetch(self, number: int, product: str | None, to: Path) -> set[Path]:
        folder, sizes = await self.call("files", number, product)
        for name, size in sizes.items():
            if not (to / name).resolve().is_relative_to(to.resolve()):
                raise NodeError(f"its file {name} lies outside {to}")
            with replacing(to / name) as temporary:
                for offset in range(0, size or 1, transfer.CHUNK_BYTES):
                    chunk = await self.call("send", f"{folder}/{name}", offset)
                    transfer.write_chunk(temporary, offset, chunk)
        return {to / name for name in sizes}


def _attached_files(path: Path) -> list[Path]:
    """As a run reads a folder here: through links, and without hidden files such as `.env`."""
    files = visible_files(path)[0] if path.is_dir() else [path]
    return [file for file in files if file.is_file() and "__pycache__" not in file.parts]


def _is_users_file(path: Path) -> bool:
    """Programs are the host's own, and our code is there already."""
    try:
        ours = any(map(path.is_relative_to, transfer.code_folders()))
        return path.is_file() and path.parent.name != "bin" and not ours
    except (OSError, ValueError):  # a word that is too long for a name
        return False


def _by_folder(attachments: Iterable[str]) -> Iterable[list[str]]:
    """A folder's attachments stay or travel together, so a module still finds its neighbours."""
    folders: dict[Path, list[str]] = {}
    for path in attachments:
        if Path(path).exists():  # or else it is the node's own
            folders.setdefault(Path(path).parent, []).append(path)
    return folders.values()


@dataclass(eq=False)
class RemoteLease:
    node: RemoteNode
    taken: list[int]  # positions among the node's slots
    name: str
    hardware: str

    async def stage(self, job: Job) -> Job:
        try:
            return await self.node.stage(job)
        except Lost:  # which `execute` will say
            return job
        except NodeError as error:
            raise RunError(f"cannot send files to {self.node.name}: {error}") from None

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        stop = asyncio.Event()
        relay = asyncio.ensure_future(self._relay(job, log, scratch, stop))
        try:
            return await asyncio.shield(relay)
        except asyncio.CancelledError:
            stop.set()
            # What the job printed or wrote before it was stopped may hold its result.
            await asyncio.wait([relay], timeout=STOP_SECONDS)
            if relay.done() and not relay.result().lost:
                raise
            return self._lost  # so a silent link is not taken for a job that hangs
        finally:
            if relay.cancel():
                self.node.lost.set()  # nobody knows what it is doing, so it gets no other job

    @property
    def _lost(self) -> Exit:
        return Exit(error=f"{self.name} was lost", lost=True)

    async def _relay(self, job: Job, log: Path, scratch: Path, stop: asyncio.Event) -> Exit:
        call, plain = self.node.call, vars(replace(job, talk=None))
        try:
            number = await call("start", self.taken, plain, job.talk is not None)
            with talking(job) as talk:
                carrying = asyncio.gather(*self._carriers(number, talk), return_exceptions=True)
                try:
                    ended = await self._follow(number, log, stop)
                finally:
                    carrying.cancel()
                    await asyncio.wait([carrying])
            await self.node.fetch(number, job, scratch, ended)
            await call("forget", number)
        except NodeError as error:
            self.node.lost.set()
            return Exit(error=f"on {self.name}: {error}")
        except Lost:
            return self._lost
        return ended

    async def _follow(self, number: int, log: Path, stop: asyncio.Event) -> Exit:
        offset = 0
        with log.open("ab") as file:
            while True:
                if stop.is_set():
                    stop.clear()
                    await self.node.call("stop", number)
                output, ended = await self.node.call("poll", number, offset)
                offset += file.write(output)
                file.flush()
                if ended is not None:
                    return Exit(**ended)

    def _carriers(self, number: int, talk: socket.socket | None) -> list[Any]:
        """One for each direction of a job's talk."""
        if talk is None:
            return []
        talk.setblocking(False)
        loop = asyncio.get_running_loop()

        async def to_the_run() -> None:
            while words := await self.node.call("hear", number):
                await loop.sock_sendall(talk, words)

        async def to_the_job() -> None:
            words = b"-"
            while words:
                words = await loop.sock_recv(talk, transfer.CHUNK_BYTES)
                await self.node.call("tell", number, words)

        return [to_the_run(), to_the_job()]
