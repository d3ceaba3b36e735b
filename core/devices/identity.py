"""Names for processes that outlast a reused pid, a reboot and a shared home."""

import functools
import os
import socket
from pathlib import Path

import msgspec
import psutil

_CLOCK_TICK = 0.011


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
