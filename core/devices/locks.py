"""Locks shared by all runs and users of a host. The kernel frees them when their holders die."""

from __future__ import annotations

import asyncio
import fcntl
import getpass
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from mpconsole.core.devices.processes import ProcessId

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Holder:
    user: str = ""
    run: str = ""
    process: ProcessId | None = None
    folder: str = ""  # the run's
    since: float = 0.0  # when its runner started, which is its place in every queue

    @classmethod
    def this_process(cls, run: str, folder: str) -> Holder:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's uid may have no name
            user = str(os.getuid())
        return cls(user, run, ProcessId.own(), folder, time.time())

    @classmethod
    def from_json(cls, fields: Any) -> Holder:
        process = fields["process"] and ProcessId(**fields["process"])
        texts = {name: str(fields[name]) for name in ("user", "run", "folder")}
        return cls(process=process, since=float(fields["since"]), **texts)

    def __str__(self) -> str:
        return f"run {self.run} of {self.user}" if self.run else "another run"


async def acquire(
    names: Collection[str], holder: Holder, waiting: Callable[[str, Holder | None], Awaitable[None]]
) -> dict[str, int]:
    """Queue for some locks, and return their descriptors. A child that inherits one holds it too.

    All are taken at once, so two runs never each hold what the other waits for. Meanwhile
    `waiting` is told, again and again, of a lock in the way and who holds it, if anyone does yet.
    """
    with ExitStack() as queues:
        tickets = [queues.enter_context(_ticket(name, holder.since)) for name in names]
        while not all(map(_is_first, tickets)) or (taken := try_lock(names, holder)) is None:
            held = ((name, other) for name in names if (other := holder_of(name)))
            await waiting(*next(held, (next(iter(names)), None)))
            await asyncio.sleep(_POLL_SECONDS)
        return taken


def wait_reason(what: str, holder: Holder | None) -> str:
    return f"waiting for {what}, " + (f"held by {holder}" if holder else "behind an earlier run")


def try_lock(names: Collection[str], holder: Holder) -> dict[str, int] | None:
    """All the locks, or none."""
    taken = {}
    with ExitStack() as undo:
        for name in names:
            taken[name] = _open(_path(name))
            undo.callback(os.close, taken[name])
            if not try_flock(taken[name]):
                return None
        undo.pop_all()
    for descriptor in taken.values():
        with suppress(OSError):  # the name is a courtesy: a full disk must not cost the lock
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, json.dumps(asdict(holder)).encode(), 0)
    return taken


def try_flock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def holder_of(name: str) -> Holder | None:
    return _holder(_path(name))


def names(prefix: str) -> list[str]:
    """The locks, held or not, whose names start so."""
    return sorted(unquote(path.stem) for path in lock_folder().glob(f"{_quoted(prefix)}*.lock"))


def lock_folder() -> Path:
    """Not under the home, which may be shared between hosts, nor `$TMPDIR`, which is a user's."""
    return Path(os.environ.get("MPCONSOLE_LOCKS") or "/tmp/mpconsole-locks").expanduser()


@contextmanager
def _ticket(name: str, since: float) -> Iterator[Path]:
    """A place in a lock's queue: a file that sorts by age, and is locked while its run waits."""
    ticket = lock_folder() / f"{_quoted(name)}@{since:020.6f}-{secrets.token_hex(4)}.wait"
    unseen = ticket.with_suffix(".new")  # until it is locked, it would pass for a dead run's
    descriptor = _open(unseen)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield unseen.rename(ticket)
    finally:
        ticket.unlink(missing_ok=True)
        os.close(descriptor)


def _is_first(ticket: Path) -> bool:
    for other in ticket.parent.glob(f"{ticket.name.partition('@')[0]}@*.wait"):
        if other.name < ticket.name:
            if _holder(other):
                return False
            with suppress(OSError):  # another user's stays, and is passed over
                other.unlink()
    return True


def _holder(path: Path) -> Holder | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        if try_flock(descriptor, fcntl.LOCK_SH):
            return None
        return Holder.from_json(json.loads(os.pread(descriptor, 4096, 0)))
    except (OSError, ValueError, TypeError, KeyError):
        return Holder()
    finally:
        os.close(descriptor)


def _quoted(name: str) -> str:
    return quote(name, safe=":")


def _path(name: str) -> Path:
    return lock_folder() / f"{_quoted(name)}.lock"


def _open(path: Path) -> int:
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    flags = os.O_RDWR | os.O_NOFOLLOW
    # In a sticky folder, Linux refuses O_CREAT on another user's file.
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)
    os.fchmod(descriptor, 0o666)
    return descriptor
