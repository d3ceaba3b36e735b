import pytest

from mpconsole.core.measure.figures import metric_step, passes
from mpconsole.core.search.ladder import Ladder, LadderPoint, Rung
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.choice import strategy_for
from mpconsole.core.search.strategies.fixed import cheapest_point
from support.searching import in_tokens, made_up_model, measured, root_law, search, won_share

every_strategy = pytest.mark.parametrize("strategy", ["bisect", "guided"])


@every_strategy
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("skip_baselines", [False, True])
def test_the_winner_was_measured_and_passed(strategy, width, skip_baselines):
    ladder, truth = made_up_model(1, groups=40)
    device = root_law(truth, noise=2.0)
    done = search(
        ladder, device, width, threshold=82, strategy=strategy, skip_baselines=skip_baselines
    )
    assert done.measured[done.winner] == device(done.winner) >= 82
    assert done.winner.step > 0


@every_strategy
@pytest.mark.parametrize("skip_baselines", [False, True])
def test_the_ends_of_the_ladder(strategy, skip_baselines):
    ladder, _ = made_up_model(2, groups=12)
    settings = {"strategy": strategy, "skip_baselines": skip_baselines, "threshold": 80}
    assert search(ladder, lambda point: 90.0, **settings).winner.step == 12
    assert search(ladder, lambda point: 70.0, **settings).winner is None
    assert search(ladder, lambda point: 20.0 if point.rungs else 90.0, **settings).winner.step == 0


@every_strategy
def test_a_ladder_of_one_rung(strategy):
    ladder = Ladder((Rung("only", ("mlp",), 1.0, 0.0),))
    assert search(ladder, lambda point: 90.0, strategy=strategy).winner.step == 1


@every_strategy
def test_a_resumed_strategy_goes_the_same_way(strategy):
    ladder, truth = made_up_model(3, groups=40)
    whole = search(ladder, root_law(truth), strategy=strategy)
    trials = list(whole.measured.items())
    resumed = strategy_for(ladder, SearchSpec(model="model", strategy=strategy))
    for point, accuracy in trials[:2]:
        resumed.tell(point, measured(point, accuracy))
    assert resumed.ask() == trials[2][0]


def test_bisection_finds_the_exact_edge():
    ladder, _ = made_up_model(4, groups=50)
    for edge in range(51):
        done = search(ladder, lambda p, edge=edge: 90.0 - 40 * (p.step > edge), strategy="bisect")
        assert done.winner.step == edge


@pytest.mark.parametrize(
    "scores",
    [lambda score, rank: score * 1e-30, lambda score, rank: rank + 1, lambda score, rank: score**6],
    ids=["tiny", "ranks", "exaggerated"],
)
def test_guided_nearly_matches_bisection_in_far_fewer_trials(scores):
    ladder, truth = made_up_model(5, scores=scores)
    guided, bisected = (
        [search(ladder, root_law(truth), threshold=t, strategy=strategy) for t in range(75, 93, 2)]
        for strategy in ("guided", "bisect")
    )
    assert sum(len(done.measured) for done in guided) <= 0.7 * sum(
        len(done.measured) for done in bisected
    )
    assert sum(map(won_share, guided)) >= 0.97 * sum(map(won_share, bisected))


def test_more_effort_closes_the_gap_on_a_stepped_metric():
    ladder, truth = made_up_model(7)
    for threshold in (80, 86, 91):
        quick, thorough, bisected = (
            search(ladder, root_law(truth), threshold=threshold, **settings)
            for settings in ({"effort": "quick"}, {"effort": "thorough"}, {"strategy": "bisect"})
        )
        assert len(quick.measured) < len(thorough.measured)
        assert won_share(quick) <= won_share(thorough) >= 0.98 * won_share(bisected)
    assert len(search(ladder, root_law(truth), effort="thorough", max_trials=3).measured) == 3


def test_guided_copes_with_a_cliff():
    ladder, _ = made_up_model(6)
    done = search(ladder, lambda point: in_tokens(95 if point.step < 100 else 10), threshold=85)
    assert 85 <= done.winner.step < 100


def test_a_share_is_reached_with_the_least_damage():
    sizes_and_damages = [(0.2, 1), (0.6, 6), (0.1, 2), (0.1, 3)]
    ladder = Ladder(tuple(Rung(str(rung), (), *rung) for rung in sizes_and_damages))
    assert cheapest_point(ladder, 0) == LadderPoint(0)
    assert cheapest_point(ladder, 0.25) == LadderPoint(1, (2,))
    assert cheapest_point(ladder, 0.5) == cheapest_point(ladder, 0.8) == LadderPoint(2)
    assert cheapest_point(ladder, 1) == LadderPoint(4)


def test_figures_are_compared_as_printed():
    assert passes(84.38, 0.9 * 93.75)
    assert passes(90.62, 90.625)
    assert not passes(84.375, 84.38)
    assert not passes(0.9852, 0.99)
    assert not passes(0.99, 0.994)
    assert passes(0.891, 0.9 * 0.99)
    assert not passes(84.37, 84.38)
    assert metric_step([68.75, 85.94, 92.19], 64) == 100 / 64
    assert metric_step([68.75, 91.2], 64) == 0.01
