"""How near a search comes to the best config, and in how many trials, for each kind of goal.

    python tests/benchmarks/goals.py [--devices 20] [--effort normal] [--only modules]

The devices are the formulas of tests/support/goals.py. Trials count the baseline and all checks.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.goals import idle_attention, sensitive_modules, three_levels

TOKEN = 100 / 64
# Each with the most that it should fall short of the best, and the most trials.
CASES = {
    "levels": (three_levels, 0.03, 8),
    "levels, linear": (partial(three_levels, power=1), 0.03, 8),
    "levels, in tokens": (partial(three_levels, step=TOKEN), 0.03, 8),
    "levels, scores of one level": (partial(three_levels, scored="one level"), 0.03, 8),
    "levels, scores blind to the four": (partial(three_levels, scored="blind"), 0.03, 8),
    "speed": (idle_attention, 0.02, 10),
    "speed, in tokens": (partial(idle_attention, step=TOKEN), 0.02, 10),
    "speed, attention seems harmless": (partial(idle_attention, harm=0.2, layers=12), 0.02, 10),
    "speed, uneven savings": (partial(idle_attention, uneven=0.5, layers=12), 0.02, 10),
    "24 modules, 3 sensitive": (partial(sensitive_modules, count=24, sensitive=3), 0.05, 24),
    "100 modules, 5 sensitive": (partial(sensitive_modules, count=100, sensitive=5), 0.05, 45),
    "100 modules, 5 sensitive, all harm": (
        partial(sensitive_modules, count=100, sensitive=5, background=1.5),
        0.05,
        45,
    ),
}


def outcome(problem, **settings):
    """How far the winner's true size or speed is from the best that passes, and the trials."""
    search = problem.solve(**settings)
    ratio = problem.truth(search.winner)[1] / problem.least_cost()
    return (1 - 1 / ratio if "maximize" in problem.settings else ratio - 1), len(search.trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--only", default="", help="cases with this in their name")
    options = parser.parse_args()
    print(
        "| device | short of the best: mean | worst | trials: mean | most | aim | met |\n"
        f"{'| --- ' * 7}|"
    )
    for name, (make, margin, most) in CASES.items():
        if options.only in name:
            seeds = range(options.first_seed, options.first_seed + options.devices)
            runs = [outcome(make(seed), effort=options.effort) for seed in seeds]
            short, trials = zip(*runs, strict=True)
            met = sum(gap <= margin and count <= most for gap, count in runs)
            print(
                f"| {name} | {100 * statistics.fmean(short):.1f} % | {100 * max(short):.1f} % | "
                f"{statistics.fmean(trials):.1f} | {max(trials)} | {100 * margin:g} % in {most} | "
                f"{met} of {len(runs)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
