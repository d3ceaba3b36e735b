"""Where a search starts, and what it may not touch."""

from dataclasses import dataclass

from mpconsole.core.errors import InputError
from mpconsole.core.models.inventory import Inventory
from mpconsole.core.policies.policy import Policy
from mpconsole.core.targets.exporting import misfit
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.review import rule_warnings
from mpconsole.core.targets.target import Group, Target


@dataclass(frozen=True)
class Start:
    plan: Plan
    pinned: frozenset[str]  # parameter names

    @property
    def free_groups(self) -> list[Group]:
        """Those that the search may lower."""
        return [group for group in self.plan.groups if group.weights[0].name not in self.pinned]


def search_start(target: Target, inventory: Inventory, policy: Policy | None = None) -> Start:
    """The policy's plan, or all-high. Refuses one whose result could not be exported.

    A rule pins what it reaches, and the whole group with it. A `*` rule is only a default.
    """
    plan = Plan.all_high(inventory, target)
    start = _pinning(plan, policy) if policy else Start(plan, frozenset())
    if not (free := start.free_groups):
        raise InputError("the policy's rules pin every weight, so a search has nothing to lower")
    # The least and the most that a search can lower show every format that its result may have.
    for groups in (free[:1], free):
        if reason := misfit(start.plan.lowering(name for group in groups for name in group.names)):
            raise InputError(reason)
    return start


def _pinning(plan: Plan, policy: Policy) -> Start:
    target = plan.target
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
    return Start(plan.setting(precisions).warning(*warnings).as_run(), frozenset(pinned))
