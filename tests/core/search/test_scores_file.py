import json

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.ladder import build_ladder
from mpconsole.core.search.scores import read_scores
from support.inventories import decoder

PLAN = Plan.all_high(decoder(layers=2), load_target("tt-xla"))
NAMES = [weight.name for weight in PLAN.weights]


def read(tmp_path, scores, plan=PLAN):
    (tmp_path / "scores.json").write_text(json.dumps(scores))
    return read_scores(tmp_path / "scores.json", plan)


def lowering_order(sensitivity):
    ladder = build_ladder(PLAN, PLAN.groups, sensitivity.scores)
    return [rung.weights[0] for rung in ladder.rungs]


@pytest.mark.parametrize(
    "score",
    [lambda at: 0.5**at, lambda at: at + 1, lambda at: 0, lambda at: -at, lambda at: str(99 - at)],
    ids=["falling", "ranks", "zeros", "negative", "text"],
)
def test_the_files_order_decides(tmp_path, score):
    sensitivity = read(tmp_path, {name: score(at) for at, name in enumerate(NAMES)})
    assert lowering_order(sensitivity) == [group.names[0] for group in reversed(PLAN.groups)]
    assert sensitivity.warnings == ()


def test_a_file_sorted_by_name_is_read_by_its_numbers(tmp_path):
    scores = {name: 0.5**at for at, name in enumerate(NAMES)}
    sensitivity = read(tmp_path, dict(sorted(scores.items())))
    assert sensitivity.scores == scores
    assert "sorted by name" in sensitivity.warnings[0]


def test_a_file_with_the_least_sensitive_first_is_not_read_silently(tmp_path):
    sensitivity = read(tmp_path, {name: 1e-9 * 2**at for at, name in enumerate(reversed(NAMES))})
    assert "disagree with its order" in sensitivity.warnings[0]


def test_tt_xlas_own_file_fits_its_model_alone(cases, tmp_path):
    scores = json.loads((cases / "sensitivity_SmolLM2-135M-Instruct.json").read_text())
    plans = {n: Plan.all_high(decoder(layers=n), PLAN.target) for n in (28, 30, 32)}
    assert read(tmp_path, scores, plans[30]).scores == scores
    for layers, cause in ((28, "has no model.layers.29"), (32, "nothing in layer 30")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path, scores, plans[layers])


@pytest.mark.parametrize("scores", [[], {}, {NAMES[0]: None}, {NAMES[0]: float("nan")}])
def test_what_is_no_scores_file(tmp_path, scores):
    with pytest.raises(InputError, match=r"scores\.json"):
        read(tmp_path, scores)
