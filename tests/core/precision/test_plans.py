from pathlib import Path

import pytest
from msgspec.structs import replace

from mpconsole.core.policies import InputError, Policy, load_policy
from mpconsole.core.precision.exports.convert import plan_from_policy, render, target_for
from mpconsole.core.precision.exports.policy_file import as_policy
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.policy import rule_warnings
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.space import starting_plan
from support.inventories import DENSE, FUSED, NUMBERED, decoder


def start(rules, name="tt-xla", model=None):
    target = load_target(name)
    return starting_plan(target, model or decoder(2), load_policy(rules, target.high))


@pytest.mark.parametrize(
    ("target", "mlp", "sizes"),
    [
        ("tt-xla", DENSE, "qkv:3 o:1 gate:1 up:1 down:1 head:1"),
        ("tt-xla", FUSED, "qkv:3 o:1 experts:2 head:1"),
        ("ttnn", NUMBERED, "qkv:3 o:1 up:1 down:1 up:1 down:1 head:1"),
        ("tt-transformers", DENSE, "WQKV:3 WO:1 FF1_FF3:2 FF2:1"),
        ("bionemo", DENSE, "layer:7"),
        ("vllm", DENSE, "qkv:3 o:1 gate_up:2 down:1"),
        ("vllm", NUMBERED, "qkv:3 o:1 experts:4"),
    ],
)
def test_groups(target, mlp, sizes):
    groups = load_target(target).groups(decoder(1, mlp, head=True))
    assert " ".join(f"{group.label}:{len(group.weights)}" for group in groups) == sizes


def test_saving_counts_exponents_and_only_lowerable_weights():
    high = Plan.all_high(decoder(), load_target("tt-xla"))
    low = high.lowering(high.precisions)
    assert (high.saving, high.lowered_share, low.lowered_share) == (0, 0, 1)
    assert low.saving == pytest.approx(1 - 4.5 / 8.5)
    assert low.bytes == 4 * 10 * 64 * 64 * 4.5 / 8
    assert low.size_summary == "92.2 kB, 47.1% less than all bfp8"


def test_a_pin_on_one_member_holds_its_group():
    begun = start("*.0.self_attn.k_proj=accurate")
    assert begun.pinned == {f"model.layers.0.self_attn.{r}_proj.weight" for r in "qkv"}
    assert {begun.plan.precisions[name].weights for name in begun.pinned} == {"bfloat16"}
    free = {begun.plan.precisions[n] for group in begun.free_groups for n in group.names}
    assert free == {begun.plan.target.high}


def test_a_low_pin_lowers_its_group_with_the_math_that_the_target_runs():
    plan = start("*.0.self_attn.k_proj=LoFi:w=bfp4").plan
    assert [plan.precisions[weight.name] for weight in plan.lowered] == [plan.target.low] * 3


def test_a_catch_all_is_a_default_and_pins_nothing():
    begun = start("*=accurate", "vllm")
    assert not begun.pinned
    assert list(begun.plan.by_dtype()) == ["bfloat16"]


@pytest.mark.parametrize(
    ("rules", "target", "message"),
    [
        ("model.*=fast", "tt-xla", "pin every weight"),
        ("*.o_proj=LoFi:w=nvfp4", "tt-xla", "tt-xla has no nvfp4 weights"),
        ("*.o_proj=HiFi3", "tt-transformers", "WO of decoder 0: it has no kernel config for HiFi3"),
        ("bfp8", "bionemo", "bionemo has no bfp8 weights"),
    ],
)
def test_a_start_that_could_not_be_exported_is_refused(rules, target, message):
    with pytest.raises(InputError, match=message):
        start(rules, target)


def test_ragged_blocks_are_refused_before_the_search():
    with pytest.raises(InputError, match="40 input features, and nvfp4 needs a multiple of 16"):
        start("", "vllm", decoder(width=40))


def test_conv1d_is_refused_for_vllm_before_the_search_and_on_export():
    def stored_transposed(model, chosen):
        weights = (replace(w, layout="in_out") if chosen(w) else w for w in model.weights)
        return replace(model, weights=tuple(weights))

    gpt2 = stored_transposed(decoder(2), lambda weight: True)
    with pytest.raises(InputError, match="q_proj is a Conv1D, and llm-compressor"):
        start("", "vllm", gpt2)
    with pytest.raises(InputError, match="q_proj is a Conv1D, and llm-compressor"):
        render(Plan.all_high(gpt2, load_target("vllm")), "vllm", Path("x"))
    assert start("", "tt-xla", gpt2).free_groups
    gpt_oss = stored_transposed(decoder(2, FUSED), lambda weight: weight.fused)
    assert start("", "vllm", gpt_oss).free_groups


def test_a_policy_keeps_its_fidelity_and_finds_its_target():
    plan = plan_from_policy(Policy("*.mlp.*=LoFi:w=bfp4"), decoder())
    assert {plan.precisions[weight.name].fidelity for weight in plan.lowered} == {"LoFi"}
    assert plan.warnings == ()
    (warning,) = plan_from_policy(Policy("*.mlp.*=fast"), decoder(), plan.target).warnings
    assert "tt-xla cannot set fidelity" in warning
    texts = ("*=fast", "*=LoFi:a=bfp8", "*=LoFi:w=mxfp4", "fp8")
    assert [target_for(load_policy(t)).name for t in texts] == ["tt-xla", "ttnn", "vllm", "vllm"]


@pytest.mark.parametrize(
    ("glob", "message"),
    [
        ("*.up_proj", "is shadowed by rule 1"),
        ("*.o_proj.weight", "do not end in .weight"),
        ("o_proj", "did you mean *.o_proj?"),
        ("*.dwon_proj", "did you mean *.down_proj?"),
        ("*.self_attn.o", "did you mean *.self_attn.o*?"),
        ("lm_head", "tied to the embedding"),
        ("vision.*", "matches nothing in Tiny-Decoder"),
    ],
)
def test_idle_rules_are_explained(glob, message):
    warnings = rule_warnings(Policy(f"*.mlp.*=fast;{glob}=accurate"), decoder())
    assert list(warnings) == [1]
    assert message in warnings[1]


@pytest.mark.parametrize(
    ("target", "rules", "dtype"),
    [
        ("tt-xla", "*=LoFi:w=bfp4", "bfloat8_b"),
        ("tt-xla", "*=accurate", "bfloat16"),
        ("ttnn", "lm_head=accurate;*=fast", "bfloat16"),
        ("tt-transformers", "*=accurate", "bfloat8_b"),
        ("vllm", "*=accurate:w=nvfp4", "bfloat16"),
    ],
)
def test_a_tied_head_is_measured_but_never_lowered(target, rules, dtype):
    plan = plan_from_policy(load_policy(rules), decoder(1), load_target(target))
    assert f":w={dtype}:" in plan.labels["lm_head.weight"]
    assert StoredPlan.of(plan).plan() == plan
    assert plan_from_policy(as_policy(plan), plan.inventory, plan.target) == plan
