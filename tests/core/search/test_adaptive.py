"""The search that learns from the device, against stand-ins whose best config is known."""

import itertools
import random

import numpy as np
import pytest

from mpconsole.core.search.ladder import hull_slopes
from support.goals import idle_attention, sensitive_modules, three_levels


def excess(problem, run, budget=1.0):
    damage, cost = problem.truth(run.winner)
    assert damage <= budget + 1e-3
    return cost / problem.least_cost(budget) - 1


def test_the_benchmarks_knapsack_is_exact():
    problem = sensitive_modules(0, count=6, sensitive=2, background=2)
    rows = range(6)
    costs = [
        problem.fixed_cost + problem.cost[rows, levels].sum()
        for levels in itertools.product(range(3), repeat=6)
        if problem.damage[rows, levels].sum() <= 1
    ]
    assert problem.least_cost() == pytest.approx(min(costs))


def test_a_move_that_only_leads_to_a_better_one_shares_its_slope():
    assert hull_slopes([1, 6], [1, 2]) == [1, 3]
    assert hull_slopes([4, 2, 9], [1, 2, 1]) == [2, 2, 9]
    assert hull_slopes([1, 1], [-1, 3]) == [1, 1]
    assert hull_slopes([1, 1], [1, 0]) == [1, float("inf")]


def test_three_levels_meet_what_the_middle_one_misses():
    problem = three_levels(1, layers=8)
    assert problem.damage[:, 1].sum() > 1
    run = problem.solve()
    assert set(problem.levels(run.winner)) == {0, 1, 2}
    assert excess(problem, run) < 0.06
    assert len(run.trials) <= 12


def test_accuracy_is_spent_where_it_buys_speed():
    problem = idle_attention(2, layers=8)
    fastest = problem.solve()
    smallest = problem.solve(maximize=None)
    assert excess(problem, fastest) < min(0.04, excess(problem, smallest))


def test_a_lucky_timing_does_not_win():
    problem = sensitive_modules(3, count=8, sensitive=1, noise=0)
    run = problem.solve()
    winner = run.strategy.winner
    slow = next(c for c in run.study.lowered if not run.study.misses(c) and c != winner)
    lucky = winner.figures["tokens_per_second"] * 1.02
    slow.row.trial.result["figures"]["tokens_per_second"] = lucky
    assert run.resume().winner == winner.point


@pytest.mark.parametrize("width", [1, 3])
def test_sensitive_modules_are_found_without_scores(width):
    problem = sensitive_modules(1, count=24, sensitive=2)
    run = problem.solve(width)
    assert excess(problem, run) < 0.08
    assert len(run.trials) < 48  # one for each module and level


def test_a_resume_goes_the_same_way():
    problem = sensitive_modules(2, count=8, sensitive=1)
    whole = problem.solve()
    fifth = whole.trials[4].point
    del whole.trials[4:]
    assert whole.resume().trials[4].point == fifth


def test_the_tests_own_assertion_may_be_stricter_than_the_goal():
    problem = sensitive_modules(4, count=8, sensitive=1, background=1.2)
    plain = problem.figures
    problem.figures = lambda damage, time: plain(damage, time) | {"rejected": "no" * (damage > 0.5)}
    run = problem.solve()
    assert excess(problem, run, budget=0.5) < 0.15


def test_a_figure_where_less_is_better_and_a_bound_on_speed():
    problem = sensitive_modules(5, count=8, sensitive=2, noise=0)
    problem.figures = lambda damage, time: {"ppl": 20 + 3 * damage, "latency": 50 * time}
    bound = 50 * problem.least_cost() * 1.2
    run = problem.solve(maximize=None, minimize="ppl", require=(f"latency<={bound}",))
    damage, time = problem.truth(run.winner)
    assert 50 * time <= bound
    assert damage < 1


def test_effort_and_a_limit_on_trials():
    problem = sensitive_modules(6, count=12, sensitive=2, noise=0)
    quick, thorough = (len(problem.solve(effort=e).trials) for e in ("quick", "thorough"))
    assert quick < thorough
    run = problem.solve(max_trials=4)
    assert len(run.study.configs) == 4


def test_noise_that_outweighs_the_threshold_still_ends():
    problem, draw = three_levels(3, layers=3), random.Random(0)
    plain = problem.figures
    problem.figures = lambda damage, cost: plain(damage * np.exp(draw.gauss(0, 0.3)), cost)
    run = problem.solve()
    assert problem.truth(run.winner)[0] <= 1
    assert len(run.trials) < 40


@pytest.mark.parametrize("seed", [0, 1])
def test_accuracy_is_not_spent_on_noise(seed):
    problem = sensitive_modules(seed, count=8, sensitive=1, noise=0.02)
    plain = problem.figures
    problem.figures = lambda damage, time: plain(damage, 1)
    run = problem.solve()
    assert any(map(run.study.looks_accurate, run.study.lowered))
    assert not run.winner.rungs
