"""Lowered share against trials for two levels, by effort and under each `--max-trials`.

    python tests/benchmarks/effort.py [--models 10]

The devices are formulas over made-up models, whose true damages the scores miss by half or so.
They print whole tokens of 64. A share is given over that of a full bisection of the same ladder.
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.searching import in_tokens, made_up_model, search

THRESHOLDS = (75, 80, 85, 88, 91)
LAWS = {
    "square root": (0.5, 33, 0),
    "linear": (1, 40, 0),
    "quadratic": (2, 60, 0),
    "square root, rough by 2": (0.5, 33, 2),
}
SETTINGS = {
    **{effort: {"effort": effort} for effort in ("quick", "normal", "thorough")},
    **{f"at most {n}": {"effort": "thorough", "max_trials": n} for n in range(3, 9)},
    "bisect": {"strategy": "bisect"},
}


def device(truth, power, drop, roughness, seed):
    def accuracy(point):
        luck = random.Random(f"{seed} {point.step}").gauss(0, roughness) if point.rungs else 0
        return in_tokens(96.9 - drop * sum(truth[i] for i in point.rungs) ** power + luck)

    return accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.models)
    cases = [(seed, *made_up_model(seed), threshold) for seed in seeds for threshold in THRESHOLDS]
    print(f"| trials: mean share (worst) | {' | '.join(LAWS)} |\n{'| --- ' * (len(LAWS) + 1)}|")
    for name, settings in SETTINGS.items():
        cells = []
        for law in LAWS.values():
            trials, ratios = [], []
            for seed, ladder, truth, threshold in cases:
                ours, bisected = (
                    search(ladder, device(truth, *law, seed), threshold=threshold, **each)
                    for each in (settings, SETTINGS["bisect"])
                )
                trials.append(len(ours.trials))
                ratios.append(100 * ours.share / bisected.share)
            mean = statistics.fmean
            cells.append(f"{mean(trials):.1f}: {mean(ratios):.0f} % ({min(ratios):.0f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
