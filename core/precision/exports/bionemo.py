"""BioNeMo's layer lists, as Hydra YAML and as overrides, with the stats config for them."""

import shlex
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.layer_plan import (
    PREFIXES,
    LayerFormat,
    LayerPlan,
    hydra_overrides,
    hydra_text,
    parse_hydra,
)
from mpconsole.core.precision.exports.layer_stats import stats_config
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Target

_BY_BITS: dict[int, LayerFormat] = {8: "fp8", 4: "fp4"}
_PER_TENSOR_RECIPES = ("DelayedScaling", "Float8CurrentScaling")  # BioNeMo's default comes first


class _BionemoSettings(msgspec.Struct):
    fp8_recipes: dict[str, str]


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    dtypes = {group.layer: plan.precisions[group.weights[0].name].weights for group in plan.groups}
    layers = LayerPlan(
        tuple(_format(dtypes.get(layer, "bf16")) for layer in range(plan.inventory.layers))
    )
    fp8 = sorted({dtype for dtype in dtypes.values() if _format(dtype) == "fp8"})
    if len(fp8) > 1:
        raise InputError(f"all its FP8 layers share one recipe, but these use {' and '.join(fp8)}")
    fp8_recipe = _recipes(plan.target).get(fp8[0], "") if fp8 else ""
    recipe = _training_recipe(plan.inventory)
    prefix = options.stats_prefix or PREFIXES[recipe]
    stats = stats_config(layers, options.stats_config or None, prefix=prefix)
    overrides = shlex.join(hydra_overrides(layers, fp8_recipe, recipe=recipe))
    return [
        ExportFile(to, hydra_text(layers, fp8_recipe, recipe=recipe)),
        ExportFile(to.with_suffix(".overrides.txt"), overrides + "\n"),
        ExportFile(to.with_suffix(".stats.yaml"), stats.text),
    ]


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    layers, recipe = parse_hydra(document, path, inventory.layers)
    dtypes = {"fp4": "nvfp4", None: "bf16"}
    if layers.layers("fp8"):
        with located(path):
            dtypes["fp8"] = _fp8_dtype(recipe, target)
    precisions: dict[str, Precision] = {}
    for group in target.groups(inventory):
        dtype = dtypes[layers.layer_precision[group.layer or 0]]
        precision = target.high.replace(weights=dtype, activations=dtype)
        precisions |= dict.fromkeys(group.names, precision)
    return Plan.all_high(inventory, target).setting(precisions).warning(*layers.warnings)


def _fp8_dtype(recipe: str, target: Target) -> str:
    """By the class's own name, since Transformer Engine exports each from several modules."""
    dtypes = dict.fromkeys(_PER_TENSOR_RECIPES, "fp8_tensor")
    dtypes |= {name.rpartition(".")[2]: dtype for dtype, name in _recipes(target).items()}
    name = recipe.rpartition(".")[2] or _PER_TENSOR_RECIPES[0]
    if name not in dtypes:
        raise unknown("FP8 recipe", name, dtypes)
    return dtypes[name]


def _training_recipe(inventory: Inventory) -> str:
    if inventory.task == "causal":
        return "llama3"
    return "codonfm" if "codon" in inventory.architecture.lower() else "esm2"


def _format(dtype: str) -> LayerFormat | None:
    return _BY_BITS.get(int(number_format(dtype).bits))


def _recipes(target: Target) -> dict[str, str]:
    return convert(target.settings, _BionemoSettings, target.name).fp8_recipes
