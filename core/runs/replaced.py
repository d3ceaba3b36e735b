"""Whose a file is, and the copies of those that were the user's when we wrote over them.

A file is a run's own for as long as it stays as that run wrote it, and the run is there to give it
again. Any other is the user's: it is copied before it is replaced, and they are told where to.
"""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.files.home import home, private_folder
from mpconsole.core.files.reading import file_digest
from mpconsole.core.files.writing import append_line, replacing, write_atomically
from mpconsole.core.runs.folder import RunFolder

_MOST_NAMED = 3  # files of one folder, each in a warning of its own


class _Written(msgspec.Struct):
    """The last thing that a run wrote to a path."""

    run: str
    digest: str


def note_written(folder: RunFolder, path: Path) -> None:
    if path.is_file():
        with suppress(OSError):  # the file then passes for the user's, which is the safe side
            write_atomically(
                _record(path), msgspec.json.encode(_Written(folder.id, file_digest(path)))
            )


def was_written(path: Path) -> bool:
    """Whether a run has written to this path, though it be deleted, or the file edited since."""
    return _record(path).exists()


def is_users(path: Path) -> bool:
    """Whether there is a file which no run can give again."""
    if not path.is_file():
        return False
    writer = _writer(path)
    return writer is None or writer.gone


def copy_to_run(folder: RunFolder, path: Path) -> Path:
    """Copy a file to the run's `replaced/`, under a name that no other content has there."""
    copy, number = folder.replaced / path.name, 1
    while copy.exists() and file_digest(copy) != file_digest(path):
        number += 1
        copy = folder.replaced / f"{path.stem}.{number}{path.suffix}"
    return _copied(path, copy)


def copy_to_home(path: Path) -> Path:
    """Copy a file to the home's `replaced/`, from which nothing is ever removed."""
    return _copied(path, private_folder("replaced") / file_digest(path)[:8] / path.name)


def rescue_copies(folder: RunFolder) -> list[Path]:
    """Before a run is deleted. Returns where its copies of the user's files are now."""
    return [copy_to_home(file) for file in sorted(folder.replaced.rglob("*")) if file.is_file()]


def note_replaced(folder: RunFolder, path: Path, copy: Path) -> None:
    append_line(folder.replacements, json.dumps([str(path), copy.name]) + "\n")


def replacements(folder: RunFolder) -> dict[Path, Path]:
    """By its copy, each file of the user's that the run or an export of it has replaced."""
    found = {}
    with suppress(FileNotFoundError):
        for line in folder.replacements.read_bytes().splitlines():
            with suppress(ValueError):  # a line that a kill has cut
                path, name = json.loads(line)
                found[folder.replaced / name] = Path(path)
    return found


def replaced_notice(path: Path, copy: Path) -> str:
    return f"your {path} was replaced: the old one is {copy}"


def replaced_notices(folder: RunFolder) -> Iterator[str]:
    """Many files of one folder, such as the logs that an earlier release saved, share one."""
    by_folder = defaultdict(list)
    for copy, path in replacements(folder).items():
        by_folder[path.parent].append(replaced_notice(path, copy))
    for parent, notices in by_folder.items():
        if len(notices) <= _MOST_NAMED:
            yield from notices
        else:
            files = f"{len(notices)} of your files in {parent}"
            yield f"{files} were replaced: the old ones are in {folder.replaced}"


def _writer(path: Path) -> RunFolder | None:
    try:
        written = msgspec.json.decode(_record(path).read_bytes(), type=_Written)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None
    return RunFolder(home() / "runs" / written.run) if written.digest == file_digest(path) else None


def _record(path: Path) -> Path:
    """Among the runs, so that these go too when all runs do, and ids start again."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return home() / "runs" / ".written" / name


def _copied(path: Path, copy: Path) -> Path:
    with replacing(copy) as temporary:
        shutil.copy(path, temporary)
    return copy
