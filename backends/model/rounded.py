"""Rounded weights in the cache, a file each, so that an interrupted rounding carries on."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mpconsole.core.errors import RunError
from mpconsole.core.files.writing import write_atomically

# Every value of a format that we round to is exact in bfloat16.
STORED_DTYPE = torch.bfloat16


class RoundedWeights:
    """A folder named FORMAT-KEY. Its tensors have their parameters' own shapes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.format = folder.name.rpartition("-")[0]

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensor: Tensor) -> None:
        stored = tensor.to("cpu", STORED_DTYPE).contiguous()
        write_atomically(self._path(name), save({name: stored}, {"crc32": _checksum(stored)}))

    def intact(self, name: str) -> bool:
        try:
            self.load(name)
        except RunError:
            return False
        return True

    def load(self, name: str) -> Tensor:
        with self._opened(name) as file:
            tensor: Tensor = file.get_tensor(name)
        if _checksum(tensor) != self.checksum(name):
            raise self._damaged(name)
        return tensor

    def checksum(self, name: str) -> str:
        """As recorded when the tensor was saved, so without reading it."""
        with self._opened(name) as file:
            return str((file.metadata() or {}).get("crc32"))

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self._path(name), "pt") as file:
                yield file
        except (OSError, SafetensorError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> RunError:
        return RunError(
            f"the rounded {name} is missing or damaged in {self.folder}: "
            "run the search again, which rounds it anew"
        )

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _checksum(tensor: Tensor) -> str:
    return str(zlib.crc32(tensor.view(torch.uint8).numpy().data))
