"""A recipe on the emulator, against the model that compressed-tensors makes of it."""

import json
from statistics import fmean

import pytest
import torch
import transformers
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Measure
from mpconsole.core.precision.exports.convert import plan_from_file
from support.commands import document, mpconsole
from support.tiny_models import save_architecture, save_llama

library = pytest.importorskip("compressed_tensors.quantization")
from compressed_tensors.quantization.utils import calculate_qparams  # noqa: E402

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
INT8_ROWS = {"num_bits": 8, "strategy": "channel"}
STATIC = {"num_bits": 8, "observer": "static_minmax"}


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    source = save_llama(tmp_path_factory.mktemp("wide"), **WIDE, initializer_range=0.06)
    return replace(tiny("llama"), model=str(source))


def write_recipe(folder, modifier="QuantizationModifier", **fields):
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({"quant_stage": {"quant_modifiers": {modifier: fields}}}))
    return path


def fake_quantised(source, config, calibration):
    """With scales from the extremes of each weight, and of its inputs in the unrounded model."""
    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    seen = {}
    linears = [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda m, x: seen.update({m: x[0]})) for m in linears]
    network(calibration)
    for hook in hooks:
        hook.remove()
    library.apply_quantization_config(network, library.QuantizationConfig(**config))
    for module in (each for each in linears if hasattr(each, "quantization_scheme")):
        weights, inputs = (
            module.quantization_scheme.weights,
            module.quantization_scheme.input_activations,
        )
        groups = module.weight.bfloat16().unflatten(
            1, (-1, weights.group_size or module.in_features)
        )
        observed = {"weight": (groups, weights)}
        if inputs and not inputs.dynamic:
            observed["input"] = seen[module].view(1, -1), inputs
        for name, (values, arguments) in observed.items():
            scale, zero = calculate_qparams(values.amin(-1), values.amax(-1), arguments)
            getattr(module, f"{name}_scale").copy_(scale)
            getattr(module, f"{name}_zero_point").copy_(zero)
    return network


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        ({"num_bits": 4, "group_size": 128, "symmetric": False}, None),
        (INT8_ROWS, {"strategy": "token", "dynamic": True}),
        (INT8_ROWS, STATIC),
        (INT8_ROWS, STATIC | {"symmetric": False}),
    ],
)
@torch.no_grad()
def test_the_divergence_is_that_of_compressed_tensors_model(
    emulator, wide, tmp_path, weights, inputs
):
    group = {"targets": ["Linear", "lm_head"], "weights": weights, "input_activations": inputs}
    config = {"config_groups": {"all": group}, "ignore": ["model.layers.0.mlp.down_proj"]}
    plan = plan_from_file(write_recipe(tmp_path, **config), emulator.model(wide).inventory)
    setup = wide.for_target(plan.target)
    ours = fmean(emulator.handle(Measure(setup, plan.labels)).kl)

    splits = emulator.splits(setup)
    windows = splits.measured[: setup.windows]
    original = transformers.AutoModelForCausalLM.from_pretrained(wide.model, dtype=torch.float32)
    lowered = fake_quantised(wide.model, config, splits.calibration.tokens)
    p, q = (m(windows.tokens).logits[windows.scored].log_softmax(-1) for m in (original, lowered))
    assert ours == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.03)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"targets": ["Linear", "Embedding"]}, r"reaches model.embed_tokens.*\(an embedding\)"),
        ({"targets": "Linear"}, r"shared_expert_gate.*\(a router\)"),
    ],
)
def test_a_real_models_other_modules_are_known(emulator, tiny, tmp_path, fields, message):
    source = save_architecture(tmp_path / "model", "qwen3_next")
    inventory = emulator.model(replace(tiny("llama"), model=str(source))).inventory
    ignore = ["lm_head"] if "router" in message else ["lm_head", "re:.*gate$"]
    with pytest.raises(InputError, match=message):
        plan_from_file(write_recipe(tmp_path, scheme="W8A8", ignore=ignore, **fields), inventory)


def test_an_eval_says_what_it_measured_against_the_unquantised_model(wide, tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    schemes = {"FP8": "re:.*self_attn", "MXFP4A16": "re:.*mlp"}
    fields = {"scheme": schemes, "kv_cache_scheme": cache}
    recipe = write_recipe(tmp_path, "GPTQModifier", **fields)
    run = document("eval", "--model", wide.model, "--config", recipe, "--windows", 4, cwd=tmp_path)
    assert (run["not_emulated"], run["lowered_share"]) == (["GPTQModifier"], 1)
    assert run["kl"] > 1e-3 and run["model_bytes"] < 0.7 * run["baseline_bytes"]
    assert any("quantises the activations of MXFP4" in warning for warning in run["warnings"])
    assert "plain rounding, without GPTQModifier" in mpconsole("show", run["run"]).stdout
