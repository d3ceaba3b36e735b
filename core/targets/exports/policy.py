"""A plan as a policy: the YAML file, and for ttnn also rule text and a shell line."""

import re
from glob import escape
from pathlib import Path

from mpconsole.core.files.exports import ExportFile
from mpconsole.core.policies.files import policy_text
from mpconsole.core.policies.policy import Policy, Rule
from mpconsole.core.policies.precision import Precision
from mpconsole.core.targets.exports.options import ExportOptions
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.shortening import shortest_globs

_TTNN_SUFFIXES = (".yaml", ".txt", ".env")


def as_policy(plan: Plan, globs: bool = True) -> Policy:
    """The default is the target's high precision, so a search from it pins only the rest."""
    inventory = plan.inventory
    default = plan.target.high
    if default not in plan.precisions.values() and plan.target.low not in plan.precisions.values():
        default = plan.commonest()
    modules: dict[Precision, list[str]] = {}
    for weight in inventory.weights:
        if (precision := plan.precisions[weight.name]) != default:
            modules.setdefault(precision, []).append(weight.module)
    if inventory.tied_head and plan.raised_head and plan.raised_head != default:
        modules.setdefault(plan.raised_head, []).append(inventory.tied_head.module)
    universe = [weight.module for weight in inventory.weights]
    universe += [other.name.removesuffix(".weight") for other in inventory.unlowerable]
    rules = [
        Rule(glob, precision)
        for precision, members in modules.items()
        for glob in (shortest_globs(members, universe) if globs else map(escape, members))
    ]
    return Policy(rules, default, about=f"{inventory.name} on {plan.target.name}")


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    return [ExportFile(to, policy_text(as_policy(plan, options.globs), ".yaml"))]


def render_for_ttnn(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    """`to` gets the form that its suffix names (else YAML), and the other two go beside it."""
    policy = as_policy(plan, options.globs)
    prefix = options.env_prefix or _prefix(plan.inventory.name)
    first = to.suffix.lower() if to.suffix.lower() in _TTNN_SUFFIXES else ".yaml"
    paths = {first: to} | {s: to.with_suffix(s) for s in _TTNN_SUFFIXES if s != first}
    return [ExportFile(path, policy_text(policy, form, prefix)) for form, path in paths.items()]


def _prefix(model: str) -> str:
    word = re.match(r"[A-Za-z][A-Za-z0-9]*", model)
    return word[0].upper() if word else "MODEL"
