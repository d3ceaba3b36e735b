"""Whole searches on the emulator."""

import json
import shutil
from pathlib import Path

import pytest

from mpconsole.core.measure.memory import least_memory
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.state import RunState
from support.checkout import COMMAND, SMALL_OPTIONS, USERS_CONFIG, lowered_in
from support.commands import document, refusal
from support.vendor_tools import NVIDIA, install_tool


def test_score_search_eval_and_a_cached_rerun(checkout):
    model, here = ("--model", checkout.inventory.model, *SMALL_OPTIONS), {"cwd": checkout.folder}
    assert document("score", *model, **here)["scores"] == str(checkout.scores)
    scores = json.loads(checkout.scores.read_text())
    assert set(scores) == {weight.name for weight in checkout.inventory.weights}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)

    run = checkout.search(*SMALL_OPTIONS, "--share", "50%")
    assert run["emulated"]
    assert 0.5 <= run["lowered_share"] < 0.6
    held_out = run["holdout"]["top1_mean"]
    assert held_out["low"] <= held_out["value"] <= held_out["high"]
    assert "## Other figures (emulated)" in Path(run["report"]).read_text()
    assert "The device's products: HiFi2+l1acc" in Path(run["report"]).read_text()
    assert checkout.config.read_text() == USERS_CONFIG  # only their own test writes there

    measured = document("eval", *model, "--config", run["config"], **here)
    assert (measured["top1_p5"], measured["kl"]) == (run["top1_p5"], pytest.approx(run["kl"]))
    assert run["as_device"]["kl"] == pytest.approx(measured["as_device"]["kl"])
    assert document("rerun", run["run"])["reused_trials"] == run["trials"] == 2

    exact = document("rerun", run["run"], "--set", "products=exact")
    assert (exact["reused_trials"], exact["as_device"]) == (0, None)
    assert exact["kl"] != pytest.approx(run["kl"])


def test_round_gives_a_checkpoint_to_each_trial_and_to_the_user(checkout):
    command = f"{COMMAND} {{checkpoint}}"
    run = checkout.search(*SMALL_OPTIONS, "--round", "--command", command, "--share", 0.5)
    baseline, lowered, *repeats = (call["files"] for call in checkout.calls)
    assert all(files in (baseline, lowered) for files in repeats)
    assert "config.json" in baseline
    assert baseline != lowered  # shards are named by their content
    checkpoint = Path(run["checkpoint"])
    assert {path.name for path in checkpoint.iterdir()} == {*lowered, "README.md"}
    assert set(checkpoint.parent.iterdir()) == {checkpoint, checkout.config}


def test_round_for_tt_transformers_keeps_the_name_and_spares_its_cache(checkout):
    said = "echo $0 $TT_CACHE_PATH $(ls $TT_CACHE_PATH) >> seen; mkdir -p $TT_CACHE_PATH/stale"
    command = (
        f"sh -c '{said}; echo PCC=0.$(ls \"$0\" | cksum | cut -c1-4)' {{checkpoint}} {{config}}"
    )
    command = command.replace("$TT_CACHE_PATH", '"$TT_CACHE_PATH"')
    goal = ("--share", 1, "--figure", r"pcc=PCC=(\S+)", "--maximize", "pcc", "--trust", "baseline")
    run = checkout.search(
        *SMALL_OPTIONS, "--target", "tt-transformers", "--round", "--command", command, *goal
    )
    (seen,) = set((checkout.folder / "seen").read_text().splitlines())
    assert "/Tiny /" in seen
    assert seen.endswith(".cast-weights")
    assert Path(run["checkpoint"]).name == "Tiny"
    report = Path(run["report"]).read_text()
    assert f"export HF_MODEL='{run['checkpoint']}'" in report
    assert f"export TT_CACHE_PATH='{run['checkpoint']}-cache-" in report


def test_round_on_ones_own_corpus_also_shows_the_general_text(checkout):
    checkout.write("own.txt", " ".join(f"part {n * 7919 % 1000}" for n in range(1500)))
    untied = ("--target", "tt-xla-untied")
    run = checkout.search(*SMALL_OPTIONS, *untied, "--round", "--corpus", "own.txt", "--share", 1)
    assert "lm_head.weight" in lowered_in(run["config"])
    assert run["holdout"]["general_kl"] > 0
    assert "KL on the general text" in Path(run["report"]).read_text()


@pytest.mark.hub
def test_distilgpt2(tmp_path):
    options = ("--windows", 4, "--window-tokens", 64, "--score-windows", 4, "--metric", "mean")
    run = document("search", "--model", "distilbert/distilgpt2", *options, cwd=tmp_path)
    assert run["top1_mean"] >= run["threshold"] == pytest.approx(0.9 * run["baseline"], abs=0.01)
    assert 0 < run["lowered_share"] < 1
    lowered = lowered_in(run["config"])
    assert len(lowered) == run["lowered_weights"]
    assert all(name.startswith("transformer.h.") for name in lowered)


def test_too_little_memory_for_a_block_changes_no_figure(checkout, private_home):
    gate = ("eval", "--model", checkout.inventory.model, "--target", "vllm", *SMALL_OPTIONS)
    assert "raise --memory" in refusal(*gate, "--memory", "500MB")
    least = least_memory(checkout.inventory, Setup(model=""))
    streamed = document(*gate, "--memory", least + 1000)
    assert "on the CPU, a block at a time" in streamed["outlook"]
    assert not list((private_home / "cache" / "activations").iterdir())
    shutil.rmtree(private_home / "cache" / "emulated")
    resident = document(*gate, "--memory", "5TB")
    assert "resident" in resident["outlook"]
    assert streamed["figures"] == pytest.approx(resident["figures"], rel=1e-4)


def test_a_gpu_that_torch_cannot_use_is_said_aloud(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA))
    scoring = ("score", "--model", checkout.inventory.model, "--output", tmp_path / "scores.json")
    for said in (document("doctor")["problems"], document(*scoring, *SMALL_OPTIONS)["warnings"]):
        assert any("so the emulator runs on the CPU" in line for line in said)


def test_the_estimate_and_the_bar_have_every_stage_of_a_search(checkout):
    run = checkout.search(*SMALL_OPTIONS, "--share", "50%", "--round", "--effort", "quick")
    state = RunState.load(RunFolder(Path(run["folder"])))
    stages = ["rounding", "scoring", "trials", "last checks"]
    assert list(state.schedule) == [label for label in state.stages if label in stages] == stages
    assert all(f"{stage} 0" in run["outlook"] for stage in stages)


def test_a_run_that_starts_from_cached_trials_is_not_given_a_whole_runs_times(checkout):
    run = checkout.search(*SMALL_OPTIONS, "--share", "50%")
    assert "scoring" in run["outlook"]
    rerun = document("rerun", run["run"], "--set", "share=25%")
    assert rerun["reused_trials"]
    assert "estimated memory" in rerun["outlook"]
    assert "scoring" not in rerun["outlook"]
