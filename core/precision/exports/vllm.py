"""An llm-compressor recipe: one config group for each pair of dtypes, listing its modules."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import convert, to_yaml
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.targets import Target
from mpconsole.core.precision.vllm_modules import irregular_merges, merged_modules

Arguments = dict[str, Any]

_UNQUANTISED = "bfloat16"
# The root of a language model: alone, and in a multimodal one as transformers or vLLM builds it.
_ANY_ROOT = r"(model|model\.language_model|language_model\.model)"
_TELLING_ARGUMENTS = ("num_bits", "type", "strategy", "group_size")


class _VllmSettings(msgspec.Struct):
    weights: dict[str, Arguments]
    activations: dict[str, Arguments]


class Scheme(msgspec.Struct, omit_defaults=True):
    targets: list[str]
    weights: Arguments
    input_activations: Arguments | None = None


class _Modifier(msgspec.Struct):
    config_groups: dict[str, Scheme]
    ignore: list[str] = []


class _Modifiers(msgspec.Struct):
    modifier: _Modifier = msgspec.field(name="QuantizationModifier")


class _RecipeStage(msgspec.Struct):
    quant_modifiers: _Modifiers


class _Recipe(msgspec.Struct):
    quant_stage: _RecipeStage


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    by_dtypes, ignore = schemes(plan)
    groups = {f"group_{number}": scheme for number, scheme in enumerate(by_dtypes.values())}
    if not (groups or options.may_be_empty):
        raise InputError("nothing is quantised, and a recipe with no groups would fail")
    recipe = _Recipe(_RecipeStage(_Modifiers(_Modifier(groups, ignore))))
    return [ExportFile(to, to_yaml(recipe), tuple(_notes(plan)))]


def schemes(plan: Plan) -> tuple[dict[tuple[str, str], Scheme], list[str]]:
    """By the dtypes of weights and activations; and the modules that are not quantised."""
    settings = convert(plan.target.settings, _VllmSettings, plan.target.name)
    targets: dict[tuple[str, str], dict[str, None]] = {}
    merged = irregular_merges(plan.inventory)
    for weight in plan.inventory.weights:
        dtypes = plan.precisions[weight.name].dtypes
        if weight.layout == "in_out" and not weight.fused and set(dtypes) != {_UNQUANTISED}:
            raise InputError(
                f"{weight.module} is a Conv1D, and llm-compressor quantises only nn.Linear"
                " modules: use another target for this model"
            )
        target = _target(weight, merged.get(weight.module), plan.inventory.text_half)
        targets.setdefault(dtypes, {})[target] = None
    ignore = list(targets.pop((_UNQUANTISED, _UNQUANTISED), ()))
    return {
        dtypes: Scheme(list(own), settings.weights[dtypes[0]], settings.activations.get(dtypes[1]))
        for dtypes, own in targets.items()
    }, ignore


def _notes(plan: Plan) -> Iterator[str]:
    split = [
        module
        for module, parts in merged_modules(plan.inventory).items()
        if len({plan.precisions[part.name].dtypes for part in parts}) > 1
    ]
    if split:
        yield (
            f"vLLM cannot load this: it merges {some_of(split)} from parts in different formats;"
            " search again, with a target that has a group per merged module"
        )


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    """Reads targets that are names, or patterns on them."""
    settings = convert(target.settings, _VllmSettings, target.name)
    modifier = convert(document, _Recipe, path).quant_stage.quant_modifiers.modifier
    modules = {_module(weight): weight.name for weight in inventory.weights}
    precisions = dict.fromkeys(modules.values(), target.rest)
    for name, scheme in modifier.config_groups.items():
        with located(f"{path}, {name}"):
            precision = target.high.replace(
                weights=_dtype(scheme.weights, settings.weights),
                activations=_dtype(scheme.input_activations, settings.activations),
            )
            for entry in scheme.targets:
                if not (found := _matches(entry, modules)):
                    raise InputError(
                        f"{entry!r} is not a module of {inventory.name};"
                        " classes are not read, so give the modules by name or by pattern"
                    )
                for parameter in found:
                    if precisions[parameter] not in (target.rest, precision):
                        raise InputError(f"{parameter} is in an earlier group too: keep it in one")
                    precisions[parameter] = precision
    with located(f"{path}, ignore"):
        for entry in modifier.ignore:
            precisions |= dict.fromkeys(_matches(entry, modules), target.rest)
    return Plan(inventory, target, precisions)


def _target(weight: Weight, merged: str | None, text_half: bool) -> str:
    """The module's name, or a pattern where the tools spell that in several ways."""
    if not (weight.fused or merged or text_half):
        return weight.module
    if weight.fused:
        # Both tools see numbered linear modules, but llm-compressor has mlp.experts.0.gate_proj
        # where vLLM may have block_sparse_moe.experts.0.w1.
        start = re.sub(r"(\.[A-Za-z_]\w*)?\.experts\.\w+$", "", weight.module)
        pattern = re.escape(start) + r"\.(\w+\.)?experts\.\d+\.\w+"
    elif merged:
        parent, _, leaf = merged.rpartition(".")
        own = weight.module.removeprefix(f"{parent}.")
        pattern = rf"{re.escape(parent)}\.({re.escape(own)}|{leaf})"
    else:
        pattern = re.escape(weight.module)
    if text_half and pattern.startswith(r"model\."):
        pattern = _ANY_ROOT + pattern.removeprefix("model")
    return f"re:{pattern}$"


def _module(weight: Weight) -> str:
    """As llm-compressor names it. One expert stands for all that are fused."""
    parent, _, leaf = weight.module.rpartition(".")
    return f"{parent}.0.{leaf}" if weight.fused else weight.module


def _matches(entry: str, modules: Mapping[str, str]) -> list[str]:
    """The parameters of the modules that a target or an entry of `ignore` stands for."""
    if not entry.startswith("re:"):
        return [modules[entry]] if entry in modules else []
    try:
        pattern = re.compile(entry.removeprefix("re:"))
    except re.error as error:
        raise InputError(f"{entry!r} is not a regular expression: {error}") from None
    return [parameter for module, parameter in modules.items() if pattern.match(module)]


def _dtype(arguments: Arguments | None, known: dict[str, Arguments]) -> str:
    if arguments is None:
        return _UNQUANTISED
    for dtype, meaning in known.items():
        if all(arguments.get(key) == meaning.get(key) for key in _TELLING_ARGUMENTS):
            return dtype
    names = ", ".join(number_format(dtype).short for dtype in known)
    raise InputError(f"its format is none of {names}")
