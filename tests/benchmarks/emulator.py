"""What each step of a cold search costs in one emulator, and how well its scores predict KL."""

import argparse
import contextlib
import io
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy

from mpconsole.backends.model.worker import Emulator
from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.models import default_model, model_source
from mpconsole.core.measure.protocol import Measure, Score, Setup, runs_at
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.levels import at_math
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target

SHARES = (0.19, 0.38, 0.63, 1.0)


def timed(work, *arguments):
    """The result, and a row's cells for the seconds and the peak memory so far."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return result, f"{time.perf_counter() - start:.1f} | {peak}"


def least_sensitive(plan, scores, share):
    chosen, elements = [], 0
    for weight in sorted(plan.weights, key=lambda weight: scores[weight.name]):
        if elements < share * plan.elements:
            chosen.append(weight)
            elements += weight.elements
    return chosen


def rank_correlation(ours, theirs):
    names = sorted(ours.keys() & theirs.keys())
    ranks = [numpy.argsort(numpy.argsort([each[n] for n in names])) for each in (ours, theirs)]
    return numpy.corrcoef(ranks)[0, 1]


def run(options):
    target = load_target(options.target)
    setup = Setup(
        model=model_source(options.model),
        corpus=options.corpus,
        windows=options.windows,
    ).for_target(target)
    emulator, math = Emulator(), runs_at(target)
    routers = at_math(target.rest, math).label if target.casts_routers else None

    def labels(plan):
        return {
            name: at_math(Precision.parse(own), math).label for name, own in plan.labels.items()
        }

    def trial(step, plan, predicted="", start=0):
        request = Measure(
            setup, labels(plan), routers=routers, start=start, stop=start + setup.windows
        )
        result, cost = timed(emulator.handle, request)
        top1 = f"{numpy.mean(result.top1):.2f} | {numpy.percentile(result.top1, 5):.2f}"
        kl = numpy.mean(result.kl)
        print(f"| {step} | {cost} | {top1} | {kl:.4f} | {predicted} |", flush=True)
        return kl

    print("| step | seconds | peak MiB | TOP1 mean | TOP1 p5 | KL | predicted KL |")
    print("| --- " * 7 + "|")
    print(f"| load, and cut the text | {timed(emulator.splits, setup)[1]} | | | | |")
    reply, cost = timed(emulator.handle, Score(setup, target.high.label, target.low.label))
    print(f"| score | {cost} | | | | |")
    high = Plan.all_high(emulator.model(setup).inventory, target)
    baseline = trial("reference and baseline", high)
    for share in SHARES:
        weights = least_sensitive(high, reply.scores, share)
        plan = high.lowering(weight.name for weight in weights)
        added = sum(reply.scores[weight.name] * weight.elements for weight in weights)
        trial(f"{plan.lowered_share:.0%} lowered", plan, f"{baseline + added:.4f}")
    trial("reference and more windows", plan, start=setup.windows)
    if options.other_scores:
        correlation = rank_correlation(reply.scores, read_json(options.other_scores))
        print(f"\nRank correlation with {options.other_scores.name}: {correlation:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=default_model())
    parser.add_argument("--corpus", default="", help="the default text unless given")
    parser.add_argument("--target", default="tt-xla")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--other-scores", type=Path, help="a scores file to compare ranks with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["MPCONSOLE_HOME"] = home  # so that nothing is cached
        run(options)


if __name__ == "__main__":
    main()
