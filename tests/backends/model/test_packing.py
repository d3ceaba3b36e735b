"""Packed checkpoints, loaded by transformers with compressed-tensors."""

import json
from statistics import fmean

import msgspec
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from mpconsole.backends.model import deferred
from mpconsole.backends.model.given.folder import read_folder
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Measure, Pack, Round, scheme_name
from mpconsole.core.precision.exports import vllm
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.plain_models import values_of
from support.quantised_checkpoints import as_awq, save_quantised
from support.tiny_models import save_architecture, save_llama

pytest.importorskip("compressed_tensors")

VLLM = load_target("vllm")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
WIDE |= {"initializer_range": 0.06}
FORMATS = {
    "w=nvfp4:a=nvfp4": "nvfp4-pack-quantized",
    "w=nvfp4": "nvfp4-pack-quantized",
    "w=mxfp4": "mxfp4-pack-quantized",
    "w=mxfp4:a=mxfp4": "mxfp4-pack-quantized",
    "w=mxfp8:a=mxfp8": "mxfp8-quantized",
    "w=int4": "pack-quantized",
    "w=int4_g32": "pack-quantized",
    "w=fp8_row:a=fp8_row": "float-quantized",
    "w=fp8_tensor": "naive-quantized",
    "w=fp8_block:a=fp8_block": "float-quantized",
}


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    source = save_llama(tmp_path_factory.mktemp("wide"), **WIDE)
    return replace(tiny("llama"), model=str(source)).for_target(VLLM)


def pack(emulator, setup, folder, dtypes, *, rounds=False, only="", high="accurate"):
    """The request that measures what was written."""
    low, plan = f"accurate:{dtypes}", Plan.all_high(emulator.model(setup).inventory, VLLM)
    names = tuple(weight.name for weight in plan.weights)
    plan = plan.setting({n: Precision.parse(low if only in n else high) for n in names})
    rounded = emulator.handle(Round(setup, high, low, names)).folder if rounds else None
    by_dtypes, ignore = vllm.schemes(plan)
    schemes = {scheme_name(*key): msgspec.to_builtins(each) for key, each in by_dtypes.items()}
    measure = Measure(setup, plan.labels, rounded=rounded)
    emulator.handle(Pack(measure, str(folder), schemes, tuple(ignore)))
    return measure


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def loaded_kl(emulator, setup, folder):
    auto, windows = (
        transformers.AutoModelForCausalLM,
        emulator.splits(setup).measured[: setup.windows],
    )
    packed, report = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        expected, got = (
            network(windows.tokens).logits[windows.scored].float().log_softmax(-1)
            for network in (auto.from_pretrained(setup.model, dtype=torch.float32), packed)
        )
    return (expected.exp() * (expected - got)).sum(-1).mean().item(), packed


@pytest.mark.parametrize("dtypes", FORMATS)
def test_what_was_measured_is_what_transformers_loads(emulator, wide, tmp_path, dtypes):
    kls = []
    for rounds in (False, True):
        measure = pack(emulator, wide, tmp_path, dtypes, rounds=rounds)
        kls.append(fmean(emulator.handle(measure).kl))
        kl, network = loaded_kl(emulator, wide, tmp_path)
        assert kl == pytest.approx(kls[-1], rel=0.15, abs=5e-5)  # bf16 has its own error
        for name, matrix in emulator.model(wide).matrices.items():
            matrix.setting = matrix.setting._replace(precision=None)
            loaded = network.get_parameter(name).float()
            torch.testing.assert_close(loaded, values_of(matrix), rtol=2**-6, atol=0)
    assert kls[1] < kls[0] * (1 if ":a=" in dtypes else 0.8)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert described["format"] == described["config_groups"]["group_0"]["format"] == FORMATS[dtypes]


def test_a_mix_keeps_all_else_and_gives_merged_modules_one_scale(emulator, wide, tmp_path):
    high = "accurate:w=fp8_row:a=fp8_row"
    measure = pack(emulator, wide, tmp_path, "w=nvfp4:a=nvfp4", rounds=True, only=".0.", high=high)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (described["format"], described["quantization_status"]) == (
        "mixed-precision",
        "compressed",
    )
    assert "lm_head" in described["ignore"]
    ours, source = tensors_in(tmp_path), tensors_in(emulator.model(wide).folder)
    assert all(torch.equal(ours[key], source[key]) for key in source if "proj" not in key)
    assert ours["model.layers.1.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    for parts in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        modules = [f"model.layers.0.{part}_proj" for part in parts]
        largest = max(source[f"{module}.weight"].abs().max().item() for module in modules)
        (scale,) = {ours[f"{module}.weight_global_scale"].item() for module in modules}
        assert scale == pytest.approx(448 * 6 / largest)
        assert len({ours[f"{module}.input_global_scale"].item() for module in modules}) == 1
    kl, _ = loaded_kl(emulator, wide, tmp_path)
    assert kl == pytest.approx(fmean(emulator.handle(measure).kl), rel=0.15)


def test_a_scale_of_inputs_reaches_twice_the_largest_in_calibration(emulator, wide, tmp_path):
    pack(emulator, wide, tmp_path, "w=nvfp4:a=nvfp4")
    network, seen = (
        transformers.AutoModelForCausalLM.from_pretrained(wide.model, dtype="float32"),
        [],
    )
    module = "model.layers.1.mlp.down_proj"
    network.get_submodule(module).register_forward_pre_hook(lambda _, x: seen.extend(x))
    network(emulator.splits(wide).calibration.tokens)
    scale = tensors_in(tmp_path)[f"{module}.input_global_scale"].item()
    assert scale == pytest.approx(448 * 6 / (2 * seen[0].abs().max().item()), rel=1e-4)


def test_experts_keep_the_sources_modules(emulator, tiny, tmp_path):
    setup = tiny("mixtral").for_target(VLLM)
    measure = pack(emulator, setup, tmp_path, "w=int4_g32", rounds=True)
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_packed" in tensors_in(tmp_path)
    kl, _ = loaded_kl(emulator, setup, tmp_path)
    assert kl == pytest.approx(
        fmean(emulator.handle(measure).kl), rel=0.25
    )  # bf16 sways its routers


def test_a_stack_of_experts_becomes_a_module_for_each(emulator, tiny, tmp_path):
    source = save_architecture(tmp_path / "source", "llama4_vl")
    setup = replace(tiny("llama"), model=str(source)).for_target(VLLM)
    pack(emulator, setup, tmp_path / "packed", "w=fp8_row:a=fp8_row", only="experts.")
    stacks, ours = tensors_in(source), tensors_in(tmp_path / "packed")
    key = next(key for key in stacks if key.endswith("experts.gate_up_proj"))
    up, module = stacks[key][1].chunk(2, -1)[1].T.float(), key.replace("gate_up_proj", "1.up_proj")
    values = ours[f"{module}.weight"].float() * ours[f"{module}.weight_scale"]
    assert key not in ours
    assert (values - up).norm() < 0.04 * up.norm()


def test_granites_stacks_become_modules_under_the_names_that_vllm_reads(emulator, tiny, tmp_path):
    source = save_architecture(tmp_path / "source", "granitemoe")
    setup = replace(tiny("llama"), model=str(source)).for_target(VLLM)
    pack(emulator, setup, tmp_path / "packed", "w=fp8_row:a=fp8_row", only="experts.")
    moe, ours = "model.layers.1.block_sparse_moe", tensors_in(tmp_path / "packed")
    gate = tensors_in(source)[f"{moe}.input_linear.weight"][2].chunk(2)[0].float()
    module = f"{moe}.experts.2.gate_proj"
    values = ours[f"{module}.weight"].float() * ours[f"{module}.weight_scale"]
    assert (values - gate).norm() < 0.04 * gate.norm()


def test_experts_with_no_packed_form_are_refused_before_any_file(emulator, tiny, tmp_path):
    with pytest.raises(InputError, match="vLLM loads no packed experts"):
        pack(emulator, tiny("gpt_oss").for_target(VLLM), tmp_path / "packed", "w=mxfp4")
    assert not (tmp_path / "packed").exists()


def test_a_module_that_transformers_renames_is_listed_by_both_names(emulator, tiny, tmp_path):
    source = save_architecture(tmp_path / "source", "mistral3_vl")
    setup = replace(tiny("llama"), model=str(source)).for_target(VLLM)
    pack(emulator, setup, tmp_path / "packed", "w=nvfp4", only="0.mlp.down_proj")
    described = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    assert described["config_groups"]["group_0"]["targets"] == [
        "model.language_model.layers.0.mlp.down_proj",
        "language_model.model.layers.0.mlp.down_proj",
    ]


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("llama4_vl", "w=fp8_row:a=fp8_row"),
        ("granitemoe", "w=nvfp4:a=nvfp4"),
        ("mistral3_vl", "w=nvfp4:a=nvfp4"),
    ],
)
def test_what_was_packed_is_read_back_as_it_was_measured(emulator, tiny, tmp_path, name, dtypes):
    source = save_architecture(tmp_path / "source", name)
    setup = replace(tiny("llama"), model=str(source), calibration_windows=4).for_target(VLLM)
    only, high = (".0.", "w=fp8_row:a=fp8_row") if name == "mistral3_vl" else ("experts.", "w=bf16")
    measure = pack(emulator, setup, tmp_path / "packed", dtypes, only=only, high=f"accurate:{high}")
    model = emulator.model(setup)
    contents = read_folder(model, setup, tmp_path / "packed")
    assert dtypes.replace("w=", "").replace(":a=", "/") in map(str, contents.formats.values())
    for key, matrix in model.matrices.items():
        precision, last = Precision.parse(measure.precisions[key]), matrix.weight.experts - 1
        assert contents.formats[key].activations == precision.activations.replace("bfloat16", "")
        recipe = contents.parameters[key].recipe
        read = deferred.read(deferred.expert_of(recipe, last) if matrix.weight.fused else recipe)
        ((_, values),) = matrix.slices(last, matrix.setting_for(precision, setup).cast, rows=999)
        torch.testing.assert_close(matrix.as_matrix(read.squeeze(0)).float(), values)


def test_a_quantised_source_is_packed_from_its_values(emulator, tiny, tmp_path):
    values = save_quantised(
        tiny("llama").model,
        source := tmp_path / "source",
        lambda _, weight: as_awq(weight),
        quantization_config={"quant_method": "awq", "group_size": 16},
    )
    setup = replace(tiny("llama"), model=str(source)).for_target(VLLM)
    pack(emulator, setup, tmp_path / "packed", "w=fp8_row", only="mlp.")
    contents = read_folder(emulator.model(setup), setup, tmp_path / "packed")
    for key, expected in values.items():
        assert contents.formats[key].weights == ("fp8_row" if "mlp." in key else "bf16")
        assert (contents.parameters[key].read() - expected).norm() < 0.04 * expected.norm()
