"""Commands that are asked in the wrong way."""

from support.commands import mpconsole, refusal


def test_a_misspelt_filter_is_not_an_empty_list():
    assert "interrupted" in refusal("runs", "--status", "interupted", "--json")


def test_a_bare_group_shows_its_help_in_lines():
    assert "Commands:" in mpconsole("policy", code=2).stderr.splitlines()
