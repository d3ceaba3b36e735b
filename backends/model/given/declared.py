"""The casts that a checkpoint declares of its activations and its KV cache, as vLLM does them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import E2M1, E4M3, by_blocks
from mpconsole.backends.formats.casts import fp8_row
from mpconsole.backends.formats.grids import FP8_TILE, packed_grid
from mpconsole.backends.formats.served import Range, served_inputs
from mpconsole.backends.model.kv_cache import Cast
from mpconsole.backends.model.matrices import InputCast
from mpconsole.backends.model.quantised.config import (
    FP8_BY_TOKEN,
    FP8_STATIC,
    MODELOPT_INPUTS,
    Group,
    Numbers,
    Quantisation,
)
from mpconsole.backends.model.quantised.layouts import (
    INPUT_DIVISORS,
    INPUT_SCALES,
    INPUT_ZERO_POINTS,
    beside,
)
from mpconsole.backends.model.quantised.tensors import Dequantised, PackedIntegers, Scaled
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import IntegerFormat

KV_FORMAT = "fp8_static"

_INTEGER_SCOPES = {"token": "row", "group": "group", "tensor": "tensor"}  # of dynamic scales
_NVFP4_RANGE = E4M3.largest * E2M1.largest  # in units of its global scale
_LAYER = re.compile(r".*?\.\d+\.")  # the start of a key, up to its layer's number
# How the keys of a cache's scales end, in the order in which they stand in for each other.
_KV_SCALES = {
    "keys": (".k_scale", ".k_proj.output_scale", ".kv_scale"),
    "values": (".v_scale", ".v_proj.output_scale", ".kv_scale", ".k_scale"),
}

_Cast = Callable[[Tensor], Tensor]


class Inputs(NamedTuple):
    format: str
    cast: InputCast


@dataclass(frozen=True)
class Declared:
    name: str  # the checkpoint's, for messages
    described: Quantisation
    stored: dict[str, Stored]  # as they are on disk

    def check(self) -> None:
        """Refuses any cast that is not of a quantised matrix's inputs, or of the cache."""
        for group in self.described.groups:
            targets = ", ".join(group.targets[:3])
            if group.output_activations:
                raise self._refusal(f"the outputs of {targets}")
            if group.input_activations and not group.weights:
                raise self._refusal(f"the inputs of {targets}, and no weights there")
        bits = [self.described.act_bits, *(e.get("act_bits") for e in self.described.overrides)]
        if narrow := [each for each in bits if each and each < 16]:
            raise self._refusal(f"activations to {narrow[0]} bits in AutoRound's own format")

    def numbers_of(self, matrix: Dequantised, names: Sequence[str]) -> Numbers | None:
        """What the matrix's inputs are cast to. `names` are transformers' for its parameter."""
        described, module = self.described, matrix.key.removesuffix(".weight")
        is_static = bool(beside(matrix.key, INPUT_SCALES, self.stored))
        match described.quant_method:
            case "compressed-tensors":
                return self._group_of(matrix, names).input_activations
            case "modelopt":
                if (algorithm := described.algorithm_of(module)) not in MODELOPT_INPUTS:
                    raise InputError(f"the config of {self.name} gives {module} no quant_algo")
                # A module whose inputs were left alone has no scale for them.
                numbers = MODELOPT_INPUTS[algorithm]
                return numbers if numbers and (is_static or numbers.dynamic is True) else None
            case "quark" if not (described.global_quant_config or {}).get("input_tensors"):
                return None
            case "fp8" if described.weight_block_size and not is_static:
                size = described.weight_block_size[1]
                return Numbers(type="float", group_size=size, dynamic=True)
            case "fp8" | "fbgemm_fp8" | "quark" if matrix.format.startswith("fp8"):
                return FP8_STATIC if is_static else FP8_BY_TOKEN
        return None

    def inputs(
        self, numbers: Numbers, own: Sequence[Dequantised], merged: Sequence[Dequantised]
    ) -> Inputs:
        """Of a parameter that is made of its `own` matrices: one, or those of all its experts.

        vLLM casts once for all of them and for those that are `merged` with them.
        """
        name, cast = self._cast(numbers, merged, are_experts=len(own) > 1)
        smoothings = [one.smoothing for one in own if isinstance(one, Scaled) and one.smoothing]
        if not smoothings:
            return Inputs(name, lambda inputs, _expert: cast(inputs).to(inputs.dtype))
        if len(own) > 1:
            raise self._refusal(f"experts' inputs after a scale of their own, {smoothings[0].key}")
        return Inputs(name, partial(_smoothed, cast, smoothings[0].read().float().clone()))

    def kv_cast(self, layers: Mapping[str, int], heads: int) -> Cast | None:
        """`layers` has the layer of each matrix, by its key. A scale may be one of `heads`."""
        if not self._has_fp8_cache():
            return None
        numbers = {found[0]: layer for key, layer in layers.items() if (found := _LAYER.match(key))}
        scales: dict[tuple[int, str], Tensor] = {}
        for kind, endings in _KV_SCALES.items():
            held = (one for end in endings for key, one in self.stored.items() if key.endswith(end))
            for one in held:
                if not ((found := _LAYER.match(one.key)) and found[0] in numbers):
                    continue
                if one.elements not in (1, heads):
                    raise self._refusal(f"its KV cache with {one.elements} scales in {one.key}")
                scales.setdefault((numbers[found[0]], kind), _values([one]).view(-1, 1, 1))
        return partial(_cast_cache, scales)

    def _has_fp8_cache(self) -> bool:
        described = self.described
        scheme, algorithm = described.kv_cache_scheme, described.kv_cache_quant_algo
        if isinstance(scheme, Numbers):
            is_fp8 = (scheme.type, scheme.num_bits, scheme.symmetric) == ("float", 8, True)
            if not is_fp8 or scheme.dynamic or scheme.strategy not in ("tensor", "attn_head"):
                raise self._refusal(f"its KV cache to {_in_words(scheme)}")
            return True
        if named := scheme or algorithm:
            if named.upper() not in ("FP8", "STATIC", "NONE"):  # AutoFP8 says only `static`
                raise self._refusal(f"its KV cache to {named}")
            return named.upper() != "NONE"
        return bool((described.export or {}).get("kv_cache_group"))  # Quark's

    def _group_of(self, matrix: Dequantised, names: Sequence[str]) -> Group:
        """A name outranks a pattern, and that a class, as in compressed-tensors."""
        groups = [group for group in self.described.groups if _could_hold(group, matrix)]
        if groups and all(each.input_activations == groups[0].input_activations for each in groups):
            return groups[0]
        modules = [name.removesuffix(".weight") for name in (matrix.key, *names)]
        tests: list[Callable[[str], object]] = [
            lambda target: target in modules,
            lambda target: target[:3] == "re:" and any(re.match(target[3:], m) for m in modules),
            lambda target: target.isidentifier() and target[0].isupper(),
        ]
        try:
            return next(
                group for test in tests for group in groups if any(map(test, group.targets))
            )
        except (StopIteration, re.error):
            raise InputError(
                f"{self.name} holds {matrix.key} as {matrix.format}, and none of its config_groups "
                "says so"
            ) from None

    def _cast(
        self, numbers: Numbers, matrices: Sequence[Dequantised], *, are_experts: bool
    ) -> tuple[str, _Cast]:
        kind, size = (numbers.type, numbers.num_bits), numbers.group_size or 0
        is_static = not numbers.dynamic and numbers.strategy == "tensor"
        scope = _INTEGER_SCOPES.get(numbers.strategy or "") if numbers.dynamic is True else None
        if numbers.type == "int" and 2 <= numbers.num_bits <= 8 and (is_static or scope):
            integers = IntegerFormat(numbers.num_bits, numbers.symmetric, scope or "static", size)
            reach = self._integer_range(integers, matrices) if is_static else (0.0, 0.0)
            return _served(integers.name, reach)
        if kind == ("float", 4) and numbers.strategy == "tensor_group" and size == 16:
            return "nvfp4", partial(_nvfp4, self._nvfp4_reach(matrices, are_experts))
        if numbers.type == "float" and numbers.symmetric:
            is_mx = scope == "group" and size == 32
            if is_mx and (kind[1] == 4 or (kind[1] == 8 and numbers.scale_dtype == "uint8")):
                return _served(f"mxfp{numbers.num_bits}")
            if numbers.num_bits == 8 and (is_static or scope):
                return self._fp8_cast(scope, size, matrices)
        raise self._refusal(f"the inputs of {matrices[0].key} to {_in_words(numbers)}")

    def _fp8_cast(
        self, scope: str | None, size: int, matrices: Sequence[Dequantised]
    ) -> tuple[str, _Cast]:
        if scope is None:
            largest = E4M3.largest * self._scales(matrices, INPUT_SCALES).max().item()
            return _served("fp8_static", (largest, largest))
        if scope == "group":
            name = "fp8_block" if size == FP8_TILE else f"fp8_g{size}"
            return name, lambda inputs: by_blocks(inputs.float(), size, fp8_row)
        name, cast = _served(f"fp8_{scope}")
        if bound := self.described.activation_scale_ub:
            return name, lambda inputs: cast(inputs.clamp(-bound, bound))
        return name, cast

    def _integer_range(self, integers: IntegerFormat, matrices: Sequence[Dequantised]) -> Range:
        """One that spans the range of each."""
        scales, half = self._scales(matrices, INPUT_SCALES), 2 ** (integers.bits - 1)
        if integers.symmetric:
            largest = (half - 0.5) * scales.max().item()
            return -largest, largest
        zero_points = self._scales(matrices, INPUT_ZERO_POINTS)
        low, high = scales * (-half - zero_points), scales * (half - 1 - zero_points)
        return low.min().item(), high.max().item()

    def _nvfp4_reach(self, matrices: Sequence[Dequantised], are_experts: bool) -> float:
        if self.described.quant_method == "modelopt":
            return _NVFP4_RANGE * self._scales(matrices, INPUT_SCALES).max().item()
        divisors = self._scales(matrices, INPUT_DIVISORS)
        # Experts get the widest range of any. A merged module just gets the largest number.
        return (_NVFP4_RANGE / (divisors.min() if are_experts else divisors.max())).item()

    def _scales(self, matrices: Sequence[Dequantised], forms: tuple[str, ...]) -> Tensor:
        """Of all those matrices, in one vector."""
        found = []
        for matrix in matrices:
            if not (own := beside(matrix.key, forms, self.stored)):
                key = forms[0].format(module=matrix.key.removesuffix(".weight"))
                raise InputError(f"{self.name} lacks {key}, which its activations need")
            found.append(own[0])
        return _values(found)

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self.name} quantises {what}, which we cannot emulate")


def _could_hold(group: Group, matrix: Dequantised) -> bool:
    if not (weights := group.weights):
        return False
    if isinstance(matrix, PackedIntegers):
        return (weights.type, weights.num_bits) == ("int", matrix.bits)
    if weights.type == "int":  # codes in whole bytes do not tell their bits
        return matrix.format.startswith("int")
    return f"fp{weights.num_bits}" in matrix.format


def _in_words(numbers: Numbers) -> str:
    scales = "dynamic" if numbers.dynamic else "static"
    return f"{numbers.type}{numbers.num_bits} with {scales} scales by {numbers.strategy}"


def _values(tensors: Sequence[Stored]) -> Tensor:
    return torch.cat([one.read().float().flatten() for one in tensors])


def _served(name: str, reach: Range = (0.0, 0.0)) -> tuple[str, _Cast]:
    return name, partial(served_inputs, dtype=name, calibrated=reach)


def _nvfp4(largest: float, inputs: Tensor) -> Tensor:
    grid = packed_grid("nvfp4", inputs.shape[1], largest)
    return grid.cast(inputs).values(grid.size)


def _smoothed(cast: _Cast, factors: Tensor, inputs: Tensor, _expert: int) -> Tensor:
    """The decoded weights include these factors, so the inputs give them back after the cast."""
    factors = factors.to(inputs.device).where(factors.to(inputs.device) != 0, 1)
    return (cast(inputs * factors) / factors).to(inputs.dtype)


def _cast_cache(
    scales: Mapping[tuple[int, str], Tensor],
    states: Tensor,
    layer: int,
    kind: Literal["keys", "values"],
) -> Tensor:
    scale = scales.get((layer, kind), torch.ones(())).to(states.device)
    return E4M3.nearest(states.float() / scale).mul_(scale).to(states.dtype)
