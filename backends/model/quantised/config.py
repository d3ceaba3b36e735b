"""What a checkpoint says of how it was quantised, in each maker's words."""

import re
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.measure.models import CONFIG
from mpconsole.core.precision.exports.recipe_file import CONFIG_KEYS
from mpconsole.core.precision.exports.recipe_formats import Arguments

# Files that may say it in place of the config, each with the method that writes it.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

Tile = tuple[int, int]  # the rows and columns that share a scale

# The methods that are read, each with its name for people.
_METHODS = {
    "compressed-tensors": "compressed-tensors",
    "gptq": "GPTQ",
    "awq": "AWQ",
    "auto-round": "AutoRound",
    "modelopt": "Model Optimizer",
    "quark": "Quark",
    "fp8": "FP8",
    "fbgemm_fp8": "FBGEMM FP8",
    "mxfp4": "MXFP4",
}
_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
}
# These store codes. Others, such as BitNet, may quantise float weights as they run.
_STORING_CODES = (
    "bitsandbytes",
    "gptq",
    "awq",
    "auto-round",
    "modelopt",
    "quark",
    "compressed-tensors",
)
_COMPRESSED_FORMATS = re.compile(
    r"dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized"
)
_GPTQ_FORMATS = ("gptq", "gptq_v2")
# AutoRound's names for how it packs. Those without an older packer's name store true zero points.
_AUTO_ROUND_PACKINGS = re.compile(
    r"(auto_round:?)?(auto_gptq|gptq|gptqmodel|auto_awq|awq|exllamav2|tritonv2)?"
)


class Numbers(Arguments, forbid_unknown_fields=False):
    """compressed-tensors' description of some codes, which we use for other makers' too."""

    @property
    def tile(self) -> Tile | None:
        if self.group_size:
            return 1, self.group_size
        if isinstance(self.block_structure, list) and len(self.block_structure) == 2:
            return self.block_structure[0], self.block_structure[1]
        return None


FP8_STATIC = Numbers(type="float")
FP8_BY_TOKEN = Numbers(type="float", strategy="token", dynamic=True)
_NVFP4 = Numbers(4, "float", strategy="tensor_group", group_size=16, dynamic="local")
# Model Optimizer's algorithms that are read, each with what vLLM casts its inputs to.
MODELOPT_INPUTS = {
    "FP8": FP8_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_TOKEN,
    "FP8_PB_WO": Numbers(type="float", group_size=128, dynamic=True),
    "MXFP8": Numbers(type="float", group_size=32, dynamic=True, scale_dtype="uint8"),
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": None,
}
_MODELOPT_TILES = {"FP8_PB_WO": (128, 128), "MXFP8": (1, 32)}


class Group(msgspec.Struct):
    """One of compressed-tensors' `config_groups`."""

    targets: list[str] = []
    format: str | None = None
    weights: Numbers | None = None
    input_activations: Numbers | None = None
    output_activations: Numbers | None = None


class _Applied(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Applied] = []


class _Transforms(msgspec.Struct):
    """compressed-tensors' rotations, as of SpinQuant and QuIP."""

    config_groups: dict[str, _Transform] = {}

    @property
    def are_online(self) -> bool:
        """Whether the runtime has to apply any. The others are in the weights already."""
        applied = (each for group in self.config_groups.values() for each in group.apply)
        return any(each.location not in ("weight_input", "weight_output") for each in applied)


class Quantisation(msgspec.Struct):
    """What counts of a config's `quantization_config`."""

    quant_method: str = "an unnamed method"
    format: Any = None  # of the files, for compressed-tensors and GPTQ
    kv_cache_scheme: Numbers | str | None = None
    # compressed-tensors
    config_groups: dict[str, Group | list[str]] | None = None
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None
    # FP8
    weight_block_size: Tile | None = None
    activation_scale_ub: float | None = None  # FBGEMM's bound on a token's largest input
    # GPTQ, AWQ and AutoRound
    group_size: Any = None
    q_group_size: int | None = None
    sym: bool = True
    zero_point: bool = True  # AWQ's word for the opposite
    checkpoint_format: str | None = None
    is_marlin_format: bool = False
    version: Any = None  # AWQ's kernel, which decides its layout
    backend: str | None = None
    packing_format: str | None = None
    data_type: str = "int"
    act_bits: int | None = None
    dynamic: Any = None  # GPTQModel's settings for some modules
    extra_config: dict[str, dict[str, Any]] | None = None  # AutoRound's
    rotation_config: Any = None
    hadamard_config: Any = None
    spinquant_config: Any = None
    # Model Optimizer
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    quantized_layers: dict[str, dict[str, Any]] | None = None
    # Quark
    global_quant_config: dict[str, Any] | None = None
    export: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.quant_method = _SPELLINGS.get(self.quant_method.lower(), self.quant_method.lower())

    @property
    def method(self) -> str:
        """For people."""
        return _METHODS.get(self.quant_method, self.quant_method)

    @property
    def groups(self) -> list[Group]:
        return [each for each in (self.config_groups or {}).values() if isinstance(each, Group)]

    @property
    def overrides(self) -> list[dict[str, Any]]:
        """The settings that GPTQModel or AutoRound give to some modules only."""
        dynamic = self.dynamic if isinstance(self.dynamic, dict) else {}
        every = (*dynamic.values(), *(self.extra_config or {}).values())
        return [each for each in every if isinstance(each, dict)]

    @property
    def packing(self) -> str:
        """How a `qweight` is laid out: `awq`, `gptq`, or `gptq_v2` with true zero points."""
        if self.quant_method == "auto-round":
            packer = self._auto_round_packing
            if "awq" in packer:
                return "awq"
            return "gptq" if packer.endswith("gptq") else "gptq_v2"
        if self.quant_method == "gptq":
            return str(self.checkpoint_format or self.format or "gptq").lower()
        return self.quant_method

    def algorithm_of(self, module: str) -> str:
        """Model Optimizer's. It may name a layer's experts as a whole."""
        while module and self.quantized_layers:
            if own := self.quantized_layers.get(module):
                return str(own.get("quant_algo")).upper()
            module = module.rpartition(".")[0]
        return (self.quant_algo or "").upper()

    def check(self, model: str, advice: str = "give the model that it was made from") -> None:
        if unread := self._unread():
            raise InputError(
                f"{model} is quantised already, by {unread}, which we cannot decode: {advice}"
            )

    def needs_codes(self) -> bool:
        """Whether a checkpoint that has none is simply not quantised."""
        return self.quant_method in _STORING_CODES and not self._has_online_transforms()

    def tiles(self) -> list[Tile]:
        """Those that it names, the usual one first."""
        sizes = [self.group_size, self.q_group_size]
        sizes += [each.get("group_size") for each in self.overrides]
        named = [
            self.weight_block_size,
            *(group.weights.tile for group in self.groups if group.weights),
            *(_MODELOPT_TILES.get(algorithm) for algorithm in self._algorithms()),
            *((1, size) for size in sizes if isinstance(size, int)),
        ]
        return [tile for tile in dict.fromkeys(named) if tile and min(tile) > 0]

    @property
    def _auto_round_packing(self) -> str:
        """Early releases wrote it as the `backend`."""
        backend = self.backend if self.backend != "auto" else None
        return (self.packing_format or backend or "auto_round:auto_gptq").lower()

    def _algorithms(self) -> list[str]:
        names = [self.quant_algo, *map(self.algorithm_of, self.quantized_layers or {})]
        return sorted({name.upper() for name in names if name} - {"MIXED_PRECISION"})

    def _has_online_transforms(self) -> bool:
        rotations = self.rotation_config, self.hadamard_config, self.spinquant_config
        return any(rotations) or bool(self.transform_config and self.transform_config.are_online)

    def _unread(self) -> str | None:
        """The method, and what we do not know of it, if there is anything."""
        if self.quant_method not in _METHODS:
            return self.quant_method
        detail = "online transforms" if self._has_online_transforms() else self._variant()
        return f"{self.quant_method} with {detail}" if detail else None

    def _variant(self) -> str | None:
        match self.quant_method:
            case "compressed-tensors":
                return self._compressed_variant()
            case "gptq" if self.is_marlin_format:
                return "the format marlin"
            case "gptq" if self.packing not in _GPTQ_FORMATS:
                return f"the format {self.packing}"
            case "awq":
                layout = str(self.version or self.format or "gemm").lower()
                if self.backend == "llm-awq":
                    layout = self.backend
                return None if layout == "gemm" else f"the layout {layout}"
            case "auto-round":
                if not _AUTO_ROUND_PACKINGS.fullmatch(self._auto_round_packing):
                    return f"the packing {self._auto_round_packing}"
                return None if self.data_type.startswith("int") else f"the type {self.data_type}"
            case "modelopt":
                others = (name for name in self._algorithms() if name not in MODELOPT_INPUTS)
                return next(others, None)
            case "quark":
                dtype = str(((self.global_quant_config or {}).get("weight") or {}).get("dtype"))
                return None if dtype.startswith("fp8") else f"weights in {dtype}"
        return None

    def _compressed_variant(self) -> str | None:
        sparse = (self.sparsity_config or {}).get("format")
        for each in (self.format, sparse, *(group.format for group in self.groups)):
            if each and not _COMPRESSED_FORMATS.fullmatch(str(each)):
                return f"the format {each}"
        for weights in (group.weights for group in self.groups if group.weights):
            is_usual_float = weights.type == "float" and weights.num_bits in (4, 8)
            if not (weights.type == "int" or is_usual_float):
                return f"weights of the type {weights.type} in {weights.num_bits} bits"
        return None


def quantisation_of(folder: Path) -> Quantisation | None:
    """From the config, or else from its maker's own file beside that."""
    config = convert(read_json(folder / CONFIG), dict[str, Any], folder / CONFIG)
    parts = (config, convert(config.get("text_config") or {}, dict[str, Any], folder / CONFIG))
    stated: object = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), {})
    file, described = folder / CONFIG, convert(stated, dict[str, Any], folder / CONFIG)
    for name, method in SIDE_FILES.items():
        if (folder / name).is_file() and described.get("quant_method", method) == method:
            beside = convert(read_json(folder / name), dict[str, Any], folder / name)
            file = file if described else folder / name
            described = {"quant_method": method} | _flat(beside) | _flat(described)
            break
    return convert(_flat(described), Quantisation, file) if described else None


def _flat(described: dict[str, Any]) -> dict[str, Any]:
    """Model Optimizer's own file has all its settings under one key."""
    inner = described.get("quantization")
    return described | inner if isinstance(inner, dict) else described
