"""The plan that vLLM runs, once llm-compressor has applied a recipe to a model."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.precision.exports.recipe_file import Quantiser, Recipe, Scheme, parse_recipe
from mpconsole.core.precision.exports.recipe_formats import UNQUANTISED, Dtypes, is_served
from mpconsole.core.precision.exports.recipe_modules import (
    LINEAR,
    PATTERN,
    Module,
    Modules,
    precedence,
)
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Unlowerable, Weight
from mpconsole.core.precision.levels import rank
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.targets import Target

_CONV1D = "its matrices are Conv1D, which llm-compressor does not quantise"


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    recipe = parse_recipe(document, path)
    with located(path):
        matcher = _Matcher(inventory, recipe)
        for quantiser in recipe.quantisers:
            matcher.apply(quantiser)
        plan = _plan(matcher.dtypes(), inventory, target)
        if recipe.kv_cache and inventory.task in ("masked", "image"):
            raise InputError(f"it has a kv_cache_scheme, and {inventory.name} has no KV cache")
        if not (recipe.kv_cache or _quantised(plan)):
            cause = _CONV1D if _is_conv1d(inventory) else "check its ignore"
            raise InputError(f"it quantises none of {inventory.name}'s weights: {cause}")
        _check_served(plan)
    plan = _with_levels(plan.caching(recipe.kv_cache) if recipe.kv_cache else plan)
    return plan.warning(*matcher.warnings, *_differences(plan, recipe))


class _Matcher:
    """Gives each module its formats, by compressed-tensors' rules."""

    def __init__(self, inventory: Inventory, recipe: Recipe) -> None:
        self.warnings: list[str] = []
        self._inventory = inventory
        self._modules = Modules(inventory, as_stored=recipe.of_checkpoint)
        self._given: dict[int, tuple[Dtypes, str]] = {}  # by a module's place; and by what modifier

    def apply(self, quantiser: Quantiser) -> None:
        claims: dict[str, tuple[Scheme, set[int]]] = {}  # the last scheme with an entry has it
        for scheme in quantiser.schemes:
            with located(f"{quantiser.name}, {scheme.name}"):
                claims |= {entry: (scheme, found) for entry, found in self._targets(scheme).items()}
        with located(f"{quantiser.name}, ignore"):
            ignored = self._ignored(quantiser.ignore)
        settled = set(ignored)
        for entry in sorted(claims, key=precedence):
            scheme, found = claims[entry]
            with located(f"{quantiser.name}, {scheme.name}"):
                for place in sorted(found - settled):
                    self._give(place, scheme.dtypes, entry, quantiser.name)
            settled |= found
        with located(f"{quantiser.name}, ignore"):
            self._check_renamed(quantiser.ignore, settled - ignored)

    def dtypes(self) -> dict[str, Dtypes]:
        """By parameter. A stack of experts is one, though it is many modules."""
        first: dict[str, tuple[Dtypes, Module]] = {}
        unseen = []
        for place, module in enumerate(self._modules.all):
            own = self._given[place][0] if place in self._given else UNQUANTISED
            if isinstance(module.parameter, Weight):
                dtypes, other = first.setdefault(module.parameter.name, (own, module))
                if dtypes != own:
                    raise _split(other.name, dtypes, module.name, own)
            elif own != UNQUANTISED:
                unseen.append(module.name)
        if unseen:
            self.warnings.append(
                f"the recipe also quantises {some_of(unseen)}, which no text passes through:"
                " the figures and sizes leave that out"
            )
        return {name: dtypes for name, (dtypes, _) in first.items()}

    def _targets(self, scheme: Scheme) -> dict[str, set[int]]:
        """By entry, the modules that can take a format."""
        modules, model = self._modules.all, self._inventory.name
        found = {
            entry: {place for place in self._modules.matching(entry) if modules[place].kind}
            for entry in scheme.targets
        }
        idle = [entry for entry, places in found.items() if not places]
        if scheme.dtypes == UNQUANTISED:
            return found
        if not found:
            raise InputError("its targets are empty")
        for entry in idle:
            if len(idle) == len(found) or not entry.startswith(PATTERN):
                raise InputError(f"{entry!r} matches no nn.Linear of {model}: {self._hint(entry)}")
            self.warnings.append(f"the recipe's target {entry!r} matches no nn.Linear of {model}")
        return found

    @cached_property
    def _stored(self) -> Modules:
        return Modules(self._inventory, as_stored=True)

    def _check_renamed(self, entries: list[str], reached: set[int]) -> None:
        """Recipes for transformers 4 name Mixtral's experts as its checkpoint does."""
        for entry in entries:
            if meant := self._stored.matching(entry) & reached:
                raise InputError(f"{entry!r} keeps nothing unquantised: {self._renamed(meant)}")

    def _renamed(self, places: set[int]) -> str:
        name = self._modules.all[min(places)].name
        return f"llm-compressor goes by the names that transformers gives, such as {name}"

    def _hint(self, entry: str) -> str:
        if places := self._stored.matching(entry) - self._modules.matching(entry):
            return self._renamed(places)
        if _is_conv1d(self._inventory):
            return _CONV1D
        if entry.isidentifier() and entry[0].isupper():
            return f"give {LINEAR}, a module's name, or a pattern after {PATTERN}"
        example = self._modules.all[0].name
        return f"give a whole name, such as {example}, or after {PATTERN} a pattern from its start"

    def _ignored(self, entries: list[str]) -> set[int]:
        """Patterns for other models' modules are usual, but a name that fits none is a slip."""
        found = {entry: self._modules.matching(entry) for entry in entries}
        idle = [e for e, places in found.items() if not (places or e.startswith(PATTERN))]
        if self._inventory.text_half:  # its inventory lacks the other towers
            idle = [entry for entry in idle if self._modules.matching(_within(entry))]
        if idle:
            self.warnings.append(
                f"the recipe ignores {some_of(idle)}, which is no matrix of"
                f" {self._inventory.name}: a name does not stand for the modules within it"
            )
        for entry, places in found.items():
            if not places and entry.startswith(PATTERN) and self._modules.holds_within(entry):
                self.warnings.append(
                    f"the recipe's {entry!r} ignores nothing, as a pattern matches from the start"
                    f" of a name: write {PATTERN}.*{entry.removeprefix(PATTERN)}"
                )
        return set().union(*found.values())

    def _give(self, place: int, dtypes: Dtypes, entry: str, modifier: str) -> None:
        module = self._modules.all[place]
        earlier, by = self._given.get(place, (UNQUANTISED, ""))
        if earlier not in (UNQUANTISED, dtypes):
            raise InputError(
                f"it would replace the format that an earlier {by} gave {module.name}:"
                " give that module, and any kv_cache_scheme, to one modifier"
            )
        if dtypes != UNQUANTISED:
            _check_reach(module, entry)
        self._given[place] = dtypes, modifier


def _within(name: str) -> str:
    """A pattern for the modules inside the one of this name."""
    return PATTERN + re.escape(f"{name}.")


def _is_conv1d(inventory: Inventory) -> bool:
    return any(weight.layout == "in_out" and not weight.fused for weight in inventory.weights)


def _check_reach(module: Module, entry: str) -> None:
    parameter = module.parameter
    if isinstance(parameter, Unlowerable) and not module.is_off_the_text:
        raise InputError(
            f"{entry!r} reaches {module.name}, which the emulator cannot quantise"
            f" ({parameter.reason}): add it to ignore"
        )
    if isinstance(parameter, Weight) and parameter.role == "head" and entry == LINEAR:
        raise InputError(
            f"{LINEAR} reaches {module.name} in llm-compressor but not in vLLM, which then cannot"
            " load it: add it to ignore, or to the targets by name"
        )


def _plan(dtypes: dict[str, Dtypes], inventory: Inventory, target: Target) -> Plan:
    heads = (weight for weight in inventory.untied().weights if weight.role == "head")
    if any(dtypes[head.name] != UNQUANTISED for head in heads):
        alone = (*target.alone, "head")
        target = msgspec.structs.replace(target, alone=alone, unties_head=bool(inventory.tied_head))
    precisions = {
        pair: target.high.replace(weights=pair[0], activations=pair[1])
        for pair in set(dtypes.values())
    } | {UNQUANTISED: target.rest}
    weights = target.loaded(inventory).weights
    return Plan(inventory, target, {w.name: precisions[dtypes[w.name]] for w in weights})


def _quantised(plan: Plan) -> list[Weight]:
    return [w for w in plan.inventory.weights if plan.precisions[w.name].dtypes != UNQUANTISED]


def _check_served(plan: Plan) -> None:
    for weight in _quantised(plan):
        dtypes = plan.precisions[weight.name].dtypes
        if not is_served(dtypes, expert=weight.expert):
            subject = "experts" if weight.expert else "modules"
            raise InputError(
                f"vLLM cannot run {subject} that have {_named(dtypes)}, as {weight.module} would"
            )
        group, (inputs, _) = number_format(dtypes[0]).block, weight.sides
        if group and inputs % group and plan.inventory.sized:
            raise InputError(
                f"{weight.module} has {inputs} input features, which is no multiple of the"
                f" group_size {group}: choose another size, or add the module to ignore"
            )
    for split in plan.split_groups():
        modules = {plan.precisions[weight.name].dtypes: weight.module for weight in split.weights}
        (dtypes, one), (others, other), *_ = modules.items()
        raise _split(one, dtypes, other, others)
    if stray := plan.out_of_reach():
        raise InputError(
            f"{plan.target.name} cannot set the format of {some_of([w.module for w in stray])}:"
            " add it to ignore"
        )


def _split(one: str, dtypes: Dtypes, other: str, others: Dtypes) -> InputError:
    return InputError(
        f"vLLM loads {one} and {other} as one module, but the first gets {_named(dtypes)} and"
        f" the second {_named(others)}: give them one scheme, or ignore both"
    )


def _named(dtypes: Dtypes) -> str:
    weights, activations = (number_format(dtype).short for dtype in dtypes)
    return f"{weights} weights with {activations} activations"


def _with_levels(plan: Plan) -> Plan:
    """Unless a search of the target could have made it, its baseline is the unquantised model."""
    target = plan.target
    used: set[Precision] = set(plan.precisions.values()) - {target.rest}
    if used - {target.high} == {target.low} and not target.kv_cache:
        return plan
    lower = sorted(used, key=lambda level: (rank(level), level.label), reverse=True)
    return replace(plan, chosen_levels=(target.rest, *lower))


def _differences(plan: Plan, recipe: Recipe) -> Iterator[str]:
    """How what the emulator measures differs from what vLLM makes of the recipe."""
    if refusal := plan.refusal():
        yield refusal
    if recipe.not_emulated:
        yield (
            f"the emulator does not run {' or '.join(recipe.not_emulated)}: it measures the"
            " recipe's formats with plain rounding, which usually does more harm"
        )
    inputs = (number_format(own.activations) for own in set(plan.precisions.values()))
    # NVFP4's fixed scale only centres the scales of its blocks.
    if any(dtype.calibrated and not dtype.block for dtype in inputs):
        yield (
            "the emulator takes static activation scales from the largest values in its own"
            " calibration text: give --corpus the text that you calibrate on"
        )
    if recipe.kv_cache:
        yield (
            "the emulator scales the FP8 KV cache by the largest keys and values at hand,"
            " where vLLM has fixed scales from your calibration, and clips what exceeds them"
        )
