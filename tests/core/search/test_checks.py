"""Devices that lie, change or crash, against the checks in memory."""

from statistics import fmean

import pytest

from mpconsole.core.measure.reading import Fault, Reading
from mpconsole.core.search.ladder import LadderPoint
from support.searching import Search, in_tokens, made_up_model, root_law, search

LADDER, TRUTH = made_up_model(11, groups=60)
true = root_law(TRUTH)
OUT_OF_MEMORY = Fault("out_of_memory", "it ran out of memory: no room")
CRASHED = Fault("no_result", "crashed")

every_strategy = pytest.mark.parametrize("strategy", ["guided", "bisect"])


def doubted(device, width=1, applied=False, **settings):
    return Search(LADDER, device, width, applied=applied, **settings)


def true_at(step):
    return true(LadderPoint(step))


def saying(answer, when):
    return lambda point, call: answer if when(point, call) else true(point)


@every_strategy
def test_a_healthy_device_pays_one_trial_to_confirm_and_hardly_more(strategy):
    more = []
    for seed in range(4):
        ladder, truth = made_up_model(seed, groups=60)
        device = root_law(truth, noise=seed * 0.7, seed=seed)
        for settings in ({"strategy": strategy}, {"strategy": strategy, "threshold": 78}):
            plain = search(ladder, device, **settings)
            run = Search(ladder, lambda point, _, device=device: device(point), **settings)
            assert (run.winner, run.warnings) == (plain.winner, [])
            more.append(len(run.trials) - len(plain.trials))
    assert min(more) == 1
    assert fmean(more) <= 1.25


@pytest.mark.parametrize("lie", [0.0, 100.0])
@pytest.mark.parametrize("call", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "bisect"}, {"threshold": 85, "skip_baselines": True}], ids=str
)
def test_one_false_reading_changes_nothing(lie, call, settings):
    right = search(LADDER, true, **settings)
    run = doubted(saying(lie, lambda _, now: now == call), **settings)
    assert run.study.threshold == right.study.threshold
    assert true(run.winner) >= right.study.threshold
    assert run.share >= 0.95 * right.share


@pytest.mark.parametrize("lie", [0.0, 100.0, CRASHED])
def test_a_fault_among_trials_that_run_side_by_side(lie):
    run = doubted(saying(lie, lambda _, call: call == 3), width=3)
    assert true(run.winner) >= run.study.threshold
    assert run.share >= 0.9 * search(LADDER, true).share


def test_a_fault_that_lasts_into_the_control_voids_all_since_the_last_good_one():
    run = doubted(saying(0.0, lambda _, call: call in (2, 3)))
    assert run.void == {trial.at for trial in run.trials[1:3]}
    assert run.winner == search(LADDER, true).winner


def test_an_impossible_baseline_is_measured_again_and_refused():
    run = doubted(lambda point, call: 0.0 if call <= 2 else true(point))
    assert (len(run.trials), "which no working model does" in run.error) == (2, True)
    assert run.resume().winner == search(LADDER, true).winner


def test_a_low_baseline_stands_if_it_repeats_or_is_trusted():
    low = doubted(lambda point, _: true(point) - 55)
    assert low.study.baseline.figures == {"top1_p5": pytest.approx(41.88)}
    run = doubted(lambda point, _: round(true(point) / 10, 2), trust=("baseline",))
    assert (run.study.baseline.figures, run.error) == ({"top1_p5": 9.69}, "")


CHANGES = {
    "dead": lambda point, call: 0.0 if call > 1 else true(point),
    "dead later": lambda point, call: 0.0 if call > 3 else true(point),
    "perfect": lambda point, call: 100.0 if call > 1 else true(point),
    "stuck": lambda point, call: 89.06 if call > 2 else true(point),
    "drifting": lambda point, call: true(point) - 4 * (call - 1),
    "wedged": lambda point, call: CRASHED if call > 2 else true(point),
}


@every_strategy
@pytest.mark.parametrize("change", CHANGES)
def test_a_device_that_changes_fails_the_run_and_a_resume_recovers(change, strategy):
    run = doubted(CHANGES[change], strategy=strategy)
    assert run.error.startswith("the device has changed")
    assert run.resume().winner is None

    run.device = lambda point, _: true(point)
    assert true(run.resume().winner) >= 0.9 * true_at(0)
    assert run.share >= 0.95 * search(LADDER, true, strategy=strategy).share


def test_a_device_that_never_says_the_same_twice():
    run = doubted(lambda point, call: 5.0 + 25 * (call % 2))
    assert "too unsteady" in run.error


def test_a_lie_that_looks_true_is_caught():
    def device(point, call):
        return true(point) + 3 * (call in (2, 3))

    run = doubted(device)
    assert true(run.winner) >= run.study.threshold


@every_strategy
@pytest.mark.parametrize("failure", [CRASHED, OUT_OF_MEMORY])
def test_configs_that_crash_have_failed(strategy, failure):
    run = doubted(saying(failure, lambda p, _: len(p.rungs) > 20), threshold=60, strategy=strategy)
    assert 19 <= run.winner.step <= 20
    assert "counts as failed" in run.warnings[0]


def test_no_result_comes_of_a_device_that_runs_only_the_baseline():
    for goal in ({}, {"share": 0.5}):
        assert (
            "no lowered config runs" in doubted(saying(CRASHED, lambda p, _: p.rungs), **goal).error
        )


@every_strategy
def test_the_way_on_from_a_baseline_that_does_not_fit(strategy):
    device = saying(OUT_OF_MEMORY, lambda point, _: len(point.rungs) < 35)
    assert "--skip-baselines" in doubted(device).error

    settings = {"skip_baselines": True, "strategy": strategy}
    run = doubted(device, threshold=true_at(42), **settings)
    assert run.winner.step >= 40
    assert true(run.winner) >= true_at(42)

    unmet = doubted(device, threshold=true_at(5), **settings)
    assert (unmet.winner, unmet.error) == (None, "")
    assert "out of memory" in doubted(lambda *_: OUT_OF_MEMORY, threshold=1, **settings).error


@pytest.mark.parametrize(
    "goal", [{}, {"share": 0.1}, {"threshold": 80, "skip_baselines": True}], ids=str
)
def test_a_device_that_ignores_the_config(goal):
    def deaf(point, call):
        return 96.88

    assert "seems to ignore our config" in doubted(deaf, **goal).error
    assert doubted(deaf, applied=True, **goal).winner
    assert doubted(deaf, trust=("config",), **goal).winner


def test_an_unsteady_device_that_ignores_the_config():
    run = doubted(lambda _, call: round(95 - 0.1 * (call * 7 % 11), 2))
    assert "seems to ignore our config" in run.error


def test_a_model_that_hardly_suffers_is_believed():
    run = doubted(lambda point, _: in_tokens(96.9 - 2 * (len(point.rungs) > 30)))
    assert run.winner.step == len(LADDER)


def test_a_fraction_is_searched_as_well_as_a_percentage():
    def pcc(point):
        return round(0.9998 - 0.04 * sum(TRUTH[index] for index in point.rungs), 6)

    goal = {"pattern": "(.*)", "threshold": 0.99}
    run = doubted(lambda point, _: pcc(point), **goal)
    assert pcc(run.winner) >= 0.99
    assert run.share >= 0.95 * search(LADDER, pcc, strategy="bisect", **goal).share
    assert len(run.trials) <= 8


@pytest.mark.parametrize("call", [2, 3, 4, 5])
def test_one_reading_ten_points_high_is_void_if_it_would_have_won(call):
    run = doubted(lambda point, now: min(true(point) + 10 * (now == call), 95))
    assert true(run.winner) >= run.study.threshold


@pytest.mark.parametrize("start", [96.9, 70])
def test_a_drift_upward_gives_no_false_pass(start):
    def accuracy(point):
        return true(point) - 96.9 + start

    run = doubted(lambda point, call: min(accuracy(point) + 4 * (call - 1), 100))
    assert run.winner is None
    assert run.error.startswith("the device has changed")


def ending(cause, when, code=None):
    def device(point, call):
        fault = Fault(cause, cause, code) if when(point, call) else None
        return Reading(figures={"top1_p5": true(point)}, fault=fault)

    return device


@pytest.mark.parametrize("cause", ["rejected", "signal", "crashed", "hung"])
def test_a_bad_ending_that_the_baseline_lacks_fails_the_config(cause):
    run = doubted(ending(cause, lambda point, _: point.step > 12), threshold=60)
    assert 11 <= run.winner.step <= 12


@pytest.mark.parametrize("cause", ["signal", "crashed", "hung"])
@pytest.mark.parametrize("skip_baselines", [False, True])
def test_an_ending_that_the_baseline_shares_is_forgiven(cause, skip_baselines):
    run = doubted(ending(cause, lambda *_: True), threshold=85, skip_baselines=skip_baselines)
    assert run.share >= 0.95 * search(LADDER, true, threshold=85).share


def test_a_segfault_is_not_excused_by_the_baselines_abort():
    def device(point, call):
        return ending("signal", lambda *_: True, -11 if point.step > 12 else -6)(point, call)

    assert doubted(device, threshold=60).winner.step <= 12


def test_a_hang_that_does_not_come_again_costs_only_trials():
    run = doubted(ending("hung", lambda _, call: call == 2))
    assert run.winner == search(LADDER, true).winner


def test_a_resume_measures_the_winner_once_more():
    run = doubted(lambda point, _: true(point))
    winner, trials = run.winner, len(run.trials)
    assert (run.resume().winner, run.void) == (winner, set())
    assert [trial.point for trial in run.trials[trials:]] == [winner]


@pytest.mark.parametrize("harm", [0.5, 1.15, 2])
@pytest.mark.parametrize("goal", [{"threshold": 85}, {"relative": 0.9}], ids=str)
def test_a_test_that_was_edited_before_a_resume_counts_as_it_is_now(harm, goal):
    def edited(point):
        return round(95 - harm * (96.88 - true(point)), 2)

    run = doubted(lambda point, _: true(point), **goal)
    run.device = lambda point, _: edited(point)
    assert edited(run.resume().winner) >= goal.get("threshold", 0.9 * 95)
    assert run.share >= 0.85 * search(LADDER, edited, **goal).share


def test_one_abort_does_not_prove_that_a_test_loads_the_config():
    def device(point, call):
        return Reading(figures={"top1_p5": 95.0}, fault=Fault("signal") if call == 3 else None)

    assert "seems to ignore our config" in doubted(device).error


def test_one_abort_of_the_baseline_excuses_no_other():
    run = doubted(ending("signal", lambda point, call: call == 1 or point.step > 12), threshold=60)
    assert 11 <= run.winner.step <= 12


def test_a_speed_is_held_to_the_baselines_as_it_is_after_a_resume():
    def card(start, gain):
        return lambda p, _: {"top1_p5": true(p), "tokens_per_second": start + gain * len(p.rungs)}

    run = doubted(card(100, 4), require=("top1_p5>=0.9x", "tokens_per_second>=1.5x"))
    speed, rungs = run.strategy.winner.figures["tokens_per_second"], len(run.winner.rungs)
    run.device = card(speed - rungs, 1)  # only the baseline and the others have changed
    assert run.resume().winner is None


@pytest.mark.parametrize(
    "broken",
    [lambda p, _: 20.0 if p.rungs else true(p), ending("rejected", lambda p, _: p.step > 3)],
    ids=["figures", "assertion"],
)
def test_a_failure_that_was_mended_before_a_resume_no_longer_bounds_the_search(broken):
    run = doubted(broken)
    assert run.winner.step <= 3
    run.device = lambda point, _: true(point)
    assert run.resume().share >= 0.95 * search(LADDER, true).share
