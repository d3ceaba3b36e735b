import json
import os
import shutil
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control
from mpconsole.core.search.ladder import build_ladder
from mpconsole.core.search.scores import read_scores, why_foreign
from mpconsole.core.search.space import search_space
from mpconsole.core.search.spec import SearchSpec
from support import tiny_models
from support.checkout import COMMAND, SMALL, SMALL_OPTIONS
from support.commands import document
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


def search_of(checkout, model=None, **settings):
    model = str(model or checkout.inventory.model)
    return SearchSpec(workdir=str(checkout.folder), model=model, **SMALL, **settings)


def test_the_scores_of_another_model_of_the_same_name_are_not_used(checkout, tmp_path):
    ours = shutil.copytree(checkout.inventory.model, tmp_path / "a" / "Tiny")
    other = tiny_models.save_llama(tmp_path / "b" / "Tiny", num_hidden_layers=3)
    scoring = document("score", "--model", ours, *SMALL_OPTIONS, cwd=checkout.folder)
    written = checkout.scores.read_text()

    def reason(model, target=PLAN.target):
        return why_foreign(checkout.scores, search_of(checkout, model), target)

    arguments = ("--model", other, "--command", COMMAND, "--share", 0.5, *SMALL_OPTIONS)
    run = document("search", *arguments, cwd=checkout.folder)
    assert control.open_run(run["run"]).fact("scored_by", str) == "the emulator"
    assert any(f"not used: they were made for {ours}" in told for told in run["warnings"])
    assert checkout.scores.read_text() == written
    assert reason(ours) == ""
    assert "other formats" in reason(ours, replace(PLAN.target, low=PLAN.target.high))

    note = checkout.scores.with_suffix(".origin")
    aside = note.rename(tmp_path / "note")
    assert (reason(ours), reason(other)) == ("", f"run 1 made them for {ours}")
    assert reason(ours, load_target("vllm")) == "run 1 made them for tt-xla"
    (ours / "model.safetensors").touch()
    checkout.scores.touch()
    assert reason(ours) == "the model has changed since run 1 made them"

    aside.rename(note)
    control.delete(control.open_run(scoring["run"]))
    assert reason(ours) == "they were made for another revision of the model"

    # As when tt-xla's script writes over the file, and leaves the note.
    checkout.scores.write_text(json.dumps(dict.fromkeys(json.loads(written), 1.0)))
    assert reason(other) == ""


def test_a_file_of_unknown_origin_is_used_unless_it_is_older_than_the_weights(checkout):
    spec = search_of(checkout)
    assert search_space(spec, PLAN.target).sensitivity.source == str(checkout.scores)
    os.utime(checkout.scores, (0, 0))
    space = search_space(spec, PLAN.target)
    assert (space.sensitivity, space.emulable) == (None, True)
    assert space.start.warnings[-1].endswith("they are older than the model's weights")
    named = search_space(replace(spec, scores=str(checkout.scores)), PLAN.target)
    assert named.sensitivity.source == str(checkout.scores)


def test_a_file_with_other_weights_is_passed_over_unless_it_was_asked_for(checkout):
    checkout.scores.write_text(json.dumps({"transformer.h.0.mlp.c_fc.weight": 1.0}))
    assert search_space(search_of(checkout), PLAN.target).sensitivity is None
    with pytest.raises(InputError, match="scores of another model"):
        search_space(search_of(checkout, scores=str(checkout.scores)), PLAN.target)


def test_a_download_outdates_a_file_only_if_it_follows_another_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("mpconsole.core.measure.models.hub_cache", lambda: tmp_path)
    repository, scores = tmp_path / "models--owner--Tiny", tmp_path / "scores.json"
    scores.write_text(json.dumps({NAMES[0]: 1.0}))
    spec = SearchSpec(workdir=str(tmp_path), model="owner/Tiny")

    def download(revision, when):
        config = Path(repository, "snapshots", revision, "config.json")
        config.parent.mkdir(parents=True)
        config.write_text("{}")
        os.utime(config, (when, when))

    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("new")
    download("new", time.time() + 60)
    assert why_foreign(scores, spec, PLAN.target) == ""
    download("old", 0)
    assert why_foreign(scores, spec, PLAN.target) == "they are older than the model's weights"
