"""The search that learns from the device, against stand-ins whose best config is known."""

import itertools
import random

import numpy as np
import pytest

from mpconsole.core.search.ladder import hull_slopes
from mpconsole.core.search.strategies.choice import strategy_for
from support.goals import idle_attention, sensitive_modules, three_levels


def excess(problem, strategy, budget=1.0):
    damage, cost = problem.truth(strategy.winner)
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
    strategy, trials = problem.solve()
    assert set(problem.levels(strategy.winner)) == {0, 1, 2}
    assert excess(problem, strategy) < 0.06
    assert len(trials) <= 12


def test_accuracy_is_spent_where_it_buys_speed():
    problem = idle_attention(2, layers=8)
    fastest, _ = problem.solve()
    smallest, _ = problem.solve(maximize=None)
    assert excess(problem, fastest) < min(0.04, excess(problem, smallest))


def test_a_lucky_timing_does_not_win():
    problem = sensitive_modules(3, count=8, sensitive=1, noise=0)
    strategy, trials = problem.solve()
    slow = next(t for t in trials if t.point in strategy.passed[1:] and t.point != strategy.winner)
    winner = strategy.winner
    slow.result["figures"]["tokens_per_second"] = (
        strategy.readings[winner].figures["tokens_per_second"] * 1.02
    )
    strategy.believe((trial.point, trial) for trial in trials)
    assert strategy.winner == winner


@pytest.mark.parametrize("width", [1, 3])
def test_sensitive_modules_are_found_without_scores(width):
    problem = sensitive_modules(1, count=24, sensitive=2)
    strategy, trials = problem.solve(width)
    assert excess(problem, strategy) < 0.08
    assert len(trials) < 48  # one for each module and level


def test_a_resume_goes_the_same_way():
    problem = sensitive_modules(2, count=8, sensitive=1)
    whole, trials = problem.solve()
    resumed = strategy_for(problem.ladder, whole.spec)
    for trial in trials[:4]:
        resumed.tell(trial.point, trial)
    assert resumed.ask() == trials[4].point


def test_the_tests_own_assertion_may_be_stricter_than_the_goal():
    problem = sensitive_modules(4, count=8, sensitive=1, background=1.2)
    plain = problem.figures
    problem.figures = lambda damage, time: plain(damage, time) | {"rejected": "no" * (damage > 0.5)}
    strategy, _ = problem.solve()
    assert excess(problem, strategy, budget=0.5) < 0.15


def test_a_figure_where_less_is_better_and_a_bound_on_speed():
    problem = sensitive_modules(5, count=8, sensitive=2, noise=0)
    problem.figures = lambda damage, time: {"ppl": 20 + 3 * damage, "latency": 50 * time}
    bound = 50 * problem.least_cost() * 1.2
    strategy, _ = problem.solve(maximize=None, minimize="ppl", require=(f"latency<={bound}",))
    damage, time = problem.truth(strategy.winner)
    assert 50 * time <= bound
    assert damage < 1


def test_effort_and_a_limit_on_trials():
    problem = sensitive_modules(6, count=12, sensitive=2, noise=0)
    quick, thorough = (len(problem.solve(effort=e)[1]) for e in ("quick", "thorough"))
    assert quick < thorough
    strategy, _ = problem.solve(max_trials=4)
    assert len(strategy.tried) == 4


def test_noise_that_outweighs_the_threshold_still_ends():
    problem, draw = three_levels(3, layers=3), random.Random(0)
    plain = problem.figures
    problem.figures = lambda damage, cost: plain(damage * np.exp(draw.gauss(0, 0.3)), cost)
    strategy, trials = problem.solve()
    assert strategy.readings[strategy.winner].accuracy >= 87.5
    assert len(trials) < 30


@pytest.mark.parametrize("seed", [0, 1])
def test_accuracy_is_not_spent_on_noise(seed):
    problem = sensitive_modules(seed, count=8, sensitive=1, noise=0.02)
    plain = problem.figures
    problem.figures = lambda damage, time: plain(damage, 1)
    strategy, _ = problem.solve()
    assert strategy.passed[1:]
    assert not strategy.winner.rungs
