"""llama.cpp's names and sizes in a plan, and which of its levels a search takes or rounds."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.convert import plan_from_file, plan_from_policy, render
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Unlowerable, Weight
from mpconsole.core.precision.levels import level_names, parse_levels
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.policy import Policy
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.gguf_levels import at_every_level, beaten_by, levels_to_round
from mpconsole.core.search.ladder import TypeTimes, build_ladder
from mpconsole.core.search.samplers.fixed import point_that_fits
from mpconsole.core.search.scores import Sensitivity
from mpconsole.core.search.space import pinned_groups
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.streams.llama_cpp import Benched, Chunk, LlamaCppRecogniser
from mpconsole.core.streams.parser import StreamParser

TARGET = load_target("llama.cpp")
SHAPES = {
    "self_attn.q_proj": ("q", 256),
    "mlp.up_proj": ("up", 256),
    "mlp.down_proj": ("down", 288),
}


def model(layers=8):
    weights = tuple(
        Weight(f"{module}.weight", module, (256, inputs), layer=layer, role=role)
        for layer in range(layers)
        for leaf, (role, inputs) in SHAPES.items()
        for module in [f"model.layers.{layer}.{leaf}"]
    )
    table = Weight("model.embed.weight", "model.embed", (4096, 256), role="embedding")
    kept = (Unlowerable(table.name, table.elements, 2 * table.elements, "an embedding"),)
    head = replace(table, name="lm_head.weight", module="lm_head", role="head")
    return Inventory("tiny", "0", "causal", layers, weights, kept, tied_head=head, embedding=table)


def scores_of(start):
    chance = random.Random(0)
    return {w.name: 0.05 * chance.lognormvariate(0, 1) / start.elements for w in start.weights}


def ladder_for(start, goal, rounded=None, inputs=None):
    scores = scores_of(start)
    found = at_every_level(
        Sensitivity(scores, "", in_nats=True), start, inputs or {}, rounded or {}
    )
    return build_ladder(
        start, start.groups, found.scores, True, middle=found.middle, beaten_by=beaten_by(goal)
    )


def goal_of(**settings):
    return SearchSpec(model="tiny", **settings).goal


def types(plan):
    return {weight.module: plan.precisions[weight.name].short for weight in plan.weights}


def test_a_plan_has_llama_cpps_names_and_rules_may_use_the_models_too():
    rules = "blk.0.attn_q=Q6_K;model.layers.1.mlp.*=iq4_nl;token_embd=q2_k;*.attn_q=q4_k"
    plan = plan_from_policy(Policy(rules), model(2))
    assert not plan.warnings
    assert types(plan) == {
        "token_embd": "q2_k",
        "blk.0.attn_q": "q6_k",
        "blk.0.ffn_up": "q8_0",
        "blk.0.ffn_down": "q8_0",
        "blk.1.attn_q": "q4_k",
        "blk.1.ffn_up": "iq4_nl",
        "blk.1.ffn_down": "iq4_nl",
    }
    assert StoredPlan.of(plan).plan() == plan


@pytest.mark.parametrize(
    "name", ["token_embd", "token_embd.weight", "output", "output.weight", "lm_head", "model.embed"]
)
def test_a_tied_embedding_answers_to_each_of_its_names(name):
    plan = plan_from_policy(Policy(f"{name}=bf16;*=q4_0"), model(1))
    assert not plan.warnings
    assert [own for own, dtype in types(plan).items() if dtype != "q4_0"] == ["token_embd"]
    assert pinned_groups((name,), plan.groups) == {plan.groups[0].name}


def test_fused_experts_answer_to_either_of_their_tensors():
    name = "model.layers.0.mlp.experts.gate_up_proj"
    experts = Weight(name, name, (4, 512, 256), layer=0, role="gate_up", expert=True)
    for glob in ("*ffn_gate_exps", "blk.0.ffn_up_exps.weight"):
        plan = plan_from_policy(Policy(f"{glob}=q2_k"), replace(model(1), weights=(experts,)))
        assert types(plan) == {"token_embd": "q8_0", "blk.0.ffn_gate_exps+ffn_up_exps": "q2_k"}


def test_a_list_of_types_reads_back_in_bf16_too_and_is_not_taken_for_globs(tmp_path):
    plan = plan_from_policy(Policy(default="bf16"), model(1), TARGET)
    (file,) = render(plan, "llama.cpp", tmp_path / "types.txt")
    file.path.write_text(file.text)
    assert plan_from_file(file.path, model(1)).precisions == plan.precisions
    with pytest.raises(InputError, match="policy convert"):
        load_policy(file.path)


def test_a_type_that_we_do_not_write_is_named_as_such():
    for read in (Precision.parse, lambda name: parse_levels(f"q8_0,{name}", TARGET)):
        with pytest.raises(InputError, match=r"we write q8_0, .* and not IQ3_S"):
            read("IQ3_S")


def test_levels_may_come_in_any_order():
    typed = "Q8_0,Q6_K,Q5_K,Q5_0,Q4_K,IQ4_XS,IQ4_NL,Q4_0,Q3_K,Q2_K"
    assert parse_levels(typed, TARGET) == TARGET.levels
    assert level_names(parse_levels("q4_0,bf16", TARGET)) == ["bf16", "q4_0"]


@pytest.mark.parametrize("export", ["llama.cpp", "policy"])
def test_an_export_reads_back(export, tmp_path):
    plan = plan_from_policy(Policy("blk.1.*=q5_0;*.ffn_up=q3_k"), model(12))
    (file,) = render(plan, export, tmp_path / ("types.txt" if export == "llama.cpp" else "p.yaml"))
    file.path.write_text(file.text)
    assert plan_from_file(file.path, model(12)).precisions == plan.precisions


def test_a_list_of_types_as_people_write_it(tmp_path):
    (file := tmp_path / "types.txt").write_text(
        "\ufeffblk\\.[0-1]\\.ATTN_q=Q6_K attn_q=q4_k\r\nffn_.*=q4_0\r\n"
    )
    plan = plan_from_file(file, model(3))
    assert [types(plan)[f"blk.{n}.attn_q"] for n in range(3)] == ["q6_k", "q6_k", "q4_k"]
    assert types(plan)["blk.2.ffn_down"] == "q4_0"
    assert "gives token_embd no type" in plan.warnings[0]
    refused = {"attn_q=iq2_xs": "iq2_xs", "attn_(=q4_0": "no regular", "attn_z=q4_0": "no tensor"}
    for text, reason in refused.items():
        file.write_text(text)
        with pytest.raises(InputError, match=reason):
            plan_from_file(file, model())


def test_a_tensor_has_only_the_levels_that_its_width_allows():
    start = Plan.all_high(model(1), TARGET)
    moves = {
        group.label: [TARGET.levels[n].short for n in start.moves(group)] for group in start.groups
    }
    assert moves["ffn_down"] == ["q5_0", "iq4_nl", "q4_0"]
    assert len(moves["token_embd"]) == 9
    with pytest.raises(InputError, match="multiple of 256, not 288"):
        render(start.all_at(Precision.parse("q4_k")), "llama.cpp", Path("types.txt"))


def test_of_two_levels_of_one_size_only_a_search_for_speed_tries_the_worse():
    start = Plan.all_high(model(), TARGET)

    def tried(**goal):
        return {
            TARGET.levels[rung.level].short for rung in ladder_for(start, goal_of(**goal)).rungs
        }

    assert "q4_0" not in tried(fit=10**6)
    assert "q4_0" in tried(maximize="tokens_per_second")


def test_timed_types_are_taken_only_for_what_they_save():
    start = Plan.all_high(model(), TARGET)
    found = at_every_level(Sensitivity(scores_of(start), "", in_nats=True), start, {}, {})
    savings = {"q6_k": 0.1, "q5_0": -0.2, "q4_k": 0.3, "iq4_nl": 0.2, "q4_0": 0.25, "q2_k": 0.3}
    by_dtype = {dtype: -saving / start.elements for dtype, saving in savings.items()}
    times = TypeTimes(by_dtype, idle=("model.embed.weight",))
    ladder = build_ladder(
        start, start.groups, found.scores, middle=found.middle, times=times, only_faster=True
    )

    def chain(group):
        return [rung for rung in ladder.rungs if rung.group == group]

    assert [TARGET.levels[rung.level].short for rung in chain("blk.0.ffn_up")] == ["q6_k", "q4_k"]
    narrow = chain("blk.0.ffn_down")
    assert [TARGET.levels[rung.level].short for rung in narrow] == ["iq4_nl", "q4_0"]
    assert sum(rung.seconds for rung in narrow) == pytest.approx(0.25 * 256 * 288 / start.elements)
    assert chain("token_embd") == []


@pytest.mark.parametrize("bits", [3.3, 3.7, 4.1, 4.5, 5.0, 5.5, 6.0, 7.0])
def test_a_fit_wastes_little_though_the_embedding_is_large_and_ends_on_rounded_levels(bits):
    start = Plan.all_high(model(), TARGET)
    goal = goal_of(fit=(size := int(start.elements * bits / 8)))
    levels = levels_to_round(ladder_for(start, goal), start, goal)
    assert sum(map(len, levels.values())) <= 3 * len(start.weights)
    rounded = {level.weights: {} for level in start.levels}
    for name, score in scores_of(start).items():
        for dtype in levels.get(name, ()):
            ratio = number_format(dtype).error / number_format("q4_0").error
            rounded[dtype][name] = score * ratio**2 / 2
    ladder = ladder_for(start, goal, rounded)
    plan = ladder.plan(start, point_that_fits(ladder, goal.requirements[0]))
    assert 0.985 * size < plan.model_bytes <= size
    near = [own.weights in (*levels.get(name, ()), "q8_0") for name, own in plan.precisions.items()]
    assert sum(near) >= len(near) - 1


def test_a_looser_bound_on_accuracy_rounds_lower_levels():
    start = Plan.all_high(model(), TARGET)

    def rounded(**settings):
        goal = goal_of(**settings)
        levels = levels_to_round(ladder_for(start, goal), start, goal)
        return [dtype for own in levels.values() for dtype in own]

    strict, loose = rounded(require=("kl<=0.001",)), rounded(require=("kl<=0.1",))
    assert ("q6_k" in strict, "q2_k" in strict) == (True, False)
    assert loose.count("q3_k") > loose.count("q6_k")
    assert len(rounded()) < len(rounded(require=("pcc>=0.99",)))  # of which scores say nothing


def test_a_rounded_levels_own_score_counts():
    start, goal = Plan.all_high(model(), TARGET), goal_of(fit=10**6)
    harmless = {"q2_k": {"model.embed.weight": 0.0}}
    first = ladder_for(start, goal, harmless).rungs[0]
    assert (first.group, TARGET.levels[first.level].short) == ("token_embd", "q2_k")


@pytest.mark.parametrize("settings", [{"fit": 10**6}, {"maximize": "tokens_per_second"}])
def test_k_types_are_passed_over_where_their_wide_cast_of_the_inputs_does_harm(settings):
    start = Plan.all_high(model(), TARGET)
    ladder = ladder_for(start, goal_of(**settings), inputs={"256": {"model.embed.weight": 1e-6}})
    own = [TARGET.levels[rung.level].short for rung in ladder.rungs if rung.group == "token_embd"]
    assert own[:2] == ["q5_0", "iq4_nl"]


def test_the_programs_figures_are_read():
    row = "  12      29.0141 ±    2.6852      -0.14730 ±    0.01960       0.16565 ±    0.00489     "
    row += "9.796 ±  0.497 %    71.275 ±  1.417 %"
    lines = [row, "Mean    KLD:   0.165650 ±   0.004886", '{"n_prompt": 0, "avg_ts": 41.5}', "± {"]
    events = StreamParser([LlamaCppRecogniser()]).feed("\n".join([*lines, ""]).encode())
    assert events == [Chunk(12, 0.16565, 71.275), Benched(0, 41.5)]
