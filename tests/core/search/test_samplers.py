import pytest

from mpconsole.core.measure.figures import metric_step
from mpconsole.core.search.ladder import Ladder, LadderPoint, Rung
from mpconsole.core.search.samplers.fixed import cheapest_point
from support.cards import LAWS, true_accuracy
from support.searching import Search, in_tokens, made_up_model, root_law, search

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
    assert done.strategy.winner.figures["top1_p5"] == device(done.winner) >= 82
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
    points = [trial.point for trial in whole.trials]
    del whole.trials[3:]
    assert [trial.point for trial in whole.resume().trials] == points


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
    assert sum(len(done.trials) for done in guided) <= 0.7 * sum(
        len(done.trials) for done in bisected
    )
    assert sum(done.share for done in guided) >= 0.97 * sum(done.share for done in bisected)


def test_more_effort_closes_the_gap_on_a_stepped_metric():
    ladder, truth = made_up_model(7)
    for threshold in (80, 86, 91):
        quick, thorough, bisected = (
            search(ladder, root_law(truth), threshold=threshold, **settings)
            for settings in ({"effort": "quick"}, {"effort": "thorough"}, {"strategy": "bisect"})
        )
        assert len(quick.trials) < len(thorough.trials)
        assert quick.share <= thorough.share >= 0.98 * bisected.share
    assert len(search(ladder, root_law(truth), effort="thorough", max_trials=3).trials) == 3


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


def test_a_figure_that_moves_by_whole_tokens_is_told_apart():
    assert metric_step([68.75, 85.94, 92.19], 64) == 100 / 64
    assert metric_step([68.75, 91.2], 64) == metric_step([0.0], 64) == 0


@pytest.mark.parametrize("law", LAWS)
def test_guided_copes_with_laws_that_its_priors_do_not_hold(law):
    ladder, truth = made_up_model(8, groups=60)
    accuracy = true_accuracy(truth, law)
    guided, bisected = (
        [search(ladder, accuracy, threshold=t, strategy=strategy) for t in (80, 85, 90)]
        for strategy in ("guided", "bisect")
    )
    assert sum(done.share for done in guided) >= 0.95 * sum(done.share for done in bisected)
    assert sum(len(done.trials) for done in guided) < sum(len(done.trials) for done in bisected)


def test_how_a_goal_is_spelt_changes_no_trial():
    ladder, truth = made_up_model(9, groups=60)
    device = root_law(truth)
    spellings = [
        {"pattern": "(.*)", "threshold": 85},
        {"figure": {"accuracy": "(.*)"}, "require": ("accuracy>=85",)},
        {"figure": {"acc": "(.*)"}, "require": ("acc>=85",)},
        {"figure": {"top1_acc": "(.*)"}, "require": ("top1_acc>=85", "top1_acc>=80")},
        {"threshold": 85},
    ]
    runs = [Search(ladder, lambda point, _: device(point), **each) for each in spellings]
    assert len({tuple(trial.point for trial in run.trials) for run in runs}) == 1
    curves = [run.strategy.posterior.curve()[0][:30].tolist() for run in runs]
    assert all(curve == pytest.approx(curves[0], abs=0.5) for curve in curves)
