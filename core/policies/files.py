"""Policies from a name, a file or rule text, and the text of each kind of file."""

import os
import re
import shlex
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import MAX_YAML_BYTES, convert, parse_json, parse_yaml, to_yaml
from mpconsole.core.files.text import read_text, user_path
from mpconsole.core.files.writing import check_writable, write_atomically
from mpconsole.core.policies import tt_xla
from mpconsole.core.policies.library import named_files
from mpconsole.core.policies.policy import (
    DEFAULT_PRESET,
    EVERYTHING,
    Policy,
    environment_variable,
)
from mpconsole.core.policies.precision import Precision

VERSION = 1
YAML_SUFFIXES = (".yaml", ".yml")

_BARE_STAR = re.compile(r"^[^#\n]*\bmatch: +\*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?\w+_PRECISION=(.*)", re.DOTALL)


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
    source: str | Path, default: str | Precision = DEFAULT_PRESET, base: str | Path = ""
) -> Policy:
    """A policy from its name, a file (relative to `base`) or rule text.

    `default` applies where the source names none.
    """
    path = user_path(source, base) if isinstance(source, Path) else policy_file(source, base)
    return _read(path, default) if path else _from_text(str(source), default)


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
            return to_yaml(_PolicyFile(VERSION, policy.about, policy.default.short, rules))
        case ".json":
            return tt_xla.from_policy(policy).text
        case ".txt":
            return policy.text + "\n"
        case ".env":
            return f"{environment_variable(env_prefix)}={shlex.quote(policy.text)}\n"
    raise InputError(f"a policy file ends in .yaml, .json, .txt or .env, not {suffix!r}")


def _read(path: Path, default: str | Precision) -> Policy:
    text = read_text(path, MAX_YAML_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty")
    if path.suffix.lower() in YAML_SUFFIXES or re.search(r"^version:", text, re.MULTILINE):
        return _from_yaml(text, path, default)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return tt_xla.to_policy(tt_xla.parse_config(parse_json(text, path), path))
    with located(path):
        return _from_text(re.sub(r"(?m)^\s*#.*$", "", text), default)


def _from_yaml(text: str, path: Path, default: str | Precision) -> Policy:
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
        return Policy(rules, file.default or default, about=file.about or "")


def _from_text(text: str, default: str | Precision) -> Policy:
    if assignment := _ASSIGNMENT.fullmatch(text):
        try:
            text = " ".join(shlex.split(assignment[1]))
        except ValueError:
            raise InputError("the shell line opens a quote that it never closes") from None
    policy = Policy(text, default)
    if policy.rules and policy.rules[-1].glob == EVERYTHING:
        return Policy(policy.rules[:-1], policy.rules[-1].precision)
    return policy
