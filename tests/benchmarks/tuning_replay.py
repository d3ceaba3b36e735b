"""Tuning strategies on recorded timings: how near the best they come, and at what cost.

    python tests/benchmarks/tuning_replay.py TIMINGS.csv.gz... [--variants 3]

Nothing here is timed, so the figures do not depend on this machine.
"""

import argparse
import asyncio
import math
import random
import statistics
from pathlib import Path

from mpconsole.core.autotune.driver import make_strategy
from mpconsole.core.autotune.replay import fastest, over_best, replay
from mpconsole.core.autotune.timings_file import TimingsFile, read_timings

RANDOM_DRAWS = 20
VARIANTS = {
    "shuffled": {},
    "half the shapes": {"shapes": 0.5},
    "half the configs": {"configs": 0.5},
    "a fifth of the timings missing": {"missing": 0.2},
    "3 % noise added": {"noise": 0.03},
}


def size(recording):
    return sum(map(len, recording.timings))


def replayed(name, recording):
    """The best time found for each shape, and the count of measurements, failed ones too."""
    tried = asyncio.run(replay(make_strategy(name, recording.space()), recording)).values()
    return list(map(fastest, tried)), sum(map(len, tried))


def at_random(recording, count):
    """The mean gap over several draws of `count` measurements, shared evenly among the shapes."""
    chance, ratios = random.Random(0), []
    each, extra = divmod(count, len(recording.shapes))
    for _ in range(RANDOM_DRAWS):
        drawn = (
            chance.sample(list(row.values()), min(len(row), each + (shape < extra)))
            for shape, row in enumerate(recording.timings)
        )
        ratios.append(over_best([min(filter(None, ms), default=None) for ms in drawn], recording))
    return statistics.mean(ratios)


def best_single_config(recording):
    """With hindsight, among the configs that run on every shape."""
    columns = ([row.get(n) for row in recording.timings] for n in range(len(recording.configs)))
    best = min(filter(all, columns), key=statistics.geometric_mean, default=None)
    return best and over_best(best, recording)


def variant(recording, seed, shapes=1.0, configs=1.0, missing=0.0, noise=0.0):
    """Other names and another order, so that neither can help."""
    chance = random.Random(seed)

    def some(points, share):
        numbers = chance.sample(range(len(points)), math.ceil(share * len(points)))
        renamed = [{f"x{n}": v for n, v in enumerate(points[kept].values())} for kept in numbers]
        return numbers, renamed

    rows, new_shapes = some(recording.shapes, shapes)
    columns, new_configs = some(recording.configs, configs)
    timings = [
        {
            new: row[old] and row[old] * math.exp(chance.gauss(0, noise))
            for new, old in enumerate(columns)
            if old in row and chance.random() >= missing
        }
        for row in (recording.timings[number] for number in rows)
    ]
    return TimingsFile(new_shapes, new_configs, timings)


def gap(ratio):
    return "none runs on all" if ratio is None else f"{100 * (ratio - 1):.2f} %"


def compare(recording, seeds):
    for name in ("exhaustive", "guided"):
        found, count = replayed(name, recording)
        yield name, recording, count, gap(over_best(found, recording))
    yield f"random, mean of {RANDOM_DRAWS}", recording, count, gap(at_random(recording, count))
    yield "best single config", recording, size(recording), gap(best_single_config(recording))
    for title, changes in VARIANTS.items() if seeds else ():
        gaps = []
        for seed in range(seeds):
            altered = variant(recording, seed, **changes)
            found, count = replayed("guided", altered)
            gaps.append(gap(over_best(found, altered)))
        yield f"guided, {title}", altered, count, ", ".join(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", nargs="+", type=Path, help="CSV files, or folders of them")
    parser.add_argument("--variants", type=int, default=0, help="seeds for each altered recording")
    arguments = parser.parse_args()
    paths = [p for a in arguments.recordings for p in (sorted(a.glob("*.csv*")) or [a])]

    print("| recording (replayed) | strategy | measurements | share | slower than the best |")
    print("| --- | --- | ---: | ---: | ---: |")
    for path in paths:
        for strategy, whole, count, result in compare(read_timings(path), arguments.variants):
            cost = f"{count:,} | {100 * count / size(whole):.2f} %"
            print(f"| {path.name.partition('.')[0]} | {strategy} | {cost} | {result} |", flush=True)


if __name__ == "__main__":
    main()
