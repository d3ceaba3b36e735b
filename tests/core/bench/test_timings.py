"""Verdicts on simulated hosts, from the rounds that a run would take."""

import math
import random
from collections import Counter

import pytest

from mpconsole.core.bench.changes import Criteria
from mpconsole.core.bench.results import FurtherRound
from mpconsole.core.bench.rounds import LEAST_ROUNDS, MOST_ROUNDS, USUAL_ROUNDS, is_unfinished
from mpconsole.core.bench.timings import CARD_DRIFT, HOST_DRIFT, Probes, Ratio, Round, Timing


def simulated_run(rng, ms, drift=0.06, bursts=0.3, neighbour=0.1):
    """The host drifts between runs, and a neighbour may slow a whole run by half.

    Bursts last for a few rounds. They add to every run, and half of that shows as waiting.
    """
    host = math.exp(rng.gauss(0, drift)) * (1.45 if rng.random() < neighbour else 1)
    rounds, in_burst = [], False
    while is_unfinished(rounds):
        in_burst = rng.random() < bursts if rng.random() < 0.6 else in_burst
        stretch = rng.uniform(1.3, 8) if in_burst else 1
        level = ms * host * stretch * math.exp(rng.gauss(0, 0.03))
        times = [level * (1 + rng.expovariate(20)) for _ in range(5)]
        probes = Probes(host * math.exp(rng.gauss(0, 0.05)), 0.004, 0.001)
        found = Round.of(times, (1 - 1 / stretch) / 2, probes)
        rounds.append(FurtherRound(steps={"": found}))
    return [each.steps[""] for each in rounds]


def shares(factor, ms=2.0, allowed=HOST_DRIFT, **host):
    rng, found = random.Random(0), Counter()
    for _ in range(1000):
        runs = (simulated_run(rng, time, **host) for time in (ms, ms * factor))
        ratio = Ratio.between(*(Timing.of_rounds(rounds, allowed) for rounds in runs))
        found[Criteria().verdict(ratio)] += 1 / 1000
    return found


@pytest.mark.parametrize("ms", [0.02, 2.0])
def test_a_noisy_host_catches_doubled_times_with_few_false_alarms(ms):
    doubled, unchanged = shares(2, ms), shares(1, ms)
    assert doubled["slower"] >= 0.95 and doubled["same"] <= 0.005
    assert unchanged["slower"] + unchanged["faster"] <= 0.02
    assert unchanged["same"] >= 0.6


def test_a_steady_card_shows_a_small_change():
    card = {"allowed": CARD_DRIFT, "drift": 0.01, "bursts": 0, "neighbour": 0}
    assert shares(1.2, **card)["slower"] >= 0.95
    assert shares(1, **card)["same"] >= 0.99


def verdict(before, after, **criteria):
    return Criteria(**criteria).verdict(Ratio.between(before, after))


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(1, "same"), (1.04, "same"), (1.1, "unclear"), (1.4, "unclear"), (2, "slower")],
)
def test_one_reading_shows_only_close_agreement_or_a_large_change(factor, expected):
    assert verdict(Timing.lone(3), Timing.lone(3 * factor)) == expected
    assert verdict(Timing.lone(3 * factor), Timing.lone(3)) == expected.replace("slower", "faster")


def test_wide_samples_are_never_the_same():
    assert verdict(Timing(1, 0.9, 9), Timing(8.06, 1, 30)) == "unclear"
    assert verdict(Timing(5, 1, 9), Timing(5, 1, 9)) == "unclear"


def timing(ms, **round):
    return Timing.of_rounds([Round.of([ms, ms], **round)] * 5)


def test_rounds_that_all_waited_for_a_core_blame_no_code():
    assert verdict(timing(10), timing(20)) == "slower"
    assert verdict(timing(10), timing(20, waited=0.5)) == "unclear"
    assert verdict(timing(10), timing(20, waited=1.3)) == "unclear"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((10, 2, 0.004, 1), (15, 2, 0.004, 1), "slower"),
        ((10, 2, 0.004, 1), (15, 3, 0.004, 1), "unclear"),
        ((10, 3, 0.004, 1), (15, 2, 0.004, 1), "slower"),
        # Slower hand-overs explain microseconds, and slower memory only the time spent on it.
        ((0.009, 2, 0.004, 0.001), (0.015, 2, 0.01, 0.001), "unclear"),
        ((10, 2, 0.004, 1), (15, 2, 0.01, 2), "slower"),
        ((10, 2, 0.004, 1), (10, 2, 0.01, 2), "same"),
        ((1, 2, 0.004, 1), (2, 2, 0.004, 2), "unclear"),
        # Memory that is twice as fast could hide twice the work.
        ((2, 2, 0.004, 2), (2, 2, 0.004, 1), "unclear"),
    ],
)
def test_a_change_in_the_host_counts_as_far_as_the_case_could_feel_it(before, after, expected):
    old, new = (timing(ms, probes=Probes(*probes)) for ms, *probes in (before, after))
    assert verdict(old, new) == expected
    assert verdict(new, old) == expected.replace("slower", "faster")
    assert Ratio.between(old, new).host_has_moved or expected != "unclear"


def test_an_unsteady_case_gets_more_rounds_and_a_costly_one_fewer():
    def taken(ms_of_round, overhead=0):
        rounds = []
        while is_unfinished(rounds):
            steps = {"": Round.of([1]), "download": Round.of([ms_of_round(len(rounds))])}
            rounds.append(FurtherRound(steps=steps, overhead=overhead))
        return len(rounds)

    assert taken(lambda n: 1) == USUAL_ROUNDS
    assert taken(lambda n: 1 if n in (0, 9, 11) else 2) == 12
    assert taken(lambda n: 2**n) == MOST_ROUNDS
    assert taken(lambda n: 2**n, overhead=3) == LEAST_ROUNDS
