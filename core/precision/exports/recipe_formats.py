"""compressed-tensors' presets and quantisation arguments, as our number formats."""

import re
from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.precision.formats import IntegerFormat, number_format

Dtypes = tuple[str, str]  # of weights and of activations, by their canonical names
Side = Literal["weights", "activations"]

UNQUANTISED: Dtypes = ("bfloat16", "bfloat16")

_INTEGER_BITS = range(2, 9)
# By strategy and `dynamic`, what shares a scale.
_INTEGER_SCOPES: dict[Side, dict[tuple[str | None, bool | str], str]] = {
    "weights": {("group", False): "group", ("channel", False): "row", ("tensor", False): "tensor"},
    "activations": {("token", True): "row", ("tensor", False): "static"},
}


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    """Its QuantizationArgs, with their defaults. Each is stored in one spelling."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Annotated[int, msgspec.Meta(ge=-1, le=1 << 16)] | None = None
    block_structure: list[int] | str | None = None
    sub_block_structure: list[int] | str | None = None
    dynamic: bool | str = False
    scale_dtype: str | None = None
    zp_dtype: str | None = None
    actorder: bool | str | None = None  # only GPTQ reads it
    observer: str | None = None
    observer_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.type = self.type.lower()
        if self.strategy is None:
            by_size = {None: "tensor", -1: "channel"}
            self.strategy = by_size.get(self.group_size, "group")
        self.strategy = self.strategy.lower()
        if self.group_size == -1:
            self.group_size = None
        if isinstance(self.block_structure, str):
            self.block_structure = [int(side) for side in self.block_structure.split("x")]
        if isinstance(self.dynamic, str):
            self.dynamic = self.dynamic.lower()
        self.scale_dtype = self.scale_dtype and self.scale_dtype.removeprefix("torch.")
        self.zp_dtype = self.zp_dtype and self.zp_dtype.removeprefix("torch.")

    @property
    def shape(self) -> dict[str, object]:
        """All that decides a format. A symmetric one has no zero points."""
        fields = msgspec.structs.asdict(self) | ({"zp_dtype": None} if self.symmetric else {})
        for name in ("actorder", "observer", "observer_kwargs"):
            del fields[name]
        return {name: value for name, value in fields.items() if value is not None}


class Vocabulary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of configs/recipes.yaml."""

    presets: dict[str, tuple[str, str]]
    unemulated_presets: frozenset[str]
    floats: dict[Side, dict[str, dict[str, Any]]]
    served: dict[Literal["modules", "experts"], tuple[str, ...]]
    algorithms: dict[str, frozenset[str]]
    bookkeeping: frozenset[str]
    refused: dict[str, frozenset[str]]


@cache
def vocabulary() -> Vocabulary:
    path = CONFIGS / "recipes.yaml"
    return convert(read_yaml(path), Vocabulary, path)


def preset_dtypes(name: str) -> Dtypes:
    known = vocabulary()
    if name.upper() in known.unemulated_presets:
        raise InputError(f"the emulator has no format for the scheme {name}")
    if name.upper() not in known.presets:
        raise unknown("scheme", name, known.presets)
    weights, activations = known.presets[name.upper()]
    return number_format(weights).name, number_format(activations).name


def scheme_dtypes(weights: Arguments | None, activations: Arguments | None) -> Dtypes:
    if weights is None:
        if activations:
            raise InputError(
                "the emulator cannot quantise input_activations alone, as of attention"
            )
        return UNQUANTISED
    with located("weights"):
        of_weights = _dtype(weights, "weights")
    with located("input_activations"):
        of_inputs = _dtype(activations, "activations") if activations else "bfloat16"
    # To multiply in FP8, vLLM casts the parts of a merged module again, to the largest scale.
    if of_weights == "fp8_tensor" and activations:
        of_weights = "fp8_rescaled"
    return of_weights, of_inputs


def cache_dtype(arguments: Arguments) -> str:
    """Of a `kv_cache_scheme`."""
    if arguments.shape != Arguments(type="float").shape:
        raise InputError(
            f"the emulator has no KV cache with {_described(arguments)};"
            " it has FP8 with one static scale a tensor"
        )
    return "fp8_tensor"


def is_served(dtypes: Dtypes, *, expert: bool) -> bool:
    """Whether vLLM runs a module, or a layer's experts, in these."""
    weights, activations = dtypes
    pair = f"{weights} {number_format(activations).short}"
    patterns = vocabulary().served["experts" if expert else "modules"]
    return dtypes == UNQUANTISED or any(re.fullmatch(pattern, pair) for pattern in patterns)


def _dtype(arguments: Arguments, side: Side) -> str:
    find = _integer_dtype if arguments.type == "int" else _float_dtype
    if dtype := find(arguments, side):
        return dtype
    raise InputError(f"the emulator has no format with {_described(arguments)}")


def _integer_dtype(arguments: Arguments, side: Side) -> str | None:
    scope = _INTEGER_SCOPES[side].get((arguments.strategy, arguments.dynamic))
    if (
        scope is None
        or arguments.num_bits not in _INTEGER_BITS
        or (scope == "group") != bool(arguments.group_size)
        or arguments.shape.keys() & {"block_structure", "sub_block_structure", "scale_dtype"}
        or arguments.shape.get("zp_dtype", "int8") != "int8"
    ):
        return None
    size = arguments.group_size or 0
    return IntegerFormat(arguments.num_bits, arguments.symmetric, scope, size).name


def _float_dtype(arguments: Arguments, side: Side) -> str | None:
    for dtype, fields in vocabulary().floats[side].items():
        wanted = {"type": "float", "symmetric": True, "dynamic": False, **fields}
        implied = {"scale_dtype": wanted["scale_dtype"]} if wanted.pop("implied", False) else {}
        if implied | arguments.shape == wanted:
            return dtype
    return None


def _described(arguments: Arguments) -> str:
    return ", ".join(f"{name}: {str(value).lower()}" for name, value in arguments.shape.items())
