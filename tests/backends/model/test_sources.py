"""Checkpoints as they are published: quantised, wrapped, and with more than the model reads."""

import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mpconsole.backends.model.loading import inspect
from mpconsole.backends.model.sources import read_checkpoint
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.measure.protocol import Inspect, Measure, Round, Score, WriteCheckpoint
from mpconsole.core.precision.exports.convert import render
from support.checkpoints import everything, rewrite
from support.inventories import every_third_group
from support.tiny_models import save_architecture

HIGH, LOW = "accurate:w=bfp8", "accurate:w=bfp4"
TILE = 24  # so that the last ones are ragged


def as_mxfp4(key, tensor):
    """Its tensors on disk, and the values that they stand for."""
    if not key.endswith("_proj") or tensor.ndim != 3:
        return {key: tensor}, tensor
    blocks = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    codes = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks, dtype=torch.uint8)
    values = convert_moe_packed_tensors(codes, scales).cpu()
    return {f"{key}_blocks": codes, f"{key}_scales": scales}, values


def as_fp8(key, tensor):
    if "layers" not in key or tensor.ndim != 2 or key.endswith("gate.weight"):
        return {key: tensor}, tensor
    scales = torch.rand([-(-size // TILE) for size in tensor.shape]).add(1) / 500
    spread = torch.kron(scales, torch.ones(TILE, TILE))[: len(tensor), : tensor.shape[1]]
    codes = (tensor / spread).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": scales}, (codes.float() * spread).bfloat16()


@pytest.mark.parametrize(
    ("name", "quantised", "described"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("deepseek_v3", as_fp8, {"quant_method": "fp8", "weight_block_size": [TILE, TILE]}),
    ],
)
def test_a_quantised_source_is_its_bf16_values(
    emulator, tiny, tmp_path, name, quantised, described
):
    plain = save_architecture(tmp_path / "plain", name)
    packed = shutil.copytree(plain, tmp_path / "packed")
    both = {key: quantised(key, tensor) for key, tensor in everything(plain).items()}
    rewrite(plain, {key: values for key, (_, values) in both.items()})
    on_disk = {key: tensor for stored, _ in both.values() for key, tensor in stored.items()}
    rewrite(packed, on_disk, quantization_config=described)
    results = []
    for folder in (plain, packed):
        setup = replace(tiny("llama"), model=str(folder), calibration_windows=8, score_windows=4)
        low = dict.fromkeys(emulator.model(setup).matrices, LOW)
        measured, experts = emulator.handle(Measure(setup, low)), tuple(low)[-6:]
        rounding = emulator.handle(Round(setup, HIGH, LOW, experts))
        emulator.handle(WriteCheckpoint(setup, rounding.folder, experts, f"{folder}-out"))
        results.append(
            {"kl": fmean(measured.kl), **emulator.handle(Score(setup, HIGH, LOW)).scores}
        )
    assert results[1] == pytest.approx(results[0], rel=0.02)
    assert f"is stored as {described['quant_method']}" in measured.notes[0]
    written = everything(f"{packed}-out")
    assert written.keys() == both.keys()
    assert all(torch.equal(written[key], both[key][1]) for key in both if ".layers.0." in key)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(
        f"{packed}-out", output_loading_info=True
    )
    assert not any(loading.values())


def test_codes_are_never_taken_for_values(emulator, tiny, tmp_path):
    folder = save_architecture(tmp_path, "llama")
    setup, tensors = replace(tiny("llama"), model=str(folder)), everything(folder)
    key = "model.layers.0.mlp.up_proj.weight"
    tensors |= as_fp8(key, tensors[key])[0]
    rewrite(folder, tensors)
    with pytest.raises(InputError, match="not FP8 with a scale for all, or each row"):
        emulator.model(setup)
    rewrite(
        folder, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}
    )
    with pytest.raises(InputError, match="not FP8 with a scale for each 8 x 8"):
        emulator.model(setup)
    del tensors[f"{key}_scale_inv"]
    rewrite(folder, tensors)
    with pytest.raises(InputError, match="as F8_E4M3, with no scales that we know"):
        emulator.model(setup)
    rewrite(folder, tensors | {key: tensors[key].view(torch.int8)})
    with pytest.raises(InputError, match=f"holds {key} as I8 codes"):
        emulator.model(setup)


_QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}


def _float8(bits, **more):
    weights = {"type": "float", "num_bits": bits, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("described", "scale", "shape", "beside"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, "scale_inv", (), "activation_scale"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "scale", (1,), "input_scale"),
        ({"quant_method": "fbgemm_fp8"}, "scale", (64, 1), "input_scale_ub"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "scale", (), "k_scale"),
        (_float8(8), "scale", (64,), "weight_zero_point"),
        (_float8(8, block_structure=[16, 8]), "scale", (4, 4), "input_scale"),
        (_float8(8, group_size=16), "scale", (64, 2), "input_scale"),
        (None, "scale", (), "input_scale"),
        ({"quant_method": "fp8"}, "scale", (), "act_scale"),
        (
            {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}},
            "scale",
            (),
            "v_scale",
        ),
        (_QUARK, "scale", (), "output_scale"),
        (_float8(8, block_structure="16x8"), "scale", (4, 4), "k_zero_point"),
    ],
)
def test_fp8_is_read_whatever_shares_a_scale(tiny, tmp_path, described, scale, shape, beside):
    folder = shutil.copytree(tiny("llama").model, tmp_path / "model")
    plain, module = everything(folder), "model.layers.0.mlp.up_proj"
    codes, scales = torch.randn(64, 32).to(torch.float8_e4m3fn), torch.rand(shape) + 0.5
    stored = {"weight": codes, f"weight_{scale}": scales, beside: torch.zeros(1)}
    added = {f"{module}.{name}": tensor for name, tensor in stored.items()}
    rewrite(folder, plain | added, quantization_config=described)
    setup = replace(tiny("llama"), model=str(folder))
    assert "is stored as fp8" in inspect(Inspect(setup, emulate=True)).notes[0]
    tensors, grid = read_checkpoint(folder), scales.reshape(*shape[:1], *[1] * (not shape), -1)
    spread = torch.kron(grid, torch.ones(64 // len(grid), 32 // grid.shape[1]))
    assert tensors.keys() == plain.keys()
    assert torch.equal(tensors[f"{module}.weight"].read(), (codes.float() * spread).bfloat16())


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 1, 4), (3, 6, 1)])
def test_a_stack_of_fp8_experts_is_read_whole_and_singly(tmp_path, shape):
    codes, scales = torch.randn(3, 6, 4).to(torch.float8_e4m3fn), torch.rand(shape) + 0.5
    (tmp_path / "config.json").write_text("{}")
    rewrite(tmp_path, {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales})
    (stack,) = read_checkpoint(tmp_path).values()
    values = (codes.float() * (scales[:, None, None] if shape == (3,) else scales)).bfloat16()
    assert torch.equal(stack.read(), values)
    assert torch.equal(stack.expert(2).read(), values[2:])


_ONLINE = {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}


@pytest.mark.parametrize("described", [_float8(6), _float8(8) | _ONLINE])
def test_other_codes_of_compressed_tensors_are_refused(tiny, tmp_path, described):
    folder = shutil.copytree(tiny("llama").model, tmp_path / "model")
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    rewrite(folder, everything(folder) | scale, quantization_config=described)
    with pytest.raises(InputError, match="quantised already, by compressed-tensors"):
        inspect(Inspect(replace(tiny("llama"), model=str(folder)), emulate=True))


def test_a_checkpoint_keeps_what_the_model_does_not_read(emulator, tiny, tmp_path):
    source, out = save_architecture(tmp_path / "source", "qwen35_vl"), tmp_path / "out"
    rewrite(source, everything(source) | {"mtp.layers.0.fc.weight": torch.randn(3, 5).half()})
    kept = ["video_preprocessor_config.json", "LICENSE", "code.py", "templates/tools.jinja"]
    kept += ["speakers.pt", "codec/config.json", "codec/model.safetensors"]
    for name in (*kept, "pytorch_model.bin", "original/params.json", "original/weights.pth"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    save_file({"draft.weight": torch.ones(2, 2)}, source / "draft.safetensors")
    save_file({"mtp.layers.0.fc.weight": torch.ones(3, 5)}, source / "stale.safetensors")
    setup = replace(tiny("llama"), model=str(source), calibration_windows=8, score_windows=4)
    name = "model.layers.1.mlp.up_proj.weight"
    rounding = emulator.handle(Round(setup, HIGH, LOW, (name,)))
    emulator.handle(WriteCheckpoint(setup, rounding.folder, (name,), str(out)))
    before, after = everything(source), everything(out)
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed == ["model.language_model.layers.1.mlp.up_proj.weight"]
    assert all((out / name).is_file() for name in (*kept, "draft.safetensors"))
    copies = ("pytorch_model.bin", "original", "stale.safetensors")
    assert not any((out / name).exists() for name in copies)


def inventory_of(emulator, tiny, folder):
    return emulator.handle(Inspect(replace(tiny("llama"), model=str(folder)), True)).inventory


@pytest.mark.parametrize("name", ["qwen35_vl", "mistral3_vl", "qwen25_vl", "gemma3_vl"])
def test_a_recipe_names_the_modules_of_the_whole_model(emulator, tiny, tmp_path, name):
    plan = every_third_group(
        inventory_of(emulator, tiny, save_architecture(tmp_path, name)), "vllm"
    )
    (file,) = render(plan, "vllm", Path("recipe.yaml"))
    modifier = parse_yaml(file.text, "")["quant_stage"]["quant_modifiers"]["QuantizationModifier"]
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    modules = [path for path, each in whole.named_modules() if isinstance(each, torch.nn.Linear)]
    for target in (
        each for group in modifier["config_groups"].values() for each in group["targets"]
    ):
        pattern = target[3:] if target.startswith("re:") else re.escape(target) + "$"
        (found,) = filter(re.compile(pattern).match, modules)
        assert "language_model" in found


def test_a_matrix_that_no_text_reaches_is_kept(emulator, tiny, tmp_path):
    inventory = inventory_of(emulator, tiny, save_architecture(tmp_path, "gemma4_vl"))
    (idle,) = (other.name for other in inventory.unlowerable if other.is_idle)
    assert idle == "model.embed_vision.embedding_projection.weight"
    setup = replace(tiny("llama"), model=str(tmp_path))
    assert fmean(emulator.handle(Measure(setup, {idle: LOW})).kl) == 0  # as a stored run may ask


def test_llama_4s_experts_can_be_lowered(emulator, tiny, tmp_path):
    inventory = inventory_of(emulator, tiny, save_architecture(tmp_path, "llama4"))
    stacks = {(w.role, w.layout) for w in inventory.weights if w.fused}
    assert stacks == {("gate_up", "in_out"), ("down", "in_out")}
    assert every_third_group(inventory, "tt-xla").lowered_text.endswith("% lowered")
    assert (
        "% of the matrices that are within reach"
        in every_third_group(inventory, "tt-transformers").lowered_text
    )
