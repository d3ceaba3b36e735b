"""An llm-compressor recipe: one config group for each pair of dtypes, listing its modules."""

import re
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, to_yaml
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Target

Arguments = dict[str, Any]

_UNQUANTISED = "bfloat16"
_TELLING_ARGUMENTS = ("num_bits", "type", "strategy", "group_size")


class _VllmSettings(msgspec.Struct):
    weights: dict[str, Arguments]
    activations: dict[str, Arguments]


class _Scheme(msgspec.Struct, omit_defaults=True):
    targets: list[str]
    weights: Arguments
    input_activations: Arguments | None = None


class _Modifier(msgspec.Struct):
    config_groups: dict[str, _Scheme]
    ignore: list[str] = []


class _Modifiers(msgspec.Struct):
    modifier: _Modifier = msgspec.field(name="QuantizationModifier")


class _RecipeStage(msgspec.Struct):
    quant_modifiers: _Modifiers


class _Recipe(msgspec.Struct):
    quant_stage: _RecipeStage


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    settings = convert(plan.target.settings, _VllmSettings, plan.target.name)
    targets: dict[tuple[str, str], dict[str, None]] = {}
    for weight in plan.inventory.weights:
        dtypes = plan.precisions[weight.name].dtypes
        if weight.layout == "in_out" and not weight.fused and set(dtypes) != {_UNQUANTISED}:
            raise InputError(
                f"{weight.module} is a Conv1D, and llm-compressor quantises only nn.Linear"
                " modules: use another target for this model"
            )
        targets.setdefault(dtypes, {})[_target(weight)] = None
    ignore = list(targets.pop((_UNQUANTISED, _UNQUANTISED), ()))
    if not targets:
        raise InputError("nothing is quantised, and a recipe with no groups would fail")
    groups = {
        f"group_{number}": _Scheme(
            list(modules), settings.weights[weights], settings.activations.get(activations)
        )
        for number, ((weights, activations), modules) in enumerate(targets.items())
    }
    return [ExportFile(to, to_yaml(_Recipe(_RecipeStage(_Modifiers(_Modifier(groups, ignore))))))]


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    """Reads targets that are names, and those of fused experts as `render` writes them."""
    settings = convert(target.settings, _VllmSettings, target.name)
    modifier = convert(document, _Recipe, path).quant_stage.quant_modifiers.modifier
    known = {_target(weight) for weight in inventory.weights}
    chosen: dict[str, Precision] = {}
    for name, scheme in modifier.config_groups.items():
        place = f"{path}, {name}"
        if stray := [module for module in scheme.targets if module not in known]:
            raise InputError(
                f"{place}: {stray[0]!r} is not a module of {inventory.name};"
                " classes and patterns are not read, so list the modules by name"
            )
        precision = target.high.replace(
            weights=_dtype(scheme.weights, settings.weights, place),
            activations=_dtype(scheme.input_activations, settings.activations, place),
        )
        chosen |= dict.fromkeys(set(scheme.targets) - set(modifier.ignore), precision)
    precisions = {w.name: chosen.get(_target(w), target.rest) for w in inventory.weights}
    return Plan(inventory, target, precisions)


def _target(weight: Weight) -> str:
    if not weight.fused:
        return weight.module
    # llm-compressor and vLLM both see fused experts as numbered linear modules.
    return rf"re:{re.escape(weight.module.rpartition('.')[0])}\.\d+\.\w+_proj$"


def _dtype(arguments: Arguments | None, known: dict[str, Arguments], place: str) -> str:
    if arguments is None:
        return _UNQUANTISED
    for dtype, meaning in known.items():
        if all(arguments.get(key) == meaning.get(key) for key in _TELLING_ARGUMENTS):
            return dtype
    names = ", ".join(number_format(dtype).short for dtype in known)
    raise InputError(f"{place}: its format is none of {names}")
