"""What an eval compares: the config that it is given, and that config's baseline."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.reading import read_text
from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.spec import KV_CACHE
from mpconsole.core.precision.exports.convert import (
    has_gguf_types,
    plan_from_file,
    plan_from_policy,
)
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.levels import cache_formats, parse_levels, rank
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import DEFAULT_TARGET, load_target
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.facts import Borrowed
from mpconsole.core.search.ladder import Ladder, LadderPoint, Rung
from mpconsole.core.search.results import Extent, Results, SearchResults
from mpconsole.core.search.space import starting_plan
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.study import Config

GIVEN = LadderPoint(1)


@dataclass(frozen=True)
class Gate:
    plan: Plan
    baseline: Plan
    borrowed: Borrowed | None = None
    # If that is what is given, both plans are the original's. It is known once the run has begun.
    checkpoint: Described | None = None

    @staticmethod
    def of(spec: EvalSpec) -> "Gate":
        if spec.checkpoint is not None:
            original = _original(spec)
            return Gate(_with_cache(spec, original), original)
        plan = _given_plan(spec)
        # A search for llama.cpp starts from its first level, just as an eval does.
        may_borrow = spec.config and spec.levels is None and not plan.target.writes_gguf
        if may_borrow and (found := _search_of(spec, plan.inventory)):
            return found
        return Gate(plan, _baseline(spec, plan))

    @staticmethod
    def stored(state: RunState) -> "Gate | None":
        if (stored := facts.PLAN.of(state)) is None:
            return None
        plan, borrowed = stored.plan(), facts.BORROWED.of(state)
        if checkpoint := facts.GIVEN_CHECKPOINT.of(state):
            return Gate(plan, plan.caching("bf16"), checkpoint=checkpoint)
        baseline = borrowed.plan.plan() if borrowed else _baseline(state.spec(EvalSpec), plan)
        return Gate(plan, baseline, borrowed)

    @property
    def changes_nothing(self) -> bool:
        return not self.checkpoint and _are_alike(self.plan, self.baseline)

    @cached_property
    def ladder(self) -> Ladder:
        """The first step is the config. The next lowers all else, for a test that seems deaf."""
        baseline = self.baseline
        if self.checkpoint:
            saved = (baseline.model_bytes or 0) - self.checkpoint.bytes
            rung = Rung("checkpoint", (), self.checkpoint_extent.lowered_share, 0.0, bytes=saved)
            return Ladder((rung,), bytes=baseline.model_bytes)
        steps = [self.plan] if _are_alike(self.plan, self._lowest) else [self.plan, self._lowest]
        rungs, above = [], baseline
        for below in steps:
            share = below.lowered_share - above.lowered_share
            saved = (above.model_bytes or 0) - (below.model_bytes or 0)
            rungs.append(Rung("config", (), share, damage=0.0, bytes=saved))
            above = below
        return Ladder(tuple(rungs), baseline.lowered_share, bytes=baseline.model_bytes)

    @cached_property
    def checkpoint_extent(self) -> Extent:
        """Over the matrices that a config could lower, or for a GGUF file, all of them."""
        checkpoint, inventory = self.checkpoint, self.plan.inventory
        assert checkpoint
        embedding = [inventory.embedding] if checkpoint.is_gguf and inventory.embedding else []
        weights = [w for w in (*inventory.weights, *embedding) if w.name in checkpoint.formats]
        stored = [(weight.elements, checkpoint.formats[weight.name]) for weight in weights]
        elements = sum(size for size, _ in stored) or 1
        bits = sum(size * its.bits for size, its in stored) / elements
        lowered = [size for size, its in stored if its.is_quantised]
        text, share = f"{checkpoint.method}, {bits:.2f} bits a weight", sum(lowered) / elements
        return Extent(text, len(lowered), share, 1 - bits / 16, checkpoint.bytes)

    def plan_at(self, point: LadderPoint) -> Plan:
        return (self.baseline, self.plan, self._lowest)[point.step]

    @cached_property
    def _lowest(self) -> Plan:
        plan = self.plan
        if plan.target.format_misfit(plan.levels[-1]):  # a recipe's, which we cannot write
            return plan
        return plan.lowering(weight.name for weight in plan.weights)


class EvalResults(Results):
    spec: EvalSpec

    def __init__(self, state: RunState) -> None:
        super().__init__(state, state.spec(EvalSpec))
        self.gate = Gate.stored(state)

    @cached_property
    def start(self) -> Plan | None:
        return self.gate.baseline if self.gate else None

    @cached_property
    def ladder(self) -> Ladder | None:
        return self.gate.ladder if self.gate else None

    @cached_property
    def best(self) -> Config | None:
        """The given config, whether it passes or not."""
        config = self.study.config(GIVEN)
        return config if config and config.measured else None

    def plan(self, point: LadderPoint) -> Plan:
        assert self.gate
        return self.gate.plan_at(point)

    def extent(self, point: LadderPoint) -> Extent:
        if self.gate and self.gate.checkpoint and point.rungs:
            return self.gate.checkpoint_extent
        return super().extent(point)


def _original(spec: EvalSpec) -> Plan:
    """In bf16, for no toolchain in particular: a checkpoint itself says how it is to be run."""
    target = msgspec.structs.replace(load_target("vllm"), name="checkpoint")
    inventory, levels = spec.emulable_inventory(target), parse_levels("bf16,fp8_row", target)
    precisions = {weight.name: levels[0] for weight in inventory.weights}
    return Plan(inventory, target, precisions, chosen_levels=levels)


def _given_plan(spec: EvalSpec) -> Plan:
    policy = None if spec.rules is None else load_policy(spec.rules, base=spec.workdir)
    if spec.config is not None:
        read_text(spec.path(spec.config))  # a missing file need not wait for the inspection
    name = spec.target or ("ttnn" if spec.modules else None)
    # Only llama.cpp has an inventory of its own, so it must be known before the config is read.
    config = spec.path(spec.config) if spec.config else None
    if not name and (spec.names_llama_cpp or has_gguf_types(policy or config)):
        name = LLAMA_CPP
    named = load_target(name, spec.workdir) if name else None
    target = named or load_target(DEFAULT_TARGET)
    is_emulable = spec.emulated or spec.gguf or target.writes_gguf
    inventory = spec.emulable_inventory(target) if is_emulable else spec.inventory()
    if spec.config is not None:
        plan = plan_from_file(spec.path(spec.config), inventory, named)
    elif policy:
        plan = plan_from_policy(policy, inventory, named)
    else:
        plan = Plan.all_high(inventory, target)
    if plan.target.writes_gguf != target.writes_gguf:
        raise InputError(f"that is a config for {plan.target.name}, and not for {target.name}")
    if spec.levels is not None:
        plan = replace(plan, chosen_levels=parse_levels(spec.levels, plan.target))
    return _with_cache(spec, plan)


def _with_cache(spec: EvalSpec, plan: Plan) -> Plan:
    if spec.kv_cache is None:
        return plan
    if plan.target.writes_gguf:
        raise InputError("a GGUF file does not say the KV cache's format: leave out --kv-cache")
    if not spec.can_set_cache(plan.target):
        raise InputError(
            f"nothing would tell your test the --kv-cache: use {KV_CACHE} in --command"
        )
    with located("--kv-cache"):
        return plan.caching(spec.kv_cache)


def _search_of(spec: EvalSpec, inventory: Inventory) -> Gate | None:
    """From the newest search of this model that measured the very config."""
    assert spec.config
    for folder in all_folders():
        with suppress(InputError, OSError):  # a run that cannot be read is no source
            state = RunState.load(folder)
            if state.kind != "search" or not (start := (search := SearchResults(state)).start):
                continue
            wanted = load_target(spec.target, spec.workdir) if spec.target else start.target
            if start.inventory.revision != inventory.revision or wanted.name != start.target.name:
                continue
            given = plan_from_file(spec.path(spec.config), start.inventory, start.target)
            if given.target.export != start.target.export:
                continue
            if given.target.serves_packed and given.target.kv_cache != start.target.kv_cache:
                continue  # no search measured a recipe's KV cache
            for config in [search.best, *search.study.lowered] if search.best else ():
                measured = search.plan(config.point)
                if config.point.rungs and measured.precisions == given.precisions:
                    plan = _with_cache(spec, measured.warning(*given.warnings))
                    return Gate(plan, start, Borrowed(state.id, StoredPlan.of(start)))
    return None


def _baseline(spec: EvalSpec, plan: Plan) -> Plan:
    """As a search among the same levels has it. It is nowhere below the config."""
    target, levels = plan.target, plan.chosen_levels
    if levels and spec.levels is None:  # a recipe's own, which start at the unquantised model
        start = plan.setting(dict.fromkeys(plan.precisions, levels[0]))
        return start.caching("bf16") if target.kv_cache else start
    if not levels and rank(plan.rest) > rank(target.high):  # the file's default is its first level
        levels = (plan.rest, target.high, target.low)
    if not levels:
        high = Plan.all_high(plan.inventory, target)
        above = {
            n: own for n, own in plan.precisions.items() if rank(own) > rank(high.precisions[n])
        }
        return high.setting(above)
    start = starting_plan(target, plan.inventory, levels=levels).plan
    caches = cache_formats(levels, target) if spec.can_set_cache(target) else []
    return start.caching(caches[0]) if caches else start


def _are_alike(one: Plan, other: Plan) -> bool:
    return (one.labels, one.target.kv_cache) == (other.labels, other.target.kv_cache)
