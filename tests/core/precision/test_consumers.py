"""The libraries that load our exports, on our exports."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from mpconsole.core.policies import load_policy
from mpconsole.core.precision.exports.convert import render
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.inventories import FUSED, NUMBERED, decoder, every_third_group

LAYER_KEYS = {"fp8_layers": [2, 3, 5, 6], "fp4_layers": [1, 4]}


def schemes_applied(plan, inventory):
    """By module, after compressed-tensors applies the recipe to linear modules of those names."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from support.consumers import modules_of

    model = modules_of(inventory)
    stage = yaml.safe_load(render(plan, "vllm", Path("x"))[0].text)["quant_stage"]
    config = quantization.QuantizationConfig(**stage["quant_modifiers"]["QuantizationModifier"])
    quantization.apply_quantization_config(model, config)
    schemes = {n: getattr(m, "quantization_scheme", None) for n, m in model.named_modules()}
    return {n: (s.weights, s.input_activations) for n, s in schemes.items() if s}


def preset(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, [])
    return scheme.weights, scheme.input_activations


def test_compressed_tensors_finds_the_same_modules_and_formats():
    plan = every_third_group(decoder(11, head=True), "vllm")
    found = schemes_applied(plan, plan.inventory)
    names = {plan.target.high: "FP8_DYNAMIC", plan.target.low: "NVFP4"}
    assert found == {w.module: preset(names[plan.precisions[w.name]]) for w in plan.weights}


@pytest.mark.parametrize(
    ("dtypes", "name"),
    [
        ("w=nvfp4", "NVFP4A16"),
        ("w=mxfp4", "MXFP4A16"),
        ("w=mxfp4:a=mxfp4", "MXFP4"),
        ("w=mxfp8:a=mxfp8", "MXFP8"),
        ("w=fp8_block:a=fp8_block", "FP8_BLOCK"),
    ],
)
def test_other_formats_equal_its_presets(dtypes, name):
    policy = load_policy(f"*.o_proj=accurate:{dtypes}")
    plan = Plan.from_policy(decoder(1, width=128), load_target("vllm"), policy)
    found = schemes_applied(plan, plan.inventory)
    assert found == {"model.layers.0.self_attn.o_proj": preset(name)}


def test_fused_experts_are_found_once_they_are_numbered():
    policy = load_policy("*.1.mlp.*=accurate:w=nvfp4")
    plan = Plan.from_policy(decoder(12, FUSED), load_target("vllm"), policy)
    found = schemes_applied(plan, decoder(12, NUMBERED))
    assert set(found) == {f"model.layers.1.{part}" for part in NUMBERED}


@pytest.fixture(params=["minimal", "the recipe's own"])
def recipe(request, tmp_path):
    if request.param == "minimal":
        off = {f"{name}_config": {"enabled": False, "kept": 1} for name in ("fp8", "fp4")}
        (tmp_path / "defaults.yaml").write_text(yaml.dump(off | dict.fromkeys(LAYER_KEYS)))
    else:
        shutil.copy(request.getfixturevalue("shared_data") / "te-configs/defaults.yaml", tmp_path)
    return tmp_path


def test_hydra_composes_the_overrides_and_the_yaml_alike(recipe):
    hydra = pytest.importorskip("hydra")
    plan = every_third_group(decoder(6), "bionemo")
    config, overrides, _ = render(plan, "bionemo", recipe / "precision" / "searched.yaml")
    config.path.parent.mkdir()
    config.path.write_text(config.text)
    (recipe / "train.yaml").write_text("defaults: [defaults, _self_]")
    with hydra.initialize_config_dir(str(recipe), version_base=None):
        by_overrides = hydra.compose("train", shlex.split(overrides.text))
        by_file = hydra.compose("train", ["+precision=searched"])
    assert by_overrides == by_file
    assert by_file.fp8_config.enabled and by_file.fp4_config.enabled
    assert len(by_file.fp8_config) > 1
    assert {key: list(by_file[key]) for key in LAYER_KEYS} == LAYER_KEYS


@pytest.mark.parametrize("lists", [{}, dict.fromkeys(LAYER_KEYS)])
def test_the_llama_recipe_gets_its_layers_whether_or_not_it_has_lists(tmp_path, lists):
    hydra = pytest.importorskip("hydra")
    off = {f"{name}_config": {"enabled": False} for name in ("fp8", "fp4")}
    (tmp_path / "train.yaml").write_text(yaml.dump(off | lists | {"config_kwargs": {"kept": 1}}))
    overrides = render(every_third_group(decoder(3), "bionemo"), "bionemo", Path("x"))[1]
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        config = hydra.compose("train", shlex.split(overrides.text))
    assert config.config_kwargs == {"kept": 1, "layer_precision": ["fp4", "fp8", "fp8"]}
    assert (config.fp8_layers, config.fp4_layers) == ([2, 3], [1])
