"""A result holds with 95 % confidence, on simulated cards and simulated windows."""

from statistics import fmean

import numpy as np
import pytest

from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.resampling import validation
from mpconsole.core.search.ladder import LadderPoint
from support.cards import LAWS, NOISES, noisy, true_accuracy
from support.searching import TOKEN, Gate, Search, made_up_model
from support.windows import TabledEmulator, made_up_tables, true_figures, windows_of

LADDER, TRUTH = made_up_model(21, groups=60)
STEPS = [LadderPoint(step) for step in range(len(LADDER) + 1)]


@pytest.fixture(scope="module")
def tables():
    return made_up_tables(LADDER, TRUTH, seed=0)


def best_share(passes):
    return max(LADDER.share(point) for point in STEPS if passes(point))


@pytest.mark.parametrize("goal", [{"threshold": 85}, {"relative": 0.88}], ids=str)
def test_searches_on_noisy_cards(goal):
    missed, shares = 0, []
    for seed, (law, noise) in enumerate((law, noise) for law in LAWS for noise in NOISES):
        accuracy = true_accuracy(TRUTH, law)
        bound = goal.get("threshold") or 0.88 * accuracy(STEPS[0])
        run = Search(LADDER, noisy(accuracy, 1, seed, noise), **goal)
        missed += accuracy(run.winner) < bound
        shares.append(run.share / best_share(lambda p, y=accuracy, b=bound: y(p) >= b))
    assert missed <= 1
    assert fmean(shares) >= 0.8


def test_bisection_keeps_a_margin_too():
    accuracy = true_accuracy(TRUTH, "terraces")
    runs = [
        Search(LADDER, noisy(accuracy, 1, n), threshold=85, strategy="bisect") for n in range(40)
    ]
    assert sum(accuracy(run.winner) < 85 for run in runs) <= 2


def gates(value, count, bound="85", **card):
    by_step = (96.9, value, 60)
    devices = (noisy(lambda point: by_step[point.step], 1, n, **card) for n in range(count))
    return [Gate(device, require=(f"top1_p5>={bound}",)) for device in devices]


def passes(runs):
    return fmean(run.winner is not None for run in runs)


@pytest.mark.parametrize("bound", ["85", f"{85 / 96.9}x"])
def test_a_gate_repeats_until_its_verdict_is_clear(bound):
    assert passes(gates(84.99, 100, bound)) <= 0.07  # 5 %, and the luck of a hundred draws
    assert passes(gates(83, 40, bound)) == 0
    near, far = gates(86.2, 40, bound), gates(92, 40, bound)
    assert min(passes(near), passes(far)) >= 0.9
    assert fmean(len(run.trials) for run in far) < fmean(len(run.trials) for run in near) * 0.6


def test_a_gate_on_a_card_that_repeats_itself():
    run = Gate(lambda point, _: (96.9, 85.1, 60)[point.step], require=("top1_p5>=85",))
    assert [trial.point.step for trial in run.trials] == [1, 1, 0]
    assert run.winner
    proven = Gate(lambda point, _: 85.1, applied=True, require=("top1_p5>=85",))
    assert len(proven.trials) == 2


def test_a_bound_on_a_noisy_speed_is_held_to_confidence():
    def gate(speed, seed):
        timing = noisy(lambda _: speed, 1, seed)
        return Gate(
            lambda point, call: {
                "top1_p5": 90 - point.step,
                "tokens_per_second": timing(point, call),
            },
            require=("tokens_per_second>=50",),
        )

    assert passes([gate(49.8, seed) for seed in range(40)]) <= 0.05
    assert passes([gate(52, seed) for seed in range(40)]) >= 0.95


@pytest.mark.parametrize(
    "requirement", ["top1_p5>=0.9x", "top1_p5>=80", "top1_mean>=0.93x", "kl<=0.03"]
)
def test_searches_on_windows(tables, requirement):
    truths = [true_figures(table) for table in tables]
    runs = [
        Search(LADDER, TabledEmulator(tables, seed), checked=False, require=(requirement,))
        for seed in range(20)
    ]
    (required,) = runs[0].spec.goal.requirements
    assert sum(not required.holds(truths[run.winner.step], truths[0]) for run in runs) <= 1
    best = best_share(lambda point: required.holds(truths[point.step], truths[0]))
    assert fmean(run.share for run in runs) >= 0.7 * best


def test_windows_are_spent_where_the_decision_is_close(tables):
    run = Search(LADDER, TabledEmulator(tables, 0), checked=False)
    sizes = {config.point: len(config.windows) for config in run.study.measured}
    assert sizes[run.winner] == len(run.study.baseline.windows) > 32
    assert min(sizes.values()) == 32
    easy = Search(LADDER, TabledEmulator(tables, 0), checked=False, relative=0.3)
    assert {len(config.windows) for config in easy.study.measured} <= {32, 64}


def test_a_short_text_gives_a_wider_bound(tables):
    def share(available):
        devices = (TabledEmulator(tables, seed, available=available) for seed in range(8))
        return fmean(Search(LADDER, device, checked=False).share for device in devices)

    assert 0 < share(64) < share(10_000)


def test_windows_that_all_agree_prove_little():
    def gate(windows):
        perfect = {"top1": [100.0] * 9, "top5": [100.0] * 9, "kl": [0.0] * 9, "pcc": [1.0] * 9}
        emulator = TabledEmulator([perfect] * 2, 0, windows)
        return Gate(emulator, checked=False, windows=windows, require=("top5_p5>=100",))

    assert gate(2).winner is None
    assert gate(32).winner


def test_the_interval_is_that_of_the_mean_over_windows():
    table = dict.fromkeys(("top1", "top5", "kl", "pcc"), [80.0, 100.0] * 50)
    found = validation(windows_of(table, np.arange(100)), figure_named("top1_p5")).top1_mean
    assert (found.value, found.low, found.high) == pytest.approx((90, 88, 92), abs=0.3)


def test_a_corpus_of_which_a_small_part_fares_far_worse():
    random = np.random.default_rng(0)
    is_hard = random.random(2000) < 0.08
    tables = []
    for damage in np.append(0, np.cumsum(TRUTH)):
        flips = (0.03 + 0.1 * damage) * np.where(is_hard, 8, 1)
        top1 = 100 - TOKEN * random.binomial(64, np.minimum(flips, 1))
        tables.append({"top1": top1, "top5": top1, "kl": flips, "pcc": 1 - flips})
    runs = [
        Search(LADDER, TabledEmulator(tables, n), checked=False, threshold=65) for n in range(20)
    ]
    figures = [true_figures(tables[run.winner.step])["top1_p5"] for run in runs if run.winner]
    assert len(figures) >= 15
    assert sum(figure < 65 for figure in figures) <= 1


def test_two_equal_readings_in_tokens_do_not_pass_a_gate():
    assert passes(gates(85, 100, "85.9", stepped=True)) <= 0.05


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("bound", ["92", "0.97x", "0.9x"])
def test_a_noisy_test_that_ignores_the_config_does_not_pass_its_gate(bound, stepped):
    devices = (noisy(lambda _: 94.5, 1, seed, stepped=stepped) for seed in range(200))
    assert passes(Gate(device, require=(f"top1_p5>={bound}",)) for device in devices) <= 0.05


@pytest.mark.parametrize(
    ("by_step", "deviation", "bound", "stepped"),
    [
        ((95, 94, 92), 0.5, "0.9x", False),
        ((90, 89.8, 70), 0.3, "0.99x", False),
        ((95, 94.5, 70), 1, "0.98x", False),
        ((99, 96, 70), 1, "0.9x", True),
    ],
)
def test_a_healthy_noisy_card_is_seldom_refused(by_step, deviation, bound, stepped):
    devices = (noisy(lambda p: by_step[p.step], deviation, n, stepped=stepped) for n in range(60))
    runs = [Gate(device, require=(f"top1_p5>={bound}",)) for device in devices]
    assert [run.error for run in runs if run.error][2:] == []
