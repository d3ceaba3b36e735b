"""A checkpoint's tensors where they lie: mapped from their files, one at a time."""

import math
import mmap
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mpconsole.core.errors import InputError

_LENGTH_BYTES = 8  # of the header's length, with which a safetensors file starts
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint, or one expert of it as a stack of one."""

    key: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    file: Path
    offset: int
    first: int = 0  # the expert

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    @property
    def is_readable(self) -> bool:
        return self.dtype in _DTYPES

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.torch_dtype.itemsize

    @property
    def on_disk(self) -> tuple["Stored", ...]:
        return (self,)

    def expert(self, index: int) -> "Stored":
        one = replace(self, shape=(1, *self.shape[1:]), first=index)
        return replace(one, offset=self.offset + index * one.nbytes)

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        """Mapped from its file, read-only. Only dequantising is done on `device`."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.torch_dtype)
        return self._viewed(numpy.frombuffer(_mapped(self.file), "u1", self.nbytes, self.offset))

    def read_rows(self, rows: slice, device: torch.device | str = "cpu") -> Tensor:
        """Some rows of a matrix, or of each expert's. Where it can, it decodes no others."""
        return self.read(device)[..., rows, :]

    def writable(self) -> Tensor:
        return self._viewed(numpy.memmap(self.file, "u1", "r+", self.offset, (self.nbytes,)))

    def _viewed(self, data: numpy.ndarray) -> Tensor:
        return torch.from_numpy(data).view(self.torch_dtype).view(self.shape)


_mappings: WeakValueDictionary[tuple[Path, int], mmap.mmap] = WeakValueDictionary()
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def _mapped(file: Path) -> mmap.mmap:
    """Each mapping keeps its file open, so the tensors that are in use share one."""
    key = file, file.stat().st_mtime_ns
    if (mapping := _mappings.get(key)) is None:
        with file.open("rb") as opened:
            mapping = _mappings[key] = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return mapping


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_shard(file: Path) -> dict[str, Stored]:
    """Reads only the header."""
    try:
        with safe_open(file, "np"), file.open("rb") as opened:  # the library checks it
            header = opened.read(int.from_bytes(opened.read(_LENGTH_BYTES), "little"))
    except (OSError, SafetensorError):
        raise InputError(f"{file} is missing, damaged or incomplete: fetch it again") from None
    entries = msgspec.json.decode(header)
    entries.pop("__metadata__", None)
    start = _LENGTH_BYTES + len(header)
    return {
        key: Stored(key, entry.dtype, entry.shape, file, start + entry.data_offsets[0])
        for key, entry in msgspec.convert(entries, dict[str, _Entry]).items()
    }


def read_ahead(tensors: Iterable[Stored]) -> None:
    """Brings them into the page cache, in the background."""

    def touch(pieces: list[Stored]) -> None:
        for piece in pieces:
            piece.read().flatten().view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()

    pieces = [piece for tensor in tensors for piece in tensor.on_disk]
    threading.Thread(target=touch, args=(pieces,), daemon=True).start()


def write_shard(file: Path, tensors: Iterable[Stored]) -> dict[str, Stored]:
    """Copies them, an expert at a time. The library would hold the whole file in memory."""
    ordered = sorted(tensors, key=lambda one: -one.torch_dtype.itemsize)  # so aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for one in ordered:
        entries[one.key] = _Entry(one.dtype, one.shape, (end, end := end + one.nbytes))
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    with file.open("wb") as opened:
        opened.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for one in ordered:
            for part in map(one.expert, range(one.shape[0])) if len(one.shape) == 3 else [one]:
                opened.write(part.read().flatten().view(torch.uint8).numpy().data)
    return read_shard(file)
