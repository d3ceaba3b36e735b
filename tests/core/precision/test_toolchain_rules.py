"""Our exports under our own restatements of how each toolchain reads them."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from mpconsole.core.policies import InputError, load_policy
from mpconsole.core.precision.exports.convert import plan_from_file, render
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.inventories import DELTA_NET, decoder, mixtral

BFP4, NVFP4 = "accurate:w=bfp4", "accurate:w=nvfp4:a=nvfp4"


def planned(rules, target, model):
    target = load_target(target)
    return Plan.from_policy(model, target, load_policy(rules, target.high))


def exported(plan, export=None):
    return render(plan, export or plan.target.export, Path("x"))[0]


def read(folder, name, text, model, target=None):
    (folder / name).write_text(text)
    return plan_from_file(folder / name, model, target and load_target(target))


def tt_xla_dtype(plan, parameter):
    config = json.loads(exported(plan).text)
    default = config.pop("default") if parameter.endswith(".weight") else None
    return [default, *(d for glob, d in config.items() if fnmatchcase(parameter, glob))][-1]


def recipe_bits(plan, module):
    recipe = yaml.safe_load(exported(plan).text)["quant_stage"]["quant_modifiers"]
    return [
        group["weights"]["num_bits"]
        for group in recipe["QuantizationModifier"]["config_groups"].values()
        for target in group["targets"]
        if target == module or (target.startswith("re:") and re.match(target[3:], module))
    ]


@pytest.mark.parametrize(
    ("model", "rule", "parameter"),
    [
        (decoder(2), "*.1.self_attn.[qkv]_proj", "model.layers.{}.self_attn.qkv_proj.weight"),
        (decoder(2), "*.1.mlp.*", "model.layers.{}.mlp.gate_up_proj.weight"),
        (
            mixtral(),
            "*.1.mlp.experts.*",
            "model.layers.{}.block_sparse_moe.experts.routed_experts.w13_weight",
        ),
        (
            replace(decoder(2, DELTA_NET), text_half=True),
            "*.1.*.in_proj_?",
            "language_model.model.layers.{}.linear_attn.in_proj_ba.weight",
        ),
    ],
)
def test_the_vllm_path_gets_vllms_names_and_reads_back_unasked(tmp_path, model, rule, parameter):
    plan = planned(f"{rule}={BFP4}", "tt-xla-vllm", model).as_run()
    assert [tt_xla_dtype(plan, parameter.format(n)) for n in (0, 1)] == ["bfp_bf8", "bfp_bf4"]
    found = read(tmp_path, "c.json", exported(plan).text, model)
    assert (found, found.warnings) == (plan, ())


def test_a_lowered_head_is_read_only_where_it_is_untied(tmp_path):
    plan = planned(f"lm_head={BFP4}", "tt-xla-untied", decoder(1))
    assert tt_xla_dtype(plan, "lm_head.weight") == "bfp_bf4"
    assert read(tmp_path, "c.json", exported(plan).text, decoder(1), "tt-xla-untied") == plan
    tied = read(tmp_path, "c.json", exported(plan).text, decoder(1))
    assert not tied.lowered and "--target tt-xla-untied" in tied.warnings[0]


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize(("default", "dtype"), [("accurate", "bf16"), (BFP4, "bfp_bf4")])
def test_routers_and_a_tied_head_are_exported_as_measured(tmp_path, head, default, dtype):
    plan = planned(f"*.o_proj=accurate:w=bfp8;*={default}", "tt-xla", mixtral(head=head))
    assert tt_xla_dtype(plan, "model.layers.0.mlp.gate.weight") == dtype
    tied = "bfp_bf8" if dtype == "bfp_bf4" else dtype
    assert tt_xla_dtype(plan, "lm_head.weight") == (dtype if head else tied)
    for name, export in (("c.json", "tt-xla"), ("p.yaml", "policy")):
        found = read(tmp_path, name, exported(plan, export).text, plan.inventory)
        assert (found.labels, found.rest) == (plan.labels, plan.rest)


def test_a_key_for_routers_counts(tmp_path):
    config = '{"default": "bfp_bf8", "*.mlp.gate.weight": "bf16"}'
    assert read(tmp_path, "c.json", config, mixtral()).rest.weights == "bfloat16"


@pytest.mark.parametrize("expert", ["mlp.experts.3.gate_proj", "block_sparse_moe.experts.0.w1"])
def test_a_recipe_finds_mixtrals_experts_by_either_spelling(expert):
    plan = planned(f"*.1.mlp.*={NVFP4}", "vllm", mixtral(12))
    assert [recipe_bits(plan, f"model.layers.{n}.{expert}") for n in (1, 11)] == [[4], [8]]
    assert recipe_bits(plan, "model.layers.1.block_sparse_moe.gate") == []


@pytest.mark.parametrize("root", ["model", "model.language_model", "language_model.model"])
def test_a_recipe_finds_the_text_half_of_a_model_loaded_whole(tmp_path, root):
    plan = planned(f"*.o_proj={NVFP4}", "vllm", replace(decoder(1), text_half=True))
    assert recipe_bits(plan, f"{root}.layers.0.self_attn.o_proj") == [4]
    assert read(tmp_path, "r.yaml", exported(plan).text, plan.inventory) == plan


def test_a_recipe_names_a_merged_module_that_lacks_a_part(tmp_path):
    model = decoder(1)
    model = replace(model, weights=tuple(w for w in model.weights if w.role != "v"))
    plan = planned(f"*.[qk]_proj={NVFP4}", "vllm", model)
    assert set(recipe_bits(plan, "model.layers.0.self_attn.qkv_proj")) == {4}
    assert read(tmp_path, "r.yaml", exported(plan).text, model) == plan


def test_a_recipe_with_the_narrower_pattern_for_experts_is_read(tmp_path):
    plan = planned(f"*.mlp.*={NVFP4}", "vllm", mixtral())
    text = exported(plan).text.replace(r"(\w+\.)?", r"mlp\.").replace(r"\w+$", r"\w+_proj$")
    assert text != exported(plan).text
    assert read(tmp_path, "r.yaml", text, plan.inventory) == plan


def test_a_split_merged_module_is_refused_or_from_a_stored_run_noted():
    plan = planned(f"*.in_proj_a={NVFP4}", "vllm", decoder(1, DELTA_NET))
    with pytest.raises(InputError, match="in_proj_ba is one group there"):
        exported(plan)
    older = replace(plan.target, groupings=plan.target.groupings[:-1])
    (note,) = exported(Plan(plan.inventory, older, plan.precisions)).notes
    assert "vLLM cannot load this" in note


def test_the_kv_cache_is_read_and_written(tmp_path):
    text = exported(planned("", "tt-transformers", decoder(2))).text
    assert text.count('"KV_CACHE": "BFP8"') == 2
    text = text.replace('"KV_CACHE": "BFP8"', '"KV_CACHE": "BF16"')
    plan = read(tmp_path, "d.json", text, decoder(2))
    assert (plan.target.kv_cache, plan.warnings, exported(plan).text) == ("bf16", (), text)
    mixed = read(tmp_path, "d.json", text.replace("BF16", "BFP4", 1), decoder(2))
    assert mixed.target.kv_cache == "bfp4" and "several KV_CACHE formats" in mixed.warnings[0]


def test_a_missing_key_is_bfp8_at_the_librarys_fidelity(tmp_path):
    config = '{"decoders": {"0": {"precision_cfg": {}, "fidelity_cfg": {}}}}'
    plan = read(tmp_path, "d.json", config, decoder(1))
    found = [plan.precisions[group.names[0]].short for group in plan.groups]
    assert (found, plan.warnings) == (["HiFi2+fp32:w=bfp8"] * 2 + ["HiFi2+l1acc:w=bfp8"] * 2, ())


def test_mixtrals_experts_are_out_of_tt_transformers_reach(tmp_path):
    dense = exported(planned("*.mlp.*=LoFi:w=bfp4", "tt-transformers", decoder(2))).text
    plan = read(tmp_path, "d.json", dense, mixtral())
    assert ({group.label for group in plan.groups}, plan.lowered) == ({"WQKV", "WO"}, [])
    assert "ignores FF1_FF3 of decoder 0 and 3 more" in plan.warnings[0]
    with pytest.raises(InputError, match=r"cannot set the format of model\.layers\.0\.mlp\.exp"):
        exported(planned(f"*.mlp.*={BFP4}", "tt-xla", mixtral()), "tt-transformers")


def test_a_stored_run_that_lowered_experts_for_tt_transformers_is_noted():
    target = load_target("tt-transformers")
    older = replace(target, groupings=tuple(replace(g, experts=None) for g in target.groupings))
    plan = Plan.all_high(mixtral(), older)
    (note,) = exported(plan.lowering(plan.groups[2].names)).notes
    assert "will not lower model.layers.0.mlp.experts.gate_up_proj" in note


def test_an_export_says_when_routers_come_to_be_cast():
    assert "casts routers to bfp8" in exported(planned("", "ttnn", mixtral()), "tt-xla").notes[-1]


@pytest.mark.parametrize(
    ("target", "export", "words"),
    [
        ("tt-xla", "tt-transformers", ["every fidelity is HIFI4", "tt-xla sets no fidelity"]),
        ("tt-xla-vllm", "ttnn", ["blocks along outputs", "sets no fidelity"]),
        ("ttnn", "tt-xla", ["cannot set fidelity", "keeps the KV cache in bfp8"]),
        ("tt-xla-default-axis", "tt-xla", []),
        ("tt-transformers", "tt-transformers", []),
    ],
)
def test_an_export_says_what_it_changes(target, export, words):
    notes = exported(planned("", target, decoder(1)), export).notes
    assert len(notes) == len(words)
    assert all(word in note for word, note in zip(words, notes, strict=True))


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({}, r"model\.model\.layers"),
        ({"task": "masked"}, r"model\.model\.encoder\.layers"),
        ({"task": "masked", "architecture": "CodonFMForMaskedLM"}, r"encoder\.layers"),
    ],
)
def test_bionemos_stats_follow_the_models_recipe(changes, start):
    plan = planned("", "bionemo", replace(decoder(1), **changes))
    config, _, stats = render(plan, "bionemo", Path("x"))
    assert f"pattern: {start}" in stats.text
    assert ("layer_precision" in config.text) == (not changes)


def test_a_llama_config_is_read_by_its_layer_precision(tmp_path):
    text = "config_kwargs: {layer_precision: [null, fp4]}\n"
    plan = read(tmp_path, "l.yaml", text, decoder(2))
    assert [plan.precisions[g.names[0]].weights for g in plan.groups] == ["bfloat16", "nvfp4"]
    with pytest.raises(InputError, match="has 2 layers, not 3"):
        read(tmp_path, "l.yaml", text, decoder(3))
    with pytest.raises(InputError, match="disagrees with the lists"):
        read(tmp_path, "l.yaml", text + "fp8_layers: [1]", decoder(2))


def test_an_fp8_recipe_is_known_by_its_class_and_an_unknown_one_is_refused(tmp_path):
    text = "fp8_config: {enabled: true, fp8_recipe: %s}"
    plan = read(tmp_path, "l.yaml", text % "te.recipe.MXFP8BlockScaling", decoder(1))
    assert plan.precisions[plan.weights[0].name].weights == "mxfp8"
    with pytest.raises(InputError, match="unknown FP8 recipe 'CustomRecipe'"):
        read(tmp_path, "l.yaml", text % "te.recipe.CustomRecipe", decoder(1))


def test_a_decoders_narrow_activations_are_not_measured_as_bf16(tmp_path):
    text = '{"decoders": {"1": {"precision_cfg": {"ACTIVATION": "%s"}}}}'
    assert read(tmp_path, "d.json", text % "BF16", decoder(2)).target.name == "tt-transformers"
    with pytest.raises(InputError, match="decoder 1: ACTIVATION is BFP8"):
        read(tmp_path, "d.json", text % "BFP8", decoder(2))
