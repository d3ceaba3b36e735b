import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import safetensors.torch
from msgspec.structs import replace

from mpconsole.backends.model.loading import inspect
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Inspect, Measure, Prepare
from support import tiny_models

ATTENTION = ["q", "k", "v", "o"]


def inventory_of(setup, emulate=False):
    return inspect(Inspect(setup, emulate)).inventory


@pytest.fixture
def own(tiny, tmp_path):
    """A copy of the tiny llama, for a test to damage."""
    shutil.copytree(tiny("llama").model, tmp_path / "model")
    return replace(tiny("llama"), model=str(tmp_path / "model"))


def configure(setup, **changes):
    path = Path(setup.model) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "task", "roles", "tied"),
    [
        ("llama", "causal", [*ATTENTION, "gate", "up", "down"], True),
        ("gpt2", "causal", ["qkv", "o", "up", "down"], True),
        ("mixtral", "causal", [*ATTENTION, "gate_up", "down"], False),
        ("gpt_oss", "causal", [*ATTENTION, "gate_up", "down"], False),
        ("bert", "masked", [*ATTENTION, "up", "down"], True),
        ("esm", "masked", [*ATTENTION, "up", "down"], True),
    ],
)
def test_every_parameter_is_accounted_for(tiny, kind, task, roles, tied):
    inventory = inventory_of(tiny(kind), emulate=True)
    assert inventory.task == task
    for layer in range(inventory.layers):
        assert [weight.role for weight in inventory.weights if weight.layer == layer] == roles
    assert (inventory.tied_head is not None) == tied
    assert ("lm_head.weight" in {weight.name for weight in inventory.weights}) != tied
    stored = safetensors.torch.load_file(Path(tiny(kind).model) / "model.safetensors")
    sizes = [tensor.numel() for name, tensor in stored.items() if "inv_freq" not in name]
    assert inventory.parameters == sum(sizes)


@pytest.mark.parametrize(("kind", "layout"), [("mixtral", "out_in"), ("gpt_oss", "in_out")])
def test_experts_are_lowerable_and_routers_are_not(tiny, kind, layout):
    inventory = inventory_of(tiny(kind))
    experts = [weight for weight in inventory.weights if weight.expert]
    assert [(weight.fused, weight.layout) for weight in experts] == [(True, layout)] * 4
    routers = [other for other in inventory.unlowerable if other.reason == "a router"]
    assert [other.bytes for other in routers if other.name.endswith("weight")] == [4 * 32 * 2] * 2


def test_a_tied_head_is_listed_with_no_bytes_of_its_own(tiny):
    kept = {other.name: other for other in inventory_of(tiny("llama")).unlowerable}
    assert kept["lm_head.weight"].reason == "tied to model.embed_tokens.weight"
    assert (kept["lm_head.weight"].bytes, kept["model.embed_tokens.weight"].bytes) == (0, 16640)


@pytest.mark.parametrize(
    "model_type",
    ["qwen2", "qwen3", "mistral", "phi", "phi3", "gemma2", "opt", "gpt_neox", "falcon", "bloom"],
)
def test_common_architectures_have_roles_and_run(emulator, tiny, tmp_path, model_type):
    sizes = {"opt": {"ffn_dim": 64}, "qwen3": {"head_dim": 8}, "gemma2": {"head_dim": 8}}
    folder = tiny_models.save_model(
        tmp_path, model_type, tiny_models.DECODER | sizes.get(model_type, {})
    )
    setup = replace(tiny("llama"), model=str(folder))
    inventory = inventory_of(setup)
    assert [weight.name for weight in inventory.weights if weight.role == "other"] == []
    assert {weight.layer for weight in inventory.weights} - {None} == {0, 1, 2}
    low = {weight.name: "accurate:w=bfp4" for weight in inventory.weights}
    assert (
        fmean(emulator.handle(Measure(setup, low)).kl)
        > fmean(emulator.handle(Measure(setup, {})).kl)
        == 0
    )


def test_pickled_weights_can_be_listed_but_not_loaded(own):
    Path(own.model, "model.safetensors").rename(Path(own.model, "pytorch_model.bin"))
    assert len(inventory_of(own).weights) == 21
    with pytest.raises(InputError, match="only safetensors"):
        inventory_of(own, emulate=True)


def test_remote_code_does_not_run_unasked(own, tmp_path):
    Path(own.model, "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(own, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(InputError, match="--trust-remote-code"):
        inventory_of(own, emulate=True)
    assert "--trust-remote-code" in inventory_of(own).unbuilt
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "nonesuch"}, "cannot read the config .* `nonesuch`"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "give a causal or masked"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised already"),
        ({"max_position_embeddings": 16}, "at most 16 tokens"),
    ],
)
def test_an_unusable_config_gets_one_line(own, changes, message):
    configure(own, **changes)
    with pytest.raises(InputError, match=message) as refusal:
        inventory_of(own, emulate=True)
    assert "\n" not in str(refusal.value)


def test_a_missing_tokenizer_is_named(own):
    for path in Path(own.model).glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        inventory_of(own, emulate=True)


def test_an_incomplete_checkpoint_is_not_filled_with_random_values(emulator, own):
    configure(own, num_hidden_layers=4)
    with pytest.raises(InputError, match=r"lacks model\.layers\.3"):
        emulator.model(own)


def test_a_truncated_checkpoint_gets_one_line(emulator, own):
    path = Path(own.model, "model.safetensors")
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match="damaged or incomplete"):
        emulator.model(own)


def test_a_model_too_large_is_refused_before_loading(emulator, own):
    configure(own, hidden_size=1 << 18, intermediate_size=1 << 22)
    with pytest.raises(InputError, match=r"needs at least [\d.]+ .B of memory"):
        emulator.handle(Prepare(own))


def test_a_folder_that_changed_since_the_run_began_is_refused(emulator, own):
    pinned = replace(own, revision=inventory_of(own).revision)
    configure(own, rms_norm_eps=0.5)
    with pytest.raises(InputError, match="has changed"):
        emulator.model(pinned)
