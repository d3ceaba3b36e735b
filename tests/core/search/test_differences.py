"""False alarms and power of `--against`, by simulation. With -s, the rates are printed."""

import json
import math
import random
from itertools import permutations

import numpy as np
import pytest

from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.reading import Windows
from mpconsole.core.search import differences

KL, TOP1, P5, PCC = map(figure_named, ("kl", "top1_mean", "top1_p5", "pcc"))
SPEED, TTFT = map(figure_named, ("tokens_per_second", "ttft_ms"))
RISK, TOKEN = 0.05, 100 / 64


@pytest.fixture(scope="module")
def seeds(cases):
    """Five real, equally good checkpoints on 64 windows: see benchmarks/quantiser_seeds.py."""
    tables = json.loads((cases / "gptq-seeds.json").read_text())
    return [{name: np.array(values) for name, values in table.items()} for table in tables]


def windows(table, chosen=slice(32), kl=1.0):
    top1, kls = table["top1"][chosen].tolist(), (kl * table["kl"][chosen]).tolist()
    return Windows(tuple(top1), (), tuple(kls), (), available=160, step=TOKEN)


def verdicts(before, now, figures=(KL, TOP1)):
    return [differences.paired(each, before, now, RISK / len(figures)).verdict for each in figures]


def alarms_between_seeds(seeds, count, kl=1.0, figures=(KL, TOP1)):
    draw, alarms = np.random.default_rng(0), []
    for before, now in 10 * list(permutations(seeds, 2)):
        chosen = draw.choice(64, count, replace=count > 64)
        found = verdicts(windows(before, chosen), windows(now, chosen, kl), figures)
        alarms.append("worse" in found)
    print(f"{count} windows, KL times {kl}, {len(figures)} figures: {np.mean(alarms):.1%}")
    return np.mean(alarms)


@pytest.mark.parametrize("count", [4, 8, 32, 160])
def test_another_seed_of_a_quantiser_passes(seeds, count):
    assert alarms_between_seeds(seeds, count, figures=(KL, TOP1, P5)) <= RISK


@pytest.mark.parametrize(
    ("count", "kl", "power"), [(32, 1.3, 0.75), (32, 1.5, 0.98), (160, 1.3, 0.9), (8, 2, 0.98)]
)
def test_a_worse_seed_fails(seeds, count, kl, power):
    assert alarms_between_seeds(seeds, count, kl) >= power


def test_a_change_to_few_weights_shows_at_a_smaller_size(seeds):
    """It leaves most errors as they were, so it scatters the windows far less than a seed."""
    draw = np.random.default_rng(0)
    scaled = (windows(seeds[0], kl=draw.normal(1.07, 0.05, 32)) for _ in range(100))
    assert sum(verdicts(windows(seeds[0]), now)[0] == "worse" for now in scaled) >= 95


@pytest.mark.parametrize("count", [1, 2, 4, 32, 64])
def test_an_unchanged_checkpoint_and_another_cpus_last_digits_pass(seeds, count):
    before, draw = windows(seeds[0], slice(count)), np.random.default_rng(0)
    assert verdicts(before, before, (KL, TOP1, P5)) == ["same"] * 3
    for _ in range(20):
        flips = TOKEN * (np.arange(64) == draw.integers(count))  # one token goes the other way
        table = {"top1": seeds[0]["top1"] - flips, "kl": seeds[0]["kl"]}
        now = windows(table, slice(count), kl=draw.normal(1.002, 0.002, count))
        assert "worse" not in verdicts(before, now, (KL, TOP1, P5))


def test_a_lossless_config_may_gain_the_noise_of_sums_and_no_more():
    def lossless(kl):
        return Windows((100.0,) * 8, (), (kl,) * 8, (), available=8, step=TOKEN)

    assert verdicts(lossless(0.0), lossless(1e-6)) == ["same", "same"]
    assert verdicts(lossless(0.0), lossless(1e-3)) == ["worse", "same"]


def test_one_window_that_is_far_worse_does_not_excuse_the_others(seeds):
    factors = np.array([1000.0, *[1.5] * 31])
    assert verdicts(windows(seeds[0]), windows(seeds[0], kl=factors))[0] == "worse"


def test_runs_pair_on_the_windows_that_both_have(seeds):
    few, many = windows(seeds[0], slice(8)), windows(seeds[0], slice(64))
    assert verdicts(few, many) == verdicts(many, few) == ["same", "same"]


def test_without_the_earlier_windows_only_a_larger_change_shows(seeds):
    def verdict(before, now):
        return differences.unpaired(KL, before["kl"][:32].mean(), 32, now, RISK / 2).verdict

    pairs = list(permutations(seeds, 2))
    assert sum(verdict(before, windows(now)) == "worse" for before, now in pairs) <= 1
    assert all(verdict(before, windows(now, kl=1.6)) == "worse" for before, now in pairs)


def alarms_between_nights(repeats, nights, speed=1.0, top1=0.0):
    """A test that prints a speed, a time and an accuracy, five times a night."""
    draw, alarms = random.Random(0), []

    def night(value, repeats, nights):
        offset = draw.gauss(0, nights)
        return [value * math.exp(offset + draw.gauss(0, repeats)) for _ in range(5)]

    for _ in range(500):
        readings = {
            SPEED: [night(each, repeats, nights) for each in (100, 100 * speed)],
            TTFT: [night(50, repeats, nights) for _ in range(2)],
            TOP1: [night(each, 0.005, 0.005) for each in (90, 90 + top1)],
        }
        found = (differences.repeated(each, *pair, RISK / 3) for each, pair in readings.items())
        alarms.append(any(each.verdict == "worse" for each in found))
    print(f"noise {repeats}, nights {nights}, speed {speed}, TOP1 {top1}: {np.mean(alarms):.1%}")
    return np.mean(alarms)


@pytest.mark.parametrize(("repeats", "nights"), [(0.01, 0.025), (0.03, 0.04), (0.1, 0.1)])
def test_an_unchanged_device_passes_though_its_nights_differ(repeats, nights):
    assert alarms_between_nights(repeats, nights) <= RISK


@pytest.mark.parametrize(
    ("noise", "change", "power"),
    [
        (0.01, {"speed": 0.85}, 0.98),
        (0.03, {"speed": 0.8}, 0.8),
        (0.03, {"speed": 0.7}, 0.98),
        (0.1, {"speed": 0.5}, 0.75),
        (0.01, {"top1": -5}, 0.95),
    ],
    ids=str,
)
def test_a_worse_device_fails(noise, change, power):
    assert alarms_between_nights(noise, noise, **change) >= power


@pytest.mark.parametrize(
    ("figure", "before", "now", "verdict"),
    [
        (SPEED, [100, 101, 99, 100, 40], [80, 81, 79, 30, 80], "worse"),  # a cold start each
        (SPEED, [100] * 3, [97] * 3, "within noise"),
        (SPEED, [100] * 3, [0] * 3, "worse"),
        (SPEED, [100, 60, 140], [70, 100, 50], "unclear"),
        (SPEED, [100], [80], "within noise"),
        (SPEED, [100], [50], "worse"),
        (TTFT, [100] * 3, [50] * 3, "better"),
        (TOP1, [96.88] * 3, [95.31] * 3, "same"),  # one token of 64
        (TOP1, [96.88] * 3, [93.75] * 3, "worse"),
        (PCC, [0.9999] * 3, [0.9998] * 3, "same"),
        (PCC, [0.9999] * 3, [0.999] * 3, "worse"),
    ],
)
def test_readings(figure, before, now, verdict):
    assert differences.repeated(figure, before, now, RISK / 2).verdict == verdict
