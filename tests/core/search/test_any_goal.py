"""Levels, figures, sizes and lists of modules, through the real commands."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from mpconsole.core.policies import load_policy
from support import port
from support.checkout import COMMAND, SMALL_OPTIONS, TEST, USERS_CONFIG
from support.commands import document, mpconsole, refusal

PORT = ("--modules", "port.txt", "--env-prefix", "PORT", "--figure", r"pcc=PCC: (\S+)")
FIDELITIES = ("--levels", "HiFi4,HiFi2,LoFi")
RUN = ("--command", shlex.join([sys.executable, "-S", "port.py"]))
BEST = dict.fromkeys(port.MODULES, "LoFi") | dict.fromkeys(port.SENSITIVE, "HiFi2")


@pytest.fixture
def ported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(port.__file__, tmp_path)
    Path("port.txt").write_text("\n".join(port.MODULES))
    Path("test_port.py").write_text("from port import run\n\ndef test_port():\n    run()\n")


def fidelities(config):
    policy = load_policy(config)
    return {module: policy.resolve(module).fidelity for module in port.MODULES}


def test_the_lowest_fidelity_for_each_module(ported):
    run = document("search", *PORT, *RUN, *FIDELITIES, "--require", "pcc>=0.99")
    assert fidelities(run["config"]) == BEST
    assert len(load_policy(run["config"]).rules) == 3
    assert run["figures"] == {"pcc": 0.9949, "tokens_per_second": 1000 / 7}
    assert (run["target"], run["model_bytes"], run["top1_p5"]) == ("ttnn", None, None)
    assert all("tokens_per_second" in trial["figures"] for trial in run["history"])
    assert [level["weights"] for level in run["levels"]] == [0, 1, 5]

    first = run["frontier"][0]
    exported = document("export", run["run"], "--trial", first["trial"])
    policy = Path(exported["files"][1]).read_text().strip()
    assert sum(map(port.PHASES.get, port.fidelities(policy).values())) == pytest.approx(
        1000 / first["figures"]["tokens_per_second"]
    )
    assert fidelities(run["config"]) == BEST
    failing = next(n for n, trial in enumerate(run["history"], 1) if not trial["passed"])
    (warning,) = document("export", run["run"], "--trial", failing)["warnings"]
    assert "misses pcc>=0.99" in warning
    assert "no trial 99" in refusal("export", run["run"], "--trial", 99)


def test_own_figures_of_any_range_and_direction(ported):
    figures = ("--figure", r"latency=latency (\S+)", "--figure", r"Error=error (\S+)")
    goal = ("--minimize", "latency", "--require", "error<=0", "--require", "pcc>=0.9x")
    run = document("search", *PORT, *RUN, *FIDELITIES, *figures, *goal)
    assert (run["baseline_figures"]["Error"], run["baseline_figures"]["latency"]) == (-49, 3400)
    assert run["figures"]["Error"] <= 0
    assert run["figures"]["latency"] <= 2200


def test_an_ordinary_pytest_whose_own_assertion_fails(ported):
    goal = ("--maximize", "tokens_per_second", "--require", "pcc>=0.9", "--env", "STRICT=0.99")
    run = document("search", *PORT, "--test", "test_port.py", *FIDELITIES, *goal)
    assert fidelities(run["config"])[port.SENSITIVE[0]] == "HiFi2"
    rejected = [trial for trial in run["history"] if "assert" in trial.get("detail", "").lower()]
    assert {(trial["outcome"], trial["passed"]) for trial in rejected} == {("measured", False)}
    assert "tokens_per_second" in run["command"]


def test_a_figure_that_the_test_does_not_print(ported):
    run = document("search", *PORT, *RUN, *FIDELITIES, code=2)
    assert "printed no top1_p5, only tokens_per_second, pcc" in run["reason"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (PORT[:2], "add --test or --command"),
        ((*PORT[:2], *RUN), "give --env-prefix"),
        ((*PORT, *RUN, "--model", "gpt2"), "one of --model and --modules"),
        (RUN, "one of --model and --modules"),
        ((*PORT, *RUN, "--fit", "1GB"), "does not say their sizes"),
        ((*PORT, *RUN, "--require", "pcx>=0.9"), "did you mean 'pcc'"),
        ((*PORT, *RUN, "--require", "kl<=1"), "only the emulator"),
        ((*PORT, *RUN, "--maximize", "pcc"), "bound a cost"),
        ((*PORT, *RUN, "--minimize", "tokens_per_second"), "use --maximize"),
        ((*PORT, *RUN, *FIDELITIES, "--share", 0.5), "for two levels"),
        ((*PORT, *RUN, "--round"), "needs a --model"),
        (("--model", "gpt2", "--require", "pcc>=99"), "at most 1"),
        (("--model", "gpt2", "--require", "top1_p5>=0.9"), "write 90, or 0.9x"),
        (("--model", "gpt2", "--require", "tokens_per_second>=50"), "only estimates"),
        (("--model", "gpt2", "--figure", "a=(.*)"), "add --test"),
    ],
)
def test_bad_goals(ported, arguments, cause):
    assert cause in refusal("search", *arguments)


def test_a_fit_is_of_the_whole_model(checkout):
    inventory = checkout.inventory
    whole = inventory.elements * 8.5 / 8 + sum(other.bytes for other in inventory.unlowerable)
    size = round(whole - inventory.elements / 4)
    run = checkout.search("--command", COMMAND, "--fit", f"{size / 1000}kB")
    lowered = {w.elements for w in inventory.weights if w.name in checkout.calls[-1]["lowered"]}
    assert (run["baseline_bytes"], run["trials"]) == (whole, 3)
    assert size - max(lowered) / 2 < run["model_bytes"] <= size
    smaller = f"{100 * (1 - run['model_bytes'] / whole):.1f} % smaller"
    assert smaller in mpconsole("show", run["run"]).stdout
    assert "out of reach" in checkout.refusal("--command", COMMAND, "--fit", "1kB")


def test_a_baseline_that_misses_offers_bf16(checkout):
    run = checkout.search("--command", COMMAND, "--threshold", 99, code=3)
    assert f"rerun {run['run']} --set levels=bf16,bfp8,bfp4" in run["reason"]


def test_three_levels_and_the_kv_cache_on_the_emulator(checkout):
    checkout.scores.unlink()
    middle = document("eval", "--model", checkout.inventory.model, *SMALL_OPTIONS)
    bound = middle["kl"] * 0.8
    run = checkout.search(*SMALL_OPTIONS, "--levels", "bf16,bfp8,bfp4", "--require", f"kl<={bound}")
    assert 0 < run["figures"]["kl"] <= bound
    assert middle["model_bytes"] * 0.9 < run["model_bytes"] < run["baseline_bytes"]
    assert {"bf16", "bfp_bf8"} <= set(json.loads(Path(run["config"]).read_text()).values())
    option = {"bf16": "none", "bfp8": "bfp_bf8"}[run["kv_cache"]]
    assert f'kv-cache-dtype="{option}"' in Path(run["report"]).read_text()
    exported = document("export", run["run"], "--trial", 1)
    assert "the KV cache at bf16" in exported["warnings"][0]
    again = ("--config", exported["files"][0], "--kv-cache", "bf16", *SMALL_OPTIONS)
    gate = document("eval", "--model", checkout.inventory.model, *again)
    assert gate["kl"] == run["baseline_figures"]["kl"]
    last_looks = {(t["label"], t["model_bytes"]): t for t in run["history"]}.values()
    for one in run["frontier"]:
        others = (t for t in last_looks if t["model_bytes"] < one["model_bytes"])
        assert all(other["kl"] > one["kl"] for other in others)

    fastest = document("rerun", run["run"], "--set", "maximize=tokens_per_second")
    assert fastest["estimated"] == ["tokens_per_second"]
    assert "tokens_per_second (estimated)" in mpconsole("show", "last").stdout


def test_eval_is_a_gate(checkout):
    config = '{"default": "bfp_bf8", "*.mlp.*": "bfp_bf4"}'
    checkout.write("mine.json", config)
    gate = ("eval", "--model", checkout.inventory.model, "--config", "mine.json")

    def evaluate(*arguments, code=0):
        return document(*gate, *arguments, code=code, cwd=checkout.folder)

    run = evaluate("--test", TEST, "--require", "top1_p5>=0.9x")
    assert [call["lowered"] for call in checkout.calls] == [[], ["*.mlp.*"], ["*.mlp.*"]]
    assert (run["figures"]["top1_p5"], run["emulated"]) == (95.31, False)
    assert run["model_bytes"] < run["baseline_bytes"]
    assert checkout.config.read_text() == USERS_CONFIG

    missed = evaluate("--command", COMMAND, "--require", "top1_p5>=96", code=3)
    assert missed["reason"] == "TOP1 p5 is 95.31, which misses top1_p5>=96"
    assert evaluate(*SMALL_OPTIONS, "--require", "kl<=1x", code=3)["misses"]
    assert evaluate(*SMALL_OPTIONS, "--require", "model_bytes<1x")["figures"]["kl"] > 0

    checkout.write("mine.json", config.replace("mlp", "ffn"))
    assert "matches none" in refusal(
        *gate, *SMALL_OPTIONS, "--require", "kl<=1", cwd=checkout.folder
    )
    assert evaluate(*SMALL_OPTIONS)["lowered_share"] == 0


def test_eval_of_a_port(ported):
    gate = ("eval", *PORT, *RUN, "--rules", "*.mlp=LoFi;*=HiFi4")
    assert document(*gate, "--require", "pcc>=0.9")["figures"]["pcc"] == 0.9679
    assert "the test failed" in document(*gate, "--env", "STRICT=0.99", code=3)["reason"]
    assert "matches none" in refusal(*gate[:-1], "*.ffn=LoFi", "--require", "pcc>=0.9")


def test_a_relative_gate_takes_its_baseline_from_the_levels(ported):
    gate = ("eval", *PORT, *RUN, "--rules", "*=HiFi2", "--require", "tokens_per_second>=1.5x")
    run = document(*gate, *FIDELITIES)
    assert (run["baseline_figures"]["tokens_per_second"], run["lowered_share"]) == (1000 / 24, 1)
    assert "the baseline, at HiFi4" in mpconsole("show", "last").stdout
    assert "or --levels that start higher" in refusal(*gate)


def printing(text, then=""):
    return "--command", shlex.join([sys.executable, "-S", "-c", f"print({text!r}); {then}"])


def test_a_gate_fails_a_test_that_crashes_after_its_result(ported):
    crashing = printing("Token accuracy: TOP1=81.25%, TOP5=96.88%", "1 / 0")
    run = document("eval", *PORT, *crashing, "--require", "top1_p5>=80", code=3)
    assert "ZeroDivisionError" in run["reason"]


def test_own_figures_that_vary_or_are_no_number(ported):
    gate = ("eval", *PORT, "--require", "pcc>=0.99", "--retries", 0)
    assert "several values of pcc" in mpconsole(*gate, *printing("PCC: 0.5\nPCC: 1")).stderr
    assert "printed '0,99' for pcc" in document(*gate, *printing("PCC: 0,99"), code=1)["reason"]


def test_an_unmet_goal_names_the_nearest_trial_and_a_misread_name(ported):
    search = ("search", *PORT, *RUN, *FIDELITIES, "--require", "pcc>=0.99")
    run = document(*search, "--require", "tokens_per_second>=200", code=3)
    accurate = [t["figures"] for t in run["history"] if t["figures"]["pcc"] >= 0.99]
    assert f"is {max(each['tokens_per_second'] for each in accurate):.6g}," in run["reason"]
    rate = ("--figure", r"rate=second: (\S+)", "--require", "rate>=70")
    reason = document(*search, *rate, code=3)["reason"]
    assert "rate counts as an accuracy" in reason
    assert "rerun" not in reason


def test_the_users_own_rules_still_reach_modules_that_are_not_listed(ported):
    own = ("--env", "PORT_PRECISION=head=HiFi2", "--trust", "config")
    showing = printing("PCC: 0.999", "import os; print(os.environ['PORT_PRECISION'])")
    run = document("eval", *PORT, *showing, *own, "--rules", "*.mlp=LoFi;*=HiFi4")
    policy = load_policy(Path(run["folder"], "logs/0001.log").read_text().splitlines()[-1])
    assert [policy.resolve(m).fidelity for m in ("blocks.0.mlp", "head")] == ["LoFi", "HiFi2"]
