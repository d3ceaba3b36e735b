"""A given checkpoint in the emulator, and the figures that only the evidence needs."""

import math
from statistics import fmean

import numpy
import pytest
import torch
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.measure.memory import least_memory
from mpconsole.core.measure.protocol import Describe, FitLongWindow, Given, Measure, Setup
from mpconsole.core.measure.reading import Windows
from support.plain_models import assert_agrees, plain_network
from support.spoiling import fold_scales, save_changed
from support.tiny_models import byte_tokenizer, save_model


def noisy(tensors):
    """Every matrix, table and bias, and one norm."""
    generator = torch.Generator().manual_seed(0)
    norm = next(key for key, each in tensors.items() if each.ndim == 1 and "weight" in key)
    for key, tensor in tensors.items():
        if tensor.ndim > 1 or key.endswith("bias") or key == norm:
            tensor += 0.01 * torch.randn(tensor.shape, generator=generator)


def request(emulator, setup, folder, **fields):
    digest = emulator.handle(Describe(setup, str(folder))).digest
    return Measure(setup, {}, checkpoint=Given(str(folder), digest), **fields)


def networks(setup, folder, task="causal"):
    return plain_network(setup, task), plain_network(replace(setup, model=str(folder)), task)


@pytest.fixture
def changed(tiny, tmp_path):
    setup = tiny("llama")
    return setup, save_changed(setup.model, tmp_path / "theirs", noisy)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss", "bert"])
def test_it_gives_the_figures_of_plain_transformers(tiny, emulator, tmp_path, kind):
    setup, task = tiny(kind), "masked" if kind == "bert" else "causal"
    folder = save_changed(setup.model, tmp_path / "theirs", noisy)
    measured = emulator.handle(request(emulator, setup, folder))
    assert_agrees(measured, *networks(setup, folder, task), emulator.splits(setup).measured)
    assert max(emulator.handle(Measure(setup, {})).kl) < 1e-9  # the original is itself again


def test_it_gives_the_same_in_the_least_memory(changed, emulator):
    setup, folder = changed
    whole = emulator.handle(request(emulator, setup, folder))
    tight = replace(setup, memory=least_memory(emulator.model(setup).inventory, setup))
    assert not emulator.runner(tight).budget.resident
    assert emulator.handle(request(emulator, tight, folder)).kl == pytest.approx(whole.kl, rel=1e-3)


def test_perplexity_and_the_tail_of_kl_are_those_of_plain_transformers(changed, emulator):
    setup, folder = changed
    measured = emulator.handle(request(emulator, setup, folder))
    tokens = emulator.splits(setup).measured[: setup.windows].tokens
    with torch.no_grad():
        p, q = (each(tokens).logits[:, -16:].log_softmax(-1) for each in networks(setup, folder))
    figures = Windows.joined([measured], 16).figures()
    nll = [-each[:, :-1].gather(2, tokens[:, -15:, None]).mean().item() for each in (p, q)]
    assert fmean(measured.original_nll) == pytest.approx(nll[0], rel=1e-4)
    assert figures["perplexity"] == pytest.approx(math.exp(nll[1]), rel=1e-3)
    by_token = (p.exp() * (p - q)).sum(-1).numpy()
    assert figures["kl_p99"] == pytest.approx(numpy.percentile(by_token, 99, method="higher"), 1e-2)


def test_greedy_answers_part_where_two_real_generations_do(changed, emulator):
    setup, folder = changed
    measured = emulator.handle(request(emulator, setup, folder, answers=True))
    prompts = emulator.splits(setup).measured[: setup.windows].tokens[:, :10]
    answers = []
    for network in networks(setup, folder):
        tokens = prompts
        for _ in range(22):
            with torch.no_grad():
                tokens = torch.cat([tokens, network(tokens).logits[:, -1:].argmax(-1)], 1)
        answers.append(tokens[:, 10:])
    expected = (answers[0] == answers[1]).cumprod(1).sum(1).tolist()
    assert list(measured.greedy) == expected
    assert len(set(expected)) > 2


def test_a_long_window_scores_the_same_tokens_far_out(changed, emulator):
    setup, folder = changed
    assert emulator.handle(FitLongWindow(setup, 2048, None)).joined == 256 // 32
    measured = emulator.handle(request(emulator, setup, folder, picked=(0, 1, 2, 3), joined=4))
    short = emulator.splits(setup).measured[:4].tokens
    tokens = torch.cat([short[0, :1], short[:, 1:].flatten()])[None]  # one start of a text
    with torch.no_grad():
        p, q = (each(tokens).logits[0, 1:].log_softmax(-1) for each in networks(setup, folder))
    expected = (p.exp() * (p - q)).sum(-1).view(4, 31)[:, -16:].mean(1)
    assert measured.kl == pytest.approx(expected.tolist(), rel=2e-3)


def test_only_the_first_of_joined_windows_keeps_the_mark_of_a_texts_start(tiny, emulator):
    windows = emulator.splits(tiny("llama")).measured[:4]
    windows.tokens[:, 0] = 1
    long = windows.end_to_end(2)
    assert long.tokens.shape == (2, 63)
    assert long.tokens[long.scored].tolist() == windows.tokens[windows.scored].tolist()


def test_the_noise_floor_is_that_of_transformers_in_bf16(tiny, emulator):
    setup = tiny("llama")
    floor = fmean(emulator.handle(Measure(setup, {}, noise_floor=True)).kl)
    network, windows = plain_network(setup, "causal"), emulator.splits(setup).measured[:8]
    in_bf16 = type(network).from_pretrained(setup.model, dtype=torch.bfloat16)
    with torch.no_grad():
        logits = (each(windows.tokens).logits[windows.scored] for each in (network, in_bf16))
        p, q = (each.float().log_softmax(-1) for each in logits)
    assert floor == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.5)


def test_each_window_of_the_default_text_knows_its_kind(tiny, emulator):
    splits = emulator.splits(Setup(model=tiny("llama").model))
    texts = {path.stem: path.read_text() for path in (CONFIGS / "text").glob("*.txt")}
    middles = byte_tokenizer(masked=False).batch_decode(splits.measured.tokens[:, 90:102])
    right = [
        each.strip("\ufffd") in texts[kind]
        for each, kind in zip(middles, splits.kinds, strict=True)
    ]
    assert sum(right) >= len(right) - 2  # one may lie across the end of a file
    assert set(splits.kinds) == set(texts)


def test_another_model_of_the_same_shape_is_refused(tiny, emulator, tmp_path):
    def drawn_anew(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1:
                tensor.normal_(std=0.15)

    def trained_further(tensors):
        for tensor in tensors.values():
            tensor *= 1.03

    setup = tiny("llama")
    for change, why in ((drawn_anew, "unrelated"), (trained_further, "other training")):
        folder = save_changed(setup.model, tmp_path / change.__name__, change)
        with pytest.raises(InputError, match=f"was not made from .*{why}"):
            emulator.handle(Describe(setup, str(folder)))
    folded = save_changed(setup.model, tmp_path / "folded", fold_scales)
    assert fmean(emulator.handle(request(emulator, setup, folded)).kl) < 0.01


def test_a_checkpoint_that_changes_under_a_run_is_refused(changed, emulator):
    setup, folder = changed
    asked = request(emulator, setup, folder)
    save_changed(folder, folder, noisy)
    with pytest.raises(InputError, match="has changed since this run began"):
        emulator.handle(asked)


def test_a_changed_bias_after_the_head_stays_out_of_the_reference(tiny, emulator, tmp_path):
    setup = tiny("esm")
    folder = save_changed(setup.model, tmp_path / "q", lambda t: t["lm_head.bias"].normal_())
    measured = emulator.handle(request(emulator, setup, folder))
    assert_agrees(measured, *networks(setup, folder, "masked"), emulator.splits(setup).measured)


def test_a_long_window_keeps_within_a_limit_of_another_name(tiny, emulator, tmp_path):
    sizes = {"vocab_size": 260, "d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 128}
    setup = replace(tiny("llama"), model=str(save_model(tmp_path / "mpt", "mpt", sizes)))
    assert emulator.handle(FitLongWindow(setup, 2048, None)).joined == 4
