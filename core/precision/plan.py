"""The precision of every weight of one model on one target: what is shown, measured, exported."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from mpconsole.core.precision import vllm_limits
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.gguf import tensor_bytes
from mpconsole.core.precision.inventory import (
    CONVOLUTION,
    NOT_EMULATED,
    GgufTensors,
    Inventory,
    Weight,
)
from mpconsole.core.precision.levels import Levels, level_names, rank
from mpconsole.core.precision.policy import EVERYTHING, FUSED_EXPERTS, Policy
from mpconsole.core.precision.targets import Group, Target
from mpconsole.core.quantities import byte_size

_MOST = 0.9


@dataclass(frozen=True)
class Plan:
    """Sizes and shares count only the weights that the target can lower."""

    inventory: Inventory
    target: Target
    precisions: Mapping[str, Precision]  # by parameter name, for each of the inventory's weights
    warnings: tuple[str, ...] = field(default=(), compare=False)
    raised_head: Precision | None = None  # a tied head's, where it is above the target's rest
    # The config's or the policy's, where the toolchain gives it to routers. None is the target's.
    default: Precision | None = field(default=None, compare=False)
    # Whether the config that it was read from names weights, but none of this model's.
    matches_nothing: bool = field(default=False, compare=False)
    chosen_levels: Levels = field(default=(), compare=False)  # a search's, if not the target's two

    def __post_init__(self) -> None:
        object.__setattr__(self, "inventory", self.target.loaded(self.inventory))
        object.__setattr__(self, "chosen_levels", self.chosen_levels or self.target.levels)

    @staticmethod
    def all_high(inventory: Inventory, target: Target) -> "Plan":
        plan = Plan(inventory, target, {}, target.doubts(inventory)).defaulting(target.high)
        precisions = {weight.name: plan.rest_for(weight) for weight in plan.inventory.weights}
        return plan.setting(precisions | {weight.name: target.high for weight in plan.weights})

    @staticmethod
    def from_policy(inventory: Inventory, target: Target, policy: Policy) -> "Plan":
        """As the policy is written; `as_run` gives what a device makes of it."""
        plan = Plan.all_high(inventory, target).defaulting(policy.fallback)
        reached = plan.weights + [w for w in plan.unreachable if policy.pins(w.module)]
        plan = plan.setting({w.name: policy.resolve(policy.name_for(w)) for w in reached})
        if head := plan.inventory.tied_head:
            plan = plan.raising_head(policy.resolve(head.module))
        defaults = EVERYTHING, FUSED_EXPERTS
        named = {at for at, rule in enumerate(policy.rules) if rule.glob not in defaults}
        matched = any(named.intersection(policy.reaching(w)) for w in plan.inventory.weights)
        return replace(plan, matches_nothing=bool(named) and not matched).warning(*policy.warnings)

    def defaulting(self, default: Precision) -> "Plan":
        """With this for the matmuls that no key names, if the toolchain's default reaches them."""
        if not self.target.casts_routers:
            return self
        plan = replace(self, default=None if default == self.target.rest else default)
        return plan.setting({weight.name: default for weight in self.unreachable})

    def setting(self, precisions: Mapping[str, Precision]) -> "Plan":
        return replace(self, precisions={**self.precisions, **precisions})

    def lowering(self, names: Iterable[str]) -> "Plan":
        """This plan with the named parameters at the last level, where they can run at it."""
        runnable = (name for name in names if name not in self._barred[-1])
        return self.setting(dict.fromkeys(runnable, self.levels[-1]))

    def caching(self, dtype: str) -> "Plan":
        """This plan with the KV cache in another format."""
        return replace(self, target=self.target.with_kv_cache(dtype))

    def raising_head(self, asked: Precision) -> "Plan":
        """A tied head is never lowered, but where a target sets heads it can be kept higher."""
        can_set = self.inventory.tied_head is not None and "head" in self.target.alone
        higher = can_set and rank(asked) > rank(self.target.rest)
        return replace(self, raised_head=asked if higher else None)

    def warning(self, *warnings: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, *warnings))

    def as_run(self) -> "Plan":
        """What the device runs: a group at its highest member, and unreachable weights at rest."""
        changes: dict[str, Precision] = {}
        warnings = []
        if split := self.split_groups():
            for group in split:
                highest = max((self.precisions[name] for name in group.names), key=rank)
                changes |= dict.fromkeys(group.names, highest)
            warnings.append(
                f"{self.target.name} runs each group at the highest precision in it, which raises"
                f" {some_of([group.name for group in split])}"
            )
        if stray := self.out_of_reach():
            warnings.append(
                f"{self.target.name} cannot set the format of {some_of([w.module for w in stray])}:"
                f" it runs as {self.rest_for(stray[0]).short}"
            )
        changes |= {weight.name: self.rest_for(weight) for weight in self.unreachable}
        plan = self.setting(changes)
        if refusal := plan.refusal():
            warnings.append(refusal)
        return plan.warning(*warnings)

    def refused(self, shards: int = 1) -> dict[Weight, str]:
        """Weights that the toolchain cannot run in their formats, though it has those; and why."""
        if self.target.writes_gguf:
            dtypes = ((w, number_format(self.precisions[w.name].weights)) for w in self.weights)
            return {
                weight: f"{dtype.short} needs rows of a multiple of {dtype.block}, not {width}"
                for weight, dtype in dtypes
                if dtype.gguf and (width := weight.sides[0]) % dtype.block
            }
        if not (self.target.serves_packed and self.inventory.sized):
            return {}
        return dict(vllm_limits.refusals(self.inventory, self.precisions, shards))

    def in_refused_groups(self) -> set[str]:
        refused = self.refused().keys()
        groups = (group for group in self.groups if not refused.isdisjoint(group.weights))
        return {name for group in groups for name in group.names} if refused else set()

    def refusal(self, shards: int = 1) -> str | None:
        if not (refused := self.refused(shards)):
            return None
        modules = some_of([weight.module for weight in refused])
        return f"{self.target.name} cannot run {modules}: {next(iter(refused.values()))}"

    def moves(self, group: Group) -> list[int]:
        """The levels below its own at which the toolchain can run it."""
        below = range(self.level_of(group.weights[0]) + 1, len(self.levels))
        return [level for level in below if group.weights[0].name not in self._barred[level]]

    def at_level(self, level: int, groups: Iterable[Group]) -> "Plan":
        """With each of these at that level, or as near above it as it can move."""
        precisions: dict[str, Precision] = {}
        for group in groups:
            if reached := [move for move in self.moves(group) if move <= level]:
                precisions |= dict.fromkeys(group.names, self.levels[reached[-1]])
        return self.setting(precisions)

    def all_at(self, precision: Precision) -> "Plan":
        return self.setting({weight.name: precision for weight in self.weights})

    @cached_property
    def _barred(self) -> list[set[str]]:
        return [self.all_at(level).in_refused_groups() for level in self.levels]

    def split_groups(self) -> list[Group]:
        """The groups whose members differ."""
        return [g for g in self.groups if len({self.precisions[name] for name in g.names}) > 1]

    def out_of_reach(self) -> list[Weight]:
        """Weights with dtypes of their own, which the target has no way to give them."""
        return [
            weight
            for weight in self.unreachable
            if self.precisions[weight.name].dtypes != self.rest_for(weight).dtypes
        ]

    @cached_property
    def groups(self) -> list[Group]:
        return self.target.groups(self.inventory)

    @cached_property
    def weights(self) -> list[Weight]:
        """Those that the target can lower, in the model's order."""
        names = {name for group in self.groups for name in group.names}
        return [weight for weight in self.inventory.weights if weight.name in names]

    @property
    def unreachable(self) -> list[Weight]:
        """The matrices that the target cannot lower."""
        names = {weight.name for weight in self.weights}
        return [weight for weight in self.inventory.weights if weight.name not in names]

    @property
    def levels(self) -> Levels:
        return self.chosen_levels or (self.target.high, self.target.low)

    def level_of(self, weight: Weight) -> int:
        """The place of the lowest level that is no lower than its precision; 0 above them all."""
        own = rank(self.precisions[weight.name])
        if not self.chosen_levels:
            return int(own[0] <= rank(self.target.low)[0])
        return sum(rank(level) >= own for level in self.levels[1:])

    @property
    def rest(self) -> Precision:
        """What the toolchain gives to a matmul that no key of the config names."""
        return self.default or self.target.rest

    def rest_for(self, weight: Weight) -> Precision:
        own = self.target.rest_of_experts if weight.expert else None
        return own or self.rest

    @property
    def default_is_binding(self) -> bool:
        """Whether the model has matmuls that only a config's default reaches."""
        return self.target.casts_routers and bool(self.inventory.router_names or self.unreachable)

    @property
    def file_default(self) -> Precision:
        """What a config or a policy of this plan names as its default."""
        return self.rest if self.default_is_binding else self.levels[0]

    @property
    def head(self) -> Precision:
        """A tied head's."""
        return self.raised_head or self.target.rest

    @property
    def labels(self) -> dict[str, str]:
        """Of every matmul that the emulator is to round."""
        labels = {name: precision.label for name, precision in self.precisions.items()}
        if head := self.inventory.tied_head:
            labels[head.name] = self.head.label
        return labels

    @property
    def lowered(self) -> list[Weight]:
        """The weights below the first level."""
        return [weight for weight in self.weights if self.level_of(weight)]

    @property
    def at_last_level(self) -> list[Weight]:
        """Those in its format, which is the one that `--round` rounds to."""
        low = self.levels[-1].weights
        return [weight for weight in self.lowered if self.precisions[weight.name].weights == low]

    @property
    def elements(self) -> int:
        return sum(weight.elements for weight in self.weights)

    @property
    def lowered_share(self) -> float:
        return sum(weight.elements for weight in self.lowered) / (self.elements or 1)

    @cached_property
    def reach(self) -> float:
        """The share of the matrices that text goes through whose format can be chosen."""
        foreign = (
            o.elements
            for o in self.inventory.unlowerable
            if o.reason in (NOT_EMULATED, CONVOLUTION)
        )
        return self.elements / ((self.inventory.elements + sum(foreign)) or 1)

    @property
    def bits_text(self) -> str:
        """The mean size of an element, scales included, as llama.cpp's users know a file by it."""
        return f"{8 * self.bytes / self.elements:.2f} bits"

    @property
    def lowered_text(self) -> str:
        """`68.0 % lowered`, with what that is a share of, where much is out of reach."""
        text = f"{100 * self.lowered_share:.1f} % lowered"
        if self.reach >= _MOST:
            return text
        return f"{text} of the {100 * self.reach:.0f} % of the matrices that are within reach"

    def bytes_of(self, weight: Weight) -> float:
        return self.bytes_at(weight, self.precisions[weight.name])

    def bytes_at(self, weight: Weight, precision: Precision) -> float:
        if held := self._gguf:
            return sum(
                tensor_bytes(n, precision.weights) for n in held.by_weight[weight.name].values()
            )
        return number_format(precision.weights).bytes_of(weight.elements)

    @property
    def _gguf(self) -> GgufTensors | None:
        return self.inventory.gguf if self.target.writes_gguf else None

    @property
    def bytes(self) -> int:
        return round(sum(map(self.bytes_of, self.weights)))

    @property
    def high_bytes(self) -> int:
        return round(number_format(self.levels[0].weights).bytes_of(self.elements))

    @property
    def model_bytes(self) -> int | None:
        """Of every parameter as the target stores it, a tied one once. None if unknown."""
        if held := self._gguf:
            return held.fixed_bytes + self.bytes
        inventory = self.inventory
        cast = set(inventory.router_names if self.target.casts_routers else ())
        rest = number_format(self.rest.weights)
        others = (
            rest.bytes_of(other.elements) if other.name in cast else other.bytes
            for other in inventory.unlowerable
        )
        total = sum(map(self.bytes_of, inventory.weights)) + sum(others)
        return round(total) if inventory.sized else None

    @property
    def saving(self) -> float:
        """The share of bytes saved against all-high; negative if the plan is larger."""
        return (self.high_bytes - self.bytes) / (self.high_bytes or 1)

    @property
    def size_summary(self) -> str:
        change = f"{abs(self.saving):.1%} {'more' if self.saving < 0 else 'less'} than"
        high = number_format(self.levels[0].weights).short
        return f"{byte_size(self.bytes)}, {change if self.saving else 'the same as'} all {high}"

    def by_dtype(self) -> dict[str, list[Weight]]:
        """The weights in each weight dtype, widest first."""
        members: dict[str, list[Weight]] = {}
        for weight in sorted(self.weights, key=lambda w: -rank(self.precisions[w.name])[0]):
            members.setdefault(self.precisions[weight.name].weights, []).append(weight)
        return members

    def by_level(self) -> dict[str, list[Weight]]:
        """The weights at each level, by the level's name."""
        names = level_names(self.levels)
        members: dict[str, list[Weight]] = {name: [] for name in names}
        for weight in self.weights:
            members[names[self.level_of(weight)]].append(weight)
        return members

    def commonest(self) -> Precision:
        counts = Counter(self.precisions.values())
        return max(counts, key=counts.__getitem__, default=self.target.high)


def some_of(names: list[str]) -> str:
    """The first name, and how many more there are."""
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class StoredPlan(msgspec.Struct, frozen=True):
    inventory: Inventory
    target: Target
    labels: dict[str, str]
    default: Precision | None = None
    levels: Levels = ()

    @staticmethod
    def of(plan: Plan) -> "StoredPlan":
        return StoredPlan(
            plan.inventory, plan.target, plan.labels, plan.default, plan.chosen_levels
        )

    def plan(self) -> Plan:
        precisions = {name: Precision.parse(label) for name, label in self.labels.items()}
        tied = self.inventory.tied_head
        head = precisions.pop(tied.name, self.target.rest) if tied else self.target.rest
        plan = Plan(
            self.inventory, self.target, precisions, default=self.default, chosen_levels=self.levels
        )
        return plan.raising_head(head)
