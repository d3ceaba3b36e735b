"""Searches through the user's own test, in real subprocesses."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support.checkout import COMMAND, CONFIG, TEST, USERS_CONFIG, lowered_in
from support.commands import MPCONSOLE, document, mpconsole, wait_for

BISECT = ("--strategy", "bisect")


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def hung_search(checkout, call=2):
    checkout.mishaps({call: "hang"})
    run = checkout.search("--test", TEST, "--threshold", 80, *BISECT, "--detach")
    wait_for(lambda: len(checkout.calls) == call)
    assert checkout.config.read_text() != USERS_CONFIG
    return run


def test_the_old_scripts_flags_and_paths(checkout):
    run = checkout.search("--test", TEST, "--threshold", "80", "--save_logs", *BISECT)

    # Ten tokens may go. The last layer has seven weights, and the next three are groups of one.
    names = [weight.name for weight in checkout.inventory.weights]
    assert lowered_in(checkout.config) == set(names[-10:])
    assert json.loads(checkout.config.read_text())["default"] == "bfp_bf8"
    assert (run["status"], run["top1_p5"]) == ("done", 81.25)
    assert run["config"] == str(checkout.config)
    assert run["trials"] == len(checkout.calls)
    assert [len(call["lowered"]) for call in checkout.calls[:3]] == [0, 9, 21]

    experiments = checkout.folder / "mixed_precision_experiments"
    assert run["report"] == str(experiments / "results/lowering_Tiny.md")
    report = Path(run["report"]).read_text()
    for expected in (TEST, "80.00", "Weights: 21", "Best k: 10", "| every mlp | 9 |", "81.25"):
        assert expected in report
    logs = experiments / "search_logs/Tiny"
    assert "p5=96.88%" in (logs / "baseline_all_bfp_bf8.log").read_text()
    assert (logs / "iter_001_k9.log").exists()
    assert (Path(run["folder"]) / "replaced/Tiny.json").read_text() == USERS_CONFIG


def test_q_k_and_v_are_lowered_together(checkout):
    checkout.search("--command", COMMAND, "--threshold", 87, *BISECT, "--skip-baselines")
    assert checkout.calls
    for call in checkout.calls:
        for name in (name for name in call["lowered"] if "v_proj" in name or "q_proj" in name):
            layer = name.rsplit(".", 2)[0]
            assert {f"{layer}.{part}_proj.weight" for part in "qkv"} <= set(call["lowered"])


def test_when_everything_passes_only_what_was_lowered_counts(checkout):
    run = checkout.search("--command", COMMAND, "--threshold", "10%", *BISECT)
    assert (run["trials"], run["lowered_share"]) == (4, 1)
    assert run["saving"] == pytest.approx(1 - 4.5 / 8.5)
    assert lowered_in(run["config"]) == {weight.name for weight in checkout.inventory.weights}
    assert "| `lm_head.weight` | tied to" in Path(run["report"]).read_text()


@pytest.mark.parametrize("strategy", ["bisect", "guided"])
def test_a_threshold_above_the_baseline_costs_one_trial(checkout, strategy):
    run = checkout.search("--test", TEST, "--threshold", 99, "--strategy", strategy, code=3)
    assert (run["status"], run["trials"], run["config"]) == ("unmet", 1, None)
    assert checkout.config.read_text() == USERS_CONFIG


def test_crashes_hangs_and_bad_bytes_cost_only_a_retry(checkout):
    checkout.mishaps({1: "noise", 2: "crash", 3: "silence", 4: "noise", 5: "cut short"})
    reset = "sh -c 'echo reset >> resets'"
    options = ("--retries", 2, "--reset-command", reset)
    run = checkout.search("--test", TEST, "--threshold", 80, *BISECT, *options)
    assert (run["top1_p5"], run["trials"]) == (81.25, len(checkout.calls) - 3)
    assert (checkout.folder / "resets").read_text().count("reset") == 1


def test_a_hang_in_teardown_keeps_the_result(checkout):
    checkout.mishaps({"*": "teardown"})
    run = checkout.search("--test", TEST, "--share", 1, "--linger", 0.2)
    assert (run["top1_p5"], run["trials"], len(checkout.calls)) == (64.06, 4, 4)
    assert "hung after printing" in run["warnings"][0]


def test_a_card_that_hangs_times_out_and_a_resume_goes_on(checkout):
    checkout.mishaps({2: "hang", 3: "crash", 4: "crash"})
    options = ("--timeout", 8, "--retries", 0)
    run = checkout.search("--test", TEST, "--threshold", 80, *BISECT, *options, code=1)
    assert "the device has changed" in run["reason"]
    assert run["history"][1]["outcome"] == "timed_out"
    assert gone(checkout.calls[1]["pid"])
    assert checkout.config.read_text() == USERS_CONFIG

    resumed = document("resume", run["run"], cwd="/")
    assert (resumed["top1_p5"], resumed["trials"]) == (81.25, len(checkout.calls) - 3)


def test_cancel_gives_the_users_file_back(checkout):
    run = hung_search(checkout)
    assert document("cancel", run["run"])["status"] == "cancelled"
    assert checkout.config.read_text() == USERS_CONFIG
    assert gone(checkout.calls[1]["pid"])


def test_after_sigkill_the_next_command_gives_it_back(checkout):
    run = hung_search(checkout, call=3)
    os.kill(run["pid"], signal.SIGKILL)
    wait_for(lambda: gone(run["pid"]))
    assert document("runs")[0]["status"] == "interrupted"
    assert checkout.config.read_text() == USERS_CONFIG
    assert gone(checkout.calls[2]["pid"])

    resumed = document("resume", run["run"])
    assert (resumed["top1_p5"], resumed["trials"]) == (81.25, len(checkout.calls) - 1)


def test_a_file_edited_meanwhile_is_left_alone(checkout):
    run = hung_search(checkout)
    checkout.config.write_text("edited")
    mpconsole("cancel", run["run"])
    assert checkout.config.read_text() == "edited"


def test_a_file_that_was_not_there_is_removed(checkout):
    checkout.config.unlink()
    checkout.mishaps({"*": "crash"})
    checkout.search("--test", TEST, "--output", CONFIG, "--retries", 0, code=1)
    assert checkout.calls
    assert not checkout.config.exists()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_test_that_ignores_our_file_stops_the_search(checkout, elsewhere):
    checkout.mishaps({} if elsewhere else {"*": "ignore"})
    run = checkout.search("--test", TEST, *(["--output", "Tiny.json"] * elsewhere), code=1)
    assert "ignores our config" in run["reason"]
    assert len(checkout.calls) == 1


def test_other_result_lines(checkout):
    checkout.mishaps({"*": "tt-metal"})
    assert "--metric mean" in checkout.search("--command", COMMAND, code=2)["reason"]
    run = checkout.search("--command", COMMAND, "--metric", "mean", "--share", 1)
    assert (run["top1_p5"], run["top1_mean"]) == (None, 64.06)

    checkout.mishaps({"*": "own line"})
    run = checkout.search("--command", COMMAND, "--pattern", r"agreement: (\S+)", "--share", 1)
    assert run["accuracy"] == 64.06


def test_a_running_figure_of_a_trial_that_timed_out_is_no_result(checkout):
    command = "sh -c 'echo agreement: 99; exec sleep 600'"
    limits = ("--timeout", 1, "--retries", 0)
    run = checkout.search("--command", command, "--pattern", r"agreement: (\S+)", *limits, code=1)
    assert [trial["outcome"] for trial in run["history"]] == ["timed_out"]
    assert checkout.config.read_text() == USERS_CONFIG


def test_ctrl_c_leaves_an_attached_run_going_and_is_no_success(checkout):
    run = hung_search(checkout)["run"]
    try:
        with subprocess.Popen(
            [MPCONSOLE, "attach", run],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as attached:
            attached.stderr.readline()
            attached.send_signal(signal.SIGINT)
            assert attached.wait(120) == 130
        assert document("show", run)["status"] == "running"
    finally:
        mpconsole("cancel", run)


def test_an_export_into_a_folder_that_is_yet_to_be_made(checkout):
    run = checkout.search("--command", COMMAND, "--share", 1, "--skip-baselines")
    exported = document("export", run["run"], "--to", "new/", cwd=checkout.folder)
    assert exported["files"] == [str(checkout.folder / "new" / "Tiny.json")]


def test_only_a_rerun_at_another_threshold_reuses_trials(checkout):
    first = checkout.search("--command", COMMAND)
    assert (first["threshold"], first["top1_p5"]) == (87.19, 90.62)

    second = document("rerun", first["run"], "--set", "threshold=80")
    assert (second["top1_p5"], second["reused_trials"]) == (81.25, first["trials"])
    tried = [tuple(call["lowered"]) for call in checkout.calls]
    assert len(tried) == second["trials"] == len(set(tried)) + 2  # each confirms its winner

    for changes in ([], ["--set", "threshold=85", "--set", "timeout=50"]):
        assert document("rerun", second["run"], *changes)["reused_trials"] == 0


def test_a_rerun_reuses_no_trial_of_other_weights(checkout):
    first = checkout.search("--command", COMMAND)
    journal = Path(first["folder"], "journal.jsonl")
    journal.write_text(journal.read_text().replace('"result":{', '"result":{"source":"other",'))
    assert document("rerun", first["run"], "--set", "threshold=80")["reused_trials"] == 0


def test_pins_and_a_policys_rules_are_kept(checkout):
    options = ("--pin", "*.2.self_attn.k_proj", "--policy", "*.0.mlp.down_proj=accurate")
    run = checkout.search("--command", COMMAND, "--threshold", 1, *options)
    kept = {weight.name for weight in checkout.inventory.weights} - lowered_in(run["config"])
    down = "model.layers.0.mlp.down_proj.weight"
    assert kept == {down, *(f"model.layers.2.self_attn.{part}_proj.weight" for part in "qkv")}
    assert json.loads(Path(run["config"]).read_text())[down] == "bf16"


def test_several_slots_are_used_only_where_trials_share_no_file(checkout):
    options = ("--threshold", 80, "--devices", "cpu,cpu,cpu", *BISECT)
    private = checkout.search("--command", COMMAND, *options)
    assert private["top1_p5"] == 81.25
    assert not any("one at a time" in warning for warning in private["warnings"])
    shared = checkout.search("--test", TEST, *options[2:], "--share", 0.1)
    assert "share one config file" in shared["warnings"][0]


def test_export(checkout, tmp_path):
    run = checkout.search("--command", COMMAND, "--share", 1, "--skip-baselines")
    (file,) = document("export", run["run"], "--to", tmp_path)["files"]
    exported = json.loads(Path(file).read_text())
    assert len(exported) < 9
    assert exported["default"] == "bfp_bf8"
    assert (
        "cannot export for vllm" in mpconsole("export", "last", "--format", "vllm", code=2).stderr
    )
