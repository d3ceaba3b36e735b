"""tt-xla's protocol: one window at the start of a book, against a bf16 reference."""

import bz2
from statistics import fmean

import pytest
import torch
import transformers
from msgspec.structs import replace

from mpconsole.backends.formats import quantize
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Measure, Round
from support import tiny_models
from support.plain_models import plain_network

BOOK = "\ufeffA Tale of No City\r\n\r\nNothing happened there, and then it happened again."
LOW = "accurate:w=bfp4"


@pytest.fixture
def one_window(tiny, tmp_path):
    book = tmp_path / "book.txt.bz2"
    book.write_bytes(bz2.compress(BOOK.encode()))
    return lambda kind="llama": replace(tiny(kind), corpus=str(book), protocol="tt-xla")


def test_it_scores_the_predictions_of_the_windows_second_half(emulator, one_window):
    setup = one_window()
    low = dict.fromkeys(emulator.model(setup).matrices, LOW)
    measurement = emulator.handle(Measure(setup, low))

    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model)
    tokens = torch.tensor([tokenizer.encode(BOOK.replace("\r", ""))[:32]])
    assert torch.equal(emulator.splits(setup).measured.tokens, tokens[:, :31])
    reference = transformers.AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.bfloat16)
    rounded = plain_network(setup, "causal")
    for values in (rounded.get_parameter(name).data.T for name in low):
        values.copy_(quantize(values, "bfp4"))
    with torch.no_grad():
        expected, got = (network(tokens).logits[0, 15:31] for network in (reference, rounded))
    chosen = got.argmax(-1, keepdim=True)
    top1 = 100 * (expected.argmax(-1, keepdim=True) == chosen).sum().item() / 16
    top5 = 100 * (expected.topk(5).indices == chosen).sum().item() / 16
    assert (measurement.top1, measurement.top5, measurement.available) == ((top1,), (top5,), 1)
    assert top1 < top5


def test_only_trials_read_the_book(emulator, one_window):
    setup = one_window()
    default, names = setup.on_default_text(), ("model.layers.0.mlp.up_proj.weight",)
    assert 0 < fmean(emulator.handle(Measure(setup, {})).kl) < 1e-2  # the reference is bf16
    low = dict.fromkeys(names, LOW)
    on_each = [
        (
            emulator.handle(Measure(s, low, s.on_default_text())),
            emulator.handle(Round(s, "accurate", LOW, names)),
        )
        for s in (setup, default)
    ]
    assert on_each[0] == on_each[1]


def test_a_model_that_ignores_the_cache_keeps_its_context(emulator, one_window, tmp_path):
    folder = tiny_models.save_model(tmp_path / "mamba", "mamba", tiny_models.DECODER)
    assert emulator.handle(Measure(replace(one_window(), model=str(folder)), {})).kl[0] < 1e-2


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("bert", {}, "needs a causal model"),
        ("llama", {"scored_tokens": 32}, "score fewer than 32"),
        ("llama", {"window_tokens": 128}, "too short: it has 73 tokens"),
    ],
)
def test_what_it_cannot_measure_is_refused(emulator, one_window, kind, changes, message):
    with pytest.raises(InputError, match=message):
        emulator.handle(Measure(replace(one_window(kind), **changes), {}))
