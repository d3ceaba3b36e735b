"""Reading a GGUF file: its header at once, and its tensors' rows as they are needed.

The `gguf` package's reader makes several arrays for each token, which takes many seconds on a
large vocabulary. It also cannot say which tensor has a type that it does not know.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from gguf import GGUFValueType as ValueType
from torch import Tensor

from mpconsole.backends.formats import gguf_blocks
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.measure.checkpoints import GGUF_PART

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # which differ only in that the later may be big-endian
_STRUCT_CODES = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: GgmlType
    shape: tuple[int, ...]  # as NumPy has it, so that a row is the last axis
    file: Path
    offset: int

    @property
    def encoded(self) -> Stored:
        """Its bytes, as [..., rows, bytes of a row]."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.type)
        return Stored(self.name, "U8", tuple(shape), self.file, self.offset)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def block(self) -> int:
        """How many of a row's elements are encoded together."""
        return gguf.GGML_QUANT_SIZES[self.type][0]

    @property
    def layer(self) -> int | None:
        found = re.match(r"blk\.(\d+)\.", self.name)
        return int(found[1]) if found else None

    def expert(self, index: int) -> "GgufTensor":
        """As a stack of one."""
        return replace(self, shape=(1, *self.shape[1:]), offset=self.encoded.expert(index).offset)

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """[rows, columns] in float32. Its experts are one below the other."""
        encoded = self.encoded.read()
        return gguf_blocks.decode(encoded.view(-1, encoded.shape[-1])[rows], self.type.name)


@dataclass(frozen=True)
class GgufFile:
    parts: tuple[Path, ...]
    fields: dict[str, gguf.GGUFValue]
    tensors: dict[str, GgufTensor]

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    @property
    def tokens(self) -> list[str]:
        listed = self.get(gguf.Keys.Tokenizer.LIST)
        return listed if isinstance(listed, list) else []

    @property
    def architecture(self) -> str:
        return str(self.get(gguf.Keys.General.ARCHITECTURE, ""))


def open_gguf(file: Path) -> GgufFile:
    """One that is split may be given by any of its parts."""
    given = _open_part(file)
    count = given.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    if not isinstance(count, int) or count <= 1:
        return given
    if not (named := GGUF_PART.search(file.name)) or int(named[1]) != count:
        raise InputError(
            f"{file} is one of {count} parts, so its name must end as llama.cpp expects: "
            f"-00001-of-{count:05}.gguf for the first"
        )
    stem = file.name[: named.start()]
    names = (f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1))
    paths = tuple(map(file.with_name, names))
    parts = [given if path == file else _open_part(path) for path in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    whole = GgufFile(paths, parts[0].fields, tensors)
    if whole.get(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors)) != len(tensors):
        raise InputError(f"the {count} parts of {file} do not belong together: fetch them again")
    return whole


def _open_part(file: Path) -> GgufFile:
    try:
        with file.open("rb") as opened:
            if opened.read(len(_MAGIC)) != _MAGIC:
                raise InputError(f"cannot read {file}: it is no GGUF file")
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(file, data).read()
    except InputError:  # which is a ValueError too
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (struct.error, ValueError, OverflowError, RecursionError):
        raise InputError(
            f"cannot read {file}: it is damaged or incomplete; fetch it again"
        ) from None


class _Header:
    """Raises ValueError or struct.error where the bytes make no sense."""

    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self._file, self._data, self._place = file, data, len(_MAGIC)

    def read(self) -> GgufFile:
        self._check_version(self._number("I"))
        tensor_count, field_count = self._numbers("Q", 2)
        fields = {self._text(): self._field() for _ in range(field_count)}
        listed = [self._tensor() for _ in range(tensor_count)]
        stated = fields.get(gguf.Keys.General.ALIGNMENT)
        alignment = stated.value if stated else gguf.GGUF_DEFAULT_ALIGNMENT
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(alignment)
        start = self._place + -self._place % alignment
        tensors = {each.name: replace(each, offset=start + each.offset) for each in listed}
        for tensor in tensors.values():
            if not 0 < tensor.encoded.nbytes <= len(self._data) - tensor.offset:
                raise InputError(
                    f"cannot read {self._file}: it is incomplete, and lacks the values of "
                    f"{tensor.name}; fetch it again"
                )
        return GgufFile((self._file,), fields, tensors)

    def _check_version(self, version: int) -> None:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise InputError(
                f"{self._file} is big-endian: convert the model again, without --bigendian"
            )
        if version not in _VERSIONS:
            raise InputError(f"cannot read {self._file}: its GGUF version is {version}, not 2 or 3")

    def _field(self) -> gguf.GGUFValue:
        return self._value(ValueType(self._number("I")))

    def _value(self, kind: ValueType) -> gguf.GGUFValue:
        if kind == ValueType.STRING:
            return gguf.GGUFValue(self._text(), kind)
        if kind != ValueType.ARRAY:
            return gguf.GGUFValue(self._number(_STRUCT_CODES[kind]), kind)
        inner, count = ValueType(self._number("I")), self._number("Q")
        if inner in _STRUCT_CODES:
            return gguf.GGUFValue(list(self._numbers(_STRUCT_CODES[inner], count)), kind, inner)
        return gguf.GGUFValue([self._value(inner).value for _ in range(count)], kind, inner)

    def _tensor(self) -> GgufTensor:
        """Its offset is from the end of the header."""
        name, shape = self._text(), self._numbers("Q", self._number("I"))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise InputError(
                f"{self._file}: {name} is of type number {number}, which the gguf package that is "
                "installed does not know: update it"
            )
        return GgufTensor(name, GgmlType(number), shape or (1,), self._file, offset)

    def _text(self) -> str:
        length = self._number("Q")
        if length > len(self._data) - self._place:
            raise ValueError(length)
        self._place += length
        return self._data[self._place - length : self._place].decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        numbers = struct.unpack_from(layout := f"<{count}{code}", self._data, self._place)
        self._place += struct.calcsize(layout)
        return numbers


def is_decodable(tensor: GgufTensor) -> bool:
    block = torch.zeros(1, gguf.GGML_QUANT_SIZES[tensor.type][1], dtype=torch.uint8)
    try:
        gguf_blocks.decode(block, tensor.type.name)
    except NotImplementedError:
        return False
    return True
