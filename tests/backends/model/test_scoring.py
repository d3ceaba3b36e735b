from statistics import fmean

import pytest
import torch
from msgspec.structs import replace

from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.scoring import score_weights
from mpconsole.core.measure.protocol import Measure, Score

HIGH, LOW = "accurate", "accurate:w=bfp4"


def predicted(emulator, setup, scores, names):
    matrices = emulator.model(setup).matrices
    return sum(scores[name] * matrices[name].weight.elements for name in names)


@pytest.mark.parametrize(
    ("kind", "part", "low"),
    [
        ("llama", "layers", LOW),
        ("llama", "layers", "accurate:w=nvfp4:a=nvfp4"),
        ("llama", "layers", "LoFi:w=bfp4"),
        ("llama", "layers", "accurate:w=mxfp4"),
        ("gpt2", "h.", LOW),
        # A random encoder's tokens are nearly equal, so their errors add up.
        ("bert", "layer.", LOW),
        ("esm", "lm_head", LOW),
        ("mixtral", "experts", LOW),
        # In the last layer, where no router follows that could choose other experts.
        ("gpt_oss", "1.mlp.experts", LOW),
        ("mixtral", "lm_head", LOW),
    ],
)
def test_scores_predict_the_added_kl(emulator, tiny, kind, part, low):
    setup = replace(tiny(kind), windows=64, score_windows=64, calibration_windows=64)
    scores = emulator.handle(Score(setup, HIGH, low)).scores
    names = [name for name in scores if part in name]
    measured = fmean(emulator.handle(Measure(setup, dict.fromkeys(names, low))).kl)
    # These models are so narrow that the outputs' errors do not quite average out.
    assert 2 / 3 < predicted(emulator, setup, scores, names) / measured < 3 / 2


def test_scores_are_seeded_ranked_and_cover_every_weight(emulator, tiny):
    setup = tiny("llama")
    first = emulator.handle(Score(setup, HIGH, LOW)).scores
    assert first.keys() == {weight.name for weight in emulator.model(setup).inventory.weights}
    assert list(first.values()) == sorted(first.values(), reverse=True)
    assert min(first.values()) > 0
    emulator.handle(Measure(setup, dict.fromkeys(first, "LoFi:w=bfp4")))
    assert emulator.handle(Score(setup, HIGH, LOW)).scores == first
    assert emulator.handle(Score(replace(setup, seed=1), HIGH, LOW)).scores != first


def test_bfloat16_and_float32_gradients_agree(emulator, tiny, monkeypatch):
    scores = []
    for halved in (True, False):
        monkeypatch.setattr(
            "mpconsole.backends.model.matrices.has_bfloat16", lambda _, halved=halved: halved
        )
        scores.append(emulator.handle(Score(tiny("gpt2"), HIGH, LOW)).scores)
    assert scores[0] == pytest.approx(scores[1], rel=0.05)
    assert scores[0] != scores[1]


def test_scores_after_rounding_are_of_the_rounded_values(emulator, tiny, tmp_path):
    # Too few windows for an unusual one, which would tie each weight's scale to the others'.
    setup, name = replace(tiny("llama"), score_windows=3), "model.layers.1.mlp.up_proj.weight"
    store = RoundedWeights(tmp_path / "bfloat4_b-key")
    store.save(name, torch.zeros(emulator.model(setup).matrices[name].weight.shape))
    plain = emulator.handle(Score(setup, HIGH, LOW)).scores
    rounded = emulator.handle(Score(setup, HIGH, LOW, str(store.folder))).scores
    assert rounded.pop(name) > 10 * plain.pop(name)
    assert rounded == plain


def test_unusual_windows_change_the_proportions_but_not_the_total(emulator, tiny):
    setup = tiny("llama")
    runner, calibration = emulator.runner(setup), emulator.splits(setup).calibration
    request = Score(replace(setup, score_windows=4), HIGH, LOW)
    with torch.no_grad():
        fair = score_weights(runner, calibration[:3], request, None).scores
        mixed = score_weights(runner, calibration, request, None).scores
    assert mixed != pytest.approx(fair, rel=0.01)
    total = predicted(emulator, setup, fair, fair)
    assert predicted(emulator, setup, mixed, mixed) == pytest.approx(total)


def test_no_change_in_precision_scores_zero(emulator, tiny):
    assert set(emulator.handle(Score(tiny("llama"), LOW, LOW)).scores.values()) == {0}
