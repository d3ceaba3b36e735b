"""Folders of safetensors that `eval` is given: their values, their casts, and what is refused."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from mpconsole.backends.formats import quantize
from mpconsole.backends.model import deferred
from mpconsole.backends.model.given.folder import checkpoint_folder, read_folder
from mpconsole.backends.model.loading import load_model
from mpconsole.backends.model.quantised import tensors as decoders
from mpconsole.backends.model.sources import read_checkpoint
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Measure, Round, WriteCheckpoint
from support.checkpoints import configure, everything, rewrite
from support.quantised_checkpoints import (
    as_awq,
    as_compressed,
    as_fp8,
    as_gptq,
    as_integers,
    config_of,
    packed_rows,
    save_quantised,
    scheme_of,
)
from support.tiny_models import save_architecture

library = pytest.importorskip("compressed_tensors.quantization")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
Q, K, V, OUT = (f"model.layers.1.self_attn.{each}_proj.weight" for each in "qkvo")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 16, "sym": False}
FP8 = {"type": "float", "num_bits": 8}
BY_16 = {"strategy": "group", "group_size": 16}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}
BY_TOKEN = {"strategy": "token", "dynamic": True}


class Original:
    def __init__(self, setup):
        self.setup, self.model = setup, load_model(setup, torch.device("cpu"))

    def read(self, folder):
        return read_folder(self.model, self.setup, folder)

    def quantised(self, folder, store, described, **config):
        """What is read, and the values that were stored. In float32, nothing rounds them again."""
        config = {"quantization_config": described, "dtype": "float32"} | config
        values = save_quantised(self.setup.model, folder, store, **config)
        return self.read(folder), values


@pytest.fixture(scope="module")
def original(tiny):
    return functools.cache(lambda kind, **config: Original(tiny(kind, **config)))


@pytest.fixture
def llama(original):
    return original("llama", **SIZES)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def copy(llama, folder):
    return shutil.copytree(llama.setup.model, folder)


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    """So that even these matrices take several, which end within words and tiles."""
    monkeypatch.setattr(decoders, "_BAND_ELEMENTS", 64 * 13)


def assert_values(contents, values, within=1e-6):
    assert values
    for key, expected in values.items():
        parameter = contents.parameters[key]
        torch.testing.assert_close(parameter.read(), expected, rtol=within, atol=0)
        torch.testing.assert_close(
            parameter.recipe.read_rows(slice(5, 27)), expected[5:27], rtol=within, atol=0
        )


def compressing(scheme, **beside):
    def store(_module, weight):
        stored, values = as_compressed(weight, scheme)
        return stored | beside, values

    return store


@pytest.mark.parametrize(
    ("weights", "name"),
    [
        ({"num_bits": 4, **BY_16}, "int4_g16"),
        ({"num_bits": 4, "symmetric": False, **BY_16}, "int4_asym_g16"),
        ({"num_bits": 3, "symmetric": False, **BY_16}, "int3_asym_g16"),
        ({"num_bits": 8, "symmetric": False, "strategy": "channel"}, "int8_asym_row"),
        ({**FP8, "strategy": "tensor"}, "fp8_tensor"),
        ({**FP8, "strategy": "block", "block_structure": [16, 32]}, "fp8_16x32"),
        ({"num_bits": 8, **MX}, "mxfp8"),
        ({"num_bits": 4, **MX}, "mxfp4"),
        (NVFP4, "nvfp4"),
    ],
)
def test_compressed_tensors_decode_to_that_librarys_values(llama, folder, weights, name):
    scheme = scheme_of(weights)
    contents, values = llama.quantised(folder, compressing(scheme), config_of(scheme))
    assert_values(contents, values, 2**-7 if name == "nvfp4" else 1e-6)  # it rounds those to bf16
    stored = [tensor for key, tensor in everything(folder).items() if key.startswith(Q)]
    bits = 8 * sum(each.nbytes for each in stored if each.dtype != torch.int64) / 64**2
    assert (contents.formats[Q].weights, contents.formats[Q].bits) == (name, bits)
    assert str(contents.formats["lm_head.weight"]) == "bf16"
    assert (contents.method, contents.notes) == ("compressed-tensors", ())
    assert not (contents.input_casts or contents.kv_cast)


def test_reordered_inputs_take_the_scales_of_their_own_groups(llama, folder):
    def store(_module, weight):
        groups = torch.randperm(weight.shape[1]) // 16
        codes, scales, zeros, values = as_integers(weight, 4, 16, groups)
        stored = {
            "weight_packed": packed_rows(codes, 4),
            "weight_scale": scales,
            "weight_zero_point": packed_rows(zeros.T, 4).T,
            "weight_g_idx": groups.int(),
            "weight_shape": torch.tensor(weight.shape),
        }
        return stored, values

    described = config_of(scheme_of({"num_bits": 4, "symmetric": False, **BY_16}))
    described["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    assert_values(*llama.quantised(folder, store, described))


@pytest.mark.parametrize(
    ("described", "store", "name"),
    [
        (GPTQ, as_gptq, "int4_asym_g16"),
        (GPTQ | {"desc_act": True}, lambda w: as_gptq(w, reordered=True), "int4_asym_g16"),
        (GPTQ | {"bits": 2}, lambda w: as_gptq(w, 2), "int2_asym_g16"),
        (GPTQ | {"bits": 3, "group_size": 40}, lambda w: as_gptq(w, 3, 40), "int3_asym_g40"),
        (GPTQ | {"bits": 8, "group_size": -1}, lambda w: as_gptq(w, 8, 96), "int8_asym_row"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, lambda w: as_gptq(w, 4, 16, 0), "int4_asym_g16"),
        ({"quant_method": "awq", "group_size": 16, "version": "GEMM"}, as_awq, "int4_asym_g16"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, as_gptq, "int4_asym_g16"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, as_awq, "int4_asym_g16"),
        (
            AUTO_ROUND | {"packing_format": "auto_round"},
            lambda w: as_gptq(w, 4, 16, 0),
            "int4_asym_g16",
        ),
    ],
)
def test_gptq_awq_and_auto_round_decode(llama, folder, described, store, name):
    contents, values = llama.quantised(folder, lambda _, weight: store(weight), described)
    assert_values(contents, values)
    assert contents.formats[Q].weights == name


def test_a_module_may_have_settings_of_its_own(llama, folder):
    def store(module, weight):
        if module.endswith("down_proj"):
            return {"weight": weight}, weight.float()
        return as_gptq(weight, 8, 32) if module.endswith("o_proj") else as_gptq(weight)

    extra = {".*o_proj": {"bits": 8, "group_size": 32}, ".*down_proj": {"bits": 16}}
    contents, values = llama.quantised(folder, store, AUTO_ROUND | {"extra_config": extra})
    assert all(torch.equal(contents.parameters[key].read(), values[key]) for key in values)
    names = {"int4_asym_g16", "int8_asym_g32", "bf16"}
    assert {each.weights for each in contents.formats.values()} == names


def test_an_old_gptq_has_its_config_beside_it_and_biases_of_zeros(llama, folder):
    def store(_module, weight):
        stored, values = as_gptq(weight)
        return stored | {"bias": torch.zeros(len(weight)).half()}, values

    values = save_quantised(llama.setup.model, folder, store, dtype="float16")
    with pytest.raises(InputError, match="qweight, and no config says how it is packed"):
        llama.read(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 16}')
    contents = llama.read(folder)
    assert contents.method == "GPTQ"
    assert torch.equal(contents.parameters[Q].read(), values[Q].half().float())
    rewrite(folder, everything(folder) | {Q.replace("weight", "bias"): torch.ones(64)})
    with pytest.raises(InputError, match=r"q_proj\.bias, which the model .* has no place for"):
        llama.read(folder)


def test_gpt2s_matrices_are_turned_back(original, folder):
    def store(_module, weight):
        stored, values = as_gptq(weight.T)
        return stored, values.T

    assert_values(*original("gpt2").quantised(folder, store, GPTQ))


@pytest.mark.parametrize("names", [("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")])
def test_experts_are_stacked_and_read_singly(original, folder, names):
    scheme = scheme_of({**FP8, "strategy": "channel"}, {**FP8, "strategy": "tensor"})

    def store(module, weight):
        stored, values = as_compressed(weight, scheme)
        scale = 0.02 if ".experts.2." in module else 0.001
        return stored | {"input_scale": torch.tensor([scale])}, values

    def renamed(key):  # as llm-compressor does
        return re.sub(r"\bw[123]\b", lambda old: names[("w1", "w3", "w2").index(old[0])], key)

    mixtral = original("mixtral")
    values = save_quantised(mixtral.setup.model, folder, store)
    tensors = {renamed(key): tensor for key, tensor in everything(folder).items()}
    rewrite(folder, tensors, quantization_config=config_of(scheme))
    contents = mixtral.read(folder)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    one = deferred.expert_of(contents.parameters[name].recipe, 3)
    keys = [f"model.layers.1.block_sparse_moe.experts.3.{each}.weight" for each in ("w1", "w3")]
    assert [source.key for source in deferred.sources(one)] == list(map(renamed, keys))
    assert torch.equal(deferred.read(one)[0], torch.cat([values[key] for key in keys]))
    assert str(contents.formats[name]) == "fp8_row/fp8_static"
    assert contents.input_casts[name](torch.full((1, 32), 100.0), 0).max() == pytest.approx(8.96)


@pytest.mark.parametrize(
    ("weights", "inputs", "beside", "name"),
    [
        ({**FP8, "strategy": "channel"}, FP8 | BY_TOKEN, {}, "fp8_row"),
        ({**FP8, "strategy": "channel"}, FP8 | {"dynamic": True}, {}, "fp8_tensor"),
        ({**FP8, "strategy": "channel"}, FP8 | BY_16 | {"dynamic": True}, {}, "fp8_g16"),
        ({**FP8, "strategy": "channel"}, FP8, {"input_scale": 0.004}, "fp8_static"),
        ({"strategy": "channel"}, BY_TOKEN, {}, "int8_row"),
        ({"strategy": "channel"}, BY_TOKEN | {"symmetric": False}, {}, "int8_asym_row"),
        ({"strategy": "channel"}, {"num_bits": 8}, {"input_scale": 0.02}, "int8_static"),
        (
            {"strategy": "channel"},
            {"symmetric": False},
            {"input_scale": 0.02, "input_zero_point": -30},
            "int8_asym_static",
        ),
        ({"num_bits": 4, **MX}, {"num_bits": 4, "dynamic": True, **MX}, {}, "mxfp4"),
        ({"num_bits": 8, **MX}, {"num_bits": 8, "dynamic": True, **MX}, {}, "mxfp8"),
        (NVFP4, NVFP4 | {"dynamic": "local"}, {"input_global_scale": 1000.0}, "nvfp4"),
    ],
)
def test_inputs_are_cast_as_compressed_tensors_casts_them(
    llama, folder, weights, inputs, beside, name
):
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scheme, module = scheme_of(weights, inputs), torch.nn.Module()
    scales = {key: torch.tensor([value]) for key, value in beside.items()}
    contents, values = llama.quantised(folder, compressing(scheme, **scales), config_of(scheme))
    assert_values(contents, values, 2**-7 if name == "nvfp4" else 1e-6)
    assert contents.input_casts.keys() == values.keys()
    assert contents.formats[OUT].activations == name
    vars(module).update(scales, quantization_status=library.QuantizationStatus.FROZEN)
    given = torch.randn(48, 64, generator=torch.Generator().manual_seed(0))
    theirs = forward_quantize(module, given[None], "input", scheme.input_activations)[0]
    ours = contents.input_casts[OUT](given, 0)
    assert (ours - theirs).norm() < 0.2 * (given - theirs).norm()  # a tie may fall either way


def test_each_module_gets_the_inputs_of_its_own_group(llama, folder):
    by_row = {**FP8, "strategy": "channel"}
    schemes = [
        scheme_of(by_row, FP8 | BY_TOKEN),
        scheme_of(by_row, None, ["re:.*o_proj"]),
        scheme_of(by_row, FP8 | BY_16 | {"dynamic": True}, [OUT.removesuffix(".weight")]),
    ]
    contents, _ = llama.quantised(folder, compressing(schemes[0]), config_of(*schemes))
    found = [contents.formats[key].activations for key in (Q, OUT.replace(".1.", ".0."), OUT)]
    assert found == ["fp8_row", "", "fp8_g16"]


def test_merged_fp8_modules_take_the_largest_scales_and_the_cache_its_own(llama, folder):
    def store(module, weight):
        stored, values = as_fp8(weight * (3 if module.endswith("k_proj") else 1))
        stored["input_scale"] = torch.tensor(0.01 if module.endswith("v_proj") else 0.001)
        if module == K.removesuffix(".weight"):
            stored["k_scale"] = torch.tensor(0.002)
        if module == V.removesuffix(".weight"):
            stored["v_scale"] = torch.tensor(0.003)
        return stored, values

    values = save_quantised(llama.setup.model, folder, store)
    described = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    contents, largest = llama.read(folder), everything(folder)[f"{K}_scale"]
    assert (contents.method, contents.kv_cache) == ("Model Optimizer", "fp8_static")
    again = (values[Q] / largest).to(torch.float8_e4m3fn).float() * largest
    assert not torch.equal(again, values[Q])
    assert_values(contents, {Q: again, K: values[K], OUT: values[OUT]})
    assert "to the largest of their scales" in contents.notes[0]
    large = torch.full((1, 64), 1000.0)
    reached = [contents.input_casts[key](large, 0).max() for key in (Q, OUT)]
    assert reached == pytest.approx([4.48, 0.448])
    places = [(1, "keys"), (1, "values"), (0, "keys")]
    reached = [contents.kv_cast(large[None, None], *place).max() for place in places]
    assert reached == pytest.approx([448 * 0.002, 448 * 0.003, 448])


def test_a_cache_alone_may_be_quantised_with_a_scale_for_each_head(llama, copy):
    scales = {"model.layers.0.self_attn.k_scale": torch.tensor([0.5, 2]).view(2, 1, 1)}
    described = config_of(kv_cache_scheme=FP8 | {"strategy": "attn_head"})
    rewrite(copy, everything(copy) | scales, quantization_config=described)
    cast = llama.read(copy).kv_cast(torch.full((1, 2, 3, 16), 1e4), 0, "keys")
    assert cast.amax((0, 2, 3)).tolist() == [224, 896]


def test_model_optimizers_nvfp4_multiplies_by_its_scales(llama, folder):
    scheme, smoothing = scheme_of(NVFP4), torch.rand(96) + 0.5

    def store(module, weight):
        theirs, values = as_compressed(weight, scheme)
        stored = {
            "weight": theirs["weight_packed"],
            "weight_scale": theirs["weight_scale"],
            "weight_scale_2": 1 / theirs["weight_global_scale"][0],
            "input_scale": torch.tensor(1 / 256),
        }
        if module.endswith("down_proj"):
            return stored | {"pre_quant_scale": smoothing}, values * smoothing
        return stored, values

    described = {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}
    contents, values = llama.quantised(folder, store, described)
    assert_values(contents, values, 2**-7)
    given = torch.randn(8, 96)
    given[0, 0] = 448 * 6 / 256 / smoothing[0]  # so that a plain cast has that global scale too
    cast = contents.input_casts["model.layers.0.mlp.down_proj.weight"](given, 0)
    torch.testing.assert_close(cast * smoothing, quantize(given * smoothing, "nvfp4"))


def test_unequal_global_scales_are_served_with_the_largest(llama, folder):
    scheme = scheme_of(NVFP4)
    _, values = llama.quantised(folder, compressing(scheme), config_of(scheme))
    rewrite(folder, everything(folder) | {f"{K}_global_scale": torch.tensor([4096.0])})
    contents = llama.read(folder)
    assert_values(contents, {Q: values[Q] / 2, K: values[K] / 2, OUT: values[OUT]}, 2**-7)
    assert f"The global scale of {K} is larger" in contents.notes[0]


def test_spoilt_scales_and_groups_decode(llama, folder):
    _, values = llama.quantised(folder, lambda _, weight: as_gptq(weight), GPTQ)
    tensors = everything(folder)
    tensors[Q.replace("weight", "scales")][0, 0] = torch.nan
    tensors[K.replace("weight", "g_idx")][0] = 999
    rewrite(folder, tensors)
    parameters = llama.read(folder).parameters
    assert parameters[Q].read().isnan().nonzero().tolist() == [[0, n] for n in range(16)]
    assert (parameters[K].read() != values[K]).any(0).nonzero().tolist() == [[0]]


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.float32, "fp32")])
def test_plain_safetensors_may_have_a_head_of_their_own(llama, copy, dtype, name):
    tensors = {key: tensor.to(dtype) for key, tensor in everything(copy).items()}
    rewrite(copy, tensors | {"lm_head.weight": torch.ones(260, 64)}, tie_word_embeddings=False)
    contents = llama.read(checkpoint_folder(str(copy)))
    assert (contents.method, contents.notes, str(contents.formats[Q])) == ("safetensors", (), name)
    assert contents.bytes == (copy / "model.safetensors").stat().st_size
    assert contents.parameters["lm_head.weight"].read().eq(1).all()
    for key, tensor in tensors.items():
        assert torch.equal(contents.parameters[key], tensor.float())


def _group(**fields):
    groups = {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, **BY_16}, **fields}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes"),
        ({"quant_method": "hqq"}, "by hqq"),
        ({"quant_method": "exl3"}, "by exl3"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with the layout gemv"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq with the format marlin"),
        (GPTQ | {"group_size": 32}, "qweight, qzeros and scales of .* are not as GPTQ packs"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "the packing auto_round:mlx"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "online transforms"),
        (AUTO_ROUND | {"act_bits": 8}, "activations to 8 bits"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt with W4A8_AWQ"),
        (_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (_group(format="lut-b"), "the format lut-b"),
        (_group(output_activations=FP8), "the outputs of Linear"),
        (_group(weights=None, input_activations=FP8), "the inputs of Linear, and no weights"),
        (GPTQ | {"kv_cache_scheme": {"num_bits": 4}}, "KV cache to int4 with static scales"),
        (GPTQ | {"kv_cache_quant_algo": "NVFP4"}, "KV cache to NVFP4"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(llama, folder, described, named):
    with pytest.raises(InputError, match=named):
        llama.quantised(folder, lambda _, weight: as_gptq(weight), described)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{Q}_zero_point": None}, "is asymmetric, and lacks its zero points"),
        ({f"{Q}_shape": None}, "lacks its .*weight_shape"),
        ({f"{Q}_shape": torch.tensor([64, 32])}, r"not \[64, 32\] packed in any integers"),
        ({f"{Q}_scale": torch.ones(64, 3)}, "not int4 with a scale for each 1 x 16"),
        ({f"{Q}_rotation": torch.eye(4)}, "holds .*weight_rotation, which the model"),
        ({f"{Q}_packed": None, Q: torch.ones(64, 64)}, "was saved uncompressed"),
        ({"model.norm.weight": None}, r"lacks model\.norm\.weight"),
        ({"model.embed_tokens.weight": torch.ones(264, 64)}, "its embedding is for 264 tokens"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(llama, folder, changes, named):
    scheme = scheme_of({"num_bits": 4, "symmetric": False, **BY_16})
    save_quantised(llama.setup.model, folder, compressing(scheme))
    tensors = {
        key: each for key, each in (everything(folder) | changes).items() if each is not None
    }
    rewrite(folder, tensors, quantization_config=config_of(scheme))
    with pytest.raises(InputError, match=named):
        llama.read(folder)


def test_pickles_and_adapters_are_refused(llama, copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights can run code"):
        llama.read(copy)
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        checkpoint_folder(str(copy))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mistral"}, "its model_type is mistral, and the original's llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"intermediate_size": 128}, "has intermediate_size 128, and the original's 96"),
        ({"rms_norm_eps": 1e-5}, "has rms_norm_eps 1e-05, and the original's 1e-06"),
        ({"rope_parameters": None, "rope_theta": 5e5}, "rope_theta 500000.0, and the .* 10000"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 'rope_type "linear"'),
        ({"sliding_window": 16}, "has sliding_window 16, and the original's unset"),
    ],
)
def test_a_setting_that_changes_the_output_is_refused_by_name(llama, copy, changes, named):
    configure(copy, **changes)
    with pytest.raises(InputError, match=named):
        llama.read(copy)


def test_an_older_spelling_and_harmless_settings_pass(llama, copy):
    config = json.loads((copy / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"], config["mlp_bias"]
    config |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": config.pop("dtype")}
    config |= {"transformers_version": "4.40.0", "use_cache": False, "eos_token_id": [2, 3]}
    config |= {"attention_dropout": 0.1, "max_position_embeddings": 128, "unsloth_fixed": True}
    config["auto_map"] = {"AutoConfig": "absent.Config"}
    (copy / "config.json").write_text(json.dumps(config))
    assert llama.read(copy).notes == ()


def test_another_vocabulary_is_refused(llama, copy):
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer, indent=7))
    assert llama.read(copy).notes == ()
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"its token \d+ is 'b', and the original's 'a'"):
        llama.read(copy)


def test_a_buffer_that_differs_is_never_passed_over(tiny, tmp_path, folder):
    source = save_architecture(tmp_path / "source", "deepseek_v3")
    tensors = everything(source)
    key = next(key for key in tensors if key.endswith("e_score_correction_bias"))
    biases = torch.rand(tensors[key].shape)
    rewrite(source, tensors | {key: biases})
    deepseek = Original(replace(tiny("llama"), model=str(source)))
    rewrite(shutil.copytree(source, folder), tensors | {key: biases.bfloat16()})
    assert key in deepseek.read(folder).notes[0]
    rewrite(folder, tensors | {key: biases + 1})
    with pytest.raises(InputError, match=f"its {key} differs"):
        deepseek.read(folder)


def test_a_gptq_source_is_rounded_and_written_as_its_values(emulator, llama, folder, tmp_path):
    values = save_quantised(
        llama.setup.model, folder, lambda _, weight: as_gptq(weight), quantization_config=GPTQ
    )
    assert torch.equal(read_checkpoint(folder)[Q].read(), values[Q].bfloat16())
    setup = replace(llama.setup, model=str(folder), calibration_windows=4)
    measured = emulator.handle(Measure(setup, {Q: "accurate:w=bfp4"}))
    assert "is stored as int4_asym_g16" in measured.notes[0]
    rounding = emulator.handle(Round(setup, "accurate:w=bfp8", "accurate:w=bfp4", (Q,)))
    emulator.handle(WriteCheckpoint(setup, rounding.folder, (Q,), str(out := tmp_path / "out")))
    written = {k: t for file in Path(out).glob("*.safetensors") for k, t in load_file(file).items()}
    assert written.keys() == everything(llama.setup.model).keys()
    assert torch.equal(written[K], values[K].bfloat16())
    assert not torch.equal(written[Q], values[Q].bfloat16())
    assert (llama.read(out).method, llama.read(out).notes) == ("safetensors", ())
