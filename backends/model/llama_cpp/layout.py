"""A GGUF file before its types are chosen, and the writing of it once they are."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from numpy.typing import NDArray
from torch import Tensor

from mpconsole.backends.model.matrices import Matrix, Setting
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.serving import progress
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import replacing
from mpconsole.core.measure.preflight import check_space
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import aligned, known
from mpconsole.core.precision.inventory import GgufTensors

FLOAT_TYPES = {
    GgmlType.F32: torch.float32,
    GgmlType.F16: torch.float16,
    GgmlType.BF16: torch.bfloat16,
}


class Part(NamedTuple):
    """Some rows of a tensor, which are rows of one of the model's weights."""

    weight: str
    expert: int
    rows: Tensor  # of the weight, as [outputs, inputs]
    places: Tensor  # in the tensor, with its experts one below the other


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]  # as NumPy has it, so that a row is the last axis
    parts: tuple[Part, ...] = ()  # of one whose type is ours to choose
    # Any other has its type, and gives its bytes.
    type: GgmlType = GgmlType.F32
    read: Callable[[LoadedModel], NDArray[Any]] | None = None

    def nbytes(self, kind: GgmlType) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, kind))


@dataclass(frozen=True)
class Layout:
    architecture: str
    metadata: Mapping[str, gguf.GGUFValue]
    tensors: list[FileTensor]
    notes: tuple[str, ...] = ()

    def summary(self) -> GgufTensors:
        by_weight: dict[str, Counter[str]] = {}
        for tensor in self.tensors:
            for part in tensor.parts:
                elements = len(part.rows) * tensor.shape[-1]
                by_weight.setdefault(part.weight, Counter())[tensor.name] += elements
        kept = sum(aligned(each.nbytes(each.type)) for each in self.tensors if not each.parts)
        with TemporaryDirectory() as folder:  # no choice of types changes the header's size
            header = Path(folder, "header.gguf")
            self._started(header, [each.type for each in self.tensors], "bfloat16").close()
            fixed = kept + aligned(header.stat().st_size)
        return GgufTensors({name: dict(sizes) for name, sizes in by_weight.items()}, fixed)

    def check_window(self, tokens: int) -> None:
        """llama-perplexity reads one token more, for which a table of positions must have a row."""
        if context := self.metadata.get(f"{self.architecture}.context_length"):
            has_table = any(tensor.name == "position_embd.weight" for tensor in self.tensors)
            if 0 < (longest := context.value - has_table) < tokens:
                raise InputError(
                    f"llama.cpp can measure this model on at most {longest} tokens: "
                    f"give --window-tokens {longest} --scored-tokens {longest // 2}"
                )

    def write(self, file: Path, model: LoadedModel, config: Config) -> int:
        """A tensor at a time. Returns the file's size."""
        settings = {matrix.weight.name: (matrix, its) for matrix, its in config.settings.items()}
        dtypes = {name: its.cast.dtype for name, (_, its) in settings.items() if its.cast}
        return self._write(file, model, dtypes, partial(_gathered, settings))

    def write_blank(self, file: Path, model: LoadedModel, dtypes: Mapping[str, str]) -> None:
        """With zeros for these weights. It is as fast as any file of those types."""
        self._write(file, model, dtypes, lambda _, size: np.zeros(size, np.uint8))

    def _write(
        self,
        file: Path,
        model: LoadedModel,
        by_weight: Mapping[str, str],
        encoded: Callable[[FileTensor, int], NDArray[Any]],
    ) -> int:
        dtypes = {each.name: _dtype(each, by_weight) for each in self.tensors if each.parts}
        names = {tensor: number_format(dtype).short.upper() for tensor, dtype in dtypes.items()}
        types = [GgmlType[names.get(each.name, each.type.name)] for each in self.tensors]
        elements: Counter[str] = Counter()
        for tensor in (each for each in self.tensors if each.parts):
            elements[dtypes[tensor.name]] += math.prod(tensor.shape)
        sizes = [tensor.nbytes(kind) for tensor, kind in zip(self.tensors, types, strict=True)]
        check_space(file.parent, sum(sizes), "the GGUF file")
        with replacing(file) as temporary:
            writer = self._started(temporary, types, elements.most_common(1)[0][0])
            for done, (tensor, size) in enumerate(zip(self.tensors, sizes, strict=True)):
                progress("writing the GGUF file", done, len(sizes))
                data = tensor.read(model) if tensor.read else encoded(tensor, size)
                writer.write_tensor_data(data)
            writer.close()
        progress("writing the GGUF file", 1, 1)
        return file.stat().st_size

    def _started(self, file: Path, types: list[GgmlType], commonest: str) -> gguf.GGUFWriter:
        """With all written but the tensors' data."""
        writer = gguf.GGUFWriter(file, self.architecture)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{known().file_types[commonest]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, each in self.metadata.items():
            if key not in writer.kv_data[0]:
                writer.add_key_value(key, each.value, each.type, each.sub_type)
        for tensor, kind in zip(self.tensors, types, strict=True):
            size = tensor.nbytes(kind)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer


def as_bytes(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to("cpu", dtype).contiguous().view(torch.uint8)


def _dtype(tensor: FileTensor, by_weight: Mapping[str, str]) -> str:
    dtype, *others = {by_weight[part.weight] for part in tensor.parts}
    if others:
        raise InputError(f"{tensor.name} would have to be both {dtype} and {others[0]}")
    return dtype


def _gathered(
    settings: Mapping[str, tuple[Matrix, Setting]], tensor: FileTensor, size: int
) -> NDArray[Any]:
    """The very bytes that the emulator decoded, with their rows in the file's order."""
    data = torch.empty(size, dtype=torch.uint8).view(math.prod(tensor.shape[:-1]), -1)
    for part in tensor.parts:
        matrix, (_, cast, *_) = settings[part.weight]
        if cast and cast.encoded:
            data[part.places] = cast.load_encoded(part.expert)[part.rows]
        else:
            data[part.places] = as_bytes(matrix.source(part.expert)[part.rows], torch.bfloat16)
    return data.numpy()
