import json

import msgspec
import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import user_folder
from mpconsole.core.policies import load_policy
from mpconsole.core.precision.exports.convert import plan_from_policy
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import Target, load_target, target_names
from mpconsole.core.search import space
from mpconsole.core.search.spec import SearchSpec
from support.inventories import DELTA_NET, decoder, mixtral

FUSION = "experimental_enable_permute_matmul_fusion"


def custom(folder, text):
    (folder / "t.yaml").write_text(text)
    return load_target("t.yaml", folder)


def sizes(target, model):
    return [len(group.weights) for group in target.groups(model)]


def hybrid():
    model = decoder(1, DELTA_NET)
    return replace(model, shared_inputs=(tuple(weight.name for weight in model.weights[4:]),))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("tt-xla", [3, 1, 4]),
        ("tt-xla-vllm", [3, 1, 2, 2]),  # two matmuls once merged, which are too few to fuse
        ("vllm", [3, 1, 2, 2]),
        ("ttnn", [3, 1, 1, 1, 1, 1]),
    ],
)
def test_groups_join_by_input_and_by_merged_module(target, expected):
    assert sizes(load_target(target), hybrid()) == expected


def test_a_stored_target_and_a_stored_inventory_group_as_they_did():
    stored = msgspec.to_builtins(load_target("vllm"))
    stored["groups"] = [group for group in stored["groups"] if group["per"] != "merged"]
    assert sizes(msgspec.convert(stored, Target), hybrid()) == [3, 1, 1, 1, 1, 1]
    assert sizes(load_target("tt-xla"), decoder(1, DELTA_NET)) == [3, 1, 1, 1, 1, 1]


def test_every_target_names_what_it_assumes():
    targets = {name: load_target(name) for name in target_names()}
    assert all(target.assumes for target in targets.values())
    assert {n: (t.block_axis, t.assumes[FUSION]) for n, t in targets.items() if "xla" in n} == {
        "tt-xla": ("output", False),
        "tt-xla-untied": ("output", False),
        "tt-xla-default-axis": ("input", True),
        "tt-xla-vllm": ("input", True),
    }


def test_an_untied_head_is_a_weight_like_any_other():
    tied, untied = (
        plan_from_policy(load_policy("lm_head=accurate:w=bfp4;*=accurate:w=bfp8"), decoder(1), t)
        for t in map(load_target, ("tt-xla", "tt-xla-untied"))
    )
    assert (tied.lowered, [weight.name for weight in untied.lowered]) == ([], ["lm_head.weight"])
    assert untied.bytes - tied.bytes == 640 * 4.5 / 8
    assert "bfloat4_b" in untied.labels["lm_head.weight"] and not untied.warnings
    assert StoredPlan.of(untied).plan() == untied


def test_a_search_leaves_an_unscored_head(tmp_path, monkeypatch):
    model, target = decoder(1), load_target("tt-xla-untied")
    monkeypatch.setattr(SearchSpec, "emulable_inventory", lambda *_, **__: model)
    (tmp_path / "s.json").write_text(json.dumps({w.name: 1 for w in model.weights}))
    spec = SearchSpec(model=model.model, workdir=str(tmp_path))
    assert space.search_space(spec, target).free[-1].names == ["lm_head.weight"]
    scored = space.search_space(replace(spec, scores="s.json"), target)
    assert "no score for lm_head.weight: left unlowered" in scored.start.warnings[0]


@pytest.mark.parametrize(
    ("target", "dtype"), [("tt-xla", "bfloat16"), ("tt-transformers", "bfloat8_b")]
)
def test_a_default_reaches_routers_where_the_toolchain_casts_them(target, dtype):
    policy, aim = load_policy("*.o_proj=fast;*=accurate"), load_target(target)
    plan = Plan.from_policy(mixtral(), aim, policy)
    start = space.starting_plan(aim, mixtral(), policy).plan
    assert {p.rest.weights for p in (plan, start, StoredPlan.of(plan).plan())} == {dtype}


def test_a_users_target_extends_a_shipped_one():
    user_folder("targets").mkdir(parents=True)
    (user_folder("targets") / "fused.yaml").write_text("extends: tt-xla\nblock_axis: input")
    assert target_names()[0] == "tt-xla" and "fused" in target_names()
    target = load_target("fused")
    assert (target.block_axis, target.low) == ("input", load_target("TT_XLA").low)
    assert target.assumes[FUSION] is True


def test_a_child_inherits_nothing_that_it_contradicts(tmp_path):
    assert custom(tmp_path, "extends: tt-xla\nfixed_math: false").runs_at is None
    uncast = custom(tmp_path, "extends: tt-xla\nkv_cache: null")
    assert uncast.assumes["experimental-kv-cache-dtype"] == "none"
    other = custom(tmp_path, "extends: tt-xla-vllm\nexport: ttnn")
    assert not (other.assumes or other.casts_routers or other.config_variable)
    assert set(sizes(custom(tmp_path, "extends: tt-xla\ngroups: []"), hybrid())) == {1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: t.yaml", "extends itself"),
        ("extends: vlm", "did you mean 'vllm'"),
        ("extends: vllm\nblock_axis: rows", "block_axis"),
        ("extends: vllm\nlow: LoFi:w=bfp4", "has no bfp4 weights"),
        ("extends: ttnn\nlow: accurate", "smaller weights"),
        ("about: nothing", "missing required field"),
        ("extends: tt-xla\ndevice_casts: [nvfp4]", "only bfp8 and bfp4 have a device's cast"),
        ("extends: tt-xla\nkv_cache: bfp9", "kv_cache: unknown dtype 'bfp9'"),
        ("extends: ttnn\nkv_cache: bfp9", "kv_cache: unknown dtype 'bfp9'"),
        ("extends: ttnn\nruns_at: LoFi", "runs_at needs fixed_math"),
        ("extends: tt-xla\nruns_at: LoFi:w=bfp4", "it takes no dtypes"),
        ("extends: vllm\nunties_head: true", "needs head in alone"),
        ("extends: tt-xla\nconfig_variable: A=B", "not a variable's name"),
        (f"extends: tt-xla\nassumes: {{{FUSION}: true}}", f"output needs {FUSION}: false"),
        ("extends: vllm\ngroups: [{name: x, per: input, roles: [q]}]", "takes no roles"),
    ],
)
def test_bad_targets_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        custom(tmp_path, text)
