"""What a model writes: for its own calibration, and beside its lowered self."""

import pytest
import torch
from msgspec.structs import replace

from mpconsole.backends.model import calibration, loading
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.samples import token_text
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Measure, Round, Sample
from support.plain_models import plain_network, values_of
from support.tiny_models import byte_tokenizer, save_llama

HIGH, LOW = "accurate", "accurate:w=bfp4"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content[:9] }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr("mpconsole.backends.model.matrices.has_bfloat16", lambda _: False)


@pytest.fixture
def chatty(tiny, tmp_path):
    source = save_llama(tmp_path / "chatty")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    return replace(tiny("llama"), model=str(source))


def tokenizer_of(emulator, setup):
    return loading.load_tokenizer(setup, emulator.model(setup).folder)


def own_text(emulator, setup, count, splits=None):
    with torch.no_grad():
        runner, splits = emulator.runner(setup), splits or emulator.splits(setup)
        return calibration.own_text(runner, splits, setup, count)


def test_the_text_is_drawn_from_the_model_after_varied_starts(emulator, chatty):
    tokens = own_text(emulator, chatty, 90)
    texts = tokenizer_of(emulator, chatty).batch_decode(tokens, skip_special_tokens=True)
    assert len(set(texts)) == 90
    assert [text.startswith("[u]") and "[a]" in text for text in texts] == [False, False, True] * 30
    with torch.no_grad():
        log_p = plain_network(chatty, "causal")(tokens).logits[:, 20:-1].log_softmax(-1)
    surprise = -log_p.gather(2, tokens[:, 21:, None]).mean().item()
    assert surprise == pytest.approx(-(log_p.exp() * log_p).sum(-1).mean().item(), abs=0.08)


def test_more_text_carries_on_from_what_is_cached(emulator, chatty, monkeypatch):
    few, rows, write = own_text(emulator, chatty, 5), [], LanguageModel.write
    monkeypatch.setattr(LanguageModel, "write", lambda *a: rows.append(len(a[1])) or write(*a))
    assert torch.equal(own_text(emulator, chatty, 8)[:5], few)
    assert torch.equal(own_text(emulator, chatty, 3), few[:3])
    assert rows == [3]


def test_a_text_that_repeats_a_measured_window_is_left_out(emulator, chatty):
    tokens, splits = own_text(emulator, chatty, 3), emulator.splits(chatty)
    echo = tokens[1:2].roll(-5, 1)
    splits = type(splits)(Windows(echo, echo > 0), splits.calibration)
    assert torch.equal(own_text(emulator, chatty, 3, splits), tokens[::2])


def test_effort_sets_the_text_by_the_widest_matrix(emulator, tiny):
    setup = tiny("llama")
    names = tuple(emulator.model(setup).matrices)[:2]
    quick, normal = (
        emulator.handle(Round(setup, HIGH, LOW, names, effort=effort))
        for effort in ("quick", "normal")
    )
    assert (quick.tokens, normal.tokens) == (32 * 32, 32 * 64)
    assert quick.digest != normal.digest


def test_a_sample_is_each_models_likeliest_text(emulator, chatty):
    low = dict.fromkeys(emulator.model(chatty).matrices, LOW)
    found = emulator.handle(Sample(Measure(chatty, low), ("Hello",), 12, 2))
    tokenizer, original = tokenizer_of(emulator, chatty), plain_network(chatty, "causal")
    lowered = plain_network(chatty, "causal").requires_grad_(False)
    for name, matrix in emulator.model(chatty).matrices.items():
        lowered.get_parameter(name).copy_(values_of(matrix))
    prompt = torch.tensor([[1, *tokenizer.encode("[u]Hello[a]")]])
    one, other = (
        network.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :]
        for network in (original, lowered)
    )
    (text,) = found.continuations
    assert text.shared + text.original == tokenizer.decode(one, skip_special_tokens=True)
    assert text.shared + text.lowered == tokenizer.decode(other, skip_special_tokens=True)
    assert text.shared_tokens == (one != other).nonzero()[0].item()

    windows = emulator.splits(chatty).measured[: chatty.windows]
    with torch.no_grad():
        p, q = (n(windows.tokens).logits[:, 16:].log_softmax(-1) for n in (original, lowered))
    kl = (p.exp() * (p - q)).sum(-1)
    assert [each.kl for each in found.passages] == pytest.approx(
        kl.amax(1).topk(2)[0].tolist(), rel=1e-3
    )
    row, place = divmod(kl.argmax().item(), 16)
    worst = found.passages[0]
    assert worst.before == tokenizer.decode(windows.tokens[row, : 17 + place])
    assert worst.original[0][1] == pytest.approx(p[row, place].exp().max().item(), rel=1e-3)
    assert worst.lowered[0][1] == pytest.approx(q[row, place].exp().max().item(), rel=1e-3)


def test_prompts_that_are_written_together_get_the_texts_that_they_would_alone(emulator, chatty):
    trial = Measure(chatty, dict.fromkeys(emulator.model(chatty).matrices, LOW))
    prompts = "A much longer prompt than the others", "Hello", "Hi", "Good day"

    def texts(*some):
        return emulator.handle(Sample(trial, some, 8, 0, chat=False)).continuations

    assert texts(*prompts) == tuple(texts(prompt)[0] for prompt in prompts)


def test_a_streamed_sample_reads_each_matrix_once_where_memory_allows(chatty, monkeypatch):
    def readings(budget):
        monkeypatch.setattr(memory, "budget", lambda *_, **__: budget)
        emulator = Emulator()
        matrices = emulator.runner(chatty).model.matrices
        matrix, read = next(iter(matrices.values())), []
        source = matrix.source
        monkeypatch.setattr(matrix, "source", lambda *given: read.append(1) or source(*given))
        request = Sample(Measure(chatty, dict.fromkeys(matrices, LOW)), ("Hello",), 12, 0)
        return emulator.handle(request), len(read)

    roomy, once = readings(memory.Budget(False, 0, 0, idle=1 << 30))
    tight, often = readings(memory.Budget(False, 0, 0))
    assert roomy == tight
    assert once == 2 < often  # for the original, and for the lowered model


def test_tokens_that_are_parts_of_a_character_can_be_told_apart():
    tokenizer = byte_tokenizer(masked=False)
    tokens = tokenizer.encode(" é", add_special_tokens=False)
    assert [token_text(token, tokenizer) for token in tokens] == [" ", "Ã", "©"]
