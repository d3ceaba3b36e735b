"""Sources that are published as codes and scales, and are read as the values those stand for."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError

QUANTISATION = "quantization_config"
DEQUANTISED = "BF16"  # as the toolchains have them

Tile = tuple[int, int]  # the rows and columns that share a scale

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # for each byte, its low half first
_FP8 = ("F8_E4M3", "F8_E5M2")
_BAND = 128  # rows that are in float32 at once

# The keys that go with a matrix's own key, or with its module's. Despite its name, a `scale_inv`
# multiplies the codes, as the others do.
_SCALES = ("{key}_scale_inv", "{key}_scale", "{key}_weight_scale", "{module}.scale")
_INPUT_SCALES = (
    "{module}.input_scale",
    "{module}.input_scale_ub",
    "{module}.activation_scale",
    "{module}.act_scale",
    "{module}.output_scale",
    "{key}_input_scale",
    "{key}_activation_scale",
)
_ZERO_POINTS = ("{key}_zero_point", "{module}.input_zero_point", "{module}.output_zero_point")
_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".prob_output_scale",
)

_COMPRESSED_TENSORS = ("compressed-tensors", "compressed_tensors")
# These store codes. Others, such as BitNet, may quantise float weights as they run.
_STORING_CODES = ("bitsandbytes", "gptq", "awq", "modelopt", "quark", *_COMPRESSED_TENSORS)
_OF_CODES = re.compile(r"(qweight|absmax|_packed|weight_scale)$")


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    block_structure: Tile | str | None = None  # early releases wrote 128x128
    group_size: int | None = None

    @property
    def tile(self) -> Tile | None:
        if self.group_size:
            return 1, self.group_size
        if not isinstance(self.block_structure, str):
            return self.block_structure
        sides = re.fullmatch(r"(\d+)x(\d+)", self.block_structure)
        return (int(sides[1]), int(sides[2])) if sides else None


class _Group(msgspec.Struct):
    weights: _Weights | None = None


class Quantisation(msgspec.Struct):
    """What counts of a config's `quantization_config`."""

    quant_method: str = "an unnamed method"
    weight_block_size: Tile | None = None
    quant_algo: str | None = None  # ModelOpt's
    quantization: Any = None  # where its own file keeps that
    global_quant_config: dict[str, Any] | None = None  # Quark's
    config_groups: dict[str, _Group | list[str]] | None = None  # compressed-tensors'
    transform_config: dict[str, Any] | None = None  # its rotations of the weights

    def check(self, model: str) -> None:
        if not (self.quant_method == "mxfp4" or self._is_fp8()):
            raise InputError(
                f"{model} is quantised already, by {self.quant_method}, and only MXFP4 and FP8 "
                "are read: give the model that it was made from"
            )

    def needs_codes(self) -> bool:
        """Whether a checkpoint that has none is simply not quantised."""
        return self.quant_method in _STORING_CODES and not self.transform_config

    def tiles(self) -> list[Tile]:
        """Those that it names."""
        named = [self.weight_block_size, *(weights.tile for weights in self._weights())]
        return [tile for tile in named if tile and min(tile) > 0]

    def _is_fp8(self) -> bool:
        match self:
            case (
                Quantisation(quant_algo=str(name))
                | Quantisation(quantization={"quant_algo": str(name)})
                | Quantisation(global_quant_config={"weight": {"dtype": str(name)}})
            ):
                return name.upper().startswith("FP8")
        if self.quant_method in _COMPRESSED_TENSORS:
            kinds = {(weights.type, weights.num_bits) for weights in self._weights()}
            return kinds == {("float", 8)} and not self.transform_config
        return self.quant_method in ("fp8", "fbgemm_fp8")

    def _weights(self) -> list[_Weights]:
        groups = (self.config_groups or {}).values()
        return [each.weights for each in groups if isinstance(each, _Group) and each.weights]


@dataclass(frozen=True, kw_only=True)
class Dequantised(Stored):
    method: str
    codes: Stored
    scales: Stored

    @property
    def on_disk(self) -> tuple[Stored, ...]:
        return self.codes, self.scales

    def expert(self, index: int) -> Stored:
        codes = self.codes.expert(index)
        scales = self.scales.expert(index) if self.scales.shape[0] > 1 else self.scales
        return replace(self, shape=(1, *self.shape[1:]), first=index, codes=codes, scales=scales)

    def _scales(self, device: torch.device | str) -> Tensor:
        scales = self.scales.read().to(device)
        return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


@dataclass(frozen=True, kw_only=True)
class _Mxfp4(Dequantised):
    """gpt-oss's experts: [experts, out, blocks, 16 bytes], which stand for [experts, in, out]."""

    method: str = "mxfp4"

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        codes, pairs = self.codes.read().to(device), _PAIRS.to(device, self.torch_dtype)
        values = torch.embedding(pairs, codes.int()).flatten(-2)
        return values.mul_(self._scales(device)[..., None]).flatten(-2).mT


@dataclass(frozen=True, kw_only=True)
class _Fp8(Dequantised):
    """With a scale for each tile, which may be a row or all of it. The last may be ragged."""

    method: str = "fp8"
    tile: Tile

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        codes, scales = self.codes.read().to(device), self._scales(device)
        rows, columns = (
            torch.arange(size, device=device) // each
            for size, each in zip(self.shape[-2:], self.tile, strict=True)
        )
        values = torch.empty_like(codes, dtype=self.torch_dtype)
        for start in range(0, len(rows), _BAND):
            band = slice(start, start + _BAND)
            spread = scales.index_select(-2, rows[band]).index_select(-1, columns)
            values[..., band, :] = codes[..., band, :].float().mul_(spread)
        return values


def dequantised(stored: dict[str, Stored], described: Quantisation | None) -> dict[str, Stored]:
    """Codes and their scales become one tensor, under the key that it would have had.

    The scales of activations go, since the unrounded model casts none.
    """
    tensors = dict(stored)
    for key, codes in stored.items():
        if (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in stored:
            tensors[name] = _mxfp4(name, tensors.pop(key), tensors.pop(f"{name}_scales"))
        elif codes.dtype in _FP8 and codes.shape[1:] and (scales := _beside(key, _SCALES, stored)):
            tensors[key] = _fp8(codes, tensors.pop(scales[0].key), described)
            zeros = (one for one in _beside(key, _ZERO_POINTS, tensors) if _is_zero(one))
            for one in (*zeros, *_beside(key, _INPUT_SCALES, tensors)):
                del tensors[one.key]
    if any(isinstance(one, _Fp8) for one in tensors.values()):
        return {key: one for key, one in tensors.items() if not key.endswith(_CACHE_SCALES)}
    return tensors


def is_of_codes(tensor: Stored) -> bool:
    """Whether it is a weight's codes or their scales. A buffer may hold integers too."""
    is_narrow = tensor.dtype.startswith(("F8", "I", "U")) and tensor.key.endswith(
        ("weight", "proj")
    )
    return is_narrow or bool(_OF_CODES.search(tensor.key))


def _beside(key: str, forms: tuple[str, ...], tensors: dict[str, Stored]) -> list[Stored]:
    keys = (form.format(key=key, module=key.removesuffix(".weight")) for form in forms)
    return [tensors[each] for each in keys if each in tensors]


def _is_zero(tensor: Stored) -> bool:
    return not tensor.read().float().any()


def _mxfp4(key: str, codes: Stored, scales: Stored) -> Stored:
    *experts, outputs, blocks, size = codes.shape
    shape = (*experts, 2 * blocks * size, outputs)
    return _Mxfp4(key, DEQUANTISED, shape, codes.file, 0, codes=codes, scales=scales)


def _fp8(codes: Stored, scales: Stored, described: Quantisation | None) -> Stored:
    """The shape of the scales says what shares one. Only a tile's size is left to the config."""
    *experts, rows, columns = codes.shape
    scales = replace(scales, shape=_with_all_axes(scales.shape, codes.shape))
    named = described.tiles() if described else []
    for tile in ((rows, columns), (1, columns), (rows, 1), *named):
        counts = (math.ceil(rows / tile[0]), math.ceil(columns / tile[1]))
        if scales.shape in ((*experts, *counts), (*[1] * len(experts), *counts)):
            return _Fp8(
                codes.key,
                DEQUANTISED,
                codes.shape,
                codes.file,
                0,
                codes=codes,
                scales=scales,
                tile=tile,
            )
    wanted = "each {} x {}, as its config says".format(*named[0]) if named else "all, or each row"
    raise InputError(
        f"{codes.file}: {codes.key} is not FP8 with a scale for {wanted}: its shape is "
        f"{list(codes.shape)}, and that of {scales.key} {list(scales.shape)}"
    )


def _with_all_axes(scales: tuple[int, ...], codes: tuple[int, ...]) -> tuple[int, ...]:
    """A scale for the whole tensor, or for each expert or row, may be stored without the others."""
    if math.prod(scales) == 1:
        return (1,) * len(codes)
    if scales == codes[:1]:
        return (*scales, *[1] * (len(codes) - 1))
    return scales
