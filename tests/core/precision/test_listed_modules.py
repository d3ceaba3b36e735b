"""A policy for a list of modules leaves every other module as the port has it."""

import json
from pathlib import Path

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.outlines import read_modules
from mpconsole.core.policies import load_policy
from mpconsole.core.precision.exports.convert import plan_from_file, render
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.commands import document

LISTED = [f"blocks.{n}.{part}" for n in range(4) for part in ("attn.qkv", "mlp.fc1", "mlp.fc2")]
UNLISTED = ["head", "blocks.4.mlp.fc1", "blocks.0.x.mlp.fc1", "decoder.blocks.0.mlp.fc1"]
PORT = f"""
import json
from mpconsole.core.policies import Policy

policy = Policy("head=HiFi3", default="accurate").with_environment("VIT")
with open("unlisted.jsonl", "a") as seen:
    print(json.dumps([policy.resolve(module).short for module in {UNLISTED}]), file=seen)
lowered = [module for module in {LISTED} if policy.resolve(module).fidelity == "LoFi"]
print("PCC:", 0.9999 - sum(0.02 if "attn" in module else 0.0002 for module in lowered))
"""


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("modules.txt").write_text("\n".join(LISTED))
    return Plan.all_high(read_modules(tmp_path / "modules.txt"), load_target("ttnn"))


def assert_reaches_only_the_listed(path):
    policy = load_policy(Path(path))
    assert policy.own_default is None
    assert [module for module in LISTED + UNLISTED if policy.matching(module)] == LISTED


def test_no_trial_and_no_file_of_a_search_reaches_another_module(listed):
    Path("port.py").write_text(PORT)
    run = document(
        *("search", "--modules", "modules.txt", "--levels", "HiFi4,LoFi", "--env-prefix", "VIT"),
        *("--command", "{python} port.py", "--figure", r"pcc=PCC: (\S+)", "--require", "pcc>=0.99"),
    )
    own = load_policy("head=HiFi3;*=accurate")
    trials = [json.loads(line) for line in Path("unlisted.jsonl").read_text().splitlines()]
    assert trials == [[own.resolve(module).short for module in UNLISTED]] * run["trials"]
    rules = [(rule.glob, rule.precision.fidelity) for rule in load_policy(run["config"]).rules]
    assert rules == [("blocks.[0-3].attn.qkv", "HiFi4"), ("blocks.[0-3].mlp.fc[12]", "LoFi")]
    assert_reaches_only_the_listed(run["config"])
    for options in ((), ("--format", "policy"), ("--trial", 1), ("--trial", 2)):
        for path in document("export", run["run"], *options)["files"]:
            assert_reaches_only_the_listed(path)


@pytest.mark.parametrize("lowered", [[], LISTED[1:2], LISTED[1:], LISTED])
def test_each_file_gives_its_plan_back(listed, tmp_path, lowered):
    plan = listed.lowering(lowered)
    for file in render(plan, "ttnn", tmp_path / "policy.yaml"):
        file.path.write_text(file.text)
        assert_reaches_only_the_listed(file.path)
        assert plan_from_file(file.path, plan.inventory, plan.target).precisions == plan.precisions


def test_a_config_for_a_whole_model_is_refused(listed, tmp_path):
    with pytest.raises(InputError, match="this is a list of modules"):
        render(listed, "tt-xla", tmp_path / "config.json")
