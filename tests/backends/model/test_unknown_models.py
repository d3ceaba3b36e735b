"""Inventories of models that the emulator cannot run."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mpconsole.backends.model.loading import inspect
from mpconsole.core.errors import InputError
from mpconsole.core.measure.preflight import inspect_model
from mpconsole.core.measure.protocol import Inspect, Setup
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target


def inventory_of(folder, emulate=False):
    return inspect(Inspect(Setup(model=str(folder)), emulate)).inventory


def test_bare_safetensors_are_read_from_their_headers(tmp_path):
    shapes = {f"blocks.{n}.mlp.fc1.weight": (64, 32) for n in (10, 2)}
    shapes |= {"blocks.2.experts.w1": (4, 64, 32), "stem.weight": (8, 3, 3, 3)}
    shapes |= {"wave.weight": (8, 4, 5), "blocks.2.router.weight": (4, 32)}
    shapes |= {"pos_embed": (9, 32), "norm.weight": (32,), "depthwise.weight": (8, 1, 3, 3)}
    tensors = {name: torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}
    tensors["packed.weight"] = torch.zeros(8, 8, dtype=torch.int32)
    save_file(tensors, tmp_path / "net.safetensors")
    save_file(tensors, tmp_path / "net.fp16.safetensors")

    inventory = inspect_model(str(tmp_path))
    assert (inventory.task, inventory.emulable, inventory.dtype) == ("unknown", False, "float16")
    assert [(w.module, w.layer, w.fused, w.convolution) for w in inventory.weights] == [
        ("blocks.2.experts.w1", 2, True, False),
        ("blocks.2.mlp.fc1", 2, False, False),
        ("blocks.10.mlp.fc1", 10, False, False),
        ("stem", None, False, True),
        ("wave", None, False, True),
    ]
    assert inventory.parameters == sum(tensor.numel() for tensor in tensors.values())
    assert {other.name: (other.reason, other.bytes) for other in inventory.unlowerable} == {
        "blocks.2.router.weight": ("a router", 256),
        "depthwise.weight": ("not a matrix", 144),
        "norm.weight": ("not a matrix", 64),
        "packed.weight": ("quantised already", 256),
        "pos_embed": ("an embedding", 576),
    }
    (warning,) = Plan.all_high(inventory, load_target("ttnn")).warnings
    assert "from its checkpoint alone" in warning
    with pytest.raises(InputError, match=r"has no config\.json"):
        inventory_of(tmp_path, emulate=True)


@pytest.mark.parametrize("config", ['{"model_type": "nonesuch"}', "{"])
def test_headers_give_what_building_gives(tiny, tmp_path, config):
    built = inventory_of(tiny("llama").model)
    shutil.copy(Path(tiny("llama").model, "model.safetensors"), tmp_path)
    (tmp_path / "config.json").write_text(config)
    read = inventory_of(tmp_path)
    assert set(read.weights) == set(built.weights)
    assert (read.parameters, read.layers, read.dtype) == (built.parameters, 3, "bfloat16")


def test_a_model_of_another_task_is_built_for_its_names(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 4}
    config = transformers.T5Config(num_layers=2, decoder_start_token_id=0, **sizes)
    network = transformers.T5ForConditionalGeneration(config)
    network.save_pretrained(tmp_path)
    inventory = inventory_of(tmp_path)
    assert (inventory.task, inventory.unbuilt, inventory.layers) == ("unknown", "", 4)
    assert inventory.parameters == network.num_parameters()
    assert inventory.tied_head.name == "lm_head.weight"
    assert [len(shared) for shared in inventory.shared_inputs].count(3) == 4  # self-attention
    with pytest.raises(InputError, match="measure with your own test"):
        inventory_of(tmp_path, emulate=True)


def test_a_checkpoint_that_will_not_do_gets_one_line(tmp_path):
    save_file({"norm.weight": torch.zeros(4)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="has no matrices"):
        inventory_of(tmp_path)
    shutil.copy(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    with pytest.raises(InputError, match=r"norm\.weight in b\.safetensors and in another"):
        inventory_of(tmp_path)
    (tmp_path / "b.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"b\.safetensors is missing, damaged or incomplete"):
        inventory_of(tmp_path)
