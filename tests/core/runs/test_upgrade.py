"""What a release stored opens whole, and what it left unfinished resumes.

The folders in tests/golden/runs were written by releases: add new ones, and never remake them.
Their working folder was /project, their home /state and their host `host`.
"""

import json
import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.figures import TOP_FIGURES
from mpconsole.core.policies import load_policy
from mpconsole.core.runs import control, results, upgrade
from mpconsole.core.runs.journal import JournalWriter, Trial
from mpconsole.core.runs.kind import kind_named, read_spec, spec_text
from mpconsole.core.search.results import SearchResults
from support import tiny_models
from support.commands import document, mpconsole, refusal
from support.golden import GOLDEN, RUNS, expected_of, install

# A local model's revision goes by its files' sizes and times, and the golden runs saw this time.
MODEL_TIME_NS = 1_700_000_000 * 10**9


def still_promised(document):
    """Less the fields that no manual showed."""
    dropped = {"metric", "bytes", *TOP_FIGURES} - {"top1_p5", "top1_mean"}
    return {field: value for field, value in document.items() if field not in dropped}


def within(shown, expected):
    """What is shown in the places that a release had. Later ones may add fields."""
    if isinstance(shown, dict) and isinstance(expected, dict):
        return {name: within(shown[name], expected[name]) for name in expected if name in shown}
    if isinstance(shown, list) and isinstance(expected, list) and len(shown) == len(expected):
        return list(map(within, shown, expected))
    return shown


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_models.save_llama(tmp_path_factory.mktemp("model")) / "model.safetensors"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The stopped runs' working folder, less its model's weights."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return shutil.copytree(GOLDEN / "project", tmp_path / "project")


@pytest.fixture
def project_with_model(project, weights):
    shutil.copy(weights, project / "Tiny")
    for path in (project / "Tiny").iterdir():
        os.utime(path, ns=(MODEL_TIME_NS, MODEL_TIME_NS))
    return project


def resumed(run):
    """The run's state once it is done, which must begin with the trials that it had."""
    earlier = control.open_run(run).trials
    assert document("resume", run)["status"] == "done"
    state = control.open_run(run)
    assert earlier and state.trials[: len(earlier)] == earlier
    return state


def calls(project):
    """What the stand-in was asked since the resume."""
    return [int(word) for word in (project / "calls").read_text().split()]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_whole(name, private_home, tmp_path):
    expected, run = expected_of(name), install(name, private_home)

    printed = mpconsole("show", run, "--json").stdout
    shown = json.loads(printed.replace(str(private_home), "/state"))
    assert within(shown, expected["document"]) == still_promised(expected["document"])

    state = control.open_run(run)
    assert read_spec(state.folder.spec) == state.spec(kind_named(state.kind).spec_type)
    if export := expected["export"]:
        file, *_ = results.plan_export(state, export["format"], tmp_path / export["name"])
        if state.values.get("modules"):  # its globs and its default reached unlisted modules too
            listed = [weight.module for weight in SearchResults(state).start.weights]
            assert resolved(file.text, listed, tmp_path) == resolved(
                export["text"], listed, tmp_path
            )
        elif export["format"] == "python":  # the code around its winners is today's
            (winners,) = re.findall(r"(?ms)^WINNERS = .*?^\]", export["text"])
            assert winners in file.text
        else:
            assert file.text == export["text"]


def resolved(policy, modules, folder):
    (folder / "policy.yaml").write_text(policy)
    return list(map(load_policy(folder / "policy.yaml").resolve, modules))


def test_a_stopped_search_through_a_command_resumes(project_with_model, private_home):
    run = install("v2-search-stopped", private_home, project_with_model)
    state = resumed(run)
    assert len(state.trials) == 2 + len(calls(project_with_model))
    result = document("show", run)
    assert 0 < result["lowered_weights"] <= 9  # each costs a token, and the goal leaves nine
    assert Path(result["config"]).is_relative_to(project_with_model)


def test_a_stopped_emulated_search_resumes(project_with_model, private_home):
    run = install("v2-search-emulated-stopped", private_home, project_with_model)
    earlier, result = len(control.open_run(run).trials), document("resume", run)
    assert result["status"] == "done"
    # They were measured on another text, with exact products, and say nothing of their windows.
    assert earlier and all(trial.get("void") for trial in result["history"][:earlier])
    assert result["windows"] and result["as_device"]["math"] == "HiFi2+l1acc"


def test_a_stopped_eval_resumes(project_with_model, private_home):
    run = install("v2-eval-stopped", private_home, project_with_model)
    resumed(run)
    assert calls(project_with_model)[0] == 0  # the baseline, since the config had been measured
    result = document("show", run)
    assert (result["figures"]["top1_p5"], result["baseline_figures"]["top1_p5"]) == (92.19, 96.88)


def test_a_stopped_tune_resumes(project, private_home):
    resumed(install("v2-tune-stopped", private_home, project))
    assert calls(project) == [32, 64]
    assert list(json.loads((project / "stopped.json").read_text())) == ["4", "16", "32", "64"]


def test_a_stopped_bench_resumes(project, private_home):
    run = install("v2-bench-stopped", private_home, project)
    resumed(run)
    assert calls(project) == [3]
    (benchmark,) = document("show", run)["benchmarks"]
    assert [row["time_ms"] for row in benchmark["results"]] == [1, 2, 3]


def test_a_name_that_the_first_release_masked_is_restored(project, private_home):
    run = install("v2-tune-stopped", private_home, project)
    journal = private_home / "runs" / run / "journal.jsonl"
    journal.write_text(journal.read_text().replace("stopped.json", "***.json"))
    state = resumed(run)
    assert state.values["table"] == "stopped.json"
    assert Path(document("show", run)["table_path"]).name == "stopped.json"
    assert not list(project.glob("[*]*"))


def test_a_stored_secret_that_is_now_refused_stops_no_resume_or_rerun(project, private_home):
    run = install("v2-bench-stopped", private_home, project)
    spec = private_home / "runs" / run / "spec.yaml"
    spec.write_text(spec.read_text().replace("env: {}", "env: {PGPASSWORD: hunter2}"))
    resumed(run)
    assert document("rerun", run)["status"] == "done"
    assert "export PGPASSWORD" in refusal("rerun", run, "--set", "env=PGPASSWORD=another")


def append_trials(state, *labels):
    with closing(JournalWriter(state.folder.journal)) as journal:
        for label in labels:
            journal.append(Trial(label=label, point={"task": 0}, outcome="measured"))


def test_only_the_old_records_of_a_resumed_run_are_migrated(private_home, monkeypatch):
    def split_trial(record, run):
        if record["record"] != "trial":
            return [record]
        label = f"{len(run.trials) + 1} of {len(run.fact('plan')['tasks'])}"
        return [record | {"label": label}, record | {"label": run.spec["table"]}]

    def drop_ending(record, run):
        return [] if record["record"] == "ended" else [record]

    monkeypatch.setitem(upgrade._RECORD_MIGRATIONS, "tune", (split_trial, drop_ending))
    follower = control.open_run(install("v2-tune-stopped", private_home))
    assert follower.status == "interrupted"
    append_trials(follower, "new")
    append_trials(follower, "newer")

    follower.refresh()
    for state in (follower, control.open_run(follower.id)):
        labels = [trial.label for trial in state.trials]
        assert labels == ["1 of 4", "stopped.json", "2 of 4", "stopped.json", "new", "newer"]


def test_earlier_releases_find_an_unknown_kind_in_a_resumed_run(private_home):
    """They take the spec from the last `created` record, and so refuse the run."""
    state = control.open_run(install("v2-tune-stopped", private_home))
    append_trials(state, "new")
    append_trials(state, "newer")
    records = map(json.loads, state.folder.journal.read_text().splitlines())
    kinds = [record["spec"]["kind"] for record in records if record["record"] == "created"]
    assert kinds == ["tune", f"format {upgrade.FORMAT}"]


def test_a_run_that_a_newer_release_resumed_is_refused(private_home):
    state = control.open_run(install("v2-tune-stopped", private_home))
    with state.folder.journal.open("a") as journal:
        journal.write('{"record":"created","version":99}\n')
    with pytest.raises(InputError, match="from a newer mpconsole"):
        control.open_run(state.id)


@pytest.mark.parametrize("line", ["\x00", "[]", "{}", '{"record": "trial"}'])
def test_a_damaged_line_of_an_old_journal_costs_only_itself(line, private_home):
    run = install("v2-tune-stopped", private_home)
    journal = private_home / "runs" / run / "journal.jsonl"
    first, *others = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([first, f"{line}\n", *others]))
    state = control.open_run(run)
    assert state.warnings == ["line 2 of the journal is damaged: skipped"]
    assert len(state.trials) == 2


def test_only_an_old_spec_is_migrated(private_home, tmp_path, monkeypatch):
    def more_retries(spec):
        return spec | {"retries": spec.get("retries", 1) + 10}

    def retries_of(text):
        (tmp_path / "spec.yaml").write_text(text)
        return read_spec(tmp_path / "spec.yaml").retries

    monkeypatch.setitem(upgrade._SPEC_MIGRATIONS, "tune", (more_retries,))
    state = control.open_run(install("v2-tune", private_home))
    spec = read_spec(state.folder.spec)
    assert state.values["retries"] == spec.retries == 11
    assert retries_of(spec_text(spec)) == 11
    assert retries_of("Version: 1\nKind: Tune\nRetries: 2") == 12
    assert retries_of("kind: tune\nretries: 2") == 2
    with pytest.raises(InputError, match="set twice"):
        retries_of("version: 1\nkind: tune\nretries: 2\nRetries: 3")
