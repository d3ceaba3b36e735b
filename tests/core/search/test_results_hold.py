"""Results that were once wrong in silence, through the real commands."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support.checkout import COMMAND, SMALL_OPTIONS, TEST, lowered_in
from support.commands import document, mpconsole, refusal

CARD = f"{shlex.quote(sys.executable)} -S card.py {{config}}"
_START = """
import atexit, json, os, random, signal, sys, time
low = sum(value == "bfp_bf4" for value in json.load(open(sys.argv[1])).values())
def say(top1):
    print(f"Token accuracy: TOP1={top1:.2f}%, TOP5=99.00%", flush=True)
"""


def card(checkout, *lines):
    checkout.write("card.py", _START + "\n".join(lines))


def gate(checkout, *arguments, run=document, **options):
    words = ("eval", "--model", checkout.inventory.model, *arguments)
    return run(*words, cwd=checkout.folder, **options)


@pytest.mark.parametrize("teardown", ["os.abort", "time.sleep, 600"])
def test_a_failed_assertion_counts_whatever_follows_it(checkout, teardown):
    card(checkout, f"atexit.register({teardown})", "say(97 - 0.2 * low)", "assert low <= 10")
    run = checkout.search("--command", CARD, "--linger", 0.5)
    assert 7 <= len(lowered_in(run["config"])) <= 10
    assert "rejected" in {trial.get("cause") for trial in run["history"]}


def test_pytest_cannot_hide_a_failure_behind_an_abort_in_teardown(checkout):
    checkout.write(
        "test_card.py",
        "import os, pytest\n"
        "@pytest.fixture\n"
        "def device():\n"
        "    yield\n"
        "    os.abort()\n"
        "def test_card(device):\n"
        "    low = open('c.json').read().count('bf4')\n"
        "    print(f'Token accuracy: TOP1={97 - 0.2 * low:.2f}%, TOP5=99.00%', flush=True)\n"
        "    assert low <= 10\n",
    )
    run = checkout.search("--test", "test_card.py", "--output", "c.json")
    assert 7 <= len(lowered_in(run["config"])) <= 10


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGSEGV)", "1 / 0"])
def test_a_running_top1_before_a_death_is_no_pass(checkout, death):
    card(checkout, "say(97 - 0.1 * low)", f"if low > 10: {death}", "say(97 - 0.3 * low)")
    assert 7 <= len(lowered_in(checkout.search("--command", CARD)["config"])) <= 10


def test_a_noisy_card_gets_a_margin_and_an_interval(checkout):
    noise = "random.Random(len(open('calls').read())).gauss(0, 1)"
    card(checkout, "open('calls', 'a').write('x')", f"say(96 - low + {noise})")
    run = checkout.search("--command", CARD, "--threshold", 85)
    assert 7 <= run["lowered_weights"] <= 11
    low, high = run["intervals"]["top1_p5"]
    assert low < run["top1_p5"] < high
    assert f"95 % confidence, from {run['readings']} readings" in mpconsole("show", "last").stdout
    assert gate(checkout, "--config", run["config"], "--command", CARD, "--require", "p5>=85")


def test_a_pass_that_does_not_repeat_is_explained(checkout):
    card(checkout, "open('calls', 'a').write('x')", "lucky = len(open('calls').read()) == 2")
    with (checkout.folder / "card.py").open("a") as file:
        file.write("\nsay(85.5 if lucky else 83 if low else 96)")
    run = checkout.search("--command", CARD, "--threshold", 85, "--max-trials", 2)
    assert run["lowered_weights"] == 0
    assert run["passed_over"].startswith("trial 2 looks better, but on all its")
    assert run["passed_over"] in mpconsole("show", "last").stdout


def test_a_rerun_measures_its_winner_on_the_test_as_it_is_now(checkout):
    card(checkout, "say(97 - 0.5 * low)")
    first = checkout.search("--command", CARD, "--threshold", 90)
    card(checkout, "say(97 - 1.2 * low)")
    second = document("rerun", first["run"], "--set", "threshold=89.95")
    assert second["top1_p5"] == pytest.approx(97 - 1.2 * len(lowered_in(second["config"])))
    assert second["top1_p5"] >= 89.95
    assert all(trial.get("void") for trial in second["history"] if trial["reused"])


def test_a_gate_refuses_a_dead_card_and_a_deaf_test(checkout):
    checkout.write("c.json", json.dumps({"default": "bfp_bf8", "*.mlp.*": "bfp_bf4"}))
    options = ("--config", "c.json", "--require", "top1_p5>=0.9x", "--test", TEST)
    checkout.mishaps({"*": 0.0})
    assert "no working model" in gate(checkout, *options, code=1)["reason"]
    checkout.mishaps({"*": "deaf"})
    assert "seems to ignore our config" in gate(checkout, *options, code=1)["reason"]
    assert gate(checkout, *options, "--trust", "config")["top1_p5"] == 96.88


def test_a_gate_finds_the_baseline_of_its_own_search(checkout):
    search = checkout.search("--command", COMMAND, "--policy", "*.0.mlp.*=accurate:w=bfp4")
    options = ("--command", COMMAND, "--require", "top1_p5>=0.9x")
    run = gate(checkout, "--config", search["config"], *options)
    assert run["baseline_run"] == search["run"]
    assert run["baseline_figures"] == search["baseline_figures"]
    assert run["baseline_figures"]["top1_p5"] < 96.88  # that of all-bfp8


def test_without_its_search_a_config_starts_from_its_default(checkout):
    checkout.write("c.json", json.dumps({"default": "bf16", "*.mlp.*": "bfp_bf8"}))
    run = gate(checkout, "--config", "c.json", "--command", COMMAND, "--trust", "config")
    assert (run["baseline_run"], run["model_bytes"] < run["baseline_bytes"]) == (None, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--require", "top1_p5>=0.9x"), "compare the baseline with itself"),
        (("--target", "vllm", "--rules", "*=accurate", "--require", "kl<=1"), "Tiny with itself"),
        (("--command", f"{COMMAND} {{checkpoint}}"), "eval writes no checkpoint"),
    ],
)
def test_a_gate_that_could_not_fail_is_bad_input(checkout, arguments, cause):
    assert cause in gate(checkout, *SMALL_OPTIONS, *arguments, run=refusal)


def test_a_patterns_figure_is_not_called_top1(checkout):
    checkout.mishaps({"*": "pcc"})
    run = checkout.search("--command", COMMAND, "--pattern", "PCC: ([0-9.]+)", "--threshold", 0.99)
    assert (run["accuracy"], run["top1_p5"], run["history"][0]["top1_p5"]) == (0.9915, None, None)


def test_an_emulated_result_has_one_figure_and_passes_its_own_gate(checkout):
    checkout.scores.unlink()
    text = ("--windows", 16, *SMALL_OPTIONS[2:])
    run = checkout.search(*text, "--metric", "mean", "--relative", 0.85)
    assert (run["warnings"], run["lowered_weights"] > 0) == ([], True)
    assert run["holdout"]["accuracy"] == run["as_device"]["accuracy"] == run["accuracy"]
    low, high = run["intervals"]["top1_mean"]
    assert run["threshold"] < run["accuracy"] and low < run["accuracy"] < high
    shown = mpconsole("show", "last").stdout
    assert f"TOP1 mean {run['accuracy']:.2f} ({low:.2f} to {high:.2f}), emulated" in shown
    assert "with 95 % confidence" in Path(run["report"]).read_text()

    again = gate(checkout, *text, "--config", run["config"], "--require", "top1_mean>=0.85x")
    assert again["figures"] == run["figures"]


def test_a_short_corpus_says_that_its_bound_is_wider(checkout):
    checkout.write("own.txt", " ".join(f"part {n * 7919 % 1000}" for n in range(70)))
    rules = ("--rules", "*.mlp.*=accurate:w=bfp4;*=accurate:w=bfp8", "--corpus", "own.txt")
    figure = gate(checkout, *SMALL_OPTIONS, *rules, "--windows", 4)["top1_mean"]
    run = gate(checkout, *SMALL_OPTIONS, *rules, "--require", f"top1_mean>={figure}", code=3)
    assert "so the bound is wider" in run["warnings"][0]
    assert 8 <= run["windows"] < 20
