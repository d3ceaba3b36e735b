"""A toolchain: its two formats, and the weights that must share one."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import YAML_SUFFIXES, convert, read_yaml
from mpconsole.core.files.home import named_files
from mpconsole.core.files.reading import user_path
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Role, Weight

DEFAULT_TARGET = "tt-xla"
SAME_AS_WEIGHTS = "same"

ExportName = Literal["tt-xla", "tt-transformers", "ttnn", "bionemo", "vllm"]


class Group(msgspec.Struct, frozen=True):
    """Weights that the toolchain fuses or configures as one."""

    name: str  # unique in the model
    label: str  # the same in every layer: qkv, down, FF2
    weights: tuple[Weight, ...]

    @property
    def layer(self) -> int | None:
        return self.weights[0].layer

    @property
    def names(self) -> list[str]:
        return [weight.name for weight in self.weights]

    @property
    def elements(self) -> int:
        return sum(weight.elements for weight in self.weights)


class Grouping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    per: Literal["parent", "layer"]
    roles: tuple[Role, ...] = ()
    experts: Literal["fused", "all"] | None = None

    def group_of(self, weight: Weight) -> str | None:
        expert = {None: True, "fused": weight.fused, "all": weight.expert}[self.experts]
        if not expert or (self.roles and weight.role not in self.roles):
            return None
        if self.per == "parent":
            return f"{weight.module.rpartition('.')[0]}.{self.name}"
        return None if weight.layer is None else f"layers.{weight.layer}.{self.name}"


class Target(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of configs/targets/NAME.yaml, which docs/targets.md describes."""

    name: str
    export: ExportName
    high: Precision
    low: Precision
    rest: Precision
    block_axis: Literal["output", "input"]
    weights: tuple[str, ...]
    activations: tuple[str, ...]
    groupings: tuple[Grouping, ...] = msgspec.field(default=(), name="groups")
    alone: tuple[Role, ...] = ()
    fixed_math: bool = False
    whole_blocks: bool = False
    reorders_heads: bool = False
    about: str = ""
    settings: dict[str, Any] = {}
    # What the toolchain does that its config does not say.
    device_casts: tuple[str, ...] = ()  # the formats that the device casts; the host casts the rest
    runs_at: Precision | None = None  # with `fixed_math`: the fidelity and flags that really run
    casts_routers: bool = False  # to the format of whatever no key names
    kv_cache: str | None = None  # its format
    unties_head: bool = False
    config_variable: str = ""  # tells a test where its config is
    assumes: dict[str, str | int | bool] = {}  # compiler options, which each report names

    @property
    def exports(self) -> tuple[str, ...]:
        """The formats that always fit its plans, its own first."""
        return (self.export, "policy")

    def groups(self, inventory: Inventory) -> list[Group]:
        """The weights that this target can lower, in the model's order."""
        members: dict[tuple[str, str], list[Weight]] = {}
        for weight in inventory.weights:
            if place := self._place(weight):
                members.setdefault(place, []).append(weight)
        return [Group(name, label, tuple(weights)) for (name, label), weights in members.items()]

    def with_own_math(self, precision: Precision) -> Precision:
        """`precision`, less any fidelity and flags that this toolchain's config cannot set."""
        if not self.fixed_math:
            return precision
        return self.high.replace(weights=precision.weights, activations=precision.activations)

    def format_misfit(self, precision: Precision) -> str | None:
        """Why the toolchain cannot run these dtypes, if it cannot."""
        weights, activations = number_format(precision.weights), precision.activations
        allowed = [number_format(name) for name in self.weights]
        if weights not in allowed:
            names = ", ".join(entry.short for entry in allowed)
            return f"{self.name} has no {weights.short} weights, only {names}"
        allowed = [weights if n == SAME_AS_WEIGHTS else number_format(n) for n in self.activations]
        if number_format(activations) not in allowed:
            names = " or ".join(dict.fromkeys(entry.short for entry in allowed))
            return (
                f"{self.name} runs {weights.short} weights with {names} activations,"
                f" not {number_format(activations).short}"
            )
        return None

    def _place(self, weight: Weight) -> tuple[str, str] | None:
        for grouping in self.groupings:
            if name := grouping.group_of(weight):
                return name, grouping.name
        return (weight.name, weight.role) if weight.role in self.alone else None


def target_names() -> list[str]:
    """The default first."""
    return sorted(named_files("targets"), key=lambda name: name != DEFAULT_TARGET)


def load_target(name: str, base: str | Path = "") -> Target:
    """A target by its name, or from a YAML file (relative to `base`)."""
    path = _find(name, base)
    fields = {"rest": "accurate", **_fields(path, ()), "name": path.stem}
    for key in ("high", "low", "rest", "runs_at"):
        if fields.get(key) is not None:
            with located(f"{path}, {key}"):
                fields[key] = Precision.parse(str(fields[key]))
    target = convert(fields, Target, path)
    with located(path):
        if misfit := target.format_misfit(target.high) or target.format_misfit(target.low):
            raise InputError(misfit)
        if number_format(target.low.weights).bits >= number_format(target.high.weights).bits:
            raise InputError("low must have smaller weights than high")
    return target


def _find(name: str, base: str | Path) -> Path:
    if name.lower().endswith(YAML_SUFFIXES):
        return user_path(name, base)
    files = {_loosely(known): path for known, path in named_files("targets").items()}
    if _loosely(name) not in files:
        raise unknown("target", name, target_names())
    return files[_loosely(name)]


def _loosely(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _fields(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        raise InputError(f"{path} extends itself: give the file a name of its own")
    fields = dict(convert(read_yaml(path), dict[str, Any], path))
    if parent := fields.pop("extends", None):
        return _fields(_find(str(parent), path.parent), (*children, path)) | fields
    return fields
