"""What a search may change: the model, where it starts from, and which groups are free."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.measure.preflight import inspect_model
from mpconsole.core.precision.exports.convert import misfit
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.policy import Policy, rule_warnings
from mpconsole.core.precision.targets import Group, Target
from mpconsole.core.search.scores import Sensitivity, default_scores_path, read_scores
from mpconsole.core.search.spec import SearchSpec


@dataclass(frozen=True)
class SearchSpace:
    start: Plan
    free: list[Group]
    sensitivity: Sensitivity | None  # from a file; else the emulator scores the model


def search_space(spec: SearchSpec, target: Target) -> SearchSpace:
    policy = load_policy(spec.policy, target.high, spec.workdir) if spec.policy else None
    scores = scores_file(spec, target)
    if spec.emulated or spec.round or spec.corpus or scores is None:
        inventory = spec.emulable_inventory(target)
    else:
        inventory = inspect_model(spec.model, spec.trust_remote_code, spec.workdir)
    start = starting_plan(target, inventory, policy)
    plan = start.plan
    if fixed := [weight.module for weight in plan.unreachable if weight.layer is not None]:
        plan = plan.warning(
            f"{target.name} cannot set the format of {some_of(fixed)}, which shares leave out"
        )
    lowered = {weight.name for weight in plan.lowered}
    pinned = pinned_groups(spec.pin, plan.groups)
    free = [g for g in start.free_groups if g.name not in pinned and g.names[0] not in lowered]
    sensitivity = read_scores(scores, plan) if scores else None
    if sensitivity:
        unscored = [g for g in free if not all(name in sensitivity.scores for name in g.names)]
        free = [group for group in free if group not in unscored]
        if unscored:
            names = some_of([group.name for group in unscored])
            plan = plan.warning(f"{scores} has no score for {names}: left unlowered")
    if not free:
        raise InputError("nothing is left to lower: every weight is pinned, or lowered already")
    return SearchSpace(plan, free, sensitivity)


def scores_file(spec: SearchSpec, target: Target) -> Path | None:
    """`--round` leaves other errors than plain rounding, so it takes no file unasked."""
    if spec.scores:
        return spec.path(spec.scores)
    default = spec.path(default_scores_path(spec.model_name, target))
    return default if default.is_file() and not spec.round else None


def pinned_groups(globs: tuple[str, ...], groups: list[Group]) -> set[str]:
    """A pin on one weight holds its whole group."""
    pinned = set()
    for glob in globs:
        matched = {
            group.name
            for group in groups
            for weight in group.weights
            if any(fnmatchcase(name, glob) for name in (weight.name, weight.module, group.name))
        }
        if not matched:
            raise InputError(f"--pin {glob} matches no weight; one is {groups[0].names[0]}")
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
    target: Target, inventory: Inventory, policy: Policy | None = None
) -> StartingPlan:
    """The policy's plan, or all-high. Refuses one whose result could not be exported.

    A rule pins what it reaches, and the whole group with it. A `*` rule is only a default.
    """
    plan = Plan.all_high(inventory, target)
    start = _pinning(plan, policy) if policy else StartingPlan(plan, frozenset())
    if not (free := start.free_groups):
        raise InputError("the policy's rules pin every weight, so a search has nothing to lower")
    # The least and the most that a search can lower show every format that its result may have.
    for groups in (free[:1], free):
        if reason := misfit(start.plan.lowering(name for group in groups for name in group.names)):
            raise InputError(reason)
    return start


def _pinning(plan: Plan, policy: Policy) -> StartingPlan:
    target = plan.target
    plan = plan.defaulting(target.with_own_math(policy.fallback))
    precisions, pinned = {}, set()
    for group in plan.groups:
        pins = [weight.module for weight in group.weights if policy.pins(weight.module)]
        if pins:
            pinned.update(group.names)
        # Members that no rule names follow the pin; `as_run` settles pins that disagree.
        for weight in group.weights:
            asked = policy.resolve(pins[0] if pins and weight.module not in pins else weight.module)
            precisions[weight.name] = target.with_own_math(asked)
    if (head := plan.inventory.tied_head) and not target.fixed_math:
        plan = plan.raising_head(policy.resolve(head.module))
    warnings = (*policy.warnings, *rule_warnings(policy, plan.inventory).values())
    return StartingPlan(plan.setting(precisions).warning(*warnings).as_run(), frozenset(pinned))
