"""Rounded weights in the cache, a file each, so that an interrupted rounding carries on."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mpconsole.core.errors import RunError
from mpconsole.core.files.writing import replacing
from mpconsole.core.precision.inventory import Weight

STORED_DTYPE = torch.bfloat16  # holds every code exactly, and any code times a power of two
_SCALES = "scales"


@dataclass(frozen=True)
class RoundedWeights:
    """A folder named FORMAT-KEY. Its tensors have their parameters' shapes, or one expert's.

    They are values or, for a packed checkpoint, codes with their [outputs, blocks] of scales.
    In one of llama.cpp's types they are [outputs, bytes].
    """

    folder: Path

    @property
    def format(self) -> str:
        return self.folder.name.rpartition("-")[0]

    def __contains__(self, weight: Weight) -> bool:
        return self._path(weight.name, weight.experts - 1).exists()

    def save(
        self, name: str, tensor: Tensor, expert: int = 0, scales: Tensor | None = None
    ) -> None:
        dtype = STORED_DTYPE if tensor.is_floating_point() else tensor.dtype
        stored = {name: tensor.to("cpu", dtype).contiguous()}
        stored |= {} if scales is None else {_SCALES: scales.cpu().contiguous()}
        with replacing(self._path(name, expert)) as temporary:
            try:
                save_file(stored, temporary, {"crc32": _checksum(stored)})
            except SafetensorError as error:
                raise RunError(f"cannot write to {self.folder}: {error}") from None

    def intact(self, weight: Weight) -> bool:
        try:
            for expert in range(weight.experts):
                self.load(weight.name, expert)
        except RunError:
            return False
        return True

    def load(self, name: str, expert: int = 0) -> Tensor:
        return self._read(name, expert)[name]

    def scales(self, name: str, expert: int = 0) -> Tensor:
        return self._read(name, expert)[_SCALES]

    def checksum(self, weight: Weight) -> str:
        """As recorded when it was saved, so without reading it."""
        sums = []
        for expert in range(weight.experts):
            with self._opened(weight.name, expert) as file:
                sums.append(str((file.metadata() or {}).get("crc32")))
        return " ".join(sums)

    def _read(self, name: str, expert: int) -> dict[str, Tensor]:
        with self._opened(name, expert) as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if _checksum(tensors) != (file.metadata() or {}).get("crc32"):
                raise self._damaged(name)
        return tensors

    @contextmanager
    def _opened(self, name: str, expert: int) -> Iterator[Any]:
        try:
            with safe_open(self._path(name, expert), "pt") as file:
                yield file
        except (OSError, SafetensorError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> RunError:
        return RunError(
            f"the rounded {name} is missing or damaged in {self.folder}: "
            "run the search again, which rounds it anew"
        )

    def _path(self, name: str, expert: int) -> Path:
        return self.folder / (f"{name}.{expert}.safetensors" if expert else f"{name}.safetensors")


def _checksum(tensors: dict[str, Tensor]) -> str:
    return "-".join(
        str(zlib.crc32(tensors[key].view(torch.uint8).numpy().data)) for key in sorted(tensors)
    )
