"""Several levels and the KV cache's formats, scored in one pass."""

from statistics import fmean

import pytest
from msgspec.structs import replace

from mpconsole.backends.model import loading, matrices, scoring
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Measure, Score
from support.rounding import HIGH, TinyRounding

LOW = "accurate:w=bfp4"
MIDDLE = ("accurate:w=bfp8", "LoFi+fp32", "accurate:a=bfp4")  # weights, fidelity, activations


@pytest.mark.parametrize("high", [HIGH, "HiFi2+fp32"])
def test_one_pass_gives_each_level_the_scores_of_a_pass_of_its_own(
    emulator, tiny, monkeypatch, high
):
    setup = replace(tiny("llama"), score_windows=8)
    passes, sweep = [], scoring.sweep
    monkeypatch.setattr(scoring, "sweep", lambda *a: passes.append(sweep(*a)))
    alone = [emulator.handle(Score(setup, high, level)).scores for level in (*MIDDLE, LOW)]
    passes.clear()
    together = emulator.handle(Score(setup, high, LOW, middle=MIDDLE, kv_caches=("bfp8",)))
    assert len(passes) == 1
    for got, expected in zip((*together.middle, together.scores), alone, strict=True):
        assert got == pytest.approx(expected, rel=1e-3)


def test_each_levels_scores_predict_its_kl(emulator, tiny):
    setup = replace(tiny("llama"), windows=32, score_windows=32)
    scores = emulator.handle(Score(setup, HIGH, LOW, middle=MIDDLE))
    weights = emulator.model(setup).inventory.weights
    for level, by_name in zip(MIDDLE, scores.middle, strict=True):
        predicted = sum(by_name[weight.name] * weight.elements for weight in weights)
        measured = fmean(emulator.handle(Measure(setup, dict.fromkeys(by_name, level))).kl)
        # LoFi shrinks all of a matmul's outputs alike, which these narrow norms mostly undo.
        assert 1 / 2 < predicted / measured < (3 if "LoFi" in level else 2), level


def test_rounding_scores_a_middle_level_as_a_plain_cast(tmp_path):
    tiny = TinyRounding(tmp_path, num_hidden_layers=1)
    tiny.setup = replace(tiny.setup, score_windows=3)  # too few for an unusual window
    (middle,) = tiny.round(middle=MIDDLE[:1]).middle
    assert middle == tiny.emulator.handle(Score(tiny.setup, HIGH, MIDDLE[0])).scores
    assert tiny.round().middle == ()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_kv_formats_score_predicts_its_kl(emulator, tiny, kind):
    setup = replace(tiny(kind), windows=32, score_windows=32)
    scores = emulator.handle(Score(setup, HIGH, LOW, kv_caches=("bf16", "bfp8", "bfp4"))).kv_caches
    assert scores.pop("bf16") == fmean(
        emulator.handle(Measure(replace(setup, kv_cache="bf16"), {})).kl
    )
    for name, predicted in scores.items():
        measured = fmean(emulator.handle(Measure(replace(setup, kv_cache=name), {})).kl)
        assert 1 / 2 < predicted / measured < 2, name


def test_a_tokens_share_of_the_kv_cache_is_counted(emulator, tiny):
    layers, keys_and_values, head = 3, 2, 8
    for kind, heads in (("llama", 2), ("gpt2", 4), ("bert", 0)):
        inventory = emulator.model(tiny(kind)).inventory
        assert inventory.kv_elements == layers * keys_and_values * heads * head
    assert emulator.handle(Score(tiny("bert"), HIGH, LOW, kv_caches=("bfp8",))).kv_caches == {}


def test_another_kv_format_costs_only_a_forward_pass(emulator, tiny, monkeypatch, capsys):
    setup = replace(tiny("llama"), kv_cache="bfloat8_b")
    low = dict.fromkeys(emulator.model(setup).matrices, LOW)
    request = Measure(replace(setup, kv_cache="bfloat4_b"), low)
    before, cold = emulator.handle(Measure(setup, low)), Emulator().handle(request)
    capsys.readouterr()
    monkeypatch.delattr(matrices, "cast_weights")
    monkeypatch.delattr(loading, "load_tokenizer")
    monkeypatch.delattr(loading, "load_network")
    assert emulator.handle(request) == cold != before
    assert "with the reference" not in capsys.readouterr().out
