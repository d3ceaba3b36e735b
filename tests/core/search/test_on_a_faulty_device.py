"""What a faulty device or a misconfigured test does to a real run, and to the user's file."""

import json
from pathlib import Path

import pytest

from mpconsole.core.policies import load_policy
from support.checkout import COMMAND, CONFIG, TEST, USERS_CONFIG, lowered_in
from support.commands import document

OWN_FILE = COMMAND.replace("{config}", CONFIG)
HEALTHY = (87.19, 90.62)  # the default search's threshold, and its winner's figure


@pytest.mark.parametrize("mishaps", [{1: 0.0}, {2: 100.0}, {2: 0.0}, {2: float("nan")}], ids=str)
def test_one_false_reading_is_found_out(checkout, mishaps):
    checkout.mishaps(mishaps)
    run = checkout.search("--command", COMMAND)
    assert (run["threshold"], run["top1_p5"], run["baseline"]) == (*HEALTHY, 96.88)
    assert len(lowered_in(run["config"])) == 4
    lie = run["history"][min(mishaps) - 1]
    assert lie.get("void") or "printed nan" in lie["detail"]
    assert " again |" in Path(run["report"]).read_text()


@pytest.mark.parametrize("mishaps", [{"2+": 0.0}, {"*": "drift"}], ids=str)
def test_a_device_that_has_changed_leaves_the_users_file(checkout, mishaps):
    checkout.mishaps(mishaps)
    run = checkout.search("--command", OWN_FILE, code=1)
    assert run["reason"].startswith("the device has changed")
    assert checkout.config.read_text() == USERS_CONFIG

    checkout.mishaps({})
    resumed = document("resume", run["run"])
    assert (resumed["threshold"], resumed["top1_p5"]) == HEALTHY


def test_a_test_that_ignores_the_config_in_silence(checkout):
    checkout.mishaps({"*": "deaf"})
    run = checkout.search("--command", OWN_FILE, code=1)
    assert f"may not read {checkout.config}" in run["reason"]
    assert checkout.config.read_text() == USERS_CONFIG
    assert document("rerun", run["run"], "--set", "trust=config")["lowered_share"] == 1

    checkout.mishaps({"*": "deaf, but logs"})
    assert checkout.search("--command", OWN_FILE)["lowered_share"] == 1


@pytest.mark.parametrize("failure", ["crash", float("nan")], ids=str)
def test_failures_past_some_share_bound_the_search(checkout, failure):
    checkout.mishaps({">9": failure})
    run = checkout.search("--command", COMMAND, "--threshold", 50, "--retries", 0)
    assert len(lowered_in(run["config"])) == 9
    assert "counts as failed" in run["warnings"][0]


def test_a_baseline_that_does_not_fit(checkout):
    checkout.mishaps({"<12": "out of memory"})
    reason = checkout.search("--command", COMMAND, code=1)["reason"]
    assert "ran out of memory" in reason
    assert "--skip-baselines with --threshold" in reason

    options = ("--command", COMMAND, "--skip-baselines", "--threshold")
    assert checkout.search(*options, 75)["top1_p5"] == 75
    assert "any config that fits" in checkout.search(*options, 90, code=3)["reason"]


@pytest.mark.parametrize(("mishap", "how"), [("skip", "was skipped"), ("xfail", "xfailed")])
def test_a_skipped_test_gives_its_reason(checkout, mishap, how):
    checkout.mishaps({"*": mishap})
    run = checkout.search("--test", TEST, "--retries", 0, code=1)
    assert f"the test {how}: this needs a larger card" in run["reason"]


def test_a_figure_keeps_all_its_decimals(checkout):
    checkout.mishaps({"*": "pcc"})
    options = ("--command", COMMAND, "--pattern", "PCC: ([0-9.]+)", "--strategy", "bisect")
    run = checkout.search(*options, "--threshold", 0.985)
    assert (run["threshold"], run["accuracy"]) == (0.985, 0.9852)

    run = document("rerun", run["run"], "--set", "threshold=0.99")
    assert (run["baseline"], run["accuracy"], len(lowered_in(run["config"]))) == (0.9999, 0.9915, 4)
    assert "accuracy 0.9915\n" in Path(run["report"]).read_text()


def test_tt_xlas_older_line_needs_no_flag(checkout):
    checkout.mishaps({"*": "older line"})
    assert checkout.search("--command", COMMAND)["top1_p5"] == HEALTHY[1]


def test_tt_xlas_warnings(checkout):
    key = checkout.inventory.weights[-1].name
    unmatched = f"say UserWarning: Weight dtype override pattern '{key}' did not match any model"
    checkout.mishaps({">0": unmatched})
    assert f"has no parameter {key}" in checkout.search("--command", COMMAND, code=1)["reason"]

    fusing = "fusing matmuls with differing weight dtype overrides; using highest-precision dtype"
    checkout.mishaps({">0": f"say {fusing} 'bfp_bf8'"})
    run = checkout.search("--command", COMMAND, "--share", 0.5)
    assert "less is lowered than the result says" in run["warnings"][0]
    assert "`experimental_enable_permute_matmul_fusion=false`" in Path(run["report"]).read_text()


def test_a_test_that_looks_for_its_config_elsewhere(checkout):
    checkout.write("look.py", "print('Weight dtype config not found at /zoo/Tiny.json. Available')")
    run = checkout.search("--command", "python3 look.py", code=1)
    assert "it looks for /zoo/Tiny.json, so give that as --output" in run["reason"]


def test_a_model_with_no_config_in_the_zoo_gets_one_beside_its_loader(checkout):
    checkout.config.unlink()
    zoo = "third_party/tt_forge_models"
    checkout.write(f"{zoo}/other/pytorch/loader.py", 'name = "maker/Tiny-2"')
    for task in ("tiny", "tiny/classification"):
        checkout.write(f"{zoo}/{task}/pytorch/loader.py", 'name = "maker/Tiny"')
    assert "2 config files match" in checkout.refusal("--test", TEST)

    with (checkout.folder / "tests/test_llms.py").open("a") as test:
        test.write("# from third_party.tt_forge_models.tiny.pytorch.loader import ModelLoader\n")
    assert checkout.search("--test", TEST, "--share", 1)["config"] == str(checkout.config)


def test_a_ttnn_trial_gets_its_policy_in_a_variable(checkout):
    checkout.write(
        "port.py",
        "import os\n"
        "print(os.environ['PORT_PRECISION'], file=open('policies', 'a'))\n"
        "print(f\"TOP1 p5={90 - ('bfp4' in os.environ['PORT_PRECISION']) * 9}%\")\n",
    )
    options = ("--target", "ttnn", "--env-prefix", "PORT", "--scores", checkout.scores)
    run = checkout.search("--command", "python3 port.py", *options, "--share", 0.5)
    *_, lowered = (checkout.folder / "policies").read_text().splitlines()
    modules = [weight.module for weight in checkout.inventory.weights]
    low = [m for m in modules if load_policy(lowered).resolve(m).weights == "bfloat4_b"]
    assert len(low) == run["lowered_weights"] > 0


def test_the_vllm_path_gets_a_file_of_its_own_in_a_variable(checkout):
    command = f"sh -c '{COMMAND.replace('{config}', '$TT_BENCHMARK_WEIGHT_OVERRIDES')}'"
    options = ("--target", "tt-xla-vllm", "--scores", checkout.scores, "--devices", "cpu*2")
    run = checkout.search("--command", command, *options, "--share", 0.5)
    assert any("gate_up_proj" in name for name in checkout.calls[-1]["lowered"])
    assert Path(run["config"]).name == "Tiny.tt-xla-vllm.json"
    assert (checkout.config.read_text(), run["warnings"]) == (USERS_CONFIG, [])


def test_a_trial_takes_several_devices(checkout):
    options = ("--command", COMMAND, "--devices-per-trial", 2)
    assert "needs --devices" in checkout.refusal(*options)
    assert "has 1" in checkout.search(*options, "--devices", "cpu", code=2)["reason"]

    run = checkout.search(*options, "--devices", "cpu*4")
    journal = map(json.loads, Path(run["folder"], "journal.jsonl").read_text().splitlines())
    leases = {record["device"] for record in journal if record["record"] == "trial"}
    assert leases == {"cpu:0,cpu:1", "cpu:2,cpu:3"}
