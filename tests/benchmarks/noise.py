"""Searches and gates on cards whose readings vary.

    python tests/benchmarks/noise.py [--searches 48] [--only WORD]

The cards are simulated: made-up models, whose true damages the scores miss by half or so, under
each law of tests/support/cards.py in turn. Trials count the baseline and all repeats.
"""

import argparse
import statistics
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from support.cards import LAWS, noisy, true_accuracy
from support.searching import Gate, Search, made_up_model

THRESHOLDS = (82, 85, 88)
CARDS = {
    "Gaussian, 0.5": {"deviation": 0.5},
    "Gaussian, 1": {"deviation": 1},
    "Gaussian, 2": {"deviation": 2},
    "heavy-tailed, 1": {"deviation": 1, "noise": "heavy-tailed"},
    "skewed low, 1": {"deviation": 1, "noise": "skewed low"},
    "skewed low, 2": {"deviation": 2, "noise": "skewed low"},
    "uniform, 1": {"deviation": 1, "noise": "uniform"},
    "Gaussian, 1, in tokens": {"deviation": 1, "stepped": True},
    "Gaussian, 1, rough by 1": {"deviation": 1, "roughness": 1},
    "Gaussian, 1, relative goal": {"deviation": 1, "relative": True},
}


def outcome(seed, law, threshold, *, roughness=0, relative=False, **card):
    ladder, truth = made_up_model(seed)
    accuracy = true_accuracy(truth, law, roughness, seed)
    bound = f"{threshold / accuracy(BASELINE)}x" if relative else threshold
    goal = {"require": (f"top1_p5>={bound}",), "command": "test"}
    search = Search(ladder, noisy(accuracy, seed=seed, **card), **goal)
    if search.winner is None:
        return None
    steps = map(LadderPoint, range(len(ladder) + 1))
    best = max(ladder.share(point) for point in steps if accuracy(point) >= threshold)

    def gate(value):
        by_step = (accuracy(BASELINE), value, accuracy(LadderPoint(len(ladder))))
        return Gate(
            noisy(lambda point: by_step[point.step], seed=f"{seed} {value}", **card), **goal
        )

    own, under = gate(accuracy(search.winner)), gate(threshold - 2 * card["deviation"])
    return {
        "misses": accuracy(search.winner) < threshold,
        "share": search.share / best,
        "trials": len(search.trials),
        "own gate": own.winner is not None,
        "readings": len(own.trials),
        "under": under.winner is not None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=48)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", default="", help="cards with this in their name")
    options = parser.parse_args()
    cases = list(product(THRESHOLDS, LAWS))
    print(
        "| noise, in points | truly miss | refused | share, of the best | trials | winner passes "
        f"its gate | the gate's trials | 2 deviations under passes |\n{'| --- ' * 8}|"
    )
    for name, card in CARDS.items():
        if options.only not in name:
            continue
        seeds = range(options.first_seed, options.first_seed + options.searches)
        runs = [outcome(seed, *cases[seed % len(cases)][::-1], **card) for seed in seeds]
        done = [run for run in runs if run]
        total = {key: sum(run[key] for run in done) for key in done[0]}
        mean = {key: statistics.fmean(run[key] for run in done) for key in done[0]}
        print(
            f"| {name} | {total['misses']} of {len(runs)} | {len(runs) - len(done)} | "
            f"{100 * mean['share']:.0f} % | {mean['trials']:.1f} | {total['own gate']} | "
            f"{mean['readings']:.1f} | {total['under']} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
