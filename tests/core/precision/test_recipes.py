"""llm-compressor's recipes, and checkpoints' configs, as plans."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import to_yaml
from mpconsole.core.precision.exports.convert import not_emulated, plan_from_file, render
from mpconsole.core.precision.exports.recipe_formats import UNQUANTISED, preset_dtypes
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import ROUTER, Unlowerable
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search import gate
from mpconsole.core.search.spec import EvalSpec
from support.inventories import FUSED, decoder

DENSE = decoder(2, head=True, width=128)
EXPERTS = decoder(2, FUSED, head=True, width=128)
W4A16 = {"scheme": "W4A16", "targets": "Linear", "ignore": ["lm_head"]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
DOWN, QUERY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"


def staged(**modifiers):
    return {"quant_stage": {"quant_modifiers": modifiers}}


def plain(**fields):
    return staged(QuantizationModifier=W4A16 | fields)


def grouped(modifier="QuantizationModifier", **fields):
    group = {"targets": ["Linear"], "weights": INT4} | fields
    return staged(**{modifier: {"ignore": ["lm_head"], "config_groups": {"group_0": group}}})


def checkpoint(**fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT4, "format": "pack-quantized"}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    return {"model_type": "llama", "quantization_config": config | fields}


def keeping(model, name, reason, *, linear):
    other = Unlowerable(f"{name}.weight", 64, 128, reason, linear=linear)
    return replace(model, unlowerable=(*model.unlowerable, other))


@pytest.fixture
def read(tmp_path):
    def read(recipe, model=DENSE, name="recipe.yaml", target=None):
        dump = json.dumps if name.endswith(".json") else to_yaml
        (tmp_path / name).write_text(recipe if isinstance(recipe, str) else dump(recipe))
        return plan_from_file(tmp_path / name, model, target and load_target(target))

    return read


def quantised(plan):
    dtypes = {w.module: plan.precisions[w.name].dtypes for w in plan.inventory.weights}
    return {module: own for module, own in dtypes.items() if own != UNQUANTISED}


def all_but_the_head(dtypes, model=DENSE):
    return {weight.module: dtypes for weight in model.weights if weight.role != "head"}


SAVED = """
default_stage_0:
  run_type: oneshot
  default_modifiers:
    SmoothQuantModifier:
      mappings:
      - !!python/tuple [['re:.*q_proj'], 're:.*input_layernorm']
    AWQModifier:
      offload_device: !!python/object/apply:llmcompressor.sentinel.Sentinel [not_provided, x.py]
default_stage_1:
  default_modifiers:
    GPTQModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights:
            num_bits: 4
            type: !!python/object/apply:compressed_tensors.quant_args.QuantizationType [int]
            symmetric: true
            group_size: 128
            strategy: GROUP
            block_structure: null
            dynamic: false
            actorder: !!python/object/apply:compressed_tensors.ActivationOrdering [static]
            scale_dtype: null
            zp_dtype: null
            observer: minmax
            observer_kwargs: {}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head]
      bypass_divisibility_checks: false
      sequential_update: true
      dampening_frac: 0.01
"""
DENSE_SPARSITY = {"format": "dense", "global_sparsity": 14.2, "sparsity_structure": "unstructured"}


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        (plain(), "recipe.yaml"),
        (plain(), "recipe.json"),
        (plain(), "recipe"),
        (plain(scheme="w4a16", targets=["re:.*_proj$"]), "recipe.yml"),
        (plain(scheme={"W4A16": "Linear"}, ignore="lm_head"), "recipe.yaml"),
        (grouped(), "recipe.yaml"),
        (grouped(weights={"num_bits": 4, "group_size": 128}), "recipe.yaml"),
        (grouped("GPTQModifier"), "recipe.yaml"),
        (grouped("AWQModifier"), "recipe.yaml"),
        (grouped("AutoRoundModifier"), "recipe.yaml"),
        (staged(QuantizationModifier=W4A16, GPTQModifier={"block_size": 128}), "recipe.yaml"),
        ({"DEFAULT_stage": {"modifiers": [{"GPTQModifier": W4A16}]}}, "recipe.yaml"),
        ({"version": 1, "quant_modifiers": {"GPTQModifier": W4A16}}, "recipe.yaml"),
        ([{"AWQModifier": None}, {"QuantizationModifier": W4A16}], "recipe.yaml"),
        (SAVED, "recipe.yaml"),
        (checkpoint(), "config.json"),
        (checkpoint(sparsity_config=DENSE_SPARSITY, transform_config={}), "config.json"),
        (checkpoint(config_groups={"W4A16": ["Linear"]}), "config.json"),
        ({"text_config": checkpoint(), "model_type": "llava"}, "config.json"),
        (checkpoint()["quantization_config"], "quantization.json"),
    ],
)
def test_each_layout_gives_the_same_plan(read, recipe, name):
    plan = read(recipe, name=name)
    assert quantised(plan) == all_but_the_head(("int4", "bfloat16"))
    assert (plan.target.name, plan.target.kv_cache, plan.lowered_share) == ("vllm", None, 1)


def test_a_tag_runs_no_code(read, tmp_path):
    made = tmp_path / "made"
    recipe = to_yaml(plain(index="TAG")).replace("TAG", f"!!python/object/apply:os.mkdir [{made}]")
    assert quantised(read(recipe)) and not made.exists()


@pytest.mark.parametrize(
    ("schemes", "ignore"),
    [
        ({"FP8_DYNAMIC": ["Linear"], "W4A16": ["re:.*mlp"], "W8A16": [DOWN]}, ["lm_head"]),
        ({"W8A16": [DOWN], "W4A16": ["re:.*mlp"], "FP8_DYNAMIC": ["Linear"]}, ["re:.*head"]),
        ({"W4A16": ["re:model.*down"], "W8A8": ["re:.*_proj"]}, []),
        ({"W4A16": ["Linear"], "W8A8": ["Linear"]}, ["lm_head", "re:.*layers.1", "re:mlp"]),
        ({"W4A16": ["Linear"], "UNQUANTIZED": ["re:.*self_attn", "lm_head"]}, []),
        ({"W4A16": [DOWN, "re:.*o_proj"]}, [DOWN, "model.layers.1"]),
        ({"W8A16": ["Linear", "lm_head"]}, []),
    ],
)
def test_modules_get_the_schemes_that_compressed_tensors_gives_them(read, schemes, ignore):
    library = pytest.importorskip("compressed_tensors.quantization")
    from support.consumers import modules_of

    network = modules_of(DENSE)
    config = library.QuantizationConfig(config_groups=dict(schemes), ignore=ignore)
    library.apply_quantization_config(network, config)
    expected = {}
    for module, own in network.named_modules():
        scheme = getattr(own, "quantization_scheme", None)
        for name in schemes if scheme and scheme.weights else ():
            preset = library.preset_name_to_scheme(name, [])
            if (preset.weights, preset.input_activations) == (
                scheme.weights,
                scheme.input_activations,
            ):
                expected[module] = preset_dtypes(name)
    assert quantised(read(plain(scheme=schemes, ignore=ignore))) == expected


@pytest.mark.parametrize(
    ("weights", "inputs", "dtypes"),
    [
        (INT4 | {"symmetric": False}, None, "int4_asym bf16"),
        (INT4 | {"group_size": 16}, None, "int4_g16 bf16"),
        ({"num_bits": 4, "group_size": -1}, None, "int4_row bf16"),
        ({"strategy": "channel"}, {"observer": "static_minmax"}, "int8_row int8_static"),
        (
            {},
            {"strategy": "token", "dynamic": True, "symmetric": False},
            "int8_tensor int8_asym_row",
        ),
        ({"type": "float"}, None, "fp8 bf16"),
        ({"type": "float"}, {"type": "float"}, "fp8_rescaled fp8_static"),
        (
            {"type": "float", "strategy": "block", "block_structure": "128x128"},
            None,
            "fp8_block bf16",
        ),
        (
            {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
            None,
            "nvfp4 bf16",
        ),
    ],
)
def test_arguments_choose_the_format(read, weights, inputs, dtypes):
    found = quantised(read(grouped(weights=weights, input_activations=inputs)))[DOWN]
    assert " ".join(number_format(dtype).short for dtype in found) == dtypes


FP8_GROUPS = {"type": "float", "group_size": 32}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (staged(SparseGPTModifier={}, GPTQModifier=W4A16), "SparseGPTModifier prunes"),
        (staged(SpinQuantModifier={}, GPTQModifier=W4A16), "SpinQuantModifier rotates"),
        (staged(QuantisationModifier=W4A16), "did you mean 'QuantizationModifier'"),
        (staged(SmoothQuantModifier={}), "it quantises nothing"),
        (staged(GPTQModifier=W4A16 | {"ignores": [DOWN]}), "'ignores': did you mean 'ignore'"),
        (staged(GPTQModifier={"scheme": "W4A16"}, ignore=["lm_head"]), "'ignore' is not a NAME_"),
        (plain() | {"second": staged()["quant_stage"]}, "'second' is not a NAME_stage"),
        (plain(scheme="W4A17"), "unknown scheme 'W4A17'"),
        (plain(scheme="MXFP6A16"), "no format for the scheme MXFP6A16"),
        (plain(config_groups={}), "both scheme and config_groups"),
        (plain(weight_observer="mse"), "does not run the observer mse on weights"),
        (plain(observer={"weights": "imatrix_mse"}), "the observer imatrix_mse"),
        (plain(scheme="FP8", input_observer="mse"), "the observer mse on activations"),
        (plain(kv_cache_scheme=FP8_CACHE | {"strategy": "attn_head"}), "KV cache with.*attn_head"),
        (plain(kv_cache_scheme={"num_bits": 8}), "no KV cache with.*type: int"),
        (plain(targets="re:.*c_attn"), "'re:.*c_attn' matches no nn.Linear of Tiny-Decoder"),
        (plain(targets="re:q_proj"), "a pattern from its start"),
        (plain(targets=["Linear", "down_proj"]), "'down_proj' matches no"),
        (plain(targets=["Linear", "LlamaAttention"]), "give Linear, a module's name"),
        (plain(targets=[]), "its targets are empty"),
        (plain(targets="re:("), "is not a regular expression"),
        (plain(ignore=["Linear"]), "quantises none of Tiny-Decoder's weights"),
        (plain(ignore=[]), "Linear reaches lm_head in llm-compressor but not in vLLM"),
        (plain(ignore=["lm_head", "re:.*mlp.gate"]), "gate_proj and .*up_proj as one module"),
        (plain(scheme={"W4A16": "re:.*_proj", "W8A16": QUERY}), "q_proj and .* as one module"),
        (
            staged(GPTQModifier=W4A16, QuantizationModifier=W4A16 | {"scheme": "FP8"}),
            "earlier GPTQ",
        ),
        (
            staged(GPTQModifier=W4A16, QuantizationModifier={"kv_cache_scheme": FP8_CACHE}),
            "earlier",
        ),
        (grouped(output_activations={"num_bits": 8}), "cannot quantise output_activations"),
        (grouped(weights=None, input_activations={}), "input_activations alone"),
        (grouped(weight=INT4), "group_0: object contains unknown field weight"),
        (grouped(weights=INT4 | {"symetric": False}), "unknown field symetric"),
        (grouped(weights=INT4 | {"dynamic": True}), "weights: .* no format with.*dynamic: true"),
        (grouped(weights=INT4 | {"scale_dtype": "torch.float8_e4m3fn"}), "scale_dtype: float8"),
        (grouped(weights=INT4 | {"strategy": "channel"}), "strategy: channel, group_size: 128"),
        (grouped(weights=INT4 | {"group_size": 96}), "128 input features.* group_size 96"),
        (grouped(weights=FP8_GROUPS), "no format with.*type: float.*group_size: 32"),
        (grouped(weights={"type": "float", "symmetric": False}), "symmetric: false"),
        (
            grouped(weights={"type": "float", "strategy": "block", "block_structure": [64, 64]}),
            "64",
        ),
        (grouped(weights={"num_bits": 4}), "cannot run modules that have int4_tensor weights"),
        (grouped(weights={}, input_activations={}), "the observer minmax on activations"),
        (checkpoint(quant_method="awq"), "its quant_method is awq"),
        (checkpoint(transform_config={"config_groups": {"u": {}}}), "apply its transform_config"),
        (checkpoint(sparsity_config={"format": "sparse-24-bitmask"}), "its sparsity_config"),
        ('{"model_type": "llama"}', "has no quantization_config"),
    ],
)
def test_what_cannot_be_emulated_is_refused_by_name(read, recipe, message):
    with pytest.raises(InputError, match=f"recipe.yaml.*{message}"):
        read(recipe)


def test_algorithms_and_their_observers_are_named_as_left_out(read, tmp_path):
    assert (read(plain()).warnings, not_emulated(tmp_path / "recipe.yaml")) == ((), [])
    fitted = staged(SmoothQuantModifier={}, GPTQModifier=W4A16 | {"observer": "mse"})
    (warning,) = read(fitted).warnings
    left_out = ["SmoothQuantModifier", "GPTQModifier", "the observer mse on weights"]
    assert not_emulated(tmp_path / "recipe.yaml") == left_out
    assert " or ".join(left_out) in warning and "plain rounding" in warning
    assert "plain rounding" in read(checkpoint(), name="config.json").warnings[0]


def test_entries_that_do_nothing_are_pointed_out(read):
    recipe = plain(targets=["Linear", "re:.*w1"], ignore=["lm_head", "model.layers.0", "re:vis"])
    target, ignored = read(recipe).warnings
    assert "'re:.*w1' matches no" in target and "ignores model.layers.0, which" in ignored


def test_an_ignore_that_misses_what_it_means_is_pointed_out(read):
    (warning,) = read(plain(ignore=["lm_head", "re:down_proj"])).warnings
    assert warning.endswith("write re:.*down_proj")
    recipe = plain(ignore=["lm_head", "model.visual.fc", "model.language_model.layers.0.mlp"])
    (warning,) = read(recipe, replace(DENSE, text_half=True)).warnings
    assert "ignores model.language_model.layers.0.mlp, which" in warning


@pytest.mark.parametrize("field", ["ignore", "targets"])
def test_experts_by_their_stored_names_are_refused_with_the_names_to_use(read, field):
    recipe = plain(
        **{field: [r"re:.*block_sparse_moe\.experts", *["lm_head"] * (field == "ignore")]}
    )
    with pytest.raises(InputError, match=r"such as model.layers.0.mlp.experts.0.gate_proj"):
        read(recipe, EXPERTS)
    both = plain(ignore=["lm_head", "re:.*block_sparse_moe.experts", "re:.*mlp.experts"])
    assert not any("experts" in module for module in quantised(read(both, EXPERTS)))


@pytest.mark.parametrize(
    "fields",
    [
        {"targets": None, "config_groups": None},
        {"sequential_update": False, "sequential_targets": ["LlamaDecoderLayer"]},
        {"scheme": {"weights": INT4, "input_activations": None}},
    ],
)
def test_what_earlier_releases_wrote_is_read(read, fields):
    assert quantised(read(plain(**fields))) == all_but_the_head(("int4", "bfloat16"))


def test_a_kv_cache_may_be_all_that_is_quantised(read):
    recipe = staged(QuantizationModifier={"kv_cache_scheme": FP8_CACHE})
    plan = read(recipe)
    assert (quantised(plan), plan.target.kv_cache) == ({}, "fp8")
    with pytest.raises(InputError, match="has no KV cache"):
        read(recipe, replace(DENSE, task="masked"))


def test_each_modifier_has_its_own_ignore(read):
    attention = W4A16 | {"ignore": ["lm_head", "re:.*mlp"]}
    mlp = {"scheme": "W8A8", "targets": "re:.*mlp"}
    found = quantised(read(staged(AWQModifier=attention, GPTQModifier=mlp)))
    assert (found[QUERY], found[DOWN]) == (("int4", "bfloat16"), ("int8_row", "int8_row"))


@pytest.mark.parametrize("target", [None, "tt-xla", "vllm-mxfp4"])
def test_a_recipe_runs_as_vllm_would_whatever_the_target(read, target):
    plan = read(plain(scheme="FP8_DYNAMIC"), target=target)
    assert plan.target.serves_packed
    assert quantised(plan) == all_but_the_head(("fp8_row", "fp8_row"))


def test_stacked_experts_are_matched_as_the_modules_that_llm_compressor_makes(read):
    plan = read(plain(targets=r"re:.*layers\.1\.mlp\.experts\.\d+\.(gate|up|down)_proj$"), EXPERTS)
    assert set(quantised(plan)) == {f"model.layers.1.{part}" for part in FUSED}
    with pytest.raises(InputError, match=r"experts.0.gate_proj and .*experts.3.gate_proj as one"):
        read(plain(ignore=["lm_head", r"re:.*experts\.3\."]), EXPERTS)
    with pytest.raises(InputError, match="cannot run experts that have fp8_row weights with bf16"):
        read(grouped(weights={"type": "float", "strategy": "channel"}), EXPERTS)
    stored = checkpoint(ignore=["lm_head", r"re:.*0\.block_sparse_moe\.experts\.\d+\.w[123]"])
    experts = [module for module in quantised(read(stored, EXPERTS)) if "experts" in module]
    assert experts == [f"model.layers.1.{part}" for part in FUSED]


def test_only_linear_modules_and_embeddings_are_reached(read):
    router = "model.layers.0.mlp.gate"
    assert quantised(read(plain(), keeping(EXPERTS, router, ROUTER, linear=False)))
    routed = keeping(EXPERTS, router, ROUTER, linear=True)
    with pytest.raises(InputError, match=rf"reaches {router}.*\(a router\): add it to ignore"):
        read(plain(), routed)
    assert not read(plain(ignore=["lm_head", "re:.*gate$"]), routed).warnings
    tower = keeping(DENSE, "visual.fc1", "not used to predict text", linear=True)
    assert "also quantises visual.fc1" in read(plain(), tower).warnings[0]
    weights = tuple(replace(w, layout="in_out") if w.role != "head" else w for w in DENSE.weights)
    with pytest.raises(InputError, match="its matrices are Conv1D"):
        read(plain(), replace(DENSE, weights=weights))


@pytest.mark.parametrize("root", ["model", "model.language_model", "language_model.model"])
def test_a_multimodal_checkpoints_text_half_goes_by_each_root(read, root):
    recipe = plain(ignore=["language_model.lm_head", f"{root}.layers.0.mlp.down_proj"])
    found = quantised(read(recipe, replace(DENSE, text_half=True)))
    assert all_but_the_head(None).keys() - found.keys() == {DOWN}


def test_a_tied_head_that_is_named_is_untied(read):
    plan = read(plain(targets=["Linear", "lm_head"], ignore=[]), decoder(2, width=128))
    assert "int4" in plan.labels["lm_head.weight"] and plan.target.unties_head
    with pytest.raises(InputError, match="it quantises a tied head"):
        render(plan, "vllm", Path("recipe.yaml"))


def test_a_format_that_we_only_measure_is_not_exported(read):
    with pytest.raises(InputError, match="vllm has no int4_asym weights"):
        render(read(plain(scheme="W4A16_ASYM")), "vllm", Path("recipe.yaml"))


def test_tiles_that_vllm_could_not_load_for_this_model_are_pointed_out(read):
    assert "cannot run" in read(plain(scheme="FP8_BLOCK"), decoder(head=True, width=64)).warnings[0]


def test_the_baseline_of_a_recipe_is_the_unquantised_model(read):
    plan = read(plain(scheme="W4A16_ASYM", kv_cache_scheme=FP8_CACHE))
    baseline = gate._baseline(EvalSpec(model="any", config="recipe.yaml"), plan)
    assert (quantised(baseline), baseline.target.kv_cache) == ({}, "bf16")
    assert len(gate.Gate(plan, baseline).ladder) == 1
