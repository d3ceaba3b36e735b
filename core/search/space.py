"""What a search may change: the model, where it starts from, and which groups are free."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.convert import misfit
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.levels import Levels, cache_formats, parse_levels
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.policy import Policy, rule_warnings
from mpconsole.core.precision.targets import Group, Target
from mpconsole.core.search.ladder import CACHE_GROUP
from mpconsole.core.search.scores import (
    ForeignScores,
    Sensitivity,
    default_scores_path,
    read_scores,
    why_foreign,
)
from mpconsole.core.search.spec import SearchSpec


@dataclass(frozen=True)
class SearchSpace:
    start: Plan
    free: list[Group]
    sensitivity: Sensitivity | None  # from a file
    emulable: bool  # so that the emulator can score the model, where no file does
    caches: list[str]  # the KV cache's levels, if it is to move

    @property
    def lowest(self) -> Plan:
        return self.start.at_level(len(self.start.levels) - 1, self.free)


def search_space(spec: SearchSpec, target: Target) -> SearchSpace:
    """A file at the default path that is known to be another model's is passed over."""
    scores = scores_file(spec, target)
    if scores is None or spec.scores:
        return _space_with(scores, spec, target)
    if not (reason := why_foreign(scores, spec, target)):
        try:
            return _space_with(scores, spec, target)
        except ForeignScores:
            reason = "they are of a model with other weights"
    space = _space_with(None, spec, target)
    warning = f"the scores in {scores.parent} are not used: {reason}"
    return replace(space, start=space.start.warning(warning))


def _space_with(scores: Path | None, spec: SearchSpec, target: Target) -> SearchSpace:
    levels = parse_levels(spec.levels, target) if spec.levels is not None else target.levels
    first = levels[0] if levels else target.high
    policy = load_policy(spec.policy, first, spec.workdir) if spec.policy else None
    inventory, emulable, warnings = _inventory(spec, target, scored=scores is not None)
    start = starting_plan(target, inventory, policy, levels)
    plan = start.plan.warning(*warnings)
    if fixed := [weight.module for weight in plan.unreachable if weight.layer is not None]:
        plan = plan.warning(
            f"{target.name} cannot set the format of {some_of(fixed)}, which shares leave out"
        )
    pinned = pinned_groups(spec.pin, plan.groups)
    free = [g for g in start.free_groups if g.name not in pinned and plan.moves(g)]
    for number, level in enumerate(plan.levels):
        spec.check_shards(plan.at_level(number, free))
        # For llama.cpp it is the rule that a tensor has only the levels that its width allows.
        if not target.writes_gguf and (refusal := plan.all_at(level).refusal()):
            skipped = number_format(level.weights).short
            plan = plan.warning(f"{refusal}; the search leaves out {skipped} for those")
    if target.writes_gguf and (unfit := _fit_no_level(plan)):
        plan = plan.warning(
            f"none of the levels fits the width of {some_of(unfit)}, which stays at "
            f"{plan.rest.short}: q5_0, iq4_nl and q4_0 fit any tensor"
        )
    if inventory.text_half:
        plan = plan.warning(f"sizes are of {inventory.name}'s language model alone")
    sensitivity = read_scores(scores, plan) if scores else None
    if sensitivity:
        unscored = [g for g in free if not all(name in sensitivity.scores for name in g.names)]
        free = [group for group in free if group not in unscored]
        if unscored:
            names = some_of([group.name for group in unscored])
            plan = plan.warning(f"{scores} has no score for {names}: left unlowered")
    if not free:
        if refusal := plan.all_at(plan.levels[-1]).refusal():
            raise InputError(f"nothing is left to lower, as {refusal}")
        raise InputError("nothing is left to lower: every weight is pinned, or lowered already")
    caches = _cache_levels(spec, plan)
    return SearchSpace(
        plan.caching(caches[0]) if caches else plan, free, sensitivity, emulable, caches
    )


def _fit_no_level(plan: Plan) -> list[str]:
    refused = [plan.all_at(level).refused() for level in plan.levels]
    return [w.module for w in plan.weights if all(w in each for each in refused)]


def _inventory(
    spec: SearchSpec, target: Target, *, scored: bool
) -> tuple[Inventory, bool, list[str]]:
    """With whether the emulator can run the model, and why not, if that costs us the scores."""
    if spec.emulated or spec.round or spec.corpus or spec.gguf or target.writes_gguf:
        return spec.emulable_inventory(target, rounds=spec.round), True, []
    if scored or spec.modules:
        return spec.inventory(), False, []
    try:
        return spec.emulable_inventory(target), True, []
    except InputError as error:
        warning = f"with no scores, the search learns from the device, in more trials: {error}"
        return spec.inventory(), False, [warning]


def _cache_levels(spec: SearchSpec, plan: Plan) -> list[str]:
    """It moves only where trials can be told its format, and not for a fit: it is no weight."""
    formats = cache_formats(plan.chosen_levels, plan.target)
    moves = (
        spec.can_set_cache(plan.target) and plan.inventory.kv_elements and spec.goal.objective.cost
    )
    return formats if moves and len(formats) > 1 and CACHE_GROUP not in spec.pin else []


def scores_file(spec: SearchSpec, target: Target) -> Path | None:
    """`--round` leaves other errors than plain rounding, so it takes no file unasked."""
    if spec.scores:
        return spec.path(spec.scores)
    default = spec.path(default_scores_path(spec.model_name, target))
    return default if default.is_file() and not spec.round else None


def pinned_groups(globs: tuple[str, ...], groups: list[Group]) -> set[str]:
    """A pin on one weight holds its whole group."""
    pinned = set()
    for glob in (glob for glob in globs if glob != CACHE_GROUP):
        matched = {
            group.name
            for group in groups
            for weight in group.weights
            for name in (weight.name, weight.module, *weight.aliases, group.name)
            if fnmatchcase(name, glob)
        }
        if not matched:
            first = groups[0].weights[0]
            example = first.module if first.aliases else first.name
            raise InputError(f"--pin {glob} matches no weight; one is {example}")
        pinned |= matched
    return pinned


@dataclass(frozen=True)
class StartingPlan:
    plan: Plan
    pinned: frozenset[str]  # parameter names

    @property
    def free_groups(self) -> list[Group]:
        """Those that the search may lower."""
        return [group for group in self.plan.groups if group.weights[0].name not in self.pinned]


def starting_plan(
    target: Target, inventory: Inventory, policy: Policy | None = None, levels: Levels = ()
) -> StartingPlan:
    """The policy's plan, or all-high. Refuses one whose result could not be exported.

    A rule pins what it reaches, and the whole group with it. A `*` rule is only a default.
    """
    plan = replace(Plan.all_high(inventory, target), chosen_levels=levels)
    if not plan.groups:
        raise InputError(f"{target.name} can set the format of none of {inventory.name}'s weights")
    policy = policy or (Policy(default=levels[0]) if levels else None)
    start = _pinning(plan, policy) if policy else StartingPlan(plan, frozenset())
    if not (free := start.free_groups):
        raise InputError("the policy's rules pin every weight, so a search has nothing to lower")
    unrunnable = start.plan.in_refused_groups() - start.pinned
    start = replace(start, plan=start.plan.setting(dict.fromkeys(unrunnable, plan.rest)))
    # The least and the most that a search can lower show every format that its result may have.
    for level in range(1, len(plan.levels)):
        movable = [group for group in free if level in start.plan.moves(group)]
        for groups in (movable[:1], movable) if movable else ():
            if reason := misfit(start.plan.at_level(level, groups)):
                raise InputError(reason)
    return start


def _pinning(plan: Plan, policy: Policy) -> StartingPlan:
    target = plan.target
    plan = plan.defaulting(target.with_own_math(policy.fallback))
    precisions, pinned = {}, set()
    for group in plan.groups:
        names = {weight: policy.name_for(weight) for weight in group.weights}
        pins = [name for name in names.values() if policy.pins(name)]
        if pins:
            pinned.update(group.names)
        # Members that no rule names follow the pin; `as_run` settles pins that disagree.
        for weight, name in names.items():
            asked = policy.resolve(pins[0] if pins and name not in pins else name)
            precisions[weight.name] = target.with_own_math(asked)
    if (head := plan.inventory.tied_head) and (plan.chosen_levels or not target.fixed_math):
        plan = plan.raising_head(target.with_own_math(policy.resolve(head.module)))
    warnings = (*policy.warnings, *rule_warnings(policy, plan.inventory).values())
    return StartingPlan(plan.setting(precisions).warning(*warnings).as_run(), frozenset(pinned))
