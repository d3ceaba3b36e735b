"""The folder of a checkpoint, which we write again and again, and in which the user has files too.

A marker lists the files that we wrote, each with a digest. One that no longer matches was edited.
An edit stays for as long as it can be right: until the file that ours was made from changes. Then
it is set aside, and the user is told. A model card lasts as long as the weights that it describes.
Files that the marker does not list are left alone.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.reading import file_digest
from mpconsole.core.files.writing import replacing, write_atomically
from mpconsole.core.measure.models import SHARD_INDEX, SINGLE_FILE, weight_files
from mpconsole.core.measure.preflight import CHECKPOINT_MARKER, check_checkpoint_folder, check_space
from mpconsole.core.runs.outputs import CARD_NAME

ORIGINAL_CARD = "README.original.md"  # the model's own, which describes other weights

_LOCK = f"{CHECKPOINT_MARKER}.lock"
_SET_ASIDE = ".replaced"  # hidden, so that nothing takes what is in it for part of the model


class _Listed(msgspec.Struct, frozen=True, array_like=True):
    """A line of the marker, with tabs between. It has only the name until the file is written."""

    name: str
    digest: str = ""
    stamp: str = ""  # while its size and its time stay so, a shard need not be read again
    origin: str = ""  # the digest of the model's file that it was made from, or a card's weights


def weights_digest(shards: Set[str]) -> str:
    """Shards are named after their content, so their names tell one set of weights from another."""
    return cache.digest(sorted(shards))[:12]


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []  # what became of the user's edits
        self._listed = _read_marker(path)

    def holds(self, digest: str) -> bool:
        """Whether a loader would get the weights with this digest here, as they were written."""
        try:
            shards = {file.name for file in weight_files(self.path)}
        except InputError:
            return False
        return weights_digest(shards) == digest and all(map(self.has_shard, shards))

    def has_shard(self, name: str) -> bool:
        return (self.path / name).is_file() and not self._is_edited(name)

    def put_shard(self, name: str, write: Callable[[Path], None]) -> None:
        """One that is there is right, unless it was edited."""
        if self.has_shard(name):
            self._list(name, self._listed[name].digest)
            return
        if (self.path / name).exists():
            self._set_aside(name)
        with replacing(self.path / name) as temporary:
            write(temporary)
        self._list(name)

    def put_file(self, name: str, source: Path, adapt: Callable[[Path], str] | None = None) -> None:
        """A copy of one of the model's files, or the text that `adapt` makes of it."""
        origin, before = file_digest(source), self._listed[name]
        text = adapt(source) if adapt else None
        digest = origin if text is None else _text_digest(text)
        if self._is_edited(name) and before.origin == origin:
            if digest != before.digest:
                self._adapt_edit(name, source, adapt)
            else:
                self.notes.append(f"{self.path / name} is kept as you edited it")
            self._listed[name] = _Listed(name, digest, origin=origin)
            return
        if self._make_way(name, digest):
            self._write(name, source, text)
        self._list(name, digest, origin)

    def put_card(self, text: str, weights: str) -> None:
        """For the weights with this digest."""
        before, digest = self._listed.setdefault(CARD_NAME, _Listed(CARD_NAME)), _text_digest(text)
        if self._is_edited(CARD_NAME) and before.origin == weights:
            self.notes.append(f"{self.path / CARD_NAME} is kept as you edited it")
            return
        if self._make_way(CARD_NAME, digest):
            write_atomically(self.path / CARD_NAME, text)
        self._list(CARD_NAME, digest, weights)

    def put_index(self, text: str) -> None:
        """Last, since it switches from one whole set of weights to the next."""
        if (self.path / SINGLE_FILE).exists():  # a loader would take it in place of the index
            self._set_aside(SINGLE_FILE)
        digest = _text_digest(text)
        if self._make_way(SHARD_INDEX, digest):
            write_atomically(self.path / SHARD_INDEX, text)
        self._list(SHARD_INDEX, digest)

    def _adapt_edit(self, name: str, source: Path, adapt: Callable[[Path], str] | None) -> None:
        """The user's config must say how the new weights are stored, and keeps all else."""
        theirs = self._set_aside(name, "brought in step with the new weights")
        try:
            self._write(name, theirs, adapt(theirs) if adapt else None)
        except InputError as error:
            self.notes.append(f"your edits could not be kept in it: {error}")
            self._write(name, source, adapt(source) if adapt else None)

    def _write(self, name: str, source: Path, text: str | None) -> None:
        if text is not None:
            write_atomically(self.path / name, text)
            return
        with replacing(self.path / name) as temporary:
            shutil.copyfile(source, temporary)

    def _make_way(self, name: str, digest: str) -> bool:
        """Set aside what is the user's. False if the file has that content already."""
        file = self.path / name
        if not file.is_file():
            file.unlink(missing_ok=True)  # a write would follow a link that leads nowhere
            return True
        present = file_digest(file)
        if present != digest and (present != self._listed[name].digest or file.is_symlink()):
            self._set_aside(name)
        return present != digest

    def _is_edited(self, name: str) -> bool:
        file, listed = self.path / name, self._listed.get(name)
        if not (listed and listed.digest and file.is_file()) or _stamp(file) == listed.stamp:
            return False
        return file_digest(file) != listed.digest

    def _set_aside(self, name: str, fate: str = "replaced") -> Path:
        file = self.path / name
        places = (self.path / _SET_ASIDE / str(number) / name for number in count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        aside.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():  # a relative one would lead nowhere from its new place
            aside.symlink_to(file.resolve())
            file.unlink()
        else:
            file.rename(aside)
        self.notes.append(f"your {file} was {fate}: the old one is {aside}")
        return aside

    def _list(self, name: str, digest: str = "", origin: str = "") -> None:
        file = self.path / name
        self._listed[name] = _Listed(name, digest or file_digest(file), _stamp(file), origin)

    def _claim(self, names: Set[str]) -> None:
        """List these files before any is written, so that what a crash leaves is tidied later."""
        self._listed = {name: _Listed(name) for name in names} | self._listed
        self._save_marker()

    def _tidy(self, kept: Set[str]) -> None:
        """Remove what we wrote and no longer need, with what a crash left half-written."""
        halves = tuple(f".{Path(name).name}." for name in (*self._listed, CHECKPOINT_MARKER))
        if (card := self._listed.get(CARD_NAME)) and self.holds(card.origin):
            kept = {*kept, CARD_NAME}
        unwanted = self._listed.keys() - kept
        for path in list(self.path.rglob("*")):
            name = str(path.relative_to(self.path))
            if path.suffix == ".tmp" and path.name.startswith(halves):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            elif name in unwanted and path.is_file():
                is_known = self._listed[name].digest or path.suffix == ".safetensors"
                if is_known and not self._is_edited(name):
                    path.unlink()
                else:
                    self._set_aside(name, "removed, as it is no part of the new checkpoint")
        self._listed = {name: self._listed[name] for name in kept}

    def _save_marker(self) -> None:
        lines = ("\t".join(msgspec.structs.astuple(each)) for each in self._listed.values())
        write_atomically(self.path / CHECKPOINT_MARKER, "".join(f"{x}\n" for x in sorted(lines)))


@contextmanager
def rewriting(path: Path, names: Set[str]) -> Iterator[CheckpointFolder]:
    """The folder, for the block to put these files in. Our others are removed if it ends well."""
    path.mkdir(parents=True, exist_ok=True)
    (path / CHECKPOINT_MARKER).touch()
    with _locked(path):
        folder = CheckpointFolder(path)
        folder._claim(names)
        try:
            yield folder
            folder._tidy(names)
        finally:
            folder._save_marker()


def add_card(path: Path, text: str, weights: str) -> list[str]:
    """To a folder that holds the weights with this digest. Returns the notes."""
    with _locked(path):
        folder = CheckpointFolder(path)
        if not folder.holds(weights):
            return [f"{path} has just been rewritten with other weights, so it gets no card"]
        folder.put_card(text, weights)
        folder._save_marker()
    return folder.notes


def copy_checkpoint(source: Path, to: Path, digest: str) -> list[str]:
    """Make `to` hold the weights with this digest, which `source` does. Returns the notes."""
    with _locked(source):
        if not CheckpointFolder(source).holds(digest):
            raise InputError(f"{source} has just been rewritten with other weights")
        shards = {file.name for file in weight_files(source)}
        listed = _read_marker(source).keys() - shards - {SHARD_INDEX}
        others = {name for name in listed if (source / name).is_file()}
        check_checkpoint_folder(to)
        with rewriting(to, {*shards, *others, SHARD_INDEX}) as folder:
            for name in sorted(shards):
                folder.put_shard(name, partial(_link_or_copy, source / name))
            for name in sorted(others):
                folder.put_file(name, source / name)
            folder.put_index((source / SHARD_INDEX).read_text("utf-8"))
    return folder.notes


def _link_or_copy(shard: Path, to: Path) -> None:
    """We never change a shard in place, so on one disk two folders can share it."""
    with suppress(OSError):
        to.hardlink_to(shard)
        return
    check_space(to.parent, shard.stat().st_size, "the checkpoint's next shard")
    shutil.copyfile(shard, to)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Runs of one host queue for the folder. This also keeps out other hosts', and exports."""
    with (path / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _read_marker(path: Path) -> dict[str, _Listed]:
    try:
        lines = (path / CHECKPOINT_MARKER).read_text("utf-8", "replace").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    listed = (msgspec.convert(line.split("\t"), _Listed) for line in lines)
    return {each.name: each for each in listed if ".." not in Path(each.name).parts}


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _stamp(file: Path) -> str:
    status = file.stat()
    return f"{status.st_size}@{status.st_mtime_ns}"
