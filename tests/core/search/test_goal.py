"""Goals as people type them."""

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.runs.spec import build_spec, revised
from mpconsole.core.search.goal import Requirement, check_percentages
from mpconsole.core.search.spec import SearchSpec


def spec(**values):
    return build_spec(SearchSpec, {"model": "model", **values})


@pytest.mark.parametrize(
    ("values", "requirements", "objective", "shown"),
    [
        ({}, "top1_p5>=0.9x", "model_bytes", "top1_p5"),
        ({"threshold": "85%", "metric": "mean"}, "top1_mean>=85", "model_bytes", "top1_mean"),
        ({"share": "50%"}, "lowered_share>=0.5", "top1_p5", "top1_p5"),
        ({"pattern": "(.*)", "relative": 0.99}, "accuracy>=0.99x", "model_bytes", "accuracy"),
        ({"fit": "200 MB"}, "model_bytes<=200 MB", "top1_p5", "top1_p5"),
        ({"fit": "1GiB", "minimize": "KL"}, "model_bytes<=1.1 GB", "kl", "kl"),
        ({"require": "PCC ≥ 99%; kl<1e-2"}, "pcc>=0.99 kl<0.01", "model_bytes", "pcc"),
        ({"maximize": "tokens-per-second"}, "top1_p5>=0.9x", "tokens_per_second", "top1_p5"),
        ({"require": "ttft<=50"}, "top1_p5>=0.9x ttft_ms<=50", "model_bytes", "top1_p5"),
        (
            {"figure": "Score=(.*)", "maximize": "score", "fit": 9},
            "model_bytes<=9 B",
            "Score",
            "Score",
        ),
        ({"figure": "w=(.*)", "minimize": "w", "require": "pcc>0.9"}, "pcc>0.9", "w", "pcc"),
    ],
    ids=str,
)
def test_each_option_spells_a_goal(values, requirements, objective, shown):
    goal = spec(**values).goal
    assert " ".join(map(str, goal.requirements)) == requirements
    assert (goal.objective.name, goal.figure.name) == (objective, shown)


@pytest.mark.parametrize(
    ("text", "passing", "failing"),
    [
        ("pcc>=0.99", 0.99, 0.98999),
        ("pcc>0.99", 0.99001, 0.99),
        ("pcc>=0.9x", 0.891, 0.8909),
        ("ppl<=1.1x", 1.089, 1.09),
        ("bleu>=12.344", 12.344, 12.34),  # only a percentage is taken to be rounded
        ("top1_p5>=90.625", 90.62, 90.61),
        ("top1_p5>=84.38", 84.375, 84.37),
        ("top1_acc>=0.813", 0.813, 0.8129),
        ("gain<=-3", -3, -2.9),
    ],
)
def test_a_requirement_holds_up_to_its_bound(text, passing, failing):
    requirement = Requirement.parse(text)
    name = requirement.figure.name
    baseline = {name: 0.99}
    assert requirement.holds({name: passing}, baseline)
    assert not requirement.holds({name: failing}, baseline)
    assert not requirement.holds({}, baseline)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"require": ["pcc"]}, "put it in quotes"),
        ({"require": "pcc=0.99"}, "NAME>=VALUE"),
        ({"require": "pcc>=0,99"}, "must be a number"),
        ({"require": "pcc>=nan"}, "must be a number"),
        ({"fit": "200 Mbit"}, "a size such as"),
        ({"fit": "-1"}, "a size such as"),
        ({"figure": "(.*)"}, "NAME=REGEX"),
        ({"figure": ["a=(1)", "a=(2)"]}, "twice"),
        ({"figure": "model_bytes=(.*)"}, "another name"),
    ],
    ids=str,
)
def test_a_goal_that_cannot_be_read(values, cause):
    with pytest.raises(InputError, match=cause):
        spec(**values)


def test_a_rerun_takes_what_a_form_shows():
    first = spec(require=("pcc>=0.99", "kl<=1"), figure=(r"a=x: (\d+), y",), maximize="a")
    again = revised(
        first, {"require": '["pcc>=0.99", "kl<=1"]', "figure": r'{"a": "x: (\\d+), y"}'}
    )
    assert again == first
    assert revised(first, {"minimize": "a"}).maximize is None


def test_a_share_of_a_negative_baseline_is_below_it():
    assert Requirement.parse("logp>=0.95x").bound({"logp": -2}) == pytest.approx(-2.1)
    assert Requirement.parse("loss<=1.1x").bound({"loss": -2}) == pytest.approx(-1.8)


def test_a_spec_file_may_map_figures_to_bounds():
    bounds = {"pcc": ">=0.99", "kl": "< 0.1"}
    assert (
        spec(require=bounds).require == spec(require=[bounds]).require == ("pcc>=0.99", "kl< 0.1")
    )
    with pytest.raises(InputError, match="has no direction"):
        spec(require={"pcc": 0.99})


@pytest.mark.parametrize("name", ["top1_acc", "top1_mean"])
def test_a_figure_of_the_users_own_is_never_taken_for_a_percentage(name):
    asked = spec(figure=f"{name}=(.*)", require=f"{name}>=0.813")
    check_percentages(asked.require, asked.figure)
    (requirement,) = asked.goal.requirements
    assert not requirement.holds({name: 0.8129}, None)
    assert requirement.figure.text(0.8129) == "0.8129"
