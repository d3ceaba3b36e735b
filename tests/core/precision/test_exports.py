import json
from pathlib import Path

import pytest
import yaml

from mpconsole.core.policies import InputError, load_policy
from mpconsole.core.precision.exports.convert import export_formats, plan_from_file, render
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target, target_names
from support.inventories import DENSE, FUSED, decoder, every_third_group

GOLDEN = Path(__file__).parents[2] / "golden" / "exports"


def planned(rules, target, model=None):
    target = load_target(target)
    return Plan.from_policy(model or decoder(2), target, load_policy(rules, target.high))


def exported(plan, export, folder):
    """`export` may be the name of the plan's target."""
    format = plan.target.export if export == plan.target.name else export
    return render(plan, format, folder / f"{export}{export_formats()[format].suffix}")


@pytest.mark.parametrize(
    "target", sorted({*target_names()} - {"tt-xla-default-axis", "tt-xla-untied"})
)
def test_exports_match_their_golden_files(target):
    width = {"vllm-int4": 128, "llama.cpp": 256}.get(target, 64)
    plan = every_third_group(decoder(3, head=True, width=width), target)
    files = [f for f in exported(plan, target, GOLDEN) if not f.path.name.endswith(".stats.yaml")]
    assert [file.difference() for file in files] == [""] * len(files)


@pytest.mark.parametrize("mlp", [DENSE, FUSED])
@pytest.mark.parametrize("target", target_names())
def test_exports_read_back_as_the_same_plan(tmp_path, target, mlp):
    plan = every_third_group(decoder(11, mlp, head=True, width=128), target)
    files = exported(plan, target, tmp_path)
    for file in [*(files if target == "ttnn" else files[:1]), *exported(plan, "policy", tmp_path)]:
        file.path.write_text(file.text)
        found = plan_from_file(file.path, plan.inventory, plan.target)
        assert (found, found.warnings) == (plan, ())


@pytest.mark.parametrize(
    ("rules", "source", "export", "message"),
    [
        ("", "vllm", "tt-xla", "tt-xla has no fp8_row weights, only bf16, bfp8, bfp4"),
        ("", "tt-xla", "bionemo", "bionemo has no bfp8 weights"),
        ("*.o_proj=fast:a=bfp8", "ttnn", "tt-xla", "with bf16 activations, not bfp8"),
        ("*.q_proj=LoFi:w=bfp4", "ttnn", "tt-xla", "self_attn.qkv is one group there"),
        ("*.up_proj=LoFi:w=bfp4", "ttnn", "tt-transformers", "FF1_FF3 is one group there"),
        ("lm_head=accurate", "ttnn", "tt-transformers", "cannot set the format of lm_head"),
        ("*.o_proj=accurate;*=LoFi:w=fp8:a=fp8", "vllm", "bionemo", "layers.0.layer is one group"),
        ("*=LoFi:w=nvfp4", "vllm", "bionemo", "with nvfp4 activations, not bf16"),
        ("*.0.*=LoFi:w=mxfp8:a=mxfp8", "bionemo", "bionemo", "share one recipe"),
        ("accurate", "vllm", "vllm", "nothing is quantised"),
    ],
)
def test_misfits_are_refused_with_the_reason(rules, source, export, message):
    with pytest.raises(InputError, match=f"cannot export for {export}: .*{message}"):
        render(planned(rules, source, decoder(2, head=True)), export, Path("x"))


def test_a_plan_that_fits_crosses_targets():
    (file,) = render(planned("*.mlp.*=accurate:w=bfp4", "tt-xla"), "tt-transformers", Path("x"))
    decoder_1 = json.loads(file.text)["decoders"]["1"]
    assert list(decoder_1["precision_cfg"].values()) == ["BFP8", "BFP8", "BFP4", "BFP4", "BFP8"]
    assert set(decoder_1["fidelity_cfg"].values()) == {"HIFI4"}


def test_another_fp8_recipe_is_named(tmp_path):
    plan = planned("*=accurate:w=mxfp8:a=mxfp8", "bionemo")
    file, overrides, _ = exported(plan, "bionemo", tmp_path)
    assert yaml.safe_load(file.text)["fp4_layers"] == []
    assert "fp8_recipe=transformer_engine.common.recipe.MXFP8BlockScaling" in overrides.text
    file.path.write_text(file.text)
    assert plan_from_file(file.path, plan.inventory) == plan


def test_gaps_in_a_decoder_config_are_reported(tmp_path):
    path = tmp_path / "d.json"
    path.write_text('{"decoders": {"1": {"precision_cfg": {"FF2": "BFP4"}}}}')
    plan = plan_from_file(path, decoder(2))
    assert [weight.module for weight in plan.lowered] == [
        f"model.layers.{part}_proj" for part in ("0.mlp.gate", "0.mlp.up", "1.mlp.down")
    ]
    assert "fills them from its preset" in plan.warnings[0]
    with pytest.raises(InputError, match="decoders 0 to 0, not 1"):
        plan_from_file(path, decoder(1))


def test_nothing_is_put_beside_a_device():
    assert len(render(planned("", "ttnn"), "ttnn", Path("/dev/null"))) == 1
