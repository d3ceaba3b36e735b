"""Starting children so that they can be ended, and ending them whole."""

import asyncio
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

# Every descendant of a run inherits this variable, so even one that left its group is found.
RUN_MARKER = "MPCONSOLE_RUN"
GRACE_SECONDS = 3.0


async def spawn(
    argv: Sequence[str],
    *,
    cwd: str,
    env: Mapping[str, str],
    log: Path,
    locks: Sequence[int],
    stdin: int = asyncio.subprocess.DEVNULL,
) -> asyncio.subprocess.Process:
    # A file, not a pipe: pipes block on grandchildren, and fill when nobody reads.
    with log.open("ab") as output:
        return await asyncio.create_subprocess_exec(
            *argv,
            cwd=cwd or None,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=stdin,
            stdout=output,
            stderr=output,
            pass_fds=locks,
            start_new_session=True,
        )


async def end(child: asyncio.subprocess.Process) -> None:
    """End a child, its process group and its descendants, and wait until they are gone."""
    if child.returncode is None or _signal_group(child.pid, 0):
        ending = asyncio.ensure_future(asyncio.to_thread(end_groups, [child.pid]))
        try:
            await asyncio.shield(ending)
        finally:
            await ending  # a cancel must not hand the device on while it is still in use
    await child.wait()


def end_groups(groups: Iterable[int]) -> None:
    """SIGTERM first, so that a driver can release its card; then SIGKILL."""
    targets = set(groups) - {os.getpgrp()}
    targets |= _groups_of_descendants(targets)
    for ending in (signal.SIGTERM, signal.SIGKILL):
        targets = {group for group in targets if _signal_group(group, ending)}
        deadline = time.monotonic() + GRACE_SECONDS
        while targets and (targets := targets & _living_groups()) and time.monotonic() < deadline:
            time.sleep(0.02)


def marked_groups(marker: str) -> set[int]:
    """The process groups of all that a run started on this host."""
    groups = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(RUN_MARKER) == marker:
                groups.add(os.getpgid(process.pid))
    return groups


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


def _groups_of_descendants(leaders: Iterable[int]) -> set[int]:
    groups = set()
    for leader in leaders:
        with suppress(psutil.Error):
            for descendant in psutil.Process(leader).children(recursive=True):
                with suppress(OSError):
                    groups.add(os.getpgid(descendant.pid))
    return groups - {os.getpgrp()}


def _living_groups() -> set[int]:
    """Zombies do not count: in a container nobody may ever reap them."""
    groups = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                groups.add(os.getpgid(process.pid))
    return groups
