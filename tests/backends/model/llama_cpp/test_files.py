"""A GGUF file holds what was measured, and llama.cpp's own programs get the same from it."""

import json
import statistics

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure import protocol
from mpconsole.core.streams.llama_cpp import LlamaCppRecogniser
from support import tiny_models
from support.gguf_files import (
    TYPES,
    at,
    convert_gpt2,
    metadata_of,
    mixed,
    save_wide,
    small_setup,
    start_of,
    tensors_of,
    types_of,
    write,
)

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"head_dim": 32, "intermediate_size": 72, "rope_parameters": LINEAR},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"rope_parameters": YARN, "vocab_size": 263},
    "qwen3": {"head_dim": 128},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
}


def both_kls(emulator, setup, plan, programs, capfd):
    measure = protocol.Measure(setup, plan.labels, stop=40)
    emulated = emulator.handle(measure).kl
    capfd.readouterr()
    emulator.handle(protocol.RunPrograms(measure, str(programs)))
    lines = capfd.readouterr().out.splitlines()
    chunks = [event for line in lines for event in LlamaCppRecogniser().feed(line)]
    # llama-perplexity may lose its last lines as it exits.
    assert len(chunks) > 20
    emulated = statistics.fmean(emulated[: len(chunks)])
    return emulated, chunks[-1].kl


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_models.save_gpt2(
        tmp_path_factory.mktemp("gpt2"), n_embd=256, n_layer=2, initializer_range=0.05
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_emulators_kl_with_our_metadata(
    family, emulator, tmp_path, llama_cpp, capfd
):
    setup = small_setup(save_wide(tmp_path / family, family, **FAMILIES[family]))
    plan = mixed(start_of(emulator, setup))
    emulated, real = both_kls(emulator, setup, plan, llama_cpp, capfd)
    assert emulated > 0.01
    assert real == pytest.approx(emulated, rel=0.1)
    assert write(emulator, setup, plan, tmp_path / "out").stat().st_size == plan.model_bytes


def test_so_it_does_with_a_converters(gpt2, emulator, tmp_path, llama_cpp, capfd):
    setup = small_setup(gpt2, convert_gpt2(gpt2, tmp_path / "converted.gguf"))
    plan = mixed(start_of(emulator, setup))
    assert {own.weights for own in plan.precisions.values()} == set(TYPES[:9])
    emulated, real = both_kls(emulator, setup, plan, llama_cpp, capfd)
    assert real == pytest.approx(emulated, rel=0.1)
    file = write(emulator, setup, plan, tmp_path / "out")
    assert file.stat().st_size == plan.model_bytes
    assert types_of(file)["position_embd.weight"] == "f32"
    assert metadata_of(file)["tokenizer.ggml.merges"] == ["no merge"]


def test_a_file_holds_the_very_values_that_were_measured(emulator, tmp_path):
    setup = small_setup(save_wide(tmp_path / "model", tie_word_embeddings=True))
    plan = mixed(start_of(emulator, setup))
    tensors = tensors_of(write(emulator, setup, plan, tmp_path / "out"))
    config = emulator.gguf(setup).config(protocol.Measure(setup, plan.labels))
    values = {
        matrix.weight.name: torch.cat([rows for _, rows in matrix.slices(0, setting.cast)])
        for matrix, setting in config.settings.items()
    }
    assert "output.weight" not in tensors
    assert torch.equal(values["lm_head.weight"], tensors["token_embd.weight"])
    for weight in plan.weights:
        held = tensors[f"{weight.module}.weight"]
        if weight.role in ("q", "k"):  # each head's two halves are interleaved
            held = held.unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2)
        assert torch.equal(held, values[weight.name])


def test_rows_are_found_wherever_a_converter_has_put_them(emulator, tmp_path):
    """A file of ours in bf16 is laid out as the converter's: reordered, stacked and split."""
    from safetensors.torch import load_file, save_file

    folder = save_wide(tmp_path / "model", "mixtral", num_local_experts=4)
    weights = load_file(folder / "model.safetensors")
    for name, values in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "w1.weight", "embed_tokens.weight")):
            values[3:9] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    own = small_setup(folder)
    start = start_of(emulator, own)
    plain = start.all_at(start.target.high.replace(weights="bf16"))
    given = replace(own, gguf=str(write(emulator, own, plain, tmp_path / "plain")))
    assert start_of(emulator, given).inventory == start.inventory
    assert "blk.0.ffn_gate_exps+ffn_up_exps" in [group.name for group in start.groups]
    files = [
        write(emulator, each, mixed(start), tmp_path / str(bool(each.gguf)))
        for each in (own, given)
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_head_that_the_converter_has_copied_gets_a_type_of_its_own(gpt2, emulator, tmp_path):
    def copy_head(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    setup = small_setup(gpt2, convert_gpt2(gpt2, tmp_path / "converted.gguf", copy_head))
    start = start_of(emulator, setup)
    plan = start.lowering(["lm_head.weight"])
    file = write(emulator, setup, plan, tmp_path / "out")
    assert [types_of(file)[name] for name in ("token_embd.weight", "output.weight")] == [
        "q8_0",
        "q2_k",
    ]
    assert file.stat().st_size == plan.model_bytes


def test_a_matrix_whose_rows_the_converter_has_broken_up_is_copied(gpt2, emulator, tmp_path):
    def transpose(tensors):
        tensors["blk.1.ffn_up.weight"] = tensors["blk.1.ffn_up.weight"].T

    setup = small_setup(gpt2, converted := convert_gpt2(gpt2, tmp_path / "in.gguf", transpose))
    (note,) = emulator.handle(protocol.Inspect(setup, emulate=True)).notes
    assert note.startswith("transformer.h.1.mlp.c_fc cannot be quantised")
    plan = at(start_of(emulator, setup), "q4_k")
    file = write(emulator, setup, plan, tmp_path / "out")
    assert torch.equal(*(tensors_of(each)["blk.1.ffn_up.weight"] for each in (file, converted)))
    assert file.stat().st_size == plan.model_bytes


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        ("blk.1.ffn_down.weight", "transformer.h.1.mlp.c_proj.weight"),
        ("token_embd.weight", "transformer.wte.weight"),
        ("blk.0.attn_norm.weight", "blk.0.attn_norm.weight"),
        ("blk.0.ffn_up.bias", "blk.0.ffn_up.bias"),
        ("position_embd.weight", "position_embd.weight"),
    ],
)
def test_a_file_of_another_model_is_refused(gpt2, emulator, tmp_path, tensor, named):
    def tune(tensors):
        tensors[tensor].flat[100] += np.float16(0.01)

    setup = small_setup(gpt2, convert_gpt2(gpt2, tmp_path / "other.gguf", tune))
    with pytest.raises(InputError, match=f"was not made from .* their {named} differs"):
        start_of(emulator, setup)


def test_so_is_one_that_is_quantised_cut_short_or_no_gguf_file(gpt2, emulator, tmp_path):
    setup = small_setup(gpt2, whole := convert_gpt2(gpt2, tmp_path / "converted.gguf"))
    quantised = write(emulator, setup, start_of(emulator, setup), tmp_path / "out")
    (cut := tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-1000])
    (text := tmp_path / "text.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    reasons = {quantised: "is quantised already", cut: "cannot read", text: "cannot read"}
    for file, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            start_of(emulator, replace(setup, gguf=str(file)))


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("granite", {}, "it is a granite"),
        ("llama", {"hidden_act": "gelu"}, "its hidden_act is gelu"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "its norm_topk_prob is False"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "of the type dynamic"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "sets beta_fast"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_needs_the_converter(
    emulator, tmp_path, model_type, config, reason
):
    setup = small_setup(save_wide(tmp_path / "model", model_type, **config))
    with pytest.raises(InputError, match=rf"{reason}.*convert_hf_to_gguf\.py.*--gguf"):
        start_of(emulator, setup)


def test_a_file_has_the_chat_template_the_stops_and_no_more_context_than_holds(emulator, tmp_path):
    folder = save_wide(tmp_path / "model", "mistral", sliding_window=64)
    (folder / "chat_template.jinja").write_text(template := "{{ messages[0].content }} é")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    setup = small_setup(folder)
    metadata = metadata_of(write(emulator, setup, at(start_of(emulator, setup), "q4_0"), tmp_path))
    assert metadata["tokenizer.chat_template"] == template
    assert [metadata[f"tokenizer.ggml.{each}_token_id"] for each in ("eos", "eot")] == [2, 3]
    assert metadata["llama.context_length"] == 64
    assert metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
