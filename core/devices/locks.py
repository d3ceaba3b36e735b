"""Locks shared by all runs and users of a host. The kernel frees them when their holders die."""

import fcntl
import getpass
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.devices.identity import ProcessId


class Holder(msgspec.Struct, frozen=True):
    user: str
    run: str
    process: ProcessId

    @classmethod
    def this_process(cls, run: str) -> "Holder":
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's uid may have no name
            user = str(os.getuid())
        return cls(user, run, ProcessId.own())

    def __str__(self) -> str:
        return f"run {self.run} of {self.user}"


def try_lock(name: str, holder: Holder) -> int | None:
    """The lock's descriptor, or None if it is taken. A child that inherits it holds it too."""
    descriptor = _open(name)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    with suppress(OSError):  # the name is a courtesy: a full disk must not cost the lock
        os.ftruncate(descriptor, 0)
        os.write(descriptor, msgspec.json.encode(holder))
    return descriptor


def holder_of(name: str) -> Holder | None:
    descriptor = _open(name)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        with suppress(msgspec.MsgspecError):
            return msgspec.json.decode(os.read(descriptor, 4096), type=Holder)
    finally:
        os.close(descriptor)
    return None


def lock_folder() -> Path:
    """Not under the home, which may be shared between hosts, nor `$TMPDIR`, which is a user's."""
    folder = Path(os.environ.get("MPCONSOLE_LOCKS") or "/tmp/mpconsole-locks")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder


def _open(name: str) -> int:
    path = lock_folder() / (re.sub(r"[^\w.-]", "-", name) + ".lock")
    flags = os.O_RDWR | os.O_NOFOLLOW
    # In a sticky folder, Linux refuses O_CREAT on another user's file.
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)
    os.fchmod(descriptor, 0o666)
    return descriptor
