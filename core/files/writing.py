"""Writes that either happen whole or not at all, and can be previewed first."""

import difflib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import read_text

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class ExportFolder:
    path: Path
    write: Callable[[], list[str]]  # returns what a person must be told of it


@dataclass(frozen=True)
class ExportFile:
    path: Path
    text: str
    notes: tuple[str, ...] = ()  # what a person must be told before relying on the file
    checkpoint: ExportFolder | None = None  # the weights without which the file is of no use

    def difference(self) -> str:
        """A unified diff from the file that is there now; empty if nothing would change."""
        before = read_text(self.path) if self.path.is_file() else ""
        lines = difflib.unified_diff(
            before.splitlines(), self.text.splitlines(), str(self.path), "export", lineterm=""
        )
        return "\n".join(lines)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block ends well.

    A symbolic link is written through, and an existing file keeps its permissions.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with _blaming(path):
            yield temporary
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """The error of a full disk names no file, or the source of a copy. Have it name this one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_stream(path: Path) -> bool:
    """Whether it is such as /dev/null or a pipe, which holds nothing that a write could replace."""
    return path.is_char_device() or path.is_fifo()


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if is_stream(path):  # a rename would replace /dev/null itself
        with _blaming(path):
            path.write_bytes(data)
        return
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def check_writable(path: Path, *, folder: bool = False) -> None:
    """Refuse a path that a later write would fail on. Changes nothing."""
    try:
        _probe(path.resolve(), folder)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _probe(path: Path, folder: bool) -> None:
    if path.exists():
        if path.is_dir() != folder:
            raise InputError(f"cannot write {path}: it is {'not ' if folder else ''}a folder")
        if not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        if is_stream(path):
            return
    nearest = path if path.is_dir() else next(p for p in path.parents if p.exists())
    if scheme := next((part for part in path.relative_to(nearest).parts if part[-1] == ":"), ""):
        raise InputError(f"cannot write to a {scheme}// address: give a path on this host")
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is not a folder")
    # Permission bits say nothing for root, nor of a read-only mount: only a write tells.
    probe = nearest / f".{secrets.token_hex(8)}.tmp"
    probe.touch()
    probe.unlink()


def append_line(path: Path, line: str) -> None:
    """One write, so that the lines of two runs never mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _blaming(path), path.open("ab+") as file:
        size = file.seek(0, os.SEEK_END)
        unfinished = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * unfinished + line.encode())
