"""What doubting a device costs when it is healthy, and what it catches when it is not.

    python tests/benchmarks/doubt.py [--models 10]

The devices are formulas over made-up models, whose true damages the scores miss by half or so.
"""

import argparse
import random
import statistics
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.searching import Search, in_tokens, made_up_model, root_law, search

GOALS = ({}, {"relative": 0.95}, {"threshold": 80}, {"threshold": 72})


def power_law(truth, power, drop, steps=in_tokens):
    return lambda point: steps(96.9 - drop * sum(truth[i] for i in point.rungs) ** power)


def unsteady(device, seed):
    draw = random.Random(seed)
    return lambda point: in_tokens(device(point) + draw.gauss(0, 1))


HEALTHY = {
    "square root": lambda truth, seed: root_law(truth),
    "square root, rough by 2.5": lambda truth, seed: root_law(truth, noise=2.5, seed=seed),
    "square root, unsteady by 1": lambda truth, seed: unsteady(root_law(truth), seed),
    "linear": lambda truth, seed: power_law(truth, 1, 40),
    "linear, no steps": lambda truth, seed: power_law(truth, 1, 40, lambda v: round(v, 2)),
    "quadratic": lambda truth, seed: power_law(truth, 2, 60),
    "robust": lambda truth, seed: root_law(truth, drop=8),
    "cliff": lambda truth, seed: lambda point: 96.88 if point.step < 40 + 7 * seed else 10.94,
}
FAULTS = {
    "0.00 on one call": lambda true, call, at: 0.0 if call == at else true,
    "100 on one call": lambda true, call, at: 100.0 if call == at else true,
    "10 higher on one call": lambda true, call, at: min(true + 10 * (call == at), 100),
    "0.00 from a call on": lambda true, call, at: 0.0 if call > at else true,
    "100 from a call on": lambda true, call, at: 100.0 if call > at else true,
    "15 lower from a call on": lambda true, call, at: true - 15 * (call > at),
    "down 4 a call": lambda true, call, at: true - 4 * (call - 1),
    "up 4 a call": lambda true, call, at: min(true + 4 * (call - 1), 100),
}


def healthy(models):
    print("| healthy device | trials | more for the checks | refused |\n| --- | --- | --- | --- |")
    for name, make in HEALTHY.items():
        plain, doubted = [], []
        for seed, (ladder, truth) in enumerate(models):
            for goal in GOALS:
                plain.append(len(search(ladder, make(truth, seed), **goal).trials))
                device = make(truth, seed)
                doubted.append(Search(ladder, lambda point, _, d=device: d(point), **goal))
        trials = statistics.fmean(len(run.trials) for run in doubted)
        more, refused = trials - statistics.fmean(plain), sum(bool(run.error) for run in doubted)
        print(f"| {name} | {trials:.1f} | {more:.2f} | {refused} of {len(doubted)} |", flush=True)


def faulty(models):
    kinds = ("right", "refused", "a tenth smaller", "false pass")
    print(f"\n| fault | {' | '.join(kinds)} |\n{'| --- ' * 5}|")
    for name, fault in FAULTS.items():
        counts = Counter()
        for seed, (ladder, truth) in enumerate(models):
            true = root_law(truth, noise=1.0, seed=seed)
            for number, goal in enumerate(GOALS):
                right, at = search(ladder, true, **goal), 1 + (seed + number) % 4

                def device(point, call, fault=fault, true=true, at=at):
                    return fault(true(point), call, at)

                run = Search(ladder, device, **goal)
                if run.winner is None:
                    counts["refused"] += 1
                elif true(run.winner) < right.study.threshold:
                    counts["false pass"] += 1
                else:
                    smaller = run.share < 0.9 * right.share
                    counts["a tenth smaller" if smaller else "right"] += 1
        print(f"| {name} | {' | '.join(str(counts[kind]) for kind in kinds)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10)
    made_up = [made_up_model(seed) for seed in range(parser.parse_args().models)]
    healthy(made_up)
    faulty(made_up)
