"""The `Pack` request: a checkpoint of codes and scales, as compressed-tensors packs them."""

from collections.abc import Iterable, Iterator
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from torch import Tensor

from mpconsole.backends.formats.grids import FP8_TILE, tensor_scale
from mpconsole.backends.model import deferred
from mpconsole.backends.model.checkpoint import Edit
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.shards import Stored, read_shard, write_shard
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Pack, scheme_name
from mpconsole.core.precision.formats import number_format

# By how its key ends, the modules that vLLM reads for each expert of a stack, in order of outputs.
_UNSTACKED = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.down_proj": ("down_proj",),
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
}

_Module = tuple[str, slice]  # its name in the checkpoint, and the outputs of a matrix that it has


class Packed(Edit):
    def __init__(self, model: LoadedModel, config: Config, request: Pack) -> None:
        self._settings = {
            m: its for m, its in config.settings.items() if its.cast and its.cast.packed
        }
        self.matrices = list(self._settings)
        self._model, self._ignore = model, request.ignore
        self._schemes = {name: _scheme(fields) for name, fields in request.schemes.items()}
        for matrix in self.matrices:  # here, so that a refusal comes before any file
            scheme = self._schemes[scheme_name(*self._dtypes(matrix))]
            modules = [name for name, _ in self._modules(matrix, 0)]
            # transformers renames some modules as it loads them, and vLLM may not.
            if not matrix.weight.fused and modules != [matrix.weight.module]:
                scheme.targets += modules

    def content(self, matrix: Matrix) -> object:
        setting = self._settings[matrix]
        assert setting.cast
        rounded = setting.cast.rounded and setting.cast.rounded.checksum(matrix.weight)
        return self._dtypes(matrix), rounded, setting.largest_input, "packed"

    def nbytes(self, tensors: list[Stored], matrices: list[Matrix]) -> float:
        packed = (number_format(self._dtypes(m)[0]).bytes_of(m.weight.elements) for m in matrices)
        return sum(one.nbytes for one in _untouched(tensors, matrices)) + sum(packed)

    def write(self, file: Path, tensors: list[Stored], matrices: list[Matrix]) -> None:
        kept = _untouched(tensors, matrices)
        # A layer of experts may not fit in memory, so each waits on disk.
        with TemporaryDirectory(".tmp", f"{file.name}.", file.parent) as waiting:
            for matrix in matrices:
                for expert in range(matrix.weight.experts):
                    save_file(
                        dict(self._tensors(matrix, expert)), one := Path(waiting, str(len(kept)))
                    )
                    kept += read_shard(one).values()
            write_shard(file, kept)

    def quantisation(self, tensors: Iterable[Stored]) -> dict[str, Any] | None:
        if not self._schemes:
            return None
        # Older versions of vLLM refuse a linear module that no list names.
        plain = (one.key for one in _untouched(tensors, self.matrices) if len(one.shape) == 2)
        others = (key.removesuffix(".weight") for key in plain if key.endswith(".weight"))
        head = ["lm_head"] * (self._model.head not in self.matrices)  # a tied one has no tensor
        formats = {scheme.format for scheme in self._schemes.values()}
        config = QuantizationConfig(
            config_groups={f"group_{n}": each for n, each in enumerate(self._schemes.values())},
            ignore=list(dict.fromkeys([*self._ignore, *head, *others])),
            format="mixed-precision" if len(formats) > 1 else formats.pop(),
            quantization_status="compressed",
        )
        return {**config.model_dump(mode="json"), "version": metadata.version("compressed-tensors")}

    def _tensors(self, matrix: Matrix, expert: int) -> Iterator[tuple[str, Tensor]]:
        """The values are the emulator's own, so packing them only finds their codes again."""
        cast, largest_input = self._settings[matrix].cast, self._settings[matrix].largest_input
        assert cast
        weights, activations = self._dtypes(matrix)
        scheme = self._schemes[scheme_name(weights, activations)]
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        ((_, values),) = matrix.slices(expert, cast, rows=matrix.outputs)
        scales, whole = matrix.scales(expert, cast), {}
        if weights == "nvfp4":  # its scales of whole tensors are divisors
            unit = tensor_scale(matrix.largest(expert))
            scales = (scales / unit).to(torch.float8_e4m3fn).float()
            whole["weight_global_scale"] = 1 / unit
        if activations == "nvfp4":
            whole["input_global_scale"] = 1 / tensor_scale(largest_input)
        for module, rows in self._modules(matrix, expert):
            if weights == "fp8_block" and rows.start % FP8_TILE:
                raise InputError(f"{module} starts within a tile of fp8_block: use fp8_row")
            state = {"weight": values[rows].cpu(), "weight_scale": _as_held(scales[rows], weights)}
            state |= {name: torch.tensor([scale]) for name, scale in whole.items()}
            for name, tensor in compressor.compress(state, scheme).items():
                yield f"{module}.{name}", tensor.clone(memory_format=torch.contiguous_format)

    def _modules(self, matrix: Matrix, expert: int) -> list[_Module]:
        """The source's own, or for a stack of experts, a module for each."""
        weight = matrix.weight
        recipe = deferred.expert_of(matrix.recipe, expert) if weight.fused else matrix.recipe
        sources = list(deferred.sources(recipe))
        if all(len(one.shape) == 2 and one.key.endswith(".weight") for one in sources):
            heights = {one.key.removesuffix(".weight"): one.shape[0] for one in sources}
            fits = _is_joined(matrix, recipe, sources)
        else:
            *parent, stack, leaf = sources[0].key.split(".")
            names, own = _UNSTACKED.get(f"{stack}.{leaf}", ()), ".".join([*parent, "experts"])
            heights = {f"{own}.{expert}.{name}": matrix.outputs // len(names) for name in names}
            # gpt-oss's have biases, and interleave the gate with the up.
            fits = (
                bool(names) and f"{weight.name}_bias" not in self._model.inventory.parameter_names
            )
        if not fits:
            raise InputError(
                f"cannot pack {weight.name}: we know no packed form of {sources[0].key} that vLLM "
                "loads; keep it in bf16, with --levels and --pin"
            )
        stops = accumulate(heights.values())
        return [
            (name, slice(stop - heights[name], stop))
            for name, stop in zip(heights, stops, strict=True)
        ]

    def _dtypes(self, matrix: Matrix) -> tuple[str, str]:
        precision = self._settings[matrix].precision
        assert precision
        return precision.dtypes


def _scheme(fields: dict[str, Any]) -> Any:
    scheme = QuantizationScheme.model_validate(fields)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def _untouched(tensors: Iterable[Stored], matrices: Iterable[Matrix]) -> list[Stored]:
    replaced = {one.key for matrix in matrices for one in deferred.sources(matrix.recipe)}
    return [one for one in tensors if one.key not in replaced]


def _is_joined(matrix: Matrix, recipe: deferred.Recipe, sources: list[Stored]) -> bool:
    """Whether it is those, one below the other. transformers reshuffles some as it loads them."""
    if isinstance(recipe, Stored):
        return matrix.weight.layout == "out_in"
    loaded = matrix.as_matrix(deferred.read(recipe).reshape(matrix.weight.shape[-2:]))
    same_width = all(one.shape[1] == matrix.inputs for one in sources)
    return same_width and torch.equal(loaded, torch.cat([one.read() for one in sources]))


def _as_held(scales: Tensor, dtype: str) -> Tensor:
    """Ours repeat in each row that shares them."""
    if dtype == "fp8_tensor":
        return scales[0]
    if dtype == "fp8_block":
        return scales[::FP8_TILE]
    return scales.bfloat16() if dtype.startswith("int4") else scales
