"""Child processes: an id that outlives a pid; starting and ending them."""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CLOCK_TICK = 0.011
_LINUX = sys.platform == "linux"  # another host may lack psutil, so there we read /proc ourselves

# Descendants inherit these variables, so even one that left its group and its parent is found.
RUN_MARKER = "MPCONSOLE_RUN"
CHILD_MARKER = "MPCONSOLE_CHILD"
GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class ProcessId:
    host: str
    boot: str
    pid: int
    started: float  # seconds after boot, which setting the clock does not move

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        return cls(socket.gethostname(), _boot(), pid, _started(pid) or 0.0)

    @classmethod
    def own(cls) -> ProcessId:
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


@dataclass(frozen=True)
class _Process:
    pid: int
    parent: int
    group: int
    started: float


@functools.cache
def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    import psutil

    return str(round(psutil.boot_time()))


def _started(pid: int) -> float | None:
    return process.started if (process := _process(pid)) else None


def _process(pid: int) -> _Process | None:
    """None for one that is gone, or a zombie: in a container nobody may ever reap those."""
    if _LINUX:
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] not in b"ZX":
                started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
                return _Process(pid, int(fields[1]), int(fields[2]), started)
        return None
    import psutil

    with suppress(psutil.Error, OSError):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            started = round(process.create_time() - psutil.boot_time(), 2)
            return _Process(pid, process.ppid(), os.getpgid(pid), started)
    return None


def _living() -> Iterator[_Process]:
    if _LINUX:
        pids = [int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal()]
    else:
        import psutil

        pids = psutil.pids()
    return filter(None, map(_process, pids))


def _is_marked(pid: int, marker: str, mark: str) -> bool:
    if _LINUX:
        with suppress(OSError):
            settings = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            return os.fsencode(f"{marker}={mark}") in settings
        return False
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ().get(marker) == mark
    return False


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
        found = groups | _related_groups(groups, marker, mark)
        groups = {group for group in found - {os.getpgrp()} if _signal_group(group, ending)}
        if not groups:
            return
        for group in groups:  # a stopped process acts on SIGTERM only once it runs
            _signal_group(group, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while (groups := _with_members(groups)) and time.monotonic() < deadline:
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


def _with_members(groups: set[int]) -> set[int]:
    return groups & {each.group for each in _living()}


def _related_groups(leaders: set[int], marker: str, mark: str) -> set[int]:
    """Those of the leaders' descendants, and of the marked processes."""
    living, family = list(_living()), set(leaders)
    while children := {each.pid for each in living if each.parent in family} - family:
        family |= children
    return {
        each.group
        for each in living
        if each.pid in family - leaders or _is_marked(each.pid, marker, mark)
    }
