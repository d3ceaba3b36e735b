"""Policies from a name, a file or rule text; and a policy or a plan as each kind of policy file."""

import os
import re
import shlex
from glob import escape
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import (
    MAX_YAML_BYTES,
    YAML_SUFFIXES,
    convert,
    parse_json,
    parse_yaml,
    to_yaml,
)
from mpconsole.core.files.home import named_files
from mpconsole.core.files.reading import read_text, user_path
from mpconsole.core.files.writing import ExportFile, check_writable, write_atomically
from mpconsole.core.precision.exports import tensor_types, tt_xla
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.exports.shell_file import shell_variables
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.globs import exact_globs, shadowing_globs, shortest_globs
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import (
    EVERYTHING,
    Policy,
    Rule,
    environment_variable,
)

VERSION = 1

_BARE_STAR = re.compile(r"^[^#\n]*\bmatch: +\*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^[^#\n]*?\b\w+_PRECISION\+?=", re.MULTILINE)
_BARE_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?\w+_PRECISION=([^\s'"$\\]*)\s*""")
_COMMENT = re.compile(r"(?<![^\s;])#.*")

_NEVER_LOWERED = {
    "model.layers.0.input_layernorm": "norms",
    "model.layers.0.self_attn.q_norm": "the norms inside attention",
    "model.layers.0.mlp.gate": "the routers of experts",
}

_TTNN_SUFFIXES = (".yaml", ".txt", ".env")


class _RuleEntry(msgspec.Struct, forbid_unknown_fields=True):
    match: str
    precision: str


class _PolicyFile(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    about: str | None = ""
    default: str | None = None
    rules: list[_RuleEntry] | None = None


def policy_names() -> list[str]:
    return list(named_files("policies"))


def load_policy(
    source: str | Path, default: str | Precision | None = None, base: str | Path = ""
) -> Policy:
    """A policy from its name, a file (relative to `base`) or rule text.

    `default` becomes its own where the source names none.
    """
    path = user_path(source, base) if isinstance(source, Path) else policy_file(source, base)
    policy = _read(path) if path else _from_text(str(source))
    return policy.with_default(policy.own_default or default)


def policy_file(source: str, base: str | Path = "") -> Path | None:
    """The file that a policy's name or a path stands for, or None for rule text."""
    source = source.strip()
    named = {name.lower(): path for name, path in named_files("policies").items()}
    if source.lower() in named:
        return named[source.lower()]
    # Unlike Path.is_file, this does not raise on text too long to be a file name.
    if not os.path.isfile(user_path(source, base)):  # noqa: PTH113
        if not source or set(source) & set("=*;"):
            return None
        if not set(source) & set("./"):
            raise unknown("policy", source, policy_names())
    return user_path(source, base)


def save_policy(policy: Policy, path: str | Path, env_prefix: str = "MODEL") -> None:
    """Write the kind of file that the suffix names; see `policy_text`."""
    path = user_path(path)
    text = policy_text(policy, path.suffix, env_prefix)
    check_writable(path)
    write_atomically(path, text)


def policy_text(policy: Policy, suffix: str, env_prefix: str = "MODEL") -> str:
    """Policy YAML, a tt-xla config (.json), rule text (.txt) or a shell line (.env)."""
    match suffix.lower():
        case ".yaml" | ".yml":
            rules = [_RuleEntry(rule.glob, rule.precision.short) for rule in policy.rules]
            default = policy.own_default.short if policy.own_default else None
            return to_yaml(_PolicyFile(VERSION, policy.about, default, rules))
        case ".json":
            return tt_xla.from_policy(policy).text
        case ".txt":
            return (policy.own_text or "# no rules") + "\n"
        case ".env":
            return f"{environment_variable(env_prefix)}={shlex.quote(policy.own_text)}\n"
    raise InputError(f"a policy file ends in .yaml, .json, .txt or .env, not {suffix!r}")


def default_notes(policy: Policy) -> tuple[str, ...]:
    """For an export that must give every weight a format."""
    if policy.own_default or any(rule.glob == EVERYTHING for rule in policy.rules):
        return ()
    dtype = number_format(policy.default.weights).short
    return (f"the policy names no default, so what no rule reaches is written as {dtype}",)


def wide_glob_notes(policy: Policy) -> tuple[str, ...]:
    """For a tt-xla config that is made without the model's names.

    Keys cannot be added to spare these modules, since a key that matches nothing is a fault too.
    """
    reached = {
        policy.rules[position].glob: what
        for module, what in _NEVER_LOWERED.items()
        if (position := policy.first_match(module)) is not None
        and policy.rules[position].precision.weights != policy.fallback.weights
    }
    return tuple(
        f"in a tt-xla config, {glob} also reaches {what}: if the model has any, give --model"
        for glob, what in reached.items()
    )


def _read(path: Path) -> Policy:
    text = read_text(path, MAX_YAML_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty")
    if path.suffix.lower() in YAML_SUFFIXES or re.search(r"^version:", text, re.MULTILINE):
        return _from_yaml(text, path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return tt_xla.to_policy(tt_xla.parse_config(parse_json(text, path), path))
    if tensor_types.has_patterns(text):
        raise InputError(
            f"{path} lists types for llama-quantize, by patterns that are not globs: "
            "`mpconsole policy convert` with --model makes a policy of it"
        )
    with located(path):
        if path.name.lower().endswith(".env") or _ASSIGNMENT.search(text):
            return _from_rules(_shell_rules(text))
        return _from_rules(_COMMENT.sub("", text))


def _from_yaml(text: str, path: Path) -> Policy:
    if bare := _BARE_STAR.search(text):
        line = text.count("\n", 0, bare.end()) + 1
        raise InputError(
            f"{path}, line {line}: YAML reads a bare * as an alias: put the glob in quotes"
        )
    document = parse_yaml(text, path)
    if not isinstance(document, dict) or "version" not in document:
        raise InputError(f"{path} is not a policy file: one starts with 'version: {VERSION}'")
    if (version := convert(document["version"], int, f"{path}, version")) != VERSION:
        raise InputError(
            f"{path} has version {version}, and this mpconsole reads {VERSION}: upgrade it"
        )
    file = convert(document, _PolicyFile, path)
    with located(path):
        rules = [(entry.match, entry.precision) for entry in file.rules or ()]
        return Policy(rules, file.default or None, about=file.about or "")


def _from_text(text: str) -> Policy:
    if bare := _BARE_ASSIGNMENT.fullmatch(text):  # as `env` prints it, or a shell leaves it
        return _from_rules(bare[1])
    return _from_rules(_shell_rules(text) if _ASSIGNMENT.search(text) else text)


def _shell_rules(text: str) -> str:
    """The value of the PREFIX_PRECISION that a shell's lines set."""
    named = {name: v for name, v in shell_variables(text).items() if name.endswith("_PRECISION")}
    # Other programs have such variables too, as ACCELERATE_MIXED_PRECISION=bf16.
    policies = {name: each for name, each in named.items() if "=" in each.value} or named
    if not policies:
        raise InputError("it leaves no PREFIX_PRECISION set")
    if len({each.value for each in policies.values()}) > 1:
        raise InputError(f"it sets {' and '.join(policies)}, and a file holds one policy")
    name, variable = policies.popitem()
    if variable.doubt:
        raise InputError(f"{name}: {variable.doubt}")
    return variable.value


def _from_rules(text: str) -> Policy:
    policy = Policy(text)
    if policy.rules and policy.rules[-1].glob == EVERYTHING:
        return Policy(policy.rules[:-1], policy.rules[-1].precision)
    return policy


def as_policy(plan: Plan, globs: bool = True) -> Policy:
    """The default is the first level, so a search from it pins only the rest.

    That of a list of modules has no default, and reaches no module but those.
    """
    inventory = plan.inventory
    about = f"{inventory.name} on {plan.target.name}"
    if not inventory.sized:
        return Policy(_rules_for_listed(plan, globs), about=about, partial=True)
    default, used = plan.file_default, set(plan.precisions.values())
    if not plan.default_is_binding and used.isdisjoint((default, *plan.levels[1:])):
        default = plan.commonest()
    modules: dict[Precision, list[str]] = {}
    for weight in inventory.weights:
        if (precision := plan.precisions[weight.name]) != default:
            modules.setdefault(precision, []).append(weight.module)
    if (head := inventory.tied_head) and plan.raising_head(default).head != plan.head:
        modules.setdefault(plan.head, []).append(head.module)
    universe = [weight.module for weight in inventory.weights]
    universe += [other.name.removesuffix(".weight") for other in inventory.unlowerable]
    if globs and plan.chosen_levels:
        others = [w.module for w in inventory.weights if plan.precisions[w.name] == default]
        modules[default] = modules.pop(default, []) + others
        rules = [Rule(*rule) for rule in shadowing_globs(modules, universe)]
    else:
        rules = [
            Rule(glob, precision)
            for precision, members in modules.items()
            for glob in (shortest_globs(members, universe) if globs else map(escape, members))
        ]
    return Policy(rules, default, about=about)


def _rules_for_listed(plan: Plan, globs: bool) -> list[Rule]:
    """A model may have more modules than a list names, which a `*` or a default would reach."""
    modules: dict[Precision, list[str]] = {}
    for weight in plan.inventory.weights:
        modules.setdefault(plan.precisions[weight.name], []).append(weight.module)
    return [
        Rule(glob, precision)
        for precision, members in modules.items()
        for glob in (exact_globs(members) if globs else map(escape, members))
    ]


def render_policy(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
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
