"""Runs jobs on this host, one at a time, and keeps the last worker warm."""

import asyncio
import json
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mpconsole.core.devices import processes
from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.devices.job import SCRATCH, Exit, Job

_MAX_REPLY_BYTES = 1 << 28


@dataclass
class _Worker:
    started_as: object
    process: asyncio.subprocess.Process
    replies: asyncio.StreamReader
    requests: asyncio.StreamWriter


class Station:
    """`env` pins its children to their cards, and they inherit the `locks` on those cards."""

    def __init__(
        self,
        env: Mapping[str, str],
        locks: Sequence[int] = (),
        on_spawn: Callable[[ProcessId], None] = lambda _: None,
    ) -> None:
        self._env = env
        self._locks = locks
        self._on_spawn = on_spawn
        self._worker: _Worker | None = None

    async def execute(self, job: Job, log: Path, scratch: Path) -> Exit:
        """Cancelling this ends the child's whole process group."""
        job = _placed(job, scratch)
        try:
            if job.request is None:
                return await self._run(job, log)
            return await self._call(job, log)
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            return Exit(error=f"cannot start {error.filename or job.argv[0]}: {error.strerror}")

    async def close(self) -> None:
        """End the warm worker, which frees the device's memory."""
        worker, self._worker = self._worker, None
        if worker:
            worker.requests.close()
            await processes.end(worker.process)

    async def _run(self, job: Job, log: Path) -> Exit:
        await self.close()
        child = await self._spawn(job, log, asyncio.subprocess.DEVNULL)
        try:
            return Exit(code=await child.wait())
        finally:
            await processes.end(child)

    async def _call(self, job: Job, log: Path) -> Exit:
        worker = await self._warm_worker(job, log)
        ended = Exit(error="cancelled")
        try:
            worker.requests.write(_json({"log": str(log), "request": job.request}) + b"\n")
            ended = await _answer(worker)
            return ended
        finally:
            if not (ended.ok or ended.bad_input):  # a CUDA error poisons its process for good
                await self.close()

    async def _warm_worker(self, job: Job, log: Path) -> _Worker:
        started_as = (job.argv, job.env, job.cwd)
        worker = self._worker
        if worker and worker.started_as == started_as and worker.process.returncode is None:
            return worker
        await self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            process = await self._spawn(job, log, theirs.fileno())
        streams = await asyncio.open_unix_connection(sock=ours, limit=_MAX_REPLY_BYTES)
        self._worker = _Worker(started_as, process, *streams)
        return self._worker

    async def _spawn(self, job: Job, log: Path, stdin: int) -> asyncio.subprocess.Process:
        env = {**self._env, **job.env}
        child = await processes.spawn(
            job.argv, cwd=job.cwd, env=env, log=log, locks=self._locks, stdin=stdin
        )
        self._on_spawn(ProcessId.of(child.pid))
        return child


async def _answer(worker: _Worker) -> Exit:
    # A grandchild may keep the socket open, so the worker's death is watched for too.
    reply = asyncio.ensure_future(worker.replies.readline())
    death = asyncio.ensure_future(worker.process.wait())
    try:
        await asyncio.wait([reply, death], return_when=asyncio.FIRST_COMPLETED)
        if reply.done() and not reply.exception() and reply.result().endswith(b"\n"):
            return Exit(**json.loads(reply.result()))  # json, unlike msgspec, reads NaN
        code = await death
        return Exit(code=code, error="" if code else "the worker ended without an answer")
    finally:
        reply.cancel()
        death.cancel()


def _json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value)).encode()


def _placed(job: Job, scratch: Path) -> Job:
    """The job with its inputs written out, and its scratch folder made if it names one."""
    parts = _json((job.argv, job.env, job.request)).decode()
    if SCRATCH not in parts and not job.inputs:
        return job
    scratch.mkdir(parents=True, exist_ok=True)
    for name, content in job.inputs.items():
        (scratch / name).write_bytes(content)
    argv, env, request = json.loads(parts.replace(SCRATCH, json.dumps(str(scratch))[1:-1]))
    return msgspec.structs.replace(job, argv=tuple(argv), env=env, request=request)
