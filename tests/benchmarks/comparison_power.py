"""How often does a comparison catch a doubled time, and how often does it raise a false alarm?

    python tests/benchmarks/comparison_power.py [--load] [--save samples.json] [--home FOLDER]

It repeats a real sweep. In some of the runs, the worker does each timed piece of work twice. Every
plain run is then compared with every later plain one, and with every doubled one. Pairs share
their runs, so the shares are less certain than their counts suggest.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import combinations, product
from pathlib import Path
from statistics import median

import msgspec

from mpconsole.core.bench.changes import DEFAULT_MARGIN, Criteria
from mpconsole.core.bench.comparison import compare
from mpconsole.core.bench.results import case_results, rounds_of
from mpconsole.core.runs import control

LEAST_CAUGHT, MOST_FALSE_ALARMS = 0.95, 0.02
VERDICTS = ("slower", "faster", "unclear", "same")

DOUBLING = """
import sys

if sys.orig_argv[-1] == "mpconsole.backends.bench.rank":
    from dataclasses import replace

    from mpconsole.backends.bench import timing

    def doubled(step):
        def twice():
            step.run()
            step.run()

        return replace(step, run=twice, further=tuple(map(doubled, step.further)))

    time_once = timing.time_workload
    timing.time_workload = lambda work, *rest, **more: time_once(doubled(work), *rest, **more)
"""


def compete(seed):
    """Bursts of about a second, a third of the time, which also wash the caches out."""
    rng, memory, parent = random.Random(seed), bytearray(32 << 20), os.getppid()
    while os.getppid() == parent:
        time.sleep(rng.expovariate(1 / 2))
        until = time.monotonic() + rng.expovariate(1)
        while time.monotonic() < until:
            memory.reverse()


@contextmanager
def competing_load():
    """A process for every two cores, and one more."""
    seeds = range(1 + (os.cpu_count() or 1) // 2)
    processes = [multiprocessing.Process(target=compete, args=(s,), daemon=True) for s in seeds]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.join()


def make_runs(options, home):
    """Plain and doubled runs take turns. Those that the home already has are kept."""
    (home / "doubling").mkdir(parents=True, exist_ok=True)
    (home / "doubling" / "sitecustomize.py").write_text(DOUBLING)
    made = {state.folder.name for state in control.list_runs()[0]}
    names = [f"{'doubled' if n % 2 else 'plain'}-{n}" for n in range(options.runs)]
    for name in (name for name in names if name not in made):
        command = [Path(sys.executable).with_name("mpconsole"), "bench", "--name", name]
        command += ["--config", options.config]
        if name.startswith("doubled"):
            command += ["--env", f"PYTHONPATH={home / 'doubling'}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        print(f"{name}: {control.open_run(name).seconds:.0f} s", file=sys.stderr)
    states = list(map(control.open_run, names))
    return states[0::2], states[1::2]


def shares(title, pairs, expected, criteria):
    changes = [change for pair in pairs for change in compare(*pair, criteria)]
    counts = Counter(change.verdict for change in changes)
    found = {verdict: counts[verdict] / len(changes) for verdict in VERDICTS}
    percents = " | ".join(f"{100 * share:.1f} %" for share in found.values())
    print(f"| {title} | {len(changes)} | {percents} |")
    others = Counter(change.label for change in changes if change.verdict != expected)
    return found, [f"{label}: {count} not {expected}" for label, count in others.most_common(5)]


def samples(state):
    return [
        {"case": r.trial.label, "first": r.headline, "rounds": rounds_of(state, r)}
        for r in case_results(state)
    ]


def report(options, plain, doubled):
    criteria = Criteria(margin=options.margin)
    print(f"| work | cases compared | {' | '.join(VERDICTS)} |\n| --- {'| ---: ' * 5}|")
    unchanged, noisiest = shares("unchanged", combinations(plain, 2), "same", criteria)
    twice, missed = shares("doubled", product(plain, doubled), "slower", criteria)
    false_alarms = unchanged["slower"] + unchanged["faster"]
    roofed = (r for state in plain for r in case_results(state) if r.headline.roof)
    share, label = max((r.headline.rate / r.headline.roof, r.trial.label) for r in roofed)
    print(f"\nCaught: {100 * twice['slower']:.1f} %. False alarms: {100 * false_alarms:.1f} %.")
    print(f"Highest share of the roof: {100 * share:.0f} %, by {label}.")
    print(f"A plain sweep takes {median(state.seconds for state in plain):.0f} s.")
    print("", *noisiest, *missed, sep="\n")
    return twice["slower"] >= LEAST_CAUGHT and false_alarms <= MOST_FALSE_ALARMS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="quick", help="a sweep of built-ins")
    parser.add_argument("--runs", type=int, default=9, help="plain and doubled together; 3 or more")
    parser.add_argument("--load", action="store_true", help="add a bursty competing load")
    parser.add_argument("--margin", type=float, default=DEFAULT_MARGIN)
    parser.add_argument("--save", type=Path, help="write each case's rounds to this JSON file")
    parser.add_argument("--home", type=Path, help="keep the runs here, to judge them again later")
    options = parser.parse_args()
    if options.runs < 3:
        parser.error("--runs must be 3 or more")
    with tempfile.TemporaryDirectory() as scratch:
        home = (options.home or Path(scratch)).resolve()
        os.environ["MPCONSOLE_HOME"] = str(home)
        with competing_load() if options.load else nullcontext():
            plain, doubled = make_runs(options, home)
        if options.save:
            runs = {state.folder.name: samples(state) for state in (*plain, *doubled)}
            options.save.write_text(json.dumps(msgspec.to_builtins(runs)))
        sys.exit(0 if report(options, plain, doubled) else 1)


if __name__ == "__main__":
    main()
