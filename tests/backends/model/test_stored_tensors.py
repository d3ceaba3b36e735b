"""Folders whose tensors, index, config, tokenizer and adapters do not tell one story."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from mpconsole.backends.model.loading import inspect
from mpconsole.backends.model.sources import read_checkpoint
from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import model_source
from mpconsole.core.measure.preflight import preflight
from mpconsole.core.measure.protocol import Inspect, Measure, Sample, WriteDecoy
from support.checkpoints import configure, everything, rewrite

DOWN, EMBEDDING = "model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight"
FIRST, SECOND = "model-1.safetensors", "model-2.safetensors"


@pytest.fixture
def own(tiny, tmp_path):
    """A copy of the tiny llama, whose head is tied."""
    return replace(tiny("llama"), model=str(shutil.copytree(tiny("llama").model, tmp_path / "m")))


def findings(setup):
    return inspect(Inspect(setup, emulate=True))


def shard(folder, strays=None):
    """Layer 1 goes into the second file, with `strays` that the index knows nothing of."""
    folder, tensors = Path(folder), everything(folder)
    places = {key: SECOND if ".layers.1." in key else FIRST for key in tensors}
    (folder / "model.safetensors").unlink()
    for file, more in ((FIRST, {}), (SECOND, strays or {})):
        save_file({k: t for k, t in tensors.items() if places[k] == file} | more, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tensors


def test_the_index_chooses_among_copies_of_a_tensor(own):
    tensors = shard(own.model, {DOWN: torch.zeros(32, 64).bfloat16()})
    save_file({DOWN: torch.ones(32, 64)}, Path(own.model, "consolidated.safetensors"))
    assert torch.equal(read_checkpoint(Path(own.model))[DOWN].read(), tensors[DOWN])
    (note,) = findings(own).notes
    assert f"{SECOND} holds an old copy of {DOWN}" in note


def test_copies_that_no_index_chooses_among_are_refused(own):
    shard(own.model, {DOWN: torch.zeros(32, 64)})
    index = Path(own.model, "model.safetensors.index.json")
    index.write_text(index.read_text().replace(DOWN, "renamed"))
    with pytest.raises(InputError, match=f"holds {DOWN} in .* no index chooses"):
        findings(own)


def test_a_single_file_beside_shards_must_be_the_same_model(own):
    tensors = shard(own.model)
    rewrite(own.model, tensors)
    assert findings(own).notes == ()
    rewrite(own.model, tensors | {DOWN: -tensors[DOWN]})
    with pytest.raises(InputError, match=f"holds two checkpoints.* differ in {DOWN}"):
        findings(own)
    Path(own.model, SECOND).unlink()  # its index is now only left over
    assert torch.equal(read_checkpoint(Path(own.model))[DOWN].read(), -tensors[DOWN])


def test_a_shard_that_is_missing_is_named(own):
    shard(own.model)
    Path(own.model, SECOND).unlink()
    with pytest.raises(InputError, match=f"has no {SECOND}, which its model.safetensors.index"):
        findings(own)


def test_a_head_of_its_own_outranks_a_config_that_ties_it(emulator, own, tmp_path):
    tensors = everything(own.model)
    rewrite(own.model, tensors | {"lm_head.weight": tensors[EMBEDDING].clone()})
    assert findings(own).inventory.tied_head
    head = torch.randn(260, 32).bfloat16()
    rewrite(own.model, tensors | {"lm_head.weight": head})
    for emulate in (True, False):
        inventory = inspect(Inspect(own, emulate)).inventory
        assert (inventory.tied_head, inventory.weights[-1].name) == (None, "lm_head.weight")
    assert torch.equal(emulator.model(own).head.source(0), head)
    assert "tie_word_embeddings false" in emulator.handle(Measure(own, {})).notes[0]
    emulator.handle(WriteDecoy(own, str(tmp_path / "out")))
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "out").tie_word_embeddings


@pytest.mark.parametrize("stated", [{"vocab_size": 256}, {"dtype": "float32"}, {"dtype": None}])
def test_the_tensors_give_the_vocabulary_and_the_dtype(own, stated):
    right = findings(own).inventory
    configure(own.model, **stated)
    assert replace(findings(own).inventory, revision=right.revision) == right


@pytest.mark.parametrize(
    ("stated", "added", "message"),
    [
        ({"num_hidden_layers": 2}, None, r"holds model\.layers\.2\..* has no place for"),
        ({"tie_word_embeddings": False}, None, "lacks lm_head.weight: if the embedding is its"),
        ({"attention_bias": True}, None, r"lacks model\.layers\.0\.self_attn\.k_proj\.bias"),
        ({"intermediate_size": 1 << 16}, None, rf"{DOWN} as \[32, 64\], and its config.json desc"),
        ({"transformers_weights": "tuned.safetensors"}, None, "load tuned.safetensors"),
        ({}, "model.layers.1.self_attn.q_proj.bias", "q_proj.bias, which the model .* no place"),
        ({}, "model.layers.1.self_attn.q_norm.weight", "q_norm.weight, which the model"),
        ({}, "lm_head.bias", "lm_head.bias, which the model"),
        ({}, "base_model.model.lm_head.lora_A.weight", "holds an adapter"),
        ({}, "lm_head.modules_to_save.default.weight", "holds an adapter"),
        ({}, "model.embed_tokens.token_adapter.trainable_tokens_delta", "holds an adapter"),
        ({}, "prompt_encoder.default.embedding.weight", "holds an adapter"),
        ({}, "model.embedding_norm.weight", "embedding_norm.weight, which the model"),
    ],
)
def test_other_disagreements_are_refused_by_name(own, stated, added, message):
    more = {added: torch.ones(32)} if added else {}
    rewrite(own.model, everything(own.model) | more, **stated)
    with pytest.raises(InputError, match=message):
        findings(own)


def test_layers_beyond_the_config_are_seen_in_a_base_models_checkpoint(own):
    bare = {key.removeprefix("model."): each for key, each in everything(own.model).items()}
    rewrite(own.model, bare, num_hidden_layers=2)
    with pytest.raises(InputError, match=r"layers\.2\."):
        findings(own)


def test_what_nothing_computes_with_is_no_disagreement(own):
    keys = ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]
    keys += ["model.layers.3.eh_proj.weight", "model.layers.3.mlp.up_proj.weight"]
    keys += ["model.mtp_norm.weight", "model.visual.norm.weight"]
    rewrite(own.model, everything(own.model) | {key: torch.ones(2) for key in keys})
    assert findings(own).inventory.layers == 3


@pytest.mark.parametrize(
    "file", ["adapter_config.json", "adapter_model.bin", "adapters.safetensors"]
)
def test_an_adapter_is_refused_beside_weights_and_alone(emulator, own, tmp_path, file):
    Path(own.model, file).write_text("{}")
    for attempt in (preflight, findings, emulator.model):
        with pytest.raises(InputError, match=rf"holds an adapter \({file}\)"):
            attempt(own)
    (tmp_path / "alone").mkdir()
    (tmp_path / "alone" / file).write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        model_source("alone", tmp_path)


def test_an_adapter_in_a_subfolder_is_named_and_not_shipped(emulator, own, tmp_path):
    Path(own.model, "tuned").mkdir()
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        Path(own.model, "tuned", file).write_text("{}")
    (note,) = findings(own).notes
    assert "without the adapter in tuned" in note
    assert note in emulator.handle(WriteDecoy(own, str(tmp_path / "out"))).notes
    assert not list((tmp_path / "out").rglob("adapter*"))


@pytest.mark.parametrize(
    ("file", "key", "save"),
    [
        ("tuned.safetensors", "q_proj.lora_A.weight", save_file),
        ("epoch3.pt", "attn.lora_B", torch.save),
        ("adapters.npz", "q_proj.lora_a", lambda tensors, path: numpy.savez(path, **tensors)),
    ],
)
def test_an_adapter_of_any_name_is_known_by_its_keys(emulator, own, tmp_path, file, key, save):
    inside = Path(own.model, "runs", "1")
    inside.mkdir(parents=True)
    save({key: torch.ones(4, 32)}, inside / file)
    torch.save(
        {"args.lora_alpha": 16, "args.lora_dropout": 0}, Path(own.model, "training_args.bin")
    )
    (note,) = emulator.handle(WriteDecoy(own, str(tmp_path / "out"))).notes
    assert "without the adapter in runs/1" in note
    assert not list((tmp_path / "out").rglob(file))
    shutil.move(inside / file, own.model)
    with pytest.raises(InputError, match=rf"holds an adapter \({file}\)"):
        findings(own)


def test_a_copy_of_the_weights_in_a_subfolder_is_not_shipped(emulator, own, tmp_path):
    for name, tensors in (("final", everything(own.model)), ("draft", {DOWN: torch.ones(2, 2)})):
        Path(own.model, name).mkdir()
        save_file(tensors, Path(own.model, name, "model.safetensors"))
    emulator.handle(WriteDecoy(own, str(tmp_path / "out")))
    assert [path.parent.name for path in (tmp_path / "out").glob("*/*.safetensors")] == ["draft"]


def test_a_tied_pair_that_was_saved_as_the_head_is_written_as_the_embedding(
    emulator, own, tmp_path
):
    tensors = everything(own.model)
    saved = {key.replace(EMBEDDING, "lm_head.weight"): each for key, each in tensors.items()}
    rewrite(own.model, saved, vocab_size=256)
    emulator.handle(WriteDecoy(own, str(tmp_path / "out")))
    written = everything(tmp_path / "out")
    assert written.keys() == tensors.keys()
    assert torch.equal(written[EMBEDDING], tensors[EMBEDDING])


@pytest.mark.parametrize(
    ("kind", "stated"),
    [
        ("llama", {"_attn_implementation": "flash_attention_2"}),
        ("llama", {"attn_implementation": "flash_attention_2", "return_dict": False}),
        ("mixtral", {"output_router_logits": True, "output_attentions": True}),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
    ],
)
def test_what_a_trainer_left_in_the_config_changes_no_figure(
    emulator, tiny, tmp_path, kind, stated
):
    setup, low = tiny(kind), {"model.layers.0.self_attn.o_proj.weight": "accurate:w=bfp4"}
    expected = emulator.handle(Measure(setup, low)).kl
    configure(folder := shutil.copytree(setup.model, tmp_path / "m"), **stated)
    measured = emulator.handle(Measure(replace(setup, model=str(folder)), low))
    assert measured.kl == pytest.approx(expected)
    assert any("but its tensors are not" in note for note in measured.notes) == (
        "quantization_config" in stated
    )


def test_a_method_that_quantises_as_it_runs_is_not_taken_for_left_over(own):
    configure(own.model, quantization_config={"quant_method": "bitnet"})
    with pytest.raises(InputError, match="quantised already, by bitnet"):
        findings(own)


@pytest.mark.parametrize(("method", "codes"), [("quark", "qweight"), ("bitsandbytes", "weight")])
def test_a_config_whose_codes_are_there_is_not_taken_for_left_over(own, method, codes):
    tensors = everything(own.model)
    tensors[DOWN.replace("weight", codes)] = tensors.pop(DOWN).to(torch.uint8)
    rewrite(own.model, tensors, quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"quantised already, by {method}"):
        findings(own)


def test_a_wrappers_prefix_and_a_lost_index_are_named(own):
    rewrite(own.model, {f"_orig_mod.{key}": each for key, each in everything(own.model).items()})
    with pytest.raises(InputError, match=r"its keys start with '_orig_mod\.'"):
        findings(own)
    Path(own.model, "model.safetensors").rename(Path(own.model, FIRST))
    with pytest.raises(InputError, match=f"has {FIRST}, but no model.safetensors and no"):
        findings(own)


def test_an_added_token_with_no_row_is_refused_only_if_it_is_used(emulator, own, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(own.model)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(own.model)
    assert findings(own).notes == ()
    captions = tmp_path / "captions.txt"
    captions.write_text(Path(own.corpus).read_text().replace(" t ", " <image> "))
    with pytest.raises(InputError, match=r"makes '<image>' token 260, and .* only 260 rows"):
        findings(replace(own, corpus=str(captions)))
    with pytest.raises(InputError, match="a prompt has token 260"):
        emulator.handle(Sample(Measure(own, {}), ("an <image> of",), 2, 0))


def test_another_models_tokenizer_is_refused(tiny):
    for config in ({"vocab_size": 200}, {"vocab_size": 1000, "eos_token_id": 999}):
        with pytest.raises(InputError, match=r"has 260 tokens, .* so it is another model's"):
            findings(tiny("llama", **config))
    (note,) = findings(tiny("llama", vocab_size=1000)).notes
    assert "260 tokens for an embedding of 1,000 rows" in note
