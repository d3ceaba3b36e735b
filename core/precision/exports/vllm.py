"""An llm-compressor recipe: one config group for each pair of dtypes, listing its modules."""

import re
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, to_yaml
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.loaders import loader_warnings
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.vllm_modules import irregular_merges, matched_name, merged_modules

Arguments = dict[str, Any]

_UNQUANTISED = "bfloat16"
# The root of a language model: alone, and in a multimodal one as transformers or vLLM builds it.
_ANY_ROOT = r"(model|model\.language_model|language_model\.model)"


class _VllmSettings(msgspec.Struct):
    weights: dict[str, Arguments]
    activations: dict[str, Arguments]


class Scheme(msgspec.Struct, omit_defaults=True):
    targets: list[str]
    weights: Arguments
    input_activations: Arguments | None = None


class _Modifier(msgspec.Struct, omit_defaults=True):
    config_groups: dict[str, Scheme]
    ignore: list[str]
    kv_cache_scheme: Arguments | None = None


class _Modifiers(msgspec.Struct):
    modifier: _Modifier = msgspec.field(name="QuantizationModifier")


class _RecipeStage(msgspec.Struct):
    quant_modifiers: _Modifiers


class _Recipe(msgspec.Struct):
    quant_stage: _RecipeStage


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    by_dtypes, ignore = schemes(plan)
    groups = {f"group_{number}": scheme for number, scheme in enumerate(by_dtypes.values())}
    cache = _kv_cache_scheme(plan)
    if not (groups or cache or options.may_be_empty):
        raise InputError("nothing is quantised, and a recipe with no groups would fail")
    recipe = _Recipe(_RecipeStage(_Modifiers(_Modifier(groups, ignore, cache))))
    notes = (*split_merges(plan), *_rounded_twice(plan), *loader_warnings(plan))
    return [ExportFile(to, to_yaml(recipe), notes)]


def schemes(plan: Plan) -> tuple[dict[tuple[str, str], Scheme], list[str]]:
    """By the dtypes of weights and activations; and the modules that are not quantised."""
    if refusal := plan.refusal():
        raise InputError(f"{refusal}; give it another format, or keep it in bf16")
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
        target = _target(plan.inventory, weight, merged.get(weight.module))
        targets.setdefault(dtypes, {})[target] = None
    ignore = list(targets.pop((_UNQUANTISED, _UNQUANTISED), ()))
    return {
        dtypes: Scheme(list(own), settings.weights[dtypes[0]], settings.activations.get(dtypes[1]))
        for dtypes, own in targets.items()
    }, ignore


def split_merges(plan: Plan) -> list[str]:
    """A note, if the plan's target let it split a module that vLLM merges."""
    split = [
        module
        for module, parts in merged_modules(plan.inventory).items()
        if len({plan.precisions[part.name].dtypes for part in parts}) > 1
    ]
    if not split:
        return []
    return [
        f"vLLM cannot load this: it merges {some_of(split)} from parts in different formats;"
        " search again, with a target that has a group per merged module"
    ]


def _rounded_twice(plan: Plan) -> list[str]:
    parts = (part for parts in merged_modules(plan.inventory).values() for part in parts)
    if all(plan.precisions[part.name].dtypes != ("fp8_tensor", "fp8_tensor") for part in parts):
        return []
    return [
        "llm-compressor gives fp8 modules a scale each, and vLLM rounds those that it merges again:"
        " --format compressed-tensors runs as measured"
    ]


def _kv_cache_scheme(plan: Plan) -> Arguments | None:
    cache = number_format(plan.target.kv_cache or _UNQUANTISED)
    if cache.bits >= 16:
        return None
    if cache.name != "fp8_tensor":
        raise InputError(f"vLLM has no {cache.short} KV cache, only fp8")
    return convert(plan.target.settings, _VllmSettings, plan.target.name).weights[cache.name]


def _target(inventory: Inventory, weight: Weight, merged: str | None) -> str:
    """The module's name, or a pattern where the tools spell that in several ways."""
    layer = weight.layer or 0
    if weight.fused:
        # Both tools see numbered linear modules, but llm-compressor has mlp.experts.0.gate_proj
        # where vLLM may have block_sparse_moe.experts.0.w1.
        start = re.sub(r"(\.[A-Za-z_]\w*)?\.experts\.\w+$", "", weight.module)
        pattern = _either(start, matched_name(inventory, start, layer))
        pattern += r"\.(\w+\.)?experts\.\d+\.\w+"
    else:
        theirs = matched_name(inventory, merged or weight.module, layer)
        if theirs == weight.module and not inventory.text_half:
            return weight.module
        pattern = _either(weight.module, theirs)
    # vLLM rewrites a pattern that starts with its root's name, but not one that offers a choice.
    if pattern.startswith(r"model\." if inventory.text_half else r"model\.("):
        pattern = _ANY_ROOT + pattern.removeprefix("model")
    return f"re:{pattern}$"


def _either(one: str, other: str) -> str:
    """With their common start outside the brackets, where vLLM's own renaming can find it."""
    if one == other:
        return re.escape(one)
    parents = (one[: dot.end()] for dot in re.finditer(r"\.", one))
    start = max(filter(other.startswith, parents), key=len, default="")
    ends = (re.escape(name.removeprefix(start)) for name in (one, other))
    return f"{re.escape(start)}({'|'.join(ends)})"
