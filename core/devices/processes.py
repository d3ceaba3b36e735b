"""Child processes: an id that outlives a pid; starting and ending them."""

import asyncio
import functools
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

_CLOCK_TICK = 0.011

# Descendants inherit these variables, so even one that left its group and its parent is found.
RUN_MARKER = "MPCONSOLE_RUN"
CHILD_MARKER = "MPCONSOLE_CHILD"
GRACE_SECONDS = 3.0


class ProcessId(msgspec.Struct, frozen=True):
    host: str
    boot: str
    pid: int
    started: float  # seconds after boot, which setting the clock does not move

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(socket.gethostname(), _boot(), pid, _started(pid) or 0.0)

    @classmethod
    def own(cls) -> "ProcessId":
        return cls.of(os.getpid())

    @property
    def local(self) -> bool:
        return self.host == socket.gethostname()

    def alive(self) -> bool:
        """Another host's process counts as alive: nothing here can tell otherwise."""
        if not self.local:
            return True
        started = _started(self.pid) if self.boot == _boot() else None
        return started is not None and abs(started - self.started) < _CLOCK_TICK


@functools.cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time()))


def _started(pid: int) -> float | None:
    """None for a process that is gone, or a zombie."""
    try:
        if psutil.LINUX:  # psutil goes by way of the wall clock, which can be set meanwhile
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return None if fields[0] in b"ZX" else int(fields[19]) / os.sysconf("SC_CLK_TCK")
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except (psutil.Error, OSError, IndexError):
        return None


@dataclass(frozen=True)
class Child:
    process: asyncio.subprocess.Process
    mark: str


async def spawn(
    argv: Sequence[str],
    *,
    cwd: str,
    env: Mapping[str, str | None],
    log: Path,
    locks: Sequence[int],
    stdin: int,
) -> Child:
    """`env` changes our own environment, where None removes a variable."""
    mark = secrets.token_hex(8)
    changed = {**os.environ, "PYTHONUNBUFFERED": "1", **env, CHILD_MARKER: mark}
    # A file, not a pipe: pipes block on grandchildren, and fill when nobody reads.
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *argv,
            cwd=cwd or None,
            env={name: value for name, value in changed.items() if value is not None},
            stdin=stdin,
            stdout=output,
            stderr=output,
            pass_fds=locks,
            start_new_session=True,
        )
    return Child(process, mark)


async def end(child: Child) -> None:
    """End a child and all that it started, and wait until they are gone.

    One that ended well and left its group empty is not looked into, which would cost a pass over
    the host's processes for every trial. A daemon of its making is ended with the run.
    """
    process = child.process
    if process.returncode == 0 and not _signal_group(process.pid, 0):
        return
    ending = asyncio.ensure_future(
        asyncio.to_thread(end_all, [process.pid], CHILD_MARKER, child.mark)
    )
    try:
        await asyncio.shield(ending)
    finally:
        await ending  # a cancel must not hand the device on while it is still in use


def end_all(leaders: Iterable[int], marker: str, mark: str) -> None:
    """End some process groups, their descendants, and every process that carries the mark.

    SIGTERM comes first, so that a driver can release its card. A process that is stuck in a
    driver outlasts even SIGKILL: it is left behind, with the lock on its card.
    """
    groups = set(leaders)
    for ending in (signal.SIGTERM, signal.SIGKILL):
        found = groups | _groups_of_descendants(groups) | _marked_groups(marker, mark)
        groups = {group for group in found - {os.getpgrp()} if _signal_group(group, ending)}
        if not groups:
            return
        for group in groups:  # a stopped process acts on SIGTERM only once it runs
            _signal_group(group, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while (groups := _living(groups)) and time.monotonic() < deadline:
            time.sleep(0.02)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _marked_groups(marker: str, mark: str) -> set[int]:
    groups = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if psutil.Process(pid).environ().get(marker) == mark:
                groups.add(os.getpgid(pid))
    return groups


def _groups_of_descendants(leaders: Iterable[int]) -> set[int]:
    groups = set()
    for leader in leaders:
        with suppress(psutil.Error):
            for descendant in psutil.Process(leader).children(recursive=True):
                with suppress(OSError):
                    groups.add(os.getpgid(descendant.pid))
    return groups


def _living(groups: set[int]) -> set[int]:
    """Zombies do not count: in a container nobody may ever reap them."""
    living = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            group = os.getpgid(pid)
            if group in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                living.add(group)
    return living
