"""Commands that are asked in the wrong way."""

import pytest

from mpconsole.core.runs.kind import KIND_NAMES, kind_named
from mpconsole.core.runs.settings import settings_of
from support.commands import mpconsole, refusal


def test_a_misspelt_filter_is_not_an_empty_list():
    assert "interrupted" in refusal("runs", "--status", "interupted", "--json")


def test_a_bare_group_shows_its_help_in_lines():
    assert "Commands:" in mpconsole("policy", code=2).stderr.splitlines()


@pytest.mark.parametrize("kind", sorted({*KIND_NAMES} - {"pack"}))  # which `export` starts
def test_every_setting_is_an_option_with_its_help(kind):
    shown = " ".join(mpconsole(kind, "--help").stdout.split())
    for name, setting in settings_of(kind_named(kind).spec_type).items():
        if name not in ("workdir", "run"):  # the second is an argument
            assert setting.about.help, name
            assert f"{setting.flag} " in shown
    assert "A trial that takes longer has hung. [default: 3600]" in shown


def test_a_blank_path_is_not_the_default_path():
    assert "--output is empty" in refusal("search", "--model", "any", "--output", " ")


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("search --model A --model B", "--model"),
        ("tune --in-features=8 --in_features 16", "--in-features"),
        ("bench --compare 1 2 --compare 1 3", "--compare"),
        ("export 1 --to a --to b", "--to"),
        ("policy show p.yaml --model A --model B", "--model"),
    ],
)
def test_an_option_with_two_values_is_refused(words, flag):
    assert f"{flag} is given twice" in refusal(*words.split())


def test_the_same_value_twice_is_no_conflict():
    assert mpconsole("runs", "--kind", "tune", "--kind=tune", "--json", "--json").stdout == "[]\n"
