"""Anyone's GGUF file, as the parameters of the model that it was made from."""

from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from mpconsole.backends.formats.gguf_blocks import cast_inputs
from mpconsole.backends.formats.gguf_grids import SUPER_BLOCK
from mpconsole.backends.model import loading
from mpconsole.backends.model.deferred import Deferred, Rearrangement, Recipe, aten
from mpconsole.backends.model.given.contents import Contents
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.llama_cpp import settings
from mpconsole.backends.model.llama_cpp.layout import FLOAT_TYPES
from mpconsole.backends.model.llama_cpp.placing import Gathered, Parameter, place
from mpconsole.backends.model.llama_cpp.reading import (
    GgufFile,
    GgufTensor,
    is_decodable,
    open_gguf,
)
from mpconsole.backends.model.matrices import InputCast
from mpconsole.backends.model.model import LoadedModel
from mpconsole.core.errors import InputError
from mpconsole.core.measure.checkpoints import StoredAs
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.gguf import SMALLEST_BLOCK

# GGUF files that hold no model, by their `general.type`.
_NO_MODELS = {
    "adapter": "a LoRA adapter: merge it into the model with llama-export-lora",
    "mmproj": "a model's vision or audio part: give the file of its language model",
    "imatrix": "an importance matrix: give the file that llama-quantize made with it",
}


def read_gguf(model: LoadedModel, setup: Setup, file: Path) -> Contents:
    """No matrix is decoded yet, but for a few rows."""
    opened = open_gguf(file)
    _check_is_readable(file, opened)
    failure = f"cannot measure {file} as {model.inventory.model}"
    with loading.explained(failure):  # metadata may have values of any type
        try:
            placed, notes = _fitted(opened, model, setup)
        except InputError as reason:
            raise InputError(f"{failure}: {reason}") from None
    casts = {
        parameter.name: _input_cast(way.tensors[0])
        for parameter, way in placed.items()
        if parameter.matrix and setup.products == "device" and way.tensors[0].type != GgmlType.F32
    }
    return Contents(
        method="GGUF",
        bytes=sum(part.stat().st_size for part in opened.parts),
        parameters={each.name: _tensor(each, way) for each, way in placed.items()},
        formats={
            parameter.name: _stored_as(way, is_cast=parameter.name in casts)
            for parameter, way in placed.items()
            if parameter.tensor.ndim > 1
        },
        input_casts=casts,
        notes=tuple(notes),
    )


def _check_is_readable(file: Path, opened: GgufFile) -> None:
    kind = "mmproj" if opened.architecture == "clip" else opened.get(gguf.Keys.General.TYPE)
    if what := _NO_MODELS.get(str(kind)):
        raise InputError(f"{file} is {what}")
    if not opened.tensors:
        raise InputError(f"{file} holds no tensors")
    for tensor in {each.type: each for each in opened.tensors.values()}.values():
        if not is_decodable(tensor):
            raise InputError(
                f"{file}: {tensor.name} is {tensor.type.name}, which the gguf package that is "
                "installed cannot decode"
            )


def _fitted(
    opened: GgufFile, model: LoadedModel, setup: Setup
) -> tuple[dict[Parameter, Gathered], list[str]]:
    if not isinstance(model, LanguageModel) or model.inventory.task != "causal":
        raise InputError("only a causal language model's GGUF file can be read")
    config = model.network.config
    settings.check_architecture(opened, config)
    notes = settings.check_settings(opened, config)
    tokenizer = loading.load_tokenizer(setup, model.folder)
    if not settings.has_tokens(opened, tokenizer, model.head.outputs):
        raise InputError("its vocabulary is not that of the model's tokenizer")
    placed = place(opened, model)
    for buffer in [each for each in placed if each.is_buffer]:  # the emulator keeps the model's
        way = placed.pop(buffer)
        if not torch.allclose(way.read(), buffer.tensor.cpu().float()):
            raise InputError(f"its {way.tensors[0].name} is not the model's {buffer.name}")
    return placed, notes


def _tensor(parameter: Parameter, way: Gathered) -> Tensor:
    shape, device = parameter.tensor.shape, parameter.tensor.device
    if len(shape) < 2:
        return way.read().to(device)
    recipe: Recipe = (
        Rearrangement(aten.transpose, (way, -2, -1)) if parameter.is_transposed else way
    )
    deferred: Tensor = Deferred(recipe, shape, torch.float32, device)
    return deferred


def _stored_as(way: Gathered, *, is_cast: bool) -> StoredAs:
    """A layer's gates and ups are one parameter, and may have a type each."""
    types = dict.fromkeys(tensor.type.name.lower() for tensor in way.tensors)
    elements = sum(tensor.elements for tensor in way.tensors)
    bits = 8 * sum(tensor.encoded.nbytes for tensor in way.tensors) / elements
    block = _input_block(way.tensors[0]) if is_cast else 0
    activations = {0: "", SMALLEST_BLOCK: "q8_0", SUPER_BLOCK: "q8_k"}[block]
    return StoredAs("+".join(types), bits, activations)


def _input_block(tensor: GgufTensor) -> int:
    """On a CPU, types with super-blocks take their inputs in Q8_K. The other quantised ones take
    them in Q8_0, or in Q8_1, which has the same values."""
    if tensor.type in FLOAT_TYPES:
        return 0
    return SUPER_BLOCK if tensor.block == SUPER_BLOCK else SMALLEST_BLOCK


def _input_cast(tensor: GgufTensor) -> InputCast:
    if block := _input_block(tensor):
        return lambda inputs, _: cast_inputs(inputs, block)
    return lambda inputs, _: inputs.to(FLOAT_TYPES[tensor.type]).to(inputs.dtype)
