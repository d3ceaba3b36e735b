"""tt-xla's weight dtype configs, to and from plans and, with no model at hand, policies.

A config and a policy differ in three ways. tt-xla's globs are on parameter names and ours on module
names. Its last match wins, and our first. And its `default` misses fused experts, whose names do
not end in `.weight`; a policy addresses those by their parameter names.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from glob import escape
from pathlib import Path
from typing import Literal

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import convert
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import Precision, number_format, number_formats
from mpconsole.core.precision.globs import GlobSet, check_glob, shortest_globs, without_suffix
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import EVERYTHING, FUSED_EXPERTS, WEIGHT, Policy, Rule
from mpconsole.core.precision.targets import Target
from mpconsole.core.precision.vllm_modules import vllm_names

UNCONVERTED = "bf16"
_FUSED_ENDINGS = tuple(f".experts.{part}_proj" for part in ("gate_up", "gate", "up", "down"))
_ANY_FUSED_ENDING = ".experts.[!0-9]*_proj"


class _TtXlaSettings(msgspec.Struct):
    names: Literal["transformers", "vllm"] = "transformers"


class TtXlaConfig(msgspec.Struct, frozen=True, dict=True):
    default: str
    overrides: dict[str, str]
    warnings: tuple[str, ...] = ()

    @cached_property
    def globs(self) -> GlobSet:
        return GlobSet(self.overrides)

    @cached_property
    def _dtypes(self) -> list[str]:
        return list(self.overrides.values())

    def dtype(self, parameter: str) -> str:
        if positions := self.globs.matching(parameter):
            return self._dtypes[positions[-1]]
        return self.default if parameter.endswith(WEIGHT) else UNCONVERTED

    @property
    def has_keys(self) -> bool:
        """Beside a default. A key that can match nothing is among the warnings."""
        return bool(self.overrides or (self.warnings and self.default == UNCONVERTED))

    @property
    def text(self) -> str:
        return json.dumps({"default": self.default, **self.overrides}, indent=2) + "\n"


def parse_config(document: object, source: str | Path) -> TtXlaConfig:
    if not isinstance(document, Mapping):
        raise InputError(f'{source}: a tt-xla config is an object, as in {{"default": "bfp_bf8"}}')
    dtypes, warnings = {}, []
    for key, value in document.items():
        if key != "default" and not set(key) & set(".*?["):
            warnings.append(f"{source}: {key!r} is read as a glob, and can match no parameter")
            continue
        with located(f"{source}, key {key[:80]!r}"):
            check_glob(key)
            dtypes[key] = spelling(str(value))
        if dtypes[key] != value:
            warnings.append(f"{source}: tt-xla will refuse {value!r}; write {dtypes[key]!r}")
    return TtXlaConfig(dtypes.pop("default", UNCONVERTED), dtypes, tuple(warnings))


def spelling(dtype: str) -> str:
    if name := number_format(dtype).tt_xla:
        return name
    known = ", ".join(entry.tt_xla for entry in number_formats() if entry.tt_xla)
    raise InputError(f"tt-xla has no {dtype} weights: choose from {known}")


@cache
def precision_of(dtype: str) -> Precision:
    """A config names weight dtypes alone, so nothing else is lowered."""
    return Precision("HiFi4", fp32=True, weights=dtype)


def to_policy(config: TtXlaConfig) -> Policy:
    keys = list(reversed(config.overrides.items()))
    fused = [
        (head + ending, dtype)
        for glob, dtype in keys
        for ending in _FUSED_ENDINGS
        for head in without_suffix(glob, ending)
    ]
    modules = [(head, dtype) for glob, dtype in keys for head in without_suffix(glob, WEIGHT)]
    if modules or config.default != UNCONVERTED:
        fused.append((FUSED_EXPERTS, UNCONVERTED))
    rules = [Rule(glob, precision_of(dtype)) for glob, dtype in _first_wins(fused + modules)]
    return Policy(rules, precision_of(config.default), warnings=config.warnings)


def from_policy(policy: Policy) -> TtXlaConfig:
    rules = []
    for rule in (*policy.rules, Rule(EVERYTHING, policy.default)):
        with located(f"cannot export {rule.text} for tt-xla"):
            if rule.precision.activations != "bfloat16":
                raise InputError("its config holds no activation dtypes")
            rules.append((rule.glob, spelling(rule.precision.weights)))
    *modules, (_, default) = _first_wins(rules)
    keys = [
        (glob + WEIGHT, dtype)
        for glob, dtype in modules
        if glob != FUSED_EXPERTS and not glob.endswith(_FUSED_ENDINGS)
    ]
    fused = {ending: _heads(rules, ending) for ending in _FUSED_ENDINGS}
    if len(alike := set(fused.values())) == 1:
        fused = {_ANY_FUSED_ENDING: alike.pop()}
    keys += [(head + ending, dtype) for ending, heads in fused.items() for head, dtype in heads]
    return TtXlaConfig(default, dict(reversed(keys)))


def _heads(rules: list[tuple[str, str]], ending: str) -> tuple[tuple[str, str], ...]:
    """The rules for names with this ending, as globs on what comes before it."""
    heads = _first_wins(
        (head, dtype) for glob, dtype in rules for head in without_suffix(glob, ending)
    )
    while heads and heads[-1][1] == UNCONVERTED:
        heads.pop()
    return tuple(heads)


def _first_wins(rules: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """`rules` without those that can never be reached: repeats, and all after a `*`."""
    kept: dict[str, str] = {}
    for glob, dtype in rules:
        kept.setdefault(glob, dtype)
        if glob == EVERYTHING:
            break
    return list(kept.items())


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    inventory = plan.inventory
    default = spelling(plan.file_default.weights)
    theirs = _names(inventory, plan.target)
    precisions = dict(plan.precisions)
    if inventory.tied_head and (plan.raised_head or plan.file_default != plan.target.high):
        precisions[inventory.tied_head.name] = plan.head
    names: dict[str, dict[str, None]] = {}
    for name, precision in precisions.items():
        dtype = spelling(precision.weights)
        # The default misses fused experts, so they are always named.
        if dtype != default or not theirs[name].endswith(WEIGHT):
            names.setdefault(dtype, {})[theirs[name]] = None
    universe = list(theirs.values())
    overrides = {
        glob: dtype
        for dtype, members in names.items()
        for glob in (shortest_globs(members, universe) if options.globs else map(escape, members))
    }
    return [ExportFile(to, TtXlaConfig(default, overrides).text)]


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    config = parse_config(document, path)
    inventory = target.loaded(inventory)
    theirs = _names(inventory, target)

    def precision(name: str) -> Precision:
        return precision_of(config.dtype(theirs[name]))

    routers = [precision(name) for name in inventory.router_names]
    rest = min(routers, key=_bits, default=precision_of(config.default))
    plan = Plan.all_high(inventory, target).defaulting(rest).warning(*config.warnings)
    plan = plan.setting({weight.name: precision(weight.name) for weight in inventory.weights})
    for glob in _unmatched(config, theirs.values()):
        plan = plan.warning(f"{path}: {glob!r} matches no parameter of {inventory.name}")
    unmatched = _unmatched(config, [theirs[weight.name] for weight in inventory.weights])
    plan = replace(
        plan, matches_nothing=config.has_keys and len(unmatched) == len(config.overrides)
    )
    if len(set(routers)) > 1:
        lowest = number_format(rest.weights).short
        plan = plan.warning(f"{path} gives routers several dtypes: all are read as {lowest}")
    if head := inventory.tied_head:
        plan = plan.raising_head(precision(head.name))
        if _bits(precision(head.name)) < _bits(plan.head):
            plan = plan.warning(
                f"{path} reaches {head.module}, which is tied and so is not lowered here; tt-xla's"
                " LLM benchmark unties and lowers it: measure that with --target tt-xla-untied"
            )
    return plan


def has_vllm_names(document: object, path: Path, inventory: Inventory) -> bool:
    """Whether some keys match only vLLM's names for this model, and none only our own."""
    config = parse_config(document, path)
    names = vllm_names(inventory)
    return set(_unmatched(config, names.values())) < set(_unmatched(config, names))


def _names(inventory: Inventory, target: Target) -> dict[str, str]:
    """For each of the model's parameters, the name that a config's keys must match."""
    if convert(target.settings, _TtXlaSettings, target.name).names == "vllm":
        return vllm_names(inventory)
    return {name: name for name in inventory.parameter_names}


def _unmatched(config: TtXlaConfig, parameters: Collection[str]) -> list[str]:
    matched = config.globs.first_matches(parameters)
    return [glob for position, glob in enumerate(config.overrides) if position not in matched]


def _bits(precision: Precision) -> float:
    return number_format(precision.weights).bits
