"""The plan that an existing config gives a model."""

from pathlib import Path

from mpconsole.core.files.documents import parse_json, parse_yaml
from mpconsole.core.files.text import read_text
from mpconsole.core.models.inventory import Inventory
from mpconsole.core.policies.files import YAML_SUFFIXES, load_policy, policy_file
from mpconsole.core.policies.policy import Policy
from mpconsole.core.policies.precision import Precision
from mpconsole.core.targets.exports import bionemo, tt_transformers, tt_xla, vllm
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.review import rule_warnings
from mpconsole.core.targets.target import DEFAULT_TARGET, Target, load_target, target_names

MAX_CONFIG_BYTES = 16 << 20

# A top-level key that tells whose file it is.
_READERS = {
    "decoders": ("tt-transformers", tt_transformers.read),
    "fp8_config": ("bionemo", bionemo.read),
    "fp4_config": ("bionemo", bionemo.read),
    "quant_stage": ("vllm", vllm.read),
}


def plan_from_source(source: str, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given a file, a policy's name or rule text."""
    if path := policy_file(source):
        return plan_from_file(path, inventory, target)
    return plan_from_policy(load_policy(source), inventory, target)


def plan_from_file(path: Path, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given any file that we export. See the plan's warnings.

    With no target, or one that does not load this kind of file, the file's own is used.
    """

    def loading(export: str) -> Target:
        return target if target and target.export == export else load_target(export)

    text = read_text(path, MAX_CONFIG_BYTES)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    is_yaml = path.suffix.lower() in YAML_SUFFIXES and any(key in text for key in _READERS)
    document = parse_yaml(text, path) if is_yaml else parse_json(text, path) if is_json else None
    for key, (export, read) in _READERS.items():
        if isinstance(document, dict) and key in document:
            return read(document, path, inventory, loading(export)).as_run()
    if is_json and not is_yaml:
        return tt_xla.read(document, path, inventory, loading("tt-xla")).as_run()
    return plan_from_policy(load_policy(path), inventory, target)


def plan_from_policy(policy: Policy, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given a policy. With no target, the first that has its formats."""
    plan = Plan.from_policy(inventory, target or target_for(policy), policy)
    plan = plan.warning(*rule_warnings(policy, inventory).values()).as_run()
    if target and any(target.with_own_math(p) != p for p in set(plan.precisions.values())):
        return plan.warning(
            f"{target.name} cannot set fidelity or flags: they count in a measurement of this"
            " policy, but a search and an export leave them out"
        )
    return plan


def target_for(policy: Policy) -> Target:
    precisions: set[Precision] = {policy.default, *(rule.precision for rule in policy.rules)}
    # Of the NVIDIA targets, vllm's groups are the smaller, so it changes a policy less.
    names = sorted(target_names(), key=lambda name: name not in (DEFAULT_TARGET, "ttnn", "vllm"))
    targets = [load_target(name) for name in names]
    return min(targets, key=lambda t: sum(bool(t.format_misfit(p)) for p in precisions))
