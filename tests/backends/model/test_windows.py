import gzip
import json
import random
import re
from copy import deepcopy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from msgspec.structs import replace

from mpconsole.backends.model import tokenising
from mpconsole.backends.model.loading import load_tokenizer
from mpconsole.backends.model.windows import Windows, cut_splits, deal
from mpconsole.core.errors import InputError
from mpconsole.core.measure.corpus import corpus_digest, read_corpus
from mpconsole.core.measure.protocol import Setup


def tokenizer_of(setup):
    return deepcopy(load_tokenizer(setup, Path(setup.model)))  # some tests change it


def cut(setup, task="causal", **changes):
    return cut_splits(replace(setup, **changes), tokenizer_of(setup), task)


@pytest.mark.parametrize("numbers", [2_000, 200_000], ids=["whole", "sampled"])
def test_splits_never_overlap(tiny, tmp_path, numbers):
    text = "".join(f"{number:06} " for number in range(numbers))
    (tmp_path / "numbers.txt").write_text(text)
    setup = tiny("llama")
    splits = cut(setup, corpus=str(tmp_path / "numbers.txt"))
    parts = (splits.measured, splits.calibration)
    assert list(map(len, parts)) == [40, 32]
    windows = tokenizer_of(setup).batch_decode(torch.cat([part.tokens[:, 1:] for part in parts]))
    starts = [text.index(window) for window in windows]
    assert torch.tensor(sorted(starts)).diff().min() >= 31  # after the BOS
    assert max(starts[:8]) - min(starts[:8]) > len(text) / 4


@pytest.mark.parametrize(
    ("pieces", "sizes"),
    [(72, [64, 8]), (76, [68, 8]), (164, [114, 50]), (400, [160, 240]), (999, [160, 256])],
)
def test_a_short_text_is_shared_between_the_splits(pieces, sizes):
    tokens = torch.arange(pieces)[:, None]
    splits = deal(Windows(tokens, tokens >= 0), Setup(model=""))
    assert [len(splits.measured), len(splits.calibration)] == sizes
    dealt = torch.cat([splits.measured.tokens, splits.calibration.tokens])
    assert torch.equal(dealt, tokens[: sum(sizes)])


def test_the_seed_alone_decides_the_windows(tiny):
    first = cut(tiny("llama")).measured
    assert torch.equal(first.tokens, cut(tiny("llama"), calibration_windows=9).measured.tokens)
    assert not torch.equal(first.tokens, cut(tiny("llama"), seed=1).measured.tokens)
    assert first.scored.tolist() == [[False] * 16 + [True] * 16] * 40


@pytest.mark.parametrize("rows_each", [1, 2])
def test_the_most_unusual_windows_are_unusual_in_different_ways(rows_each):
    prose, twins, other = [[1, 2, 3]] * 4, [[7, 8, 20], [7, 8, 21]], [[1, 30, 31]] * 2
    tokens = torch.tensor([*other, *prose, *twins]).repeat_interleave(rows_each, 0)
    windows = Windows(tokens, torch.ones_like(tokens, dtype=torch.bool), rows_each)
    assert windows.most_unusual(1).tokens.tolist() == [twins[0]] * rows_each
    assert windows.most_unusual(2).tokens[::rows_each].tolist() == [other[0], twins[0]]
    assert torch.equal(windows.most_unusual(99).tokens, tokens)


def test_masked_windows_hide_each_scored_position_once(tiny):
    setup = tiny("esm")
    tokenizer, windows = tokenizer_of(setup), cut(setup, "masked").measured[:8]
    assert torch.equal(windows.tokens == tokenizer.mask_token_id, windows.scored)
    assert windows.scored.sum(1).max() <= 0.15 * 32
    times = windows.scored.view(8, -1, 32).sum(1)
    assert (times.max(), times.sum(1).tolist()) == (1, [16] * 8)
    sequences = read_corpus(setup.corpus).documents
    for window in windows.tokens.view(8, -1, 32).amin(1):  # the mask has the largest id
        first, *residues, last = tokenizer.convert_ids_to_tokens(window)
        assert (first, last) == ("<cls>", "<eos>")
        assert any("".join(residues) in sequence for sequence in sequences)


@pytest.mark.parametrize(
    ("text", "windows"), [("Too short.", 0), ("thirty-one letters, and spaces " * 999, 1)]
)
def test_a_short_or_repetitive_corpus_is_refused(tiny, tmp_path, text, windows):
    (tmp_path / "short.txt").write_text(text)
    with pytest.raises(InputError, match=f"too short: it gives {windows} different .* 24 are"):
        cut(tiny("llama"), corpus=str(tmp_path / "short.txt"))


def test_a_protein_model_refuses_prose(tiny):
    with pytest.raises(InputError, match=r"does not know .* the default text.*FASTA"):
        cut(tiny("esm"), "masked", corpus="")


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


def test_a_bos_that_the_tokenizer_leaves_out_starts_every_window(tiny):
    setup = tiny("llama")
    tokenizer = tokenizer_of(setup)

    def starts():
        return set(cut_splits(setup, tokenizer, "causal").measured.tokens[:, 0].tolist())

    assert starts() == {tokenizer.bos_token_id}
    tokenizer.chat_template = "{{ bos_token }}" + TEMPLATE
    assert starts() == {tokenizer.bos_token_id}
    tokenizer.chat_template = TEMPLATE.replace("[", "<s>")  # it opens each turn, as SmolLM2's does
    assert tokenizer.bos_token_id not in starts()
    tokenizer.chat_template, tokenizer.bos_token = None, tokenizer.eos_token  # as GPT-2's is
    assert tokenizer.bos_token_id not in starts()


def test_chats_go_through_the_models_template(tiny, tmp_path):
    setup = replace(tiny("llama"), corpus=str(tmp_path / "chats.json"))
    tokenizer = tokenizer_of(setup)

    def text(*systems):
        records = [
            {"instruction": f"{n}", "output": f"{n * n}", "system": systems[n % len(systems)]}
            for n in range(400)
        ]
        Path(setup.corpus).write_text(json.dumps(records))
        return "".join(
            tokenizer.batch_decode(cut_splits(setup, tokenizer, "causal").measured.tokens)
        )

    assert "[user]" not in text("")
    tokenizer.chat_template = TEMPLATE
    assert re.search(r"\[user\]\d+\[assistant\]\d", text(""))
    assert re.search(r"\[user\]kind\n\n\d+\[assistant\]\d", text("kind"))
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    assert "01 Jan 2025[user]" in text("")
    tokenizer.chat_template = "{{ raise_exception('no chats') }}"
    assert re.search(r"kind\n\d+\n\d", text("kind"))


def numbered_lines(count, **more):
    return "".join(json.dumps({"text": f"{n:09} " * 3} | more) + "\n" for n in range(count))


def test_the_splits_say_what_was_read(tiny, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(numbered_lines(100, title="Some words") + '{"text": ""}\n{"text": "cu')
    intake = cut(tiny("llama"), corpus=str(path)).intake
    assert str(intake) == (
        f"read {path}: 100 records, 3,200 tokens, from text and not from title; "
        "skipped 1 empty record, 1 cut last line"
    )
    assert intake.digest != cut(tiny("llama"), corpus=str(path), seed=1).intake.digest
    with pytest.raises(InputError, match="too short: it gives 12 different"):
        cut(tiny("llama"), corpus=str(path), corpus_field="title")


def test_a_sampled_corpus_has_all_its_records_counted_and_its_tokens_estimated(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(tokenising, "SAMPLE_CHARACTERS", 20_000)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(numbered_lines(2000).encode(), 1))
    intake = cut(tiny("llama"), corpus=str(tmp_path / "a.jsonl.gz")).intake
    assert (intake.records, intake.tokens) == (2000, 2000 * 32 - 2)
    assert intake.sampled_tokens == pytest.approx(tokenising.SAMPLE_CHARACTERS, rel=0.05)


def test_sequences_that_are_too_short_are_counted(tiny, tmp_path):
    path = tmp_path / "a.fasta"
    path.write_text(Path(tiny("esm").corpus).read_text() + "\n>short\nMKT\n>none\n")
    intake = cut(tiny("esm"), "masked", corpus=str(path)).intake
    assert (intake.records, intake.unit) == (100, "sequence")
    assert intake.skipped == {"empty sequence": 1, "sequence (shorter than a window)": 1}


def test_one_long_chat_among_many_short_ones_is_enough(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "SAMPLE_CHARACTERS", 0)
    long = " ".join(map(str, range(20_000)))
    records = [{"question": "q", "answer": answer} for answer in (*["a"] * 200, long)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    setup = replace(tiny("llama"), corpus=str(tmp_path / "a.json"))
    tokenizer = tokenizer_of(setup)
    tokenizer.chat_template = TEMPLATE
    assert len(cut_splits(setup, tokenizer, "causal").measured) == setup.most_windows


def test_a_long_text_is_tokenised_in_parts_to_the_same_tokens(tiny, monkeypatch):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    # As Llama 2's, it marks the start of whatever it is given.
    inner.normalizer = tokenizers.normalizers.Prepend("▁")
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    inner.train([tiny("llama").corpus], tokenizers.trainers.BpeTrainer(show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    corpus, lengths = read_corpus(tiny("llama").corpus), []
    whole = tokenising.Cutter(tokenizer, 32, 999, random.Random(0), 10**6).cut(corpus)
    encode = type(tokenizer).__call__

    def noting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", noting)
    assert tokenising.Cutter(tokenizer, 32, 999, random.Random(0), 1000).cut(corpus) == whole
    assert max(lengths) < 1300 < len(corpus.documents[0])


def test_a_corpus_is_cut_once_until_it_changes(tiny, tmp_path, monkeypatch):
    path = tmp_path / "a.fasta"
    path.write_text(Path(tiny("esm").corpus).read_text())
    first = cut(tiny("esm"), "masked", corpus=str(path))
    with monkeypatch.context() as patch:
        patch.delattr(tokenising.Cutter, "cut")
        assert cut(tiny("esm"), "masked", corpus=str(path)).intake == first.intake
    path.write_text(path.read_text().replace("A", "G"))
    assert cut(tiny("esm"), "masked", corpus=str(path)).intake.digest != first.intake.digest


def test_a_run_keeps_its_windows_while_a_log_grows(tiny, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(numbered_lines(100))
    first = cut(tiny("llama"), corpus=str(path))
    pinned = {"corpus": str(path), "corpus_revision": corpus_digest(str(path))}
    path.write_text(numbered_lines(200))
    assert torch.equal(cut(tiny("llama"), **pinned).measured.tokens, first.measured.tokens)
    assert cut(tiny("llama"), corpus=str(path)).intake.records == 200
