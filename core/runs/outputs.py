"""The files that a run names as its result, which a later run or an editor may have replaced.

A run keeps a copy of each when it ends, and from then on points at whichever is still its own.
"""

import filecmp
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.files import cache
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.state import RunState

_LARGEST_COPY = 64 << 20
_CLOCK_SLACK = 2.0  # seconds, between this host and a file server

CARD_NAME = "README.md"  # in a checkpoint's folder

_Stamps = dict[str, tuple[int, int]]  # by a file's name, its size and its time of change


class Changed(msgspec.Struct, frozen=True):
    path: Path  # as the run names it
    copy: str | None  # of what the run wrote there
    warning: str


def keep_outputs(state: RunState, only: Iterable[Path] | None = None) -> None:
    """Take the run's outputs, or those of them that it has `only` just written, as its own."""
    paths = set(_outputs(state).values())
    stamps = _stamps(state.folder)
    for path in filter(os.path.exists, paths if only is None else paths & set(only)):
        files, copy = _files(path), copy_of(state.folder, path)
        stamps[str(path)] = {name: _stamp(file) for name, file in files.items()}
        shutil.rmtree(copy.parent, ignore_errors=True)
        if sum(size for size, _ in stamps[str(path)].values()) <= _LARGEST_COPY:
            for name, file in files.items():
                write_atomically(copy / name if path.is_dir() else copy, file.read_bytes())
    if stamps:
        write_atomically(_index(state.folder), msgspec.json.encode(stamps))


def forget_outputs(folder: RunFolder) -> None:
    """For a run that goes on, and will write them again."""
    shutil.rmtree(folder.outputs, ignore_errors=True)


def changed_outputs(state: RunState) -> list[Changed]:
    if state.active:
        return []
    stamps, changed = _stamps(state.folder), []
    for named, path in _outputs(state).items():
        copy = copy_of(state.folder, path)
        with suppress(OSError):
            if str(path) in stamps:
                differs = _differs(path, stamps[str(path)], copy)
            else:  # it has no copy, as after a kill
                files = (file for name, file in _files(path).items() if _counts(path, name))
                last = max((file.stat().st_mtime for file in files), default=0.0)
                differs = state.status == "done" and last > state.updated + _CLOCK_SLACK
            if differs:
                kept = str(copy) if copy.exists() else None
                changed.append(Changed(named, kept, _warning(state, path, kept)))
    return changed


def _warning(state: RunState, path: Path, copy: str | None) -> str:
    said = f"{path} {'has changed' if path.exists() else 'is gone'} since run {state.id} wrote it"
    if copy:
        return f"{said}: the run's own copy is {copy}"
    for format, suggested in kind_named(state.kind).export_formats(state).items():
        if path == suggested:
            return (
                f"{said}: `mpconsole export {state.id} --format {format} --to FILE` gives it back"
            )
    return f"{said}: `mpconsole rerun {state.id}` makes it again"


def _outputs(state: RunState) -> dict[Path, Path]:
    """Where each file is, by its path as the run names it."""
    here = Path(state.values["workdir"])
    files = kind_named(state.kind).files(state)
    return {named: here / named.expanduser() for named in files.values()}


def _differs(path: Path, stamps: _Stamps, copy: Path) -> bool:
    folder, copies = (path, copy) if path.is_dir() else (path.parent, copy.parent)

    def same(name: str) -> bool:
        try:
            untouched = _stamp(folder / name) == stamps[name]
            return untouched or filecmp.cmp(folder / name, copies / name, shallow=False)
        except FileNotFoundError:
            return False

    return not (path.exists() and all(same(name) for name in stamps if _counts(path, name)))


def _counts(path: Path, name: str) -> bool:
    """A checkpoint is the same whatever its card says, or the hidden file that lists its files."""
    return not (path.is_dir() and (name == CARD_NAME or name.startswith(".")))


def _files(path: Path) -> dict[str, Path]:
    """By their names within a folder. What is in its hidden folders is no part of a result."""
    if not path.is_dir():
        return {path.name: path} if path.is_file() else {}
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {name: file for name, file in files.items() if not (name[0] == "." and "/" in name)}


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def copy_of(folder: RunFolder, path: Path) -> Path:
    """Where the run keeps its copy of an output, if that is not too large."""
    return folder.outputs / cache.digest(str(path))[:6] / path.name


def _index(folder: RunFolder) -> Path:
    return folder.outputs / "index.json"


def _stamps(folder: RunFolder) -> dict[str, _Stamps]:
    try:
        return msgspec.json.decode(_index(folder).read_bytes(), type=dict[str, _Stamps])
    except (OSError, msgspec.MsgspecError):
        return {}
