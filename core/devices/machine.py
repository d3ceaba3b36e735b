"""What can be asked of a host. Questions and answers are plain data, so it may be another host."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from glob import glob
from pathlib import Path
from typing import Any

from mpconsole.core.devices import locks

_WORKERS_NEED = ("msgspec", "numpy", "platformdirs", "psutil", "torch", "yaml")
_WORKERS_PYTHON = (3, 11)


class Machine:
    def __init__(self) -> None:
        # A process stuck in a driver survives SIGKILL. It must not get company at every poll.
        self._stuck: dict[str, subprocess.Popen[bytes]] = {}

    def name(self) -> str:
        return socket.gethostname()

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    def which(self, program: str) -> str | None:
        return shutil.which(program)

    def run(
        self, command: str, seconds: float, unset: Sequence[str]
    ) -> tuple[int | None, str, str]:
        """Its exit code, or None if it hung; then its output and its errors."""
        if command in self._stuck and self._stuck[command].poll() is None:
            return None, "", ""
        try:
            process = subprocess.Popen(
                command.split(),
                env={name: value for name, value in os.environ.items() if name not in unset},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            return 126, "", str(error.strerror)  # as a shell has it
        try:
            out, errors = process.communicate(None, seconds)
        except subprocess.TimeoutExpired:
            return None, "", ""
        finally:
            if process.returncode is None:
                self._abandon(command, process)
        return process.returncode, out.decode(errors="replace"), errors.decode(errors="replace")

    def addresses(self, nodes: str, link: str) -> dict[str, str]:
        """By the name of each device node that matches, the bus address that its link leads to."""
        names = (Path(node).name for node in glob(nodes))  # noqa: PTH207 (the pattern is absolute)
        links = {name: Path(link.format(node=name)) for name in names}
        return {name: to.resolve().name if to.is_symlink() else "" for name, to in links.items()}

    def read(self, pattern: str) -> dict[str, str]:
        """The text of each file that matches, and that this process may read."""
        texts = {}
        for path in glob(pattern):  # noqa: PTH207
            with suppress(OSError):
                texts[path] = Path(path).read_text()
        return texts

    def cores(self) -> int:
        """Those that this process may use."""
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def cpu(self) -> tuple[int, int, int, int]:
        """All its cores, their load in percent, and the bytes of memory used and in all."""
        cores = os.cpu_count() or 1
        total, available = _memory()
        return cores, min(100, round(100 * os.getloadavg()[0] / cores)), total - available, total

    def holders(self, names: Sequence[str], prefix: str) -> dict[str, Any]:
        """Of those locks, and of all whose names start so, the ones that are held."""
        found = {name: locks.holder_of(name) for name in (*names, *locks.names(prefix))}
        return {name: asdict(holder) for name, holder in found.items() if holder}

    def unfit_for_workers(self) -> str:
        """Why this Python cannot run our workers, if it cannot."""
        if sys.version_info < _WORKERS_PYTHON:
            return f"{sys.executable} is older than Python 3.11"
        missing = [name for name in _WORKERS_NEED if not importlib.util.find_spec(name)]
        return f"{sys.executable} lacks {', '.join(missing)}" if missing else ""

    def _abandon(self, command: str, process: subprocess.Popen[bytes]) -> None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipe.close()
        try:
            process.wait(0.5)
        except subprocess.TimeoutExpired:
            self._stuck[command] = process


HERE = Machine()


def _memory() -> tuple[int, int]:
    if sys.platform == "linux":  # another host may lack psutil
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/meminfo").read_text()))
        return int(sizes["MemTotal"]) << 10, int(sizes["MemAvailable"]) << 10
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.available
