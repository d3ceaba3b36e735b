import json
import re

import pytest

from mpconsole.core.files.documents import read_yaml
from mpconsole.core.layers import InputError, layer_regex, resolve_layers
from mpconsole.core.precision.exports.layer_plan import parse_hydra, parse_layers


def test_every_case_agrees_with_bionemo(cases):
    table = json.loads((cases / "layer-plans.json").read_text())
    assert table
    for case in table:
        expected = case.pop("expected")
        try:
            found = list(resolve_layers(**case).layer_precision)
        except InputError:
            found = "error"
        assert found == expected, case


@pytest.mark.parametrize("layer", [0, 7, -1, "2", True])
def test_a_layer_out_of_range_is_refused(layer):
    with pytest.raises(InputError, match=f"fp4 layer {layer!r} .* numbered 1 to 6"):
        resolve_layers(6, fp4_enabled=True, fp4_layers=[layer])


def test_a_disabled_formats_list_is_warned_of():
    (warning,) = resolve_layers(6, fp8_enabled=True, fp4_layers=[5, 6]).warnings
    assert "fp4 is disabled, but its list keeps fp8 off layers 5-6" in warning


def test_regex_matches_only_its_layers():
    pattern = layer_regex([10, 1, 2], "model.model.layers")
    assert pattern == r"model\.model\.layers\.(1|2|10)\..*(layernorm_qkv|proj|fc1|fc2)"
    names = [f"model.model.layers.{n}.layernorm_mlp.fc1" for n in range(13)]
    assert [n for n, name in enumerate(names) if re.search(pattern, name)] == [1, 2, 10]
    assert not any(re.search(layer_regex([]), name) for name in ["", *names])


@pytest.mark.parametrize("text", ["1,2,3,7", "[1, 2, 3, 7]", "1 - 3 7", "1-3,7,"])
def test_lists_as_people_type_them(text):
    assert str(parse_layers(text, "--fp8")) == "1-3,7"


@pytest.mark.parametrize("text", ["1,x", "3-1", "-1", "1.5", "1-99999999999"])
def test_bad_lists_are_refused(text):
    with pytest.raises(InputError, match=r"--fp8: .* is not a layer"):
        parse_layers(text, "--fp8")


def test_the_recipes_defaults_load(shared_data):
    path = shared_data / "te-configs" / "defaults.yaml"
    assert parse_hydra(read_yaml(path), path, 3)[0].layer_precision == (None,) * 3


def plan_in(path, text):
    path.write_text(text)
    return parse_hydra(read_yaml(path), path, 3)[0].layer_precision


def test_a_configs_defaults_are_merged_as_hydra_merges_them(tmp_path):
    (tmp_path / "precision").mkdir()
    (tmp_path / "precision" / "low.yaml").write_text("# @package _global_\nfp4_layers: [3]\n")
    (tmp_path / "base.yaml").write_text(
        "fp8_config: {enabled: true}\nfp4_config: {enabled: '${low}'}\nlow: false\n"
        "steps: ???\nout: ${hydra:runtime.output_dir}\n"
    )
    own = "defaults: [base, {precision: low}, _self_]\nlow: true\n"
    assert plan_in(tmp_path / "run.yaml", own) == ("fp8", "fp8", "fp4")
    assert plan_in(tmp_path / "run.yaml", "defaults: [base]\nfp8_layers: [2]") == (
        None,
        "fp8",
        None,
    )
    with pytest.raises(InputError, match=r"run\.yaml: Hydra cannot compose it: .*absent"):
        plan_in(tmp_path / "run.yaml", "defaults: [absent]\nfp8_layers: [2]")
