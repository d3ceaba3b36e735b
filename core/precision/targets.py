"""A toolchain: its two formats, and the weights that must share one."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import YAML_SUFFIXES, convert, read_yaml
from mpconsole.core.files.home import named_files
from mpconsole.core.files.reading import user_path
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.gguf import LLAMA_CPP, SMALLEST_BLOCK, as_in_gguf, without_layer
from mpconsole.core.precision.inventory import CONVOLUTION, Inventory, Role, Weight
from mpconsole.core.precision.vllm_modules import merged_modules, unquantised

DEFAULT_TARGET = "tt-xla"
SAME_AS_WEIGHTS = "same"
# Their scales are powers of two, so a cast leaves values that are on their grid alone.
SURVIVE_A_CAST = ("bfloat8_b", "bfloat4_b", "mxfp8", "mxfp4")

ExportName = Literal["tt-xla", "tt-transformers", "ttnn", "bionemo", "vllm", "llama.cpp"]
_Place = tuple[str, str]  # a group's name and label

# Compiler options that a target's own keys restate.
_PERMUTE_FUSION = "experimental_enable_permute_matmul_fusion"
_KV_CACHE = ("experimental-kv-cache-dtype", "experimental_kv_cache_dtype")  # compiler, vLLM plugin
_VLLM_KV_CACHE = "kv_cache_dtype"

# True of a toolchain, and so not of a target that extends it to export for another.
_TOOLCHAIN_KEYS = (
    "device_casts",
    "runs_at",
    "rest_of_experts",
    "casts_routers",
    "kv_cache",
    "unties_head",
    "config_variable",
    "assumes",
    "convolutions",
    "modules_alone",
    "packs",
    "weight_cache_variable",
    "model_variable",
    "levels",
)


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
    """Per parent or layer, it takes weights by role, and the first that fits a weight has it.
    Per merged module or input, it joins the groups that those have made."""

    name: str
    per: Literal["parent", "layer", "merged", "input"]
    roles: tuple[Role, ...] = ()
    experts: Literal["fused", "all", "none"] | None = None
    at_least: Annotated[int, msgspec.Meta(ge=2)] = 2  # matmuls on one input

    def __post_init__(self) -> None:
        if self.joins and (self.roles or self.experts):
            raise ValueError(f"a group per {self.per} takes no roles or experts")

    @property
    def joins(self) -> bool:
        return self.per in ("merged", "input")

    def group_of(self, weight: Weight) -> str | None:
        kinds = {None: True, "fused": weight.fused, "all": weight.expert, "none": not weight.expert}
        if self.joins or not kinds[self.experts] or (self.roles and weight.role not in self.roles):
            return None
        if self.per == "parent":
            return f"{weight.module.rpartition('.')[0]}.{self.name}"
        if weight.layer is not None:
            return f"layers.{weight.layer}.{self.name}"
        # Where a model's layers could not be numbered, a layer's experts still go together.
        is_of_experts = self.experts in ("fused", "all")
        return f"{weight.module.partition('.experts.')[0]}.{self.name}" if is_of_experts else None


class Target(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of configs/targets/NAME.yaml.

    With `extends`, a key replaces its parent's, except that `settings` are merged. Nothing that
    a child contradicts is inherited.
    """

    name: str
    export: ExportName
    high: Precision
    low: Precision
    rest: Precision  # of the weights that it cannot lower; `accurate` if left out
    block_axis: Literal["output", "input"]  # the features along which a block's neighbours lie
    weights: tuple[str, ...]  # the dtypes that it has
    activations: tuple[str, ...]  # likewise; `same` stands for the weights'
    levels: tuple[Precision, ...] = ()  # that a search chooses among, if not just `high` and `low`
    groupings: tuple[Grouping, ...] = msgspec.field(default=(), name="groups")
    alone: tuple[Role, ...] = ()  # the roles that are lowered one by one
    fixed_math: bool = False  # its config cannot set fidelity, so a search uses `high`'s
    whole_blocks: bool = False  # it cannot pad a ragged block
    reorders_heads: bool = False  # it reorders each query and key head's outputs before its cast
    about: str = ""
    settings: dict[str, Any] = {}  # the export's own vocabulary; for tt-xla, `names: vllm`
    # What the toolchain does that its config does not say.
    device_casts: tuple[str, ...] = ()  # the formats that the device casts; the host casts the rest
    nvfp4_tiles: bool = False  # whether NVFP4 weights share a scale for 16 x 16, and not for 16
    runs_at: Precision | None = None  # with `fixed_math`: the fidelity and flags that really run
    rest_of_experts: Precision | None = None  # in place of `rest`, for routed experts
    casts_routers: bool = False  # to the format of whatever no key names
    kv_cache: str | None = None  # its format
    unties_head: bool = False  # a tied head becomes a weight of its own; `alone` needs `head`
    config_variable: str = ""  # tells a test where its config is
    assumes: dict[str, str | int | bool] = {}  # compiler options, which each report names
    convolutions: bool = False  # whether its config reaches their weights
    modules_alone: bool = False  # whether each name of a list of modules is a group of its own
    packs: bool = False  # whether `--round` writes a packed checkpoint, whatever the format
    model_variable: str = ""  # names a checkpoint, whose folder's name picks the model's settings
    weight_cache_variable: str = ""  # names a cache of cast weights that never notices a change

    @property
    def serves_packed(self) -> bool:
        """Whether its toolchain loads codes and scales."""
        return self.export == "vllm" and self.block_axis == "input"

    @property
    def writes_gguf(self) -> bool:
        return self.export == LLAMA_CPP

    def packs_rounded(self, dtype: str) -> bool:
        """Whether weights rounded to `dtype` ship as codes and scales, and not as bf16."""
        return self.serves_packed and (self.packs or dtype not in SURVIVE_A_CAST)

    @property
    def exports(self) -> tuple[str, ...]:
        """The formats that always fit its plans, its own first."""
        return (self.export, "policy")

    def loaded(self, inventory: Inventory) -> Inventory:
        """The model as this toolchain holds it."""
        if self.writes_gguf:
            return as_in_gguf(inventory)
        inventory = inventory if self.convolutions else inventory.without_convolutions()
        return inventory.untied() if self.unties_head else inventory

    def groups(self, inventory: Inventory) -> list[Group]:
        """The weights that this target can lower, in the model's order.

        One that is fused with a matmul out of reach, such as a router, is out of reach too.
        """
        inventory = self.loaded(inventory)
        key = (self.groupings, self.alone, self.modules_alone, self.serves_packed, self.export)
        if key not in inventory.derived:
            inventory.derived[key] = self._groups(inventory)
        return list(inventory.derived[key])

    def _groups(self, inventory: Inventory) -> list[Group]:
        if self.writes_gguf:
            by_tensor: dict[str, list[Weight]] = {}
            for weight in inventory.weights:
                by_tensor.setdefault(weight.module, []).append(weight)
            return [Group(name, without_layer(name), tuple(own)) for name, own in by_tensor.items()]
        if self.modules_alone and not inventory.sized:
            return [Group(weight.name, weight.role, (weight,)) for weight in inventory.weights]
        places = {weight.name: self._place(weight) for weight in inventory.weights}
        if self.serves_packed:
            places |= dict.fromkeys(unquantised(inventory))
        joined: dict[_Place | None, _Place | None] = {}

        def final(place: _Place | None) -> _Place | None:
            return final(joined[place]) if place in joined else place

        for place, names in self._joins(inventory):
            if len(found := {final(places.get(name)) for name in names}) > 1:
                into = None if None in found else place
                joined |= dict.fromkeys(found - {into}, into)
        members: dict[_Place, list[Weight]] = {}
        for weight in inventory.weights:
            if reached := final(places[weight.name]):
                members.setdefault(reached, []).append(weight)
        return [Group(name, label, tuple(weights)) for (name, label), weights in members.items()]

    def doubts(self, inventory: Inventory) -> tuple[str, ...]:
        """Why its groups may not be the toolchain's, or leave out much of the model."""
        doubts = []
        if inventory.unbuilt:
            doubts.append(
                f"{inventory.name}'s weights are named and grouped from its checkpoint alone,"
                f" so check the names against your model's ({inventory.unbuilt})"
            )
        if inventory.untraced and self._grouping("input"):
            doubts.append(
                f"could not trace {inventory.name} ({inventory.untraced}), so its groups go by"
                f" name: {self.name} may fuse other matmuls on one input, at their highest dtype"
            )
        held = self.loaded(inventory)
        kept = sum(other.elements for other in held.unlowerable if other.reason == CONVOLUTION)
        if kept and not self.convolutions:
            doubts.append(
                f"{self.name} cannot set the format of convolutions, which are"
                f" {kept / held.parameters:.1%} of {inventory.name}: --target ttnn can"
            )
        return tuple(doubts)

    def with_own_math(self, precision: Precision) -> Precision:
        """`precision`, less any fidelity and flags that this toolchain's config cannot set."""
        if not self.fixed_math:
            return precision
        return self.high.replace(weights=precision.weights, activations=precision.activations)

    def with_kv_cache(self, dtype: str) -> "Target":
        options = dict.fromkeys(self.assumes.keys() & _KV_CACHE, kv_cache_option(dtype))
        short = number_format(dtype).short
        if _VLLM_KV_CACHE in self.assumes:
            options[_VLLM_KV_CACHE] = "fp8" if number_format(dtype).bits < 16 else "auto"
        return msgspec.structs.replace(self, kv_cache=short, assumes=self.assumes | options)

    def format_misfit(self, precision: Precision) -> str | None:
        """Why the toolchain cannot run these dtypes, if it cannot."""
        weights, activations = number_format(precision.weights), precision.activations
        allowed = [number_format(name) for name in self.weights]
        if weights not in allowed:
            names = ", ".join(entry.short for entry in allowed)
            return f"{self.name} has no {weights.short} weights, only {names}"
        same = number_format("bf16") if weights.weights_only else weights
        allowed = [same if n == SAME_AS_WEIGHTS else number_format(n) for n in self.activations]
        if number_format(activations) not in allowed:
            names = " or ".join(dict.fromkeys(entry.short for entry in allowed))
            return (
                f"{self.name} runs {weights.short} weights with {names} activations,"
                f" not {number_format(activations).short}"
            )
        return None

    def _grouping(self, per: str) -> Grouping | None:
        return next((grouping for grouping in self.groupings if grouping.per == per), None)

    def _joins(self, inventory: Inventory) -> Iterator[tuple[_Place, Sequence[str]]]:
        """Parameters that become one matmul, with the place of the group that they then make."""
        matmuls: dict[str, str] = {}
        if self._grouping("merged"):
            for module, parts in merged_modules(inventory).items():
                names = [part.name for part in parts]
                matmuls |= dict.fromkeys(names, module)
                yield (module, module.rpartition(".")[2]), names
        if grouping := self._grouping("input"):
            for shared in inventory.shared_inputs:
                if len({matmuls.get(name, name) for name in shared}) >= grouping.at_least:
                    first = shared[0].removesuffix(".weight")
                    yield (f"{first}+{len(shared) - 1}", grouping.name), shared

    def _place(self, weight: Weight) -> _Place | None:
        for grouping in self.groupings:
            if name := grouping.group_of(weight):
                return name, grouping.name
        return (weight.name, weight.role) if weight.role in self.alone else None


def kv_cache_option(dtype: str) -> str:
    """As tt-xla's compiler option spells it."""
    cache = number_format(dtype)
    return cache.tt_xla if cache.block else "none"


def target_names() -> list[str]:
    """The default first."""
    return sorted(named_files("targets"), key=lambda name: name != DEFAULT_TARGET)


def target_name(given: str) -> str:
    """Of a target that was given by its name or as a file."""
    return Path(given).stem if given.lower().endswith(YAML_SUFFIXES) else given


def load_target(name: str, base: str | Path = "") -> Target:
    """A target by its name, or from a YAML file (relative to `base`)."""
    path = _find(name, base)
    fields = {"rest": "accurate", **_fields(path, ()), "name": path.stem}
    for key in ("high", "low", "rest", "runs_at", "rest_of_experts"):
        if fields.get(key) is not None:
            with located(f"{path}, {key}"):
                fields[key] = Precision.parse(str(fields[key]))
    if isinstance(fields.get("levels"), list):
        with located(f"{path}, levels"):
            fields["levels"] = [Precision.parse(str(level)) for level in fields["levels"]]
    target = convert(fields, Target, path)
    with located(path):
        for precision in (target.high, target.low, *target.levels):
            if misfit := target.format_misfit(precision):
                raise InputError(misfit)
        bits = [number_format(level.weights).bits for level in target.levels]
        if bits and (bits != sorted(bits, reverse=True) or bits[0] == bits[-1]):
            raise InputError("levels must be of two sizes or more, the largest first")
        if number_format(target.low.weights).bits >= number_format(target.high.weights).bits:
            raise InputError("low must have smaller weights than high")
        _check_toolchain(target)
    return target


def _check_toolchain(target: Target) -> None:
    if target.writes_gguf and number_format(target.low.weights).block != SMALLEST_BLOCK:
        raise InputError(f"low must be a type with blocks of {SMALLEST_BLOCK}, which all can have")
    with located("device_casts"):
        for name in target.device_casts:
            if not (cast := number_format(name)).ttnn or not cast.block:
                raise InputError(f"only bfp8 and bfp4 have a device's cast, not {cast.short}")
    if target.kv_cache is not None:
        with located("kv_cache"):
            number_format(target.kv_cache)
    if target.runs_at and not target.fixed_math:
        raise InputError("runs_at needs fixed_math: without it, the config sets the fidelity")
    if target.runs_at and target.runs_at.dtypes != Precision("LoFi").dtypes:
        raise InputError("runs_at is a fidelity with flags, as in HiFi2+l1acc: it takes no dtypes")
    if target.unties_head and "head" not in target.alone:
        raise InputError("unties_head needs head in alone, or the head cannot be lowered")
    for key in ("config_variable", "model_variable", "weight_cache_variable"):
        if not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)?", getattr(target, key)):
            raise InputError(f"{key} {getattr(target, key)!r} is not a variable's name")
    on_inputs = target.block_axis == "input"
    if target.assumes.get(_PERMUTE_FUSION, on_inputs) != on_inputs:
        raise InputError(
            f"block_axis: {target.block_axis} needs {_PERMUTE_FUSION}: {str(on_inputs).lower()}"
        )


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
        inherited = _fields(_find(str(parent), path.parent), (*children, path))
        with located(f"{path}, kv_cache"):
            return _extended(inherited, fields)
    return fields


def _extended(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A child's fields over its parent's, of which it inherits none that its own contradict."""
    if own.get("export", inherited.get("export")) != inherited.get("export"):
        return {key: value for key, value in inherited.items() if key not in _TOOLCHAIN_KEYS} | own
    changes: dict[str, Any] = {}
    if isinstance(own.get("settings"), dict) and isinstance(inherited.get("settings"), dict):
        changes["settings"] = inherited["settings"] | own["settings"]
    if own.get("fixed_math") is False and "runs_at" not in own:
        changes["runs_at"] = None
    if "assumes" not in own and isinstance(assumes := inherited.get("assumes"), dict):
        changes["assumes"] = assumes = dict(assumes)
        if "block_axis" in own and _PERMUTE_FUSION in assumes:
            assumes[_PERMUTE_FUSION] = own["block_axis"] == "input"
        for option in assumes.keys() & _KV_CACHE if "kv_cache" in own else ():
            assumes[option] = kv_cache_option(str(own["kv_cache"] or "bf16"))
    return inherited | own | changes
