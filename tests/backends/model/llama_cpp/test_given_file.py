"""Anyone's GGUF file is read as the original's parameters, or refused by name."""

import subprocess
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mpconsole.backends.model import deferred, loading
from mpconsole.backends.model.given.gguf_file import read_gguf
from mpconsole.backends.model.llama_cpp.reading import open_gguf
from mpconsole.backends.model.llama_cpp.requests import layout_of
from mpconsole.backends.model.model import Config
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import Precision
from support import tiny_models
from support.gguf_files import convert, convert_gpt2, rewrite, save_wide, small_setup, tensors_of

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LLAMA = {"tie_word_embeddings": True, "attention_bias": True, "rope_parameters": LLAMA3}
LLAMA |= {"vocab_size": 288}  # of which the tokenizer has 260
Q = "model.layers.1.self_attn.q_proj.weight"


class Original(NamedTuple):
    setup: object
    model: object
    values: dict

    def read(self, file, **changes):
        return read_gguf(self.model, replace(self.setup, **changes), file)

    def errors(self, file):
        """Of each parameter, as a share of its size."""
        theirs = self.read(file).parameters
        assert theirs.keys() == self.values.keys()
        return {
            name: float((theirs[name] - ours).norm() / ours.norm())
            for name, ours in self.values.items()
        }


def load(folder):
    """With its norms made unlike each other."""
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for values in weights.values():
        if values.ndim == 1:
            values += torch.rand(values.shape, generator=generator)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    setup = small_setup(folder)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    values = {
        name: each.detach() for name, each in network.named_parameters(remove_duplicate=False)
    }
    return Original(setup, loading.load_model(setup, torch.device("cpu")), values)


def write_bf16(original, file):
    model = original.model
    matrices, bf16 = (*model.matrices.values(), model.embedding), Precision.parse("bf16")
    config = Config({matrix: matrix.setting_for(bf16, original.setup) for matrix in matrices})
    layout_of(model, original.setup).write(file, model, config)
    return file


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(save_wide(tmp_path_factory.mktemp("llama"), **LLAMA))


@pytest.fixture(scope="module")
def bf16(llama, tmp_path_factory):
    return write_bf16(llama, tmp_path_factory.mktemp("bf16") / "model.gguf")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return load(tiny_models.save_architecture(tmp_path_factory.mktemp("gemma"), "gemma2"))


def quantise(programs, file, kind, *flags):
    made = file.with_name(f"{kind}.gguf")
    words = [programs / "llama-quantize", *flags, file, made, kind, "1"]
    subprocess.run(words, check=True, capture_output=True)
    return made


def test_an_unquantised_file_gives_the_models_own_values(llama, bf16):
    assert set(llama.errors(bf16).values()) == {0}
    contents = llama.read(bf16)
    assert (contents.method, contents.bytes, contents.notes) == ("GGUF", bf16.stat().st_size, ())
    assert {(str(each), each.bits) for each in contents.formats.values()} == {("bf16", 16)}
    for values in contents.parameters.values():
        assert isinstance(values, deferred.Deferred) == (values.ndim > 1)


@pytest.mark.parametrize(
    ("kind", "bits", "inputs", "error"),
    [("Q8_0", 8.5, "q8_0", 0.01), ("Q4_1", 5, "q8_0", 0.1), ("IQ3_S", 3.4375, "q8_k", 0.25)],
)
def test_llama_quantizes_types_are_decoded(llama, bf16, llama_cpp, kind, bits, inputs, error):
    file = quantise(llama_cpp, bf16, kind)
    assert 0 < max(llama.errors(file).values()) < error
    contents = llama.read(file)
    assert (str(contents.formats[Q]), contents.formats[Q].bits) == (
        f"{kind.lower()}/{inputs}",
        bits,
    )
    assert torch.equal(
        contents.parameters["lm_head.weight"].read(), tensors_of(file)["token_embd.weight"]
    )
    # One large input leaves too coarse a step for the others of its block.
    given = torch.ones(1, 256).index_fill_(1, torch.tensor([0]), 1000)
    lost = int((contents.input_casts[Q](given, 0) == 0).sum())
    assert lost == {"q8_0": 31, "q8_k": 255}[inputs]
    assert "model.embed_tokens.weight" not in contents.input_casts
    assert not llama.read(file, products="exact").input_casts


def test_an_expert_is_read_by_itself_from_its_gate_and_its_up(tmp_path, llama_cpp):
    mixtral = load(save_wide(tmp_path / "model", "mixtral", num_local_experts=4))
    whole = write_bf16(mixtral, tmp_path / "model.gguf")
    file = quantise(llama_cpp, whole, "Q8_0", "--tensor-type", "ffn_up_exps=q4_0")
    assert max(mixtral.errors(file).values()) < 0.1
    name, contents = "model.layers.1.mlp.experts.gate_up_proj", mixtral.read(file)
    assert (contents.formats[name].weights, contents.formats[name].bits) == ("q8_0+q4_0", 6.5)
    stack, held = contents.parameters[name], tensors_of(file)
    expert = deferred.expert_of(stack.recipe, 2)
    halves = [held[f"blk.1.ffn_{half}_exps.weight"][2] for half in ("gate", "up")]
    assert torch.equal(deferred.read(expert)[0], torch.cat(halves))
    read = sum(part.nbytes for each in deferred.sources(expert) for part in each.on_disk)
    assert read == stack[0].numel() * 6.5 / 8
    assert torch.equal(stack.recipe.read_rows(slice(280, 300)), stack.read()[:, 280:300])

    def swap(tensors):
        for layer in range(2):
            gate, up = (f"blk.{layer}.ffn_{half}_exps.weight" for half in ("gate", "up"))
            tensors[gate], tensors[up] = tensors[up], tensors[gate]

    assert mixtral.errors(rewrite(whole, tmp_path / "swapped.gguf", swap))[name] > 1


def test_a_split_file_is_read_from_any_of_its_parts(llama, bf16, tmp_path):
    rewrite(bf16, tmp_path / "model.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    assert set(llama.errors(second).values()) == {0}
    assert llama.read(first).bytes == sum(each.stat().st_size for each in (first, second, third))
    with pytest.raises(InputError, match="one of 3 parts, so its name must end"):
        llama.read(third.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(InputError, match=rf"cannot read .*{third.name}: No such file"):
        llama.read(first)


@pytest.mark.parametrize("rows", [260, 320])
def test_a_vocabularys_padding_may_be_cut_or_longer(llama, bf16, tmp_path, rows):
    def resize(tensors):
        table = tensors["token_embd.weight"]
        table[1] = np.resize(table[1], (rows, table[1].shape[1]))

    tokens = (open_gguf(bf16).tokens + ["[PAD]"] * 32)[:rows]
    file = rewrite(bf16, tmp_path / "model.gguf", resize, {"tokenizer.ggml.tokens": tokens})
    assert set(llama.errors(file).values()) == {0}


def test_matrices_that_the_converter_has_fused_are_taken_apart(llama, bf16, tmp_path):
    def fuse(tensors):
        for end in ("weight", "bias"):
            for layer in range(2):
                parts = [tensors.pop(f"blk.{layer}.attn_{part}.{end}") for part in "qkv"]
                fused = np.concatenate([data for _, data in parts])
                tensors[f"blk.{layer}.attn_qkv.{end}"] = [parts[0][0], fused]

    assert set(llama.errors(rewrite(bf16, tmp_path / "model.gguf", fuse)).values()) == {0}


def test_a_llamas_rows_are_read_as_llama_cpp_reads_them_even_if_no_one_has_moved_them(
    llama, bf16, tmp_path
):
    def unmoved(tensors):
        for layer in range(2):
            ours = llama.values[f"model.layers.{layer}.self_attn.q_proj.weight"]
            tensors[f"blk.{layer}.attn_q.weight"] = [GgmlType.F32, ours.numpy()]

    assert llama.errors(rewrite(bf16, tmp_path / "model.gguf", unmoved))[Q] > 1


def test_gpt2s_matrices_are_turned_back_and_its_head_may_have_a_tensor(tmp_path):
    def add_head(tensors):
        tensors["output.weight"] = 2 * tensors["token_embd.weight"]

    gpt2 = load(tiny_models.save_gpt2(tmp_path / "model"))
    errors = gpt2.errors(convert_gpt2(tmp_path / "model", tmp_path / "model.gguf", add_head))
    assert errors.pop("lm_head.weight") == pytest.approx(1, rel=1e-3)
    assert max(errors.values()) < 1e-3


def ending(tensors, *ends):
    return [name for name in tensors if name.endswith(ends)]


def add_to_norms(tensors):
    for name in ending(tensors, "norm.weight"):
        tensors[name] = tensors[name] + 1


def interleave_heads(tensors):
    for name in ending(tensors, "attn_q.weight", "attn_k.weight"):
        tensors[name] = tensors[name].unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)


def set_qkv_apart(tensors):
    for name in ending(tensors, "attn_qkv.weight", "attn_qkv.bias"):
        tensors[name] = tensors[name].unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(0, 2)


def split_latents(tensors):
    for name in ending(tensors, "attn_kv_b.weight"):
        keys, values = tensors.pop(name).unflatten(0, (4, -1)).split([16, 8], 1)
        tensors[name.replace("kv_b", "k_b")], tensors[name.replace("kv_b", "v_b")] = keys.mT, values


def tile_value_heads(tensors):
    def tiled(values):
        return values.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2)

    for name in ending(tensors, "ssm_a"):
        tensors[name] = -tensors[name].exp()
    for name in ending(tensors, "ssm_a", "dt_bias", "gate.weight", "alpha.weight", "beta.weight"):
        if "ffn" not in name:
            tensors[name] = tiled(tensors[name])
    for name in ending(tensors, "attn_qkv.weight", "conv1d.weight"):
        tensors[name] = torch.cat([tensors[name][:-64], tiled(tensors[name][-64:])]).squeeze()
    for name in ending(tensors, "ssm_out.weight"):
        tensors[name] = tiled(tensors[name].T).T
    for name in ending(tensors, "dt_bias"):
        tensors[f"blk.{name.split('.')[2]}.ssm_dt.bias"] = tensors.pop(name)


SIZES = tiny_models.ENCODER | {"hidden_size": 64, "num_hidden_layers": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": None, "num_key_value_heads": 4, "v_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "routed_scaling_factor": 1.0}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
LINEAR |= {"linear_value_head_dim": 16, "num_key_value_heads": 2, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("model_type", "config", "architecture", "change"),
    [
        ("granite", {}, "granite", interleave_heads),
        ("gpt_neox", {}, "gptneox", set_qkv_apart),
        ("deepseek_v3", LATENT, "deepseek2", split_latents),
        ("qwen3_5_text", LINEAR, "qwen35", tile_value_heads),
    ],
)
def test_what_the_converter_does_to_other_architectures_is_undone(
    tmp_path, model_type, config, architecture, change
):
    original = load(tiny_models.save_model(tmp_path / "model", model_type, SIZES | config))
    file = convert(tmp_path / "model", tmp_path / "model.gguf", architecture, change)
    assert max(original.errors(file).values()) < 1e-6


def gemma_file(gemma, folder, spoil):
    def change(tensors):
        add_to_norms(tensors)
        interleave_heads(tensors)  # which Gemma's converter does not do, so it has to be found
        spoil(tensors)

    file = convert(gemma.model.folder, folder / "plain.gguf", "gemma2", change)
    capping = {"gemma2.final_logit_softcapping": gemma.model.network.config.final_logit_softcapping}
    return rewrite(file, folder / "model.gguf", metadata=capping)


@pytest.mark.parametrize("factor", [0, 3, -1, float("nan")])
def test_a_spoilt_tensor_is_placed_as_its_fellows_are(gemma, tmp_path, factor):
    def spoil(tensors):
        for name in ("blk.1.attn_q.weight", "output_norm.weight"):
            tensors[name] = tensors[name] * factor

    theirs = gemma.read(gemma_file(gemma, tmp_path, spoil)).parameters
    expected = gemma.values | {Q: gemma.values[Q] * factor}
    expected["model.norm.weight"] = (expected["model.norm.weight"] + 1) * factor - 1
    for name, values in expected.items():
        assert torch.allclose(theirs[name], values, atol=1e-6, equal_nan=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_bytes_are_decoded(llama, bf16, tmp_path):
    def spoil(tensors):
        noise = np.random.default_rng(0).integers(256, size=(256, 144), dtype=np.uint8)
        noise[0, :2] = 0x00, 0x7C  # an infinite scale
        tensors["blk.1.attn_q.weight"] = [GgmlType.Q4_K, noise]

    errors = llama.errors(rewrite(bf16, tmp_path / "model.gguf", spoil))
    assert [name for name, error in errors.items() if error != 0] == [Q]


def test_a_rearrangement_that_we_do_not_know_is_refused(gemma, tmp_path):
    def reverse(tensors):
        for name in ending(tensors, "ffn_up.weight"):
            tensors[name] = tensors[name].flip(0)

    with pytest.raises(InputError, match=r"cannot place its tensor ffn_up\.weight: in no layer"):
        gemma.read(gemma_file(gemma, tmp_path, reverse))


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"llama.rope.freq_base": 1e4}, "llama.rope.freq_base is 10000, where the model's is 500"),
        ({"llama.rope.freq_base": None}, "llama.rope.freq_base is 10000"),
        ({"llama.rope.scaling.factor": 2.0}, "scaling.factor is 2, where the model's is 1"),
        ({"llama.rope.dimension_count": 32}, "dimension_count is 32, where the model's is 64"),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-5}, "epsilon is 1e-05, where .* 1e-06"),
        ({"llama.attention.head_count": 8}, "head_count is 8, where the model's is 4"),
        ({"llama.attention.head_count_kv": 1}, "head_count_kv is 1, where the model's is 2"),
        ({"llama.block_count": 3}, "block_count is 3, where the model's is 2"),
        ({"llama.logit_scale": 2.0}, "logit_scale is 2, where the model's is 1"),
        ({"general.architecture": "qwen2"}, "architecture is qwen2, where the model's is llama"),
        ({"general.architecture": "vicuna"}, "architecture is vicuna, which the gguf package"),
        ({"tokenizer.ggml.tokens": list(map(str, range(288)))}, "its vocabulary is not"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, "is an importance matrix"),
        ({"general.architecture": "clip"}, "vision or audio part"),
    ],
)
def test_metadata_that_is_not_the_models_is_refused(llama, bf16, tmp_path, metadata, reason):
    with pytest.raises(InputError, match=reason):
        llama.read(rewrite(bf16, tmp_path / "model.gguf", metadata=metadata))


def test_metadata_that_cannot_be_compared_is_named(llama, bf16, tmp_path):
    file = rewrite(bf16, tmp_path / "model.gguf", metadata={"llama.attention.novelty": 2.0})
    (note,) = llama.read(file).notes
    assert "llama.attention.novelty could not be compared" in note


ROW = np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("name", "held", "reason"),
    [
        ("blk.1.attn_q.weight", None, f"no tensor that we can place as {Q}"),
        ("rope_freqs.weight", None, "rope_freqs.weight is missing"),
        ("rope_freqs.weight", [GgmlType.F32, ROW[:32]], "rope_freqs.weight differs"),
        (
            "blk.0.attn_output.scale",
            [GgmlType.F32, ROW],
            "place its tensor blk.0.attn_output.scale",
        ),
        ("blk.0.ffn_up.weight", [GgmlType.F32, np.stack([ROW] * 64)], r"has the shape \[64, 256\]"),
        ("token_embd.weight", [GgmlType.F32, np.stack([ROW] * 64)], r"has the shape \[64, 256\]"),
        ("output_norm.weight", [GgmlType.I32, ROW.astype(np.int32)], "output_norm.weight is I32"),
    ],
)
def test_so_are_tensors_that_do_not_fit(llama, bf16, tmp_path, name, held, reason):
    def change(tensors):
        tensors[name] = held
        if held is None:
            del tensors[name]

    with pytest.raises(InputError, match=reason):
        llama.read(rewrite(bf16, tmp_path / "model.gguf", change))


def test_so_is_a_damaged_file(llama, bf16, tmp_path):
    whole, file = bf16.read_bytes(), tmp_path / "model.gguf"
    type_place = whole.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    reasons = {
        b"": "no GGUF file",
        b"version https://git-lfs.github.com/spec/v1": "no GGUF file",
        whole[:1000]: "damaged or incomplete",
        whole[:-100]: "lacks the values of output_norm.weight",
        whole[:4] + (3).to_bytes(4, "big") + whole[8:]: "big-endian",
        whole[:type_place] + b"\xc8" + whole[type_place + 1 :]: "norm.weight is of type number 200",
    }
    for data, reason in reasons.items():
        file.write_bytes(data)
        with pytest.raises(InputError, match=reason):
            llama.read(file)


def test_our_reader_agrees_with_the_gguf_packages(bf16):
    ours, theirs = open_gguf(bf16), gguf.GGUFReader(bf16)
    fields = {key: each.contents() for key, each in theirs.fields.items() if "GGUF." not in key}
    assert {key: each.value for key, each in ours.fields.items()} == fields
    assert {name: each.offset for name, each in ours.tensors.items()} == {
        each.name: each.data_offset for each in theirs.tensors
    }
