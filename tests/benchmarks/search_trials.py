"""Device trials and lowered share: guided search beside three baselines and bisection.

    python tests/benchmarks/search_trials.py --model NAME --old-scores FILE --work FOLDER

The strategies are the product's own, driven in memory. Each config is measured once and kept in
the work folder, so the figures are counts and shares, never times.
"""

import argparse
import contextlib
import io
import json
import math
import statistics
import sys
from itertools import product
from pathlib import Path

import numpy
from msgspec.structs import replace

from mpconsole.backends.model.worker import Emulator
from mpconsole.core.files import cache
from mpconsole.core.measure import protocol
from mpconsole.core.measure.preflight import preflight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Group, load_target
from mpconsole.core.search.ladder import build_ladder
from mpconsole.core.search.scores import read_scores

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.searching import Search, in_tokens, search


class Bench:
    def __init__(self, model, work):
        self.target = load_target("tt-xla")
        inventory = preflight(protocol.Setup(model=model))
        setup = protocol.Setup(model=inventory.model, revision=inventory.revision)
        self.setup = setup.for_target(self.target)
        self.start = Plan.all_high(inventory, self.target)
        self._emulator = Emulator()
        self._file = work / f"trials-{inventory.name}.jsonl"
        work.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        self._known = dict(map(json.loads, self._file.read_text().splitlines()))

    def ask(self, request, pick):
        key = cache.digest(request)
        if key not in self._known:
            with contextlib.redirect_stdout(io.StringIO()):
                self._known[key] = pick(self._emulator.handle(request))
            with self._file.open("a") as file:
                print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def scores(self, **changes):
        labels = self.target.high.label, self.target.low.label
        request = protocol.Score(replace(self.setup, **changes), *labels)
        return self.ask(request, lambda reply: reply.scores)

    def emulator(self, **changes):
        """TOP1 p5 of some lowered weights. The device runs a split group at its highest."""
        setup = replace(self.setup, **changes)

        def accuracy(names):
            request = protocol.Measure(setup, self.start.lowering(names).as_run().labels)
            return round(self.ask(request, lambda reply: float(numpy.percentile(reply.top1, 5))), 2)

        return accuracy

    def formula(self, corpus):
        """A steady device in steps of 1/64, whose damages were measured on another text."""
        truth = self.scores(corpus=corpus, seed=1)
        floor = (3.5 / 63) ** 2

        def accuracy(names):
            lowered = self.start.lowering(names).as_run().lowered
            kl = floor + sum(truth[weight.name] * weight.elements for weight in lowered)
            return in_tokens(100 - 63 * math.sqrt(kl))

        return accuracy

    def outcome(self, ladder, device, **settings):
        """Trials spent, and the share that the device really runs lowered."""
        done = search(ladder, lambda point: device(ladder.weights(point)), **settings)
        names = ladder.weights(done.winner) if done.winner else []
        return len(done.trials), self.start.lowering(names).as_run().lowered_share


def compare(bench, name, devices, ladders, thresholds):
    runs = {
        method: [
            bench.outcome(ladder, device, threshold=threshold, strategy=strategy)
            for device in devices
            for threshold in thresholds
        ]
        for method, (ladder, strategy) in ladders.items()
    }
    ours = statistics.fmean(share for _, share in runs["guided"])
    for method, outcomes in runs.items():
        trials, share = (statistics.fmean(column) for column in zip(*outcomes, strict=True))
        ratio = "" if method == "guided" else f"{100 * ours / share:.1f} %"
        print(f"| {name} | {method} | {trials:.1f} | {100 * share:.1f} % | {ratio} |", flush=True)


def cost_of_checks(ladder, devices, thresholds):
    """The trials that doubting a healthy device adds to a guided search."""
    more = []
    for device, threshold in product(devices, thresholds):

        def reading(point, _call=0, device=device):
            return device(ladder.weights(point))

        doubted = Search(ladder, reading, threshold=threshold)
        assert not doubted.error, doubted.error
        more.append(len(doubted.trials) - len(search(ladder, reading, threshold=threshold).trials))
    return statistics.fmean(more)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--old-scores", type=Path, help="Fisher scores, from old_method.py")
    parser.add_argument("--other-text", type=Path, help="adds the steady stand-in")
    parser.add_argument("--prompts", type=int, default=3, help="one-prompt stand-ins")
    parser.add_argument("--thresholds", type=float, nargs="+", default=range(75, 93))
    parser.add_argument("--no-emulator", action="store_true")
    parser.add_argument("--own-bisection", action="store_true", help="also bisect our own ladder")
    options = parser.parse_args()

    bench = Bench(options.model, options.work)
    start = bench.start
    ours = build_ladder(start, start.groups, bench.scores(), in_nats=True)
    ladders = {"guided": (ours, "guided")}
    if options.own_bisection:
        ladders["bisection, our scores"] = (ours, "bisect")
    if options.old_scores:
        apart = [Group(weight.name, weight.role, (weight,)) for weight in start.weights]
        fisher = read_scores(options.old_scores, start).scores
        ladders["old method"] = (build_ladder(start, apart, fisher), "bisect")

    devices = {}
    if options.other_text:
        devices["steady stand-in"] = [bench.formula(str(options.other_text.absolute()))]
    if options.prompts:
        devices["one-prompt stand-in"] = [
            bench.emulator(windows=1, seed=seed) for seed in range(1, options.prompts + 1)
        ]
    if not options.no_emulator:
        devices["emulator"] = [bench.emulator()]
    print("| device | method | trials | lowered | guided's share of that |")
    print("| --- | --- | --- | --- | --- |")
    for name, some in devices.items():
        compare(bench, name, some, ladders, list(options.thresholds))
        if name != "emulator":
            print(
                f"| {name} | checks | {cost_of_checks(ours, some, options.thresholds):+.2f} | | |"
            )


if __name__ == "__main__":
    main()
