import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from mpconsole.backends.model.inventory import take_inventory
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.tiny_models import DECODER

QKV = "q_proj k_proj v_proj"
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 0}


def empty(model_type, settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))


def inventory_of(network, model="made/Tiny"):
    return take_inventory(network, model, "0", "causal")


def leaves(weights):
    return " ".join(weight.module.rpartition(".")[2] for weight in weights)


def joint(inventory, target):
    return {leaves(g.weights) for g in load_target(target).groups(inventory) if g.weights[1:]}


@pytest.mark.parametrize(
    ("model_type", "settings", "on_tt_xla", "on_vllm"),
    [
        ("llama", {}, {QKV}, {QKV, "gate_proj up_proj"}),
        ("phi", {}, {f"{QKV} fc1"}, {QKV}),
        ("cohere", {}, {f"{QKV} gate_proj up_proj"}, {QKV, "gate_proj up_proj"}),
        (
            "qwen3_5_text",
            HYBRID,
            {QKV, "in_proj_qkv in_proj_z in_proj_b in_proj_a"},
            {QKV, "gate_proj up_proj", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a"},
        ),
        (
            "deepseek_v3",
            LATENT,
            {"gate_up_proj down_proj"},
            {"gate_up_proj down_proj", "gate_proj up_proj", "q_a_proj kv_a_proj_with_mqa"},
        ),
    ],
)
def test_groups_are_what_each_toolchain_fuses(model_type, settings, on_tt_xla, on_vllm):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    inventory = inventory_of(empty(model_type, DECODER | settings))
    assert (joint(inventory, "tt-xla"), joint(inventory, "vllm")) == (on_tt_xla, on_vllm)


def test_matmuls_fused_with_a_router_cannot_be_lowered():
    inventory = inventory_of(empty("qwen2_moe", DECODER | {"num_hidden_layers": 1}))
    plan = Plan.all_high(inventory, load_target("tt-xla"))
    shared = "model.layers.0.mlp.shared_expert"
    assert [w.module for w in plan.unreachable] == [f"{shared}.gate_proj", f"{shared}.up_proj"]
    assert not Plan.all_high(inventory, load_target("ttnn")).unreachable


def test_a_model_too_large_for_memory_is_traced_and_left_empty():
    network = empty("mixtral", {"hidden_size": 32768, "intermediate_size": 1 << 20})
    inventory = inventory_of(network)
    assert inventory.parameters > 1e13
    assert [len(shared) for shared in inventory.shared_inputs] == [3] * 32
    assert all(parameter.is_meta for parameter in network.parameters())


def test_a_network_that_cannot_run_is_grouped_by_name_with_a_warning():
    network = empty("phi", DECODER)
    network.model.forward = lambda **_: 1 / 0
    inventory = inventory_of(network)
    assert joint(inventory, "tt-xla") == {QKV}
    (warning,) = Plan.all_high(inventory, load_target("tt-xla")).warnings
    assert "could not trace Tiny (ZeroDivisionError: division by zero)" in warning
    assert not Plan.all_high(inventory, load_target("vllm")).warnings


@pytest.mark.parametrize(("config", "half"), [('{"text_config": {}}', True), ("{}", False)])
def test_the_text_half_of_a_multimodal_checkpoint_is_known(tmp_path, config, half):
    (tmp_path / "config.json").write_text(config)
    assert inventory_of(empty("llama", DECODER), str(tmp_path)).text_half is half
