"""How often a search on the emulator truly misses its goal, and how much it lowers.

    python tests/benchmarks/resampled.py record --model NAME --to FILE [--shares PERCENT...]
    python tests/benchmarks/resampled.py search FILE... [--searches 40]

`record` measures a real model on 240 windows at some steps of its ladder, with the device's
products. `search` then runs the product's own search on texts drawn from those windows, and judges
each winner on all 240.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import msgspec

from mpconsole.core.measure.protocol import WINDOWS_FACTOR, Score, Setup
from mpconsole.core.search.ladder import Ladder, LadderPoint, Rung, build_ladder

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.searching import Search
from support.windows import COLUMNS, TabledEmulator, true_figures

POPULATION = 240
# In percent. A model whose accuracy falls slowly, such as distilgpt2, needs shares up to 100.
SHARES = (0, 3, 8, 11, 14, 17, 20, 23, 26, 30, 34, 39, 45)
GOALS = (0.95, 0.92, 0.9, 0.87, 0.85)  # of the baseline's TOP1 p5


def record(options):
    from mpconsole.backends.model.__main__ import import_libraries

    import_libraries()
    from mpconsole.backends.model.worker import Emulator
    from mpconsole.core.measure.emulator import EmulatorClient, in_ranges
    from mpconsole.core.measure.preflight import preflight
    from mpconsole.core.precision.plan import Plan
    from mpconsole.core.precision.targets import load_target

    target, inventory = load_target("tt-xla"), preflight(Setup(model=options.model))
    setup = Setup(
        model=inventory.model, revision=inventory.revision, windows=POPULATION // WINDOWS_FACTOR
    ).for_target(target)
    client = EmulatorClient(SimpleNamespace(state=SimpleNamespace(values={})), setup)
    emulator, start = Emulator(), Plan.all_high(inventory, target)

    def answer(request):
        with contextlib.redirect_stdout(io.StringIO()):
            return emulator.handle(request)

    scores = answer(Score(setup, target.high.label, target.low.label)).scores
    ladder = build_ladder(start, start.groups, scores, in_nats=True)
    shares = ladder.shares()
    recording = {"model": inventory.name, "steps": []}
    for step in sorted({bisect_left(shares, share / 100) for share in options.shares}):
        plan = ladder.plan(start, LadderPoint(step))
        measured = msgspec.to_builtins(
            answer(*in_ranges(client.measure_request(plan), [POPULATION]))
        )
        damage = sum(rung.damage for rung in ladder.rungs[:step])
        table = {name: measured[name] for name in COLUMNS}
        recording["steps"].append({"share": shares[step], "damage": damage, **table})
        options.to.write_text(json.dumps(recording))
        print(f"{100 * shares[step]:.1f} %: {true_figures(table)['top1_p5']:.2f}", flush=True)


def search(options):
    print("| model | goal | truly miss | share, of the best | trials | windows |")
    print("| --- " * 6 + "|")
    for file in options.files:
        recording = json.loads(file.read_text())
        rows = {f"{goal:g}x": outcomes(recording["steps"], goal, options) for goal in GOALS}
        rows["all"] = [each for row in rows.values() for each in row]
        for goal, row in rows.items():
            missed, shares, trials, windows = zip(*row, strict=True)
            mean = statistics.fmean
            print(
                f"| {recording['model']} | {goal} | {sum(missed)} of {len(row)} | "
                f"{100 * mean(shares):.0f} % | {mean(trials):.1f} | {mean(windows):.0f} |",
                flush=True,
            )


def outcomes(steps, relative, options):
    rungs = (
        Rung(
            f"g{n}",
            (f"w{n}",),
            after["share"] - before["share"],
            after["damage"] - before["damage"],
        )
        for n, (before, after) in enumerate(pairwise(steps))
    )
    ladder = Ladder(tuple(rungs), in_nats=True)
    figures = [true_figures(table)["top1_p5"] for table in steps]
    passes = [figure >= relative * figures[0] for figure in figures]
    best = max(table["share"] for table, passed in zip(steps, passes, strict=True) if passed)
    found = []
    for seed in range(options.first_seed, options.first_seed + options.searches):
        emulator = TabledEmulator(steps, [seed, round(100 * relative)])
        run = Search(ladder, emulator, checked=False, relative=relative)
        share = min(run.share / best, 1.0) if best else 1.0  # a miss earns nothing more
        found.append(
            (not passes[run.winner.step], share, len(run.trials), emulator.windows_measured)
        )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.add_argument("--model", required=True)
    recording.add_argument("--to", type=Path, required=True)
    recording.add_argument("--shares", type=float, nargs="+", default=SHARES)
    recording.set_defaults(run=record)
    searching = commands.add_parser("search")
    searching.add_argument("files", type=Path, nargs="+")
    searching.add_argument("--searches", type=int, default=40, help="for each goal")
    searching.add_argument("--first-seed", type=int, default=1000)
    searching.set_defaults(run=search)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
