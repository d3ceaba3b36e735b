"""Which whole layers, numbered from 1, run in FP8, FP4 or BF16, and BioNeMo's keys for that."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml
from msgspec.structs import replace

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.precision.exports.hydra_config import composed
from mpconsole.core.quantities import Ranges, plural

LayerFormat = Literal["fp8", "fp4"]

FORMATS: tuple[LayerFormat, ...] = ("fp8", "fp4")
# BioNeMo's recipes, and how the names of each one's layers start in its stats.
PREFIXES = {
    "esm2": "model.model.encoder.layers",
    "codonfm": "encoder.layers",
    "llama3": "model.model.layers",
}
DEFAULT_RECIPE = "esm2"
DEFAULT_PREFIX = PREFIXES[DEFAULT_RECIPE]
MAX_LAYERS = 10_000

_LINEAR_MODULES = "layernorm_qkv|proj|fc1|fc2"
_MATCHES_NOTHING = "(?!)"
_IN_MODEL_CONFIG = "config_kwargs.layer_precision"


class LayerPlan(msgspec.Struct, frozen=True):
    layer_precision: tuple[LayerFormat | None, ...]  # layer 1 first; None is BF16
    warnings: tuple[str, ...] = ()

    def layers(self, wanted: LayerFormat | None) -> list[int]:
        return [n for n, found in enumerate(self.layer_precision, 1) if found == wanted]


def resolve_layers(
    num_layers: int,
    *,
    fp8_enabled: bool = False,
    fp4_enabled: bool = False,
    fp8_layers: Iterable[int] | None = None,
    fp4_layers: Iterable[int] | None = None,
) -> LayerPlan:
    """An enabled format with no list takes the layers that the other's list does not name."""
    if not 1 <= num_layers <= MAX_LAYERS:
        raise InputError(f"the number of layers must be from 1 to {MAX_LAYERS}, not {num_layers}")
    enabled = {"fp8": fp8_enabled, "fp4": fp4_enabled}
    listed = {
        "fp8": _checked(fp8_layers, "fp8", num_layers),
        "fp4": _checked(fp4_layers, "fp4", num_layers),
    }
    if fp8_enabled and fp4_enabled and fp8_layers is None and fp4_layers is None:
        raise InputError("fp8 and fp4 are both enabled with no layers: list those of at least one")
    everything = range(1, num_layers + 1)
    chosen: dict[int, LayerFormat] = {}
    warnings = []
    for name, other in zip(FORMATS, reversed(FORMATS), strict=True):
        if not enabled[name]:
            continue
        layers = listed[name]
        if layers is None:
            claimed = listed[other] or set()
            layers = set(everything) - claimed
            if claimed and not enabled[other]:
                warnings.append(
                    f"{other} is disabled, but its list keeps {name} off layers"
                    f" {Ranges.of(claimed)}: they stay in BF16"
                )
        if overlap := layers & chosen.keys():
            raise InputError(
                f"fp8 and fp4 overlap at {plural('layer', len(overlap))} {Ranges.of(overlap)}:"
                " keep each layer in one list"
            )
        chosen |= dict.fromkeys(layers, name)
    return LayerPlan(tuple(map(chosen.get, everything)), tuple(warnings))


def layer_regex(layers: Iterable[int] | None, prefix: str = DEFAULT_PREFIX) -> str:
    """A pattern for the linear modules of these layers, as nvdlfw_inspect names them."""
    numbers = "|".join(map(str, sorted(set(layers or ()))))
    if not numbers:
        return _MATCHES_NOTHING
    return rf"{re.escape(prefix.rstrip('.'))}\.({numbers})\..*({_LINEAR_MODULES})"


def parse_layers(text: str, option: str) -> Ranges:
    with located(option):
        return Ranges.parse(text, "layer")


def _checked(layers: Iterable[int] | None, name: str, num_layers: int) -> set[int] | None:
    if layers is None:
        return None
    numbers = set()
    for layer in layers:
        if isinstance(layer, bool) or layer not in range(1, num_layers + 1):
            raise InputError(
                f"{name} layer {layer!r} is out of range: layers are numbered 1 to {num_layers}"
            )
        numbers.add(int(layer))
    return numbers


class _FormatConfig(msgspec.Struct, frozen=True):
    enabled: bool = False
    fp8_recipe: str = ""


class _RecipeModel(msgspec.Struct, frozen=True):
    layer_precision: tuple[LayerFormat | None, ...] | None = None


class _HydraConfig(msgspec.Struct):
    fp8_config: _FormatConfig | None = None
    fp4_config: _FormatConfig | None = None
    fp8_layers: list[int] | None = None
    fp4_layers: list[int] | None = None
    config_kwargs: _RecipeModel | None = None


def hydra_text(plan: LayerPlan, fp8_recipe: str = "", *, recipe: str = DEFAULT_RECIPE) -> str:
    nested: dict[str, Any] = {}
    for key, value in _values(plan, fp8_recipe, recipe).items():
        section, dot, name = key.lstrip("+").rpartition(".")
        (nested.setdefault(section, {}) if dot else nested)[name] = value
    body = yaml.safe_dump(nested, sort_keys=False, default_flow_style=None, width=1000)
    return f"# @package _global_\n{body}"


def hydra_overrides(
    plan: LayerPlan, fp8_recipe: str = "", *, recipe: str = DEFAULT_RECIPE
) -> list[str]:
    """Arguments for a recipe's training script."""
    return [
        f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for key, value in _values(plan, fp8_recipe, recipe).items()
    ]


def parse_hydra(document: object, source: Path, num_layers: int) -> tuple[LayerPlan, str]:
    """The plan and the FP8 recipe of a config file, and of those that its `defaults` name."""
    whole = composed(document, source, _HydraConfig.__struct_fields__)
    config = convert(whole, _HydraConfig, source)
    listed = (config.config_kwargs or _RecipeModel()).layer_precision
    if listed is None and replace(config, config_kwargs=None) == _HydraConfig():
        raise InputError(f"{source} has none of fp8_config, fp4_config, fp8_layers, fp4_layers")
    fp8, fp4 = config.fp8_config or _FormatConfig(), config.fp4_config or _FormatConfig()
    with located(source):
        if listed is not None and config.fp8_layers is None and config.fp4_layers is None:
            if len(listed) != num_layers:
                raise InputError(f"{_IN_MODEL_CONFIG} has {len(listed)} layers, not {num_layers}")
            return LayerPlan(listed), fp8.fp8_recipe
        plan = resolve_layers(
            num_layers,
            fp8_enabled=fp8.enabled,
            fp4_enabled=fp4.enabled,
            fp8_layers=config.fp8_layers,
            fp4_layers=config.fp4_layers,
        )
        if listed not in (None, plan.layer_precision):
            raise InputError(f"{_IN_MODEL_CONFIG} disagrees with the lists of layers: keep one")
    return plan, fp8.fp8_recipe


def _values(plan: LayerPlan, fp8_recipe: str, recipe: str) -> dict[str, object]:
    """By the key of its override. `++` sets a key whether or not the recipe's config has it."""
    if recipe not in PREFIXES:
        raise unknown("recipe", recipe, PREFIXES)
    values: dict[str, object] = {f"{n}_config.enabled": bool(plan.layers(n)) for n in FORMATS}
    if fp8_recipe:
        values["fp8_config.fp8_recipe"] = fp8_recipe
    # Both lists always: a missing one would take every layer that the other leaves.
    lists = {f"{name}_layers": plan.layers(name) for name in FORMATS}
    if recipe != "llama3":
        return values | lists
    # Before 19 May 2026 it has no lists. Since then they overwrite its model's config.
    values |= {f"++{key}": layers for key, layers in lists.items()}
    return values | {f"++{_IN_MODEL_CONFIG}": list(plan.layer_precision)}
