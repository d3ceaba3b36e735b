"""Settings as people type them, in options, in `--set` and in spec files."""

import sys

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.runs.kind import read_spec
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.spec import SearchSpec

SPEC = SearchSpec(model="model")


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("timeout", "1e3", 1000),
        ("timeout", "060", 60),
        ("windows", "1e1", 10),
        ("windows", "010", 10),
        ("threshold", "90 %", 90),
        ("strategy", "BISECT", "bisect"),
        ("round", "yes", True),
        ("pin", "[a, b]", ("a", "b")),
        ("pin", "[lm]*", ("[lm]*",)),
        ("env", "FLAGS=--a=1", {"FLAGS": "--a=1"}),
        ("env", "{A: 1, B: x=y}", {"A": "1", "B": "x=y"}),
    ],
)
def test_spellings(name, typed, value):
    assert getattr(revised(SPEC, {name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("linger", "inf", "must be a number"),
        ("timeout", "5m", "must be a number, not '5m'"),
        ("retries", "1.5", "must be a whole number"),
        ("strategy", "bisection", "did you mean 'bisect'"),
        ("env", "{DEBUG: on}", "DEBUG in quotes"),
        ("env", "DEBUG", "NAME=VALUE"),
    ],
)
def test_refusals(name, typed, cause):
    with pytest.raises(InputError, match=cause):
        revised(SPEC, {name: typed})


def test_one_variable_joins_the_others_and_a_mapping_replaces_them():
    spec = revised(SPEC, {"env": "{A: 1, B: 2}"})
    assert revised(spec, {"env": "B=3"}).env == {"A": "1", "B": "3"}
    assert revised(spec, {"env": "{B: 3}"}).env == {"B": "3"}


def test_a_pasted_command_splits_at_unquoted_no_break_spaces():
    assert SPEC.words("echo\xa0#a 'b\xa0c' ''") == ["echo", "#a", "b\xa0c", ""]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("{python} a.py", [sys.executable, "a.py"]),
        ("A=1 {python} a.py", ["env", "A=1", sys.executable, "a.py"]),
        ("sh -c '{python} a.py'", ["sh", "-c", f"{sys.executable} a.py"]),
        ("echo ${python} {{python}}", ["echo", "${python}", "{{python}}"]),
    ],
)
def test_python_in_a_command_is_ours(command, words):
    assert SPEC.words(command) == words


def test_python_in_a_command_is_the_runs_own_whatever_its_path(tmp_path):
    python = tmp_path / r"a vendor's \1 python"
    python.symlink_to(sys.executable)
    assert revised(SPEC, {"python": str(python)}).words("{python} -V") == [str(python), "-V"]


def test_a_leading_zero_in_a_file_is_not_octal(tmp_path):
    (tmp_path / "spec.yaml").write_text("kind: search\nmodel: m\nwindows: 010\nseed: 0x10\n")
    spec = read_spec(tmp_path / "spec.yaml")
    assert (spec.windows, spec.seed) == (10, 16)
