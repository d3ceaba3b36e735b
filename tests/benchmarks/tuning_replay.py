"""Tuning strategies on recorded timings: how near the best they come, and at what cost.

    python tests/benchmarks/tuning_replay.py TIMINGS.csv.gz... [--curve] [--variants 3]
    python tests/benchmarks/tuning_replay.py TIMINGS.csv.gz --alone 52 [--kernel-tuner PYTHON]
    python tests/benchmarks/tuning_replay.py --scaling 240 2400 24000

Only the last is timed, so the other figures do not depend on this machine.
"""

import argparse
import asyncio
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from side_by_side import print_heading, print_row

from mpconsole.core.autotune.method import Method
from mpconsole.core.autotune.replay import fastest, over_best, replay
from mpconsole.core.autotune.timings_file import TimingsFile, read_timings

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.tuning import made_up_recording

RANDOM_DRAWS = 20
PEER = Path(__file__).with_name("kernel_tuner_peer.py")
PEER_STRATEGIES = ("genetic_algorithm", "dual_annealing", "bayes_opt", "greedy_ils")
TRIES_A_SHAPE = (2, 3, 4, 6, 12, 25, 50, 100)
VARIANTS = {
    "shuffled": {},
    "half the shapes": {"shapes": 0.5},
    "half the configs": {"configs": 0.5},
    "a fifth of the timings missing": {"missing": 0.2},
    "3 % noise added": {"noise": 0.03},
}


def size(recording):
    return sum(map(len, recording.timings))


def replayed(method, recording):
    """The best time found for each shape, and the count of measurements, failed ones too."""
    tried = asyncio.run(replay(method.strategy(recording.space()), recording)).values()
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
    for effort in ("quick", "thorough", "normal"):
        found, count = replayed(Method("guided", effort), recording)
        yield f"guided, {effort}", recording, count, gap(over_best(found, recording))
    yield f"random, mean of {RANDOM_DRAWS}", recording, count, gap(at_random(recording, count))
    yield "best single config", recording, size(recording), gap(best_single_config(recording))
    for title, changes in VARIANTS.items() if seeds else ():
        gaps = []
        for seed in range(seeds):
            altered = variant(recording, seed, **changes)
            found, count = replayed(Method("guided"), altered)
            gaps.append(gap(over_best(found, altered)))
        yield f"guided, {title}", altered, count, ", ".join(gaps)


def curve(recording, _seeds):
    """With budgets, in place of the rule that stops by evidence."""
    for tries in TRIES_A_SHAPE:
        if (share := (tries * len(recording.shapes) + 0.5) / size(recording)) < 0.3:
            found, count = replayed(Method("guided", budget=share), recording)
            yield f"{tries} a shape", recording, count, gap(over_best(found, recording))


def alone(recording, count, seeds, peer):
    """Each shape by itself, with nothing to learn from. A seed shuffles our configs."""
    names = ["guided", "random", *(PEER_STRATEGIES if peer else ())]
    print_heading("shape (replayed)", *names)
    for shape, times in zip(recording.shapes, recording.timings, strict=True):
        one = TimingsFile([shape], recording.configs, [times])
        method = Method("guided", budget=(count + 0.5) / len(times))
        ours = [replayed(method, variant(one, seed))[0] for seed in range(seeds)]
        ratios = [statistics.mean(over_best(ms, one) for ms in ours), at_random(one, count)]
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump([[recording.configs[n] for n in times], list(times.values())], file)
            file.flush()
            command = [peer, PEER, file.name, str(count), str(seeds), *PEER_STRATEGIES]
            for runs in json.loads(subprocess.check_output(command) if peer else "{}").values():
                found = [min(filter(None, run[:count])) for run in runs]
                ratios.append(statistics.mean(over_best([ms], one) for ms in found))
        print_row(*shape.values(), *map(gap, ratios))


def scaling(counts):
    """Our own time, on a made-up device with 75 configs."""
    print_heading("shapes", "measurements", "CPU seconds", "ms a shape", "slower than the best")
    for count in counts:
        sizes = [64 + 4096 * n // math.isqrt(count) for n in range(math.isqrt(count - 1) + 1)]
        made = made_up_recording(sizes)
        recording = TimingsFile(made.shapes[:count], made.configs, made.timings[:count])
        started = time.process_time()
        found, taken = replayed(Method("guided"), recording)
        seconds = time.process_time() - started
        cost = f"{seconds:.1f}", f"{1000 * seconds / count:.1f}"
        print_row(f"{count:,}", f"{taken:,}", *cost, gap(over_best(found, recording)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", nargs="*", type=Path, help="CSV files, or folders of them")
    parser.add_argument("--variants", type=int, default=0, help="seeds for each altered recording")
    parser.add_argument("--curve", action="store_true", help="distance against measurements")
    parser.add_argument("--alone", type=int, help="measurements for each shape by itself")
    parser.add_argument("--kernel-tuner", help="the Python of its environment")
    parser.add_argument("--scaling", type=int, nargs="+", help="counts of shapes")
    arguments = parser.parse_args()
    paths = [p for a in arguments.recordings for p in (sorted(a.glob("*.csv*")) or [a])]
    if arguments.scaling:
        scaling(arguments.scaling)
    for path in paths:
        recording = read_timings(path)
        if arguments.alone:
            alone(recording, arguments.alone, arguments.variants or 5, arguments.kernel_tuner)
            continue
        print_heading(f"{path.name} (replayed)", "measurements", "share", "slower than the best")
        rows = (curve if arguments.curve else compare)(recording, arguments.variants)
        for strategy, whole, count, result in rows:
            print_row(strategy, f"{count:,}", f"{100 * count / size(whole):.2f} %", result)


if __name__ == "__main__":
    main()
