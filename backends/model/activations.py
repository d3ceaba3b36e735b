"""Tensors that a pass needs again: in memory while there is room, and beyond that on disk."""

import fcntl
import pickle
import shutil
import time
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.files.writing import replacing

_SECTION = "activations"
_STALE_SECONDS = 3 * 24 * 3600  # so long can a stopped pass wait for its resume


class Activations:
    """A key says all that decides its value, so a later process can use what is on disk."""

    def __init__(self, folder: Path, device: torch.device, room: int, lasting: bool = True) -> None:
        self.folder = folder
        self.room = room  # bytes of memory
        self._device = device
        self._lasting = lasting  # whether a file must outlast a power cut
        self._in_memory: dict[str, tuple[Any, int]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._in_memory or (self.folder / key).exists()

    def __setitem__(self, key: str, value: Any) -> None:
        del self[key]
        value = tree_map_only(Tensor, _alone, value)
        size = sum(each.nbytes for each in tree_leaves(value) if isinstance(each, Tensor))
        if size < self.room:
            self._in_memory[key], self.room = (value, size), self.room - size
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._lasting:
            with replacing(self.folder / key) as temporary, temporary.open("wb") as file:
                torch.save(value, file)
        else:
            with (self.folder / key).open("wb") as file:
                torch.save(value, file)

    def __getitem__(self, key: str) -> Any:
        if key in self._in_memory:
            return self._in_memory[key][0]
        try:
            return torch.load(self.folder / key, self._device, weights_only=True, mmap=True)
        except (OSError, RuntimeError, pickle.UnpicklingError):
            shutil.rmtree(self.folder, ignore_errors=True)
            raise RunError(f"a file in {self.folder} was lost or damaged: try again") from None

    def __delitem__(self, key: str) -> None:
        if key in self._in_memory:
            self.room += self._in_memory.pop(key)[1]
        else:
            (self.folder / key).unlink(missing_ok=True)

    def pop(self, key: str) -> Any:
        value = self[key]
        del self[key]
        return value


def _alone(tensor: Tensor) -> Tensor:
    """A view would keep, and save, all of its base."""
    tensor = tensor.detach()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


class Scratch:
    """A folder of the cache that one worker holds. Its next holder finds what a kill left there."""

    def __init__(self, key: str) -> None:
        self.folder = cache.entry(_SECTION, key, "")
        for other in self.folder.parent.iterdir():
            with suppress(FileNotFoundError):  # its worker has just ended
                if time.time() - other.stat().st_mtime > _STALE_SECONDS and (lock := _lock(other)):
                    with lock:
                        shutil.rmtree(other, ignore_errors=True)
        self._lock = _lock(self.folder)
        if self._lock is None:
            self.folder = Path(mkdtemp(dir=self.folder.parent))
            self._lock = _lock(self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock:
            self._lock.close()


def _lock(folder: Path) -> IO[bytes] | None:
    folder.mkdir(exist_ok=True)
    file = (folder / "lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
