"""What each rule reaches in a given model, and why some reach nothing."""

from difflib import get_close_matches

from mpconsole.core.models.inventory import Inventory, Weight
from mpconsole.core.policies.globs import matcher
from mpconsole.core.policies.policy import Policy, Rule
from mpconsole.core.policies.tt_xla import FUSED_EXPERTS, WEIGHT
from mpconsole.core.units import plural


def reach(policy: Policy, inventory: Inventory) -> list[list[Weight]]:
    """The weights that each rule decides, and last those left to the default."""
    reached: list[list[Weight]] = [[] for _ in range(len(policy.rules) + 1)]
    for weight in inventory.weights:
        position = policy.first_match(weight.module)
        reached[-1 if position is None else position].append(weight)
    return reached


def rule_warnings(policy: Policy, inventory: Inventory) -> dict[int, str]:
    """By the rule's position: it matches nothing, or earlier rules take all that it matches."""
    reached = reach(policy, inventory)
    warnings = {}
    for position, rule in enumerate(policy.rules):
        # An imported tt-xla config has that glob whether or not the model has experts.
        if reached[position] or rule.glob == FUSED_EXPERTS:
            continue
        earlier = [
            number
            for number, weights in enumerate(reached, 1)
            if any(rule.matches(weight.module) for weight in weights)
        ]
        if earlier:
            rules = f"{plural('rule', len(earlier))} {', '.join(map(str, earlier))}"
            problem = f"is shadowed by {rules}: move it up"
        else:
            problem = f"matches nothing{_hint(rule, inventory)}"
        warnings[position] = f"rule {position + 1} ({rule.glob}) {problem}"
    return warnings


def _hint(rule: Rule, inventory: Inventory) -> str:
    modules = [weight.module for weight in inventory.weights]
    if any(rule.matches(weight.name) for weight in inventory.weights):
        return f": rules match module names, which do not end in {WEIGHT}"
    for other in inventory.unlowerable:
        if rule.matches(other.name.removesuffix(WEIGHT)):
            return f" that can be lowered: {other.name} cannot ({other.reason})"
    wider = [form.format(rule.glob) for form in ("*.{}", "{}.*", "*.{}.*", "{}*")]
    for glob in (*wider, rule.glob.lower()):
        if any(map(matcher(glob), modules)):
            return f": did you mean {glob}?"
    leaves = {module.rpartition(".")[2] for module in modules}
    head, dot, leaf = rule.glob.rpartition(".")
    for near in get_close_matches(leaf, sorted(leaves - {leaf}), n=1, cutoff=0.75):
        return f": did you mean {head}{dot}{near}?"
    return f" in {inventory.name}"
