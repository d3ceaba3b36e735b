import json
import re
import sys

import pytest
import yaml

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import Ranges, byte_size
from mpconsole.core.runs import control, results
from mpconsole.core.runs.spec import spec_values
from mpconsole.core.runs.spec_lists import read_spec_list
from mpconsole.core.search.results import SearchResults
from support.commands import document, mpconsole
from support.quick_search import ended, stand_in_search


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def replayed(folder, fastest):
    rows = [f"{m},{b},{m * (1 if b == fastest(m) else 2)}" for m in (1, 4) for b in (16, 32)]
    (folder / "t.csv").write_text("\n".join(["m,BLOCK,ms", *rows]))
    return ended(control.start(TuneSpec(replay="t.csv", strategy="exhaustive")))


def test_searches_compare_in_units_with_the_layers_that_changed(tmp_path):
    states = [ended(control.start(stand_in_search(tmp_path, threshold=t))) for t in (90, 80)]
    strict, loose = (SearchResults(s).plan(SearchResults(s).best.point) for s in states)

    text = mpconsole("compare", "1", "2").stdout

    saved = byte_size(strict.model_bytes - loose.model_bytes)
    assert f"{byte_size(loose.model_bytes)} (-{saved})" in text
    assert re.search(r"--threshold +90 +80\n", text)
    told = {
        f"model.layers.{layer}.{name}.weight"
        for name, layers in re.findall(r"  (\S+), layers? (\S+) +bfp8 +bfp4\n", text)
        for layer in Ranges.parse(layers, "layer")
    }
    assert told == {w.name for w in loose.lowered} - {w.name for w in strict.lowered} != set()
    assert "● run 1  ○ run 2" in text
    shown = document("compare", "1", "2")
    assert shown["results"][0]["values"] == [strict.model_bytes, loose.model_bytes]
    configs = [len(SearchResults(state).study.configs) for state in states]
    assert [len(points) for points in shown["curves"]["points"]] == configs


def test_tunings_compare_by_their_winners_and_kinds_do_not_mix(tmp_path):
    first, second = replayed(tmp_path, lambda m: 16), replayed(tmp_path, lambda m: 16 * min(m, 2))
    parts = results.compare([first, second]).parts
    assert [(line.label, line.texts) for line in parts["winners"]] == [
        ("m=4", ["BLOCK=16", "BLOCK=32"])
    ]
    assert parts["times"][-1].texts == ["2 ms", "2 ms"]
    with pytest.raises(InputError, match="only runs of one kind"):
        results.compare([first, ended(control.start(stand_in_search(tmp_path)))])


def test_a_spec_with_lists_ends_in_one_table_and_no_run_writes_over_another(tmp_path):
    shared = spec_values(stand_in_search(tmp_path, relative=0.5))
    goals = [{"threshold": 90}, {"threshold": 80}, {"threshold": 99}]
    spec = {"kind": "search", **shared, "models": ["./Tiny"], "goals": goals}
    (tmp_path / "nightly.yaml").write_text(yaml.safe_dump(spec))

    done = mpconsole("run", "nightly.yaml", code=3)

    rows = [re.split(r"  +", line)[:3] for line in done.stdout.splitlines()[1:4]]
    assert rows == [
        ["1", "Tiny, keep TOP1 p5 at 90", "done"],
        ["2", "Tiny, keep TOP1 p5 at 80", "done"],
        ["3", "Tiny, keep TOP1 p5 at 99", "unmet"],
    ]
    assert "run 3: the threshold of 99.00 cannot be met" in done.stdout
    for run in document("attach", "1", "2")["runs"]:
        assert run["warnings"] == []
        with open(run["config"]) as config:  # noqa: PTH123
            assert list(json.load(config).values()).count("bfp_bf4") == run["lowered_weights"]


def test_a_refused_model_stops_no_other(tmp_path):
    shared = spec_values(stand_in_search(tmp_path))
    spec = {"kind": "search", **shared, "model": ["./Gone", "./Tiny"]}
    (tmp_path / "nightly.yaml").write_text(yaml.safe_dump(spec))
    shown = document("run", "nightly.yaml", code=2)
    assert [run["status"] for run in shown["runs"]] == ["done"]
    assert "unknown model './Gone'" in shown["refused"][0]["reason"]


def listing(tmp_path, text, **changes):
    (tmp_path / "s.yaml").write_text(f"kind: search\n{text}")
    return read_spec_list(tmp_path / "s.yaml", changes)


def test_only_a_list_in_place_of_one_value_multiplies_runs(tmp_path):
    one = listing(tmp_path, "model: a\nlevels: [bf16, bfp8]\npin: [x, y]\ndevices: [0, 1]")
    assert (len(one.specs), one.listed) == (1, False)
    text = f"Models: [a, {{model: b, command: {sys.executable}}}]\nfit: [1GB, 2GB]"
    assert [(s.model, s.fit, s.emulated) for s in listing(tmp_path, text).specs] == [
        ("a", 1e9, True),
        ("a", 2e9, True),
        ("b", 1e9, False),
        ("b", 2e9, False),
    ]
    assert [spec.model for spec in listing(tmp_path, text, fit="3GB").specs] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: []", "models lists nothing"),
        ("model: a\ngoals: [90%]", "each of goals is a mapping"),
        ("model: a\ngoals: [{fits: 1GB}]", "did you mean 'fit'"),
        ("model: a\nfit: [1GB]\ngoals: [{fit: 2GB}]", "two of its lists set fit"),
        (f"model: {list(range(11))}\nseed: {list(range(10))}", "makes 110 runs"),
    ],
)
def test_a_bad_list_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        listing(tmp_path, text)
