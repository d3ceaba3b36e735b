"""A spec file takes every option of its command."""

import json

import click
import pytest

from mpconsole.core.runs import control
from mpconsole.core.runs.spec_lists import read_spec_list
from mpconsole.tui.cli.main import mpconsole as commands
from support.commands import document, mpconsole, refusal


def listing(tmp_path, text, **changes):
    (tmp_path / "s.yaml").write_text(f"kind: search\n{text}")
    return read_spec_list(tmp_path / "s.yaml", changes)


@pytest.mark.parametrize("kind", ["search", "score", "eval", "tune"])
def test_each_option_is_a_key(tmp_path, kind):
    options = commands.get_command(click.Context(commands), kind).params
    values = {option.opts[0]: None for option in options} | {"kind": kind}
    values |= {"--model": "m"} if "--model" in values else {}
    (tmp_path / "s.yaml").write_text(json.dumps(values))
    assert read_spec_list(tmp_path / "s.yaml", {}).specs[0].kind == kind


def test_options_as_a_command_line_spells_them(tmp_path):
    read = listing(tmp_path, "model: a\nno-confirm: true\nenv: [A=1, B=x=y]\nname: 2027-01-02")
    (spec,) = read.specs
    assert (spec.confirm, spec.env, read.names) == (False, {"A": "1", "B": "x=y"}, ["2027-01-02"])
    assert listing(tmp_path, "model: a\nconfirm: no", no_confirm="false").specs[0].confirm


def test_listed_runs_each_get_a_name(tmp_path):
    text = "name: night\nmodels: [a, b, {model: c, name: own}]"
    assert listing(tmp_path, text).names == ["night-a", "night-b", "own"]
    assert listing(tmp_path, text, name="day").names[0] == "day-a"


def test_name_and_json(tmp_path):
    (tmp_path / "t.csv").write_text("m,BLOCK,ms\n1,16,1\n1,32,2\n")
    (tmp_path / "s.yaml").write_text("kind: tune\nreplay: t.csv\nname: nightly\njson: true\n")
    assert json.loads(mpconsole("run", "s.yaml", cwd=tmp_path).stdout)["name"] == "nightly"
    assert control.open_run("nightly").status == "done"
    assert "(the spec file)" in refusal("export", 1, "--to", "s.yaml", cwd=tmp_path)


def test_an_option_that_only_its_command_knows(tmp_path):
    (tmp_path / "s.yaml").write_text("kind: bench\nconfig: quick\ncases: [0, 1]\nplan: true\n")
    planned = document("run", "s.yaml", cwd=tmp_path)
    assert planned == document("bench", "--config", "quick", "--cases", "0,1", "--plan")
    assert control.list_runs() == ([], [])
