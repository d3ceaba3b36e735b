"""Glob-to-precision rules, of which the first match wins, and what they reach in a model."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache, cached_property
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.globs import GlobSet, check_glob, matcher
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.quantities import plural

DEFAULT_PRESET = "balanced"
EVERYTHING = "*"

WEIGHT = ".weight"
# Any fused expert tensor, but not the numbered modules of experts that are kept apart.
FUSED_EXPERTS = "*.experts.[!0-9]*"


class Rule(msgspec.Struct, frozen=True):
    glob: str
    precision: Precision

    def __post_init__(self) -> None:
        check_glob(self.glob)

    @staticmethod
    def parse(text: str) -> "Rule":
        glob, equals, precision = (part.strip() for part in text.partition("="))
        if not equals or ":" in glob:
            raise InputError("a rule is GLOB=PRECISION, as in *.mlp.*=LoFi:w=bfp4")
        return Rule(glob, Precision.parse(precision))

    def matches(self, module: str) -> bool:
        return bool(matcher(self.glob)(module))

    @property
    def text(self) -> str:
        return f"{self.glob}={self.precision.short}"


Rules = str | Mapping[str, str | Precision] | Iterable[Rule | tuple[str, str | Precision]]


class Policy:
    """Rules and a default. They never change: `override` makes a new policy.

    One that names no default resolves to `assumed`, which is never saved with it. A `partial`
    one is for putting in front of another, so not even its `text` has that default.
    """

    def __init__(
        self,
        rules: Rules = (),
        default: str | Precision | None = None,
        *,
        about: str = "",
        warnings: Iterable[str] = (),
        assumed: str | Precision = DEFAULT_PRESET,
        partial: bool = False,
    ) -> None:
        self.rules = tuple(_rules(rules))
        with located("default"):
            self.own_default = None if default is None else Precision.parse(default)
        self._assumed = Precision.parse(assumed)
        self.default = self.own_default or self._assumed
        self._partial = partial
        self.about = about
        self.warnings = tuple(warnings)
        self._used: dict[str, Precision] = {}
        self._matches: dict[str, list[int]] = {}

    @cached_property
    def _globs(self) -> GlobSet:
        return GlobSet(rule.glob for rule in self.rules)

    def matching(self, module: str) -> list[int]:
        """The positions of all the rules that match `module`."""
        if module not in self._matches:
            self._matches[module] = self._globs.matching(module)
        return self._matches[module]

    def first_match(self, module: str) -> int | None:
        """The position of the rule that reaches `module`, or None if the default does."""
        return next(iter(self.matching(module)), None)

    def reaching(self, weight: Weight) -> list[int]:
        """The positions of all the rules that match it, by any of its names."""
        if not weight.aliases:
            return self.matching(weight.module)
        return sorted(
            {at for name in (weight.module, *weight.aliases) for at in self.matching(name)}
        )

    def name_for(self, weight: Weight) -> str:
        """Of its names, the one that a rule matches first."""
        if not (weight.aliases and (positions := self.reaching(weight))):
            return weight.module
        names = (weight.module, *weight.aliases)
        return next(name for name in names if self.first_match(name) == positions[0])

    def pins(self, module: str) -> bool:
        """Whether a rule names `module`. A `*` rule is only a default."""
        position = self.first_match(module)
        return position is not None and self.rules[position].glob != EVERYTHING

    def resolve(self, module: str) -> Precision:
        position = self.first_match(module)
        precision = self.default if position is None else self.rules[position].precision
        self._used[module] = precision
        return precision

    @property
    def fallback(self) -> Precision:
        """Of a module that no rule names: the first `*` rule's, or else the default."""
        return next((r.precision for r in self.rules if r.glob == EVERYTHING), self.default)

    def override(self, rules: Rules) -> "Policy":
        """A new policy with `rules` in front of these."""
        return self.with_rules((*_rules(rules), *self.rules))

    def with_rules(self, rules: Rules) -> "Policy":
        return self._copy(rules, self.own_default, self._assumed)

    def with_default(self, default: str | Precision | None) -> "Policy":
        return self._copy(self.rules, default, self._assumed)

    def assuming(self, default: Precision) -> "Policy":
        """A new policy that resolves to `default` if this one names none."""
        return self._copy(self.rules, self.own_default, default)

    def _copy(self, rules: Rules, default: str | Precision | None, assumed: Precision) -> "Policy":
        return Policy(
            rules,
            default,
            about=self.about,
            warnings=self.warnings,
            assumed=assumed,
            partial=self._partial,
        )

    def with_environment(self, prefix: str) -> "Policy":
        """A new policy with the rules of `$PREFIX_PRECISION`, if it is set, in front."""
        variable = environment_variable(prefix)
        with located(f"${variable}"):
            return self.override(os.environ.get(variable, ""))

    def describe(self) -> dict[str, Any]:
        """The default, the rules, and each module resolved so far, as JSON-ready labels."""
        return {
            "default": self.default.label,
            "rules": [{"match": r.glob, "precision": r.precision.label} for r in self.rules],
            "used": {module: precision.label for module, precision in self._used.items()},
        }

    @property
    def text(self) -> str:
        """Rule text with the default last, as a `*` rule, so that it stands alone."""
        rules = self.rules
        has_default = self.own_default is not None or not self._partial
        if has_default and (not rules or rules[-1].glob != EVERYTHING):
            rules += (Rule(EVERYTHING, self.default),)
        return ";".join(rule.text for rule in rules)

    @property
    def own_text(self) -> str:
        """Rule text that names a default only if the policy does."""
        return self.text if self.own_default else ";".join(rule.text for rule in self.rules)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Policy):
            return NotImplemented
        return (self.rules, self.default) == (other.rules, other.default)

    def __hash__(self) -> int:
        return hash((self.rules, self.default))

    def __repr__(self) -> str:
        return f"Policy({';'.join(rule.text for rule in self.rules)!r}, {self.default.short!r})"


def environment_variable(prefix: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", prefix):
        raise InputError(f"the prefix {prefix!r} cannot start a variable's name: try MODEL")
    return f"{prefix}_PRECISION"


def _rules(rules: Rules) -> Iterator[Rule]:
    entries: Iterable[str | Rule | tuple[str, str | Precision]]
    if isinstance(rules, str):
        entries = filter(None, (part.strip() for part in re.split(r"[;\n]", rules)))
    else:
        entries = rules.items() if isinstance(rules, Mapping) else rules
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, Rule):
            yield entry
        elif isinstance(entry, str):
            with located(f"rule {number} ({entry[:80]!r})"):
                rule = Rule.parse(entry)
            yield rule
        else:
            with located(f"rule {number} ({entry[0][:80]!r})"):
                rule = Rule(entry[0].strip(), Precision.parse(entry[1]))
            yield rule


def reach(policy: Policy, inventory: Inventory) -> list[list[Weight]]:
    """The weights that each rule decides, and last those left to the default."""
    reached: list[list[Weight]] = [[] for _ in range(len(policy.rules) + 1)]
    for weight in inventory.weights:
        position = policy.first_match(policy.name_for(weight))
        reached[-1 if position is None else position].append(weight)
    return reached


def rule_warnings(policy: Policy, inventory: Inventory) -> dict[int, str]:
    """By the rule's position: it matches nothing, or earlier rules take all that it matches."""
    winners: list[set[int]] = [set() for _ in policy.rules]  # over what each matches
    for weight in inventory.weights:
        positions = policy.reaching(weight)
        for position in positions:
            winners[position].add(positions[0])
    # An imported tt-xla config has that glob whether or not the model has experts.
    idle = {
        position: rule.glob
        for position, rule in enumerate(policy.rules)
        if position not in winners[position] and rule.glob != FUSED_EXPERTS
    }
    hints = _hints([glob for position, glob in idle.items() if not winners[position]], inventory)
    warnings = {}
    for position, glob in idle.items():
        if earlier := sorted(winners[position]):
            numbers = ", ".join(str(each + 1) for each in earlier)
            problem = f"is shadowed by {plural('rule', len(earlier))} {numbers}: move it up"
        else:
            problem = f"matches nothing{hints[glob]}"
        warnings[position] = f"rule {position + 1} ({glob}) {problem}"
    return warnings


def _hints(globs: list[str], inventory: Inventory) -> dict[str, str]:
    """For globs that match no module. Each gets the first kind of hint that fits it."""
    hints: dict[str, str] = {}
    modules = [weight.module for weight in inventory.weights]

    def matched(form: Callable[[str], str], names: Iterable[str]) -> dict[str, str]:
        left = [glob for glob in globs if glob not in hints]
        found = GlobSet(map(form, left)).first_matches(names) if left else {}
        return {left[position]: name for position, name in found.items()}

    for glob in matched(str, (weight.name for weight in inventory.weights)):
        hints[glob] = f": rules match module names, which do not end in {WEIGHT}"
    others = {other.name.removesuffix(WEIGHT): other for other in inventory.unlowerable}
    for glob, name in matched(str, others).items():
        hints[glob] = f" that can be lowered: {others[name].name} cannot ({others[name].reason})"
    for form in ("*.{}".format, "{}.*".format, "*.{}.*".format, "{}*".format, str.lower):
        hints |= {glob: f": did you mean {form(glob)}?" for glob in matched(form, modules)}
    leaves = {module.rpartition(".")[2] for module in modules} if len(hints) < len(globs) else set()

    @cache
    def near(leaf: str) -> list[str]:
        return get_close_matches(leaf, sorted(leaves - {leaf}), n=1, cutoff=0.75)

    for glob in set(globs).difference(hints):
        head, dot, leaf = glob.rpartition(".")
        meant = [f": did you mean {head}{dot}{each}?" for each in near(leaf)]
        hints[glob] = meant[0] if meant else f" in {inventory.name}"
    return hints
