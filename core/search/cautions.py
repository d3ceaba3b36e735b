"""What a reader should know before trusting a search's result, or why it has none."""

import math
from collections.abc import Iterator

from mpconsole.core.measure.figures import PRINTED_STEP, known_figure, metric_step
from mpconsole.core.precision.targets import kv_cache_option
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults


def why_unmet(results: SearchResults) -> str:
    goal, reference, threshold = results.goal, results.reference, results.shown_threshold
    figure = goal.figure
    unmet = f"the threshold of {figure.text(threshold or 0)} cannot be met"
    if reference and not goal.keeps(reference, reference):
        if goal.leading and not goal.leading.holds(reference, reference):
            cause = f"{figure.label} is {figure.text(reference.accuracy)}"
        else:
            unmet, cause = "the goal cannot be met", goal.misses(reference, reference)[-1]
        said, levels = f"{unmet}: with nothing lowered, {cause}", results.wider_levels
        failing = (
            each.figure.name for each in goal.accuracy if not each.holds(reference, reference)
        )
        if name := next((name for name in failing if not known_figure(name)), None):
            said += f" ({name} counts as an accuracy: name a speed NAME_per_s, or a time NAME_ms)"
        offer = f". `mpconsole rerun {results.state.id} --set levels={levels}` starts higher"
        return said + offer * bool(levels)
    readings = {row.number: row.reading for row in results.counted if row.reading}
    if not readings or (reference is None and not goal.costs and not results.spec.max_trials):
        return f"{unmet} by any config that fits the device's memory"

    def distance(number: int) -> tuple[bool, float]:
        shortfalls = (each.shortfall(readings[number], reference) for each in goal.requirements)
        return not goal.keeps(readings[number], reference), sum(shortfalls)

    nearest = min(readings, key=distance)
    cause = " and ".join(goal.misses(readings[nearest], reference))
    return f"no config that was tried meets the goal: in trial {nearest}, {cause}"


def cautions(results: SearchResults) -> Iterator[str]:
    yield from _coarse_metric(results)
    yield from _poor_ranking(results)
    yield from _real_products(results)
    yield from _nothing_gained(results)
    if results.best:
        yield from cache_cautions(results, results.best.point)
    spec, threshold, held_out = results.spec, results.threshold, results.validation
    if spec.threshold and spec.threshold < 1 < (results.baseline or 0):
        yield (
            f"--threshold is in percent, so {spec.threshold:g} lets nearly anything pass: "
            f"for a share of the baseline, use --relative {spec.threshold:g}"
        )
    leading, figure = results.goal.leading, results.goal.figure
    comparable = leading and held_out and threshold is not None and spec.protocol == "windows"
    if leading and held_out and comparable and not leading.allows(held_out.accuracy, threshold):
        yield (
            f"on hold-out windows {figure.label} is {figure.text(held_out.accuracy)}, which misses "
            f"the threshold of {figure.text(results.shown_threshold or 0)}: make the threshold "
            "stricter, or measure more --windows"
        )
    if spec.max_trials and len({row.point.rungs for row in results.rows}) >= spec.max_trials:
        yield f"the search ended at --max-trials {spec.max_trials}, so a better config may exist"


def cache_cautions(results: SearchResults, point: LadderPoint) -> Iterator[str]:
    """Only tt-transformers' config holds the KV cache's format."""
    rungs = results.ladder.rungs if results.ladder else ()
    if not any(rung.cache and index not in point.rungs for index, rung in enumerate(rungs)):
        return
    target = results.plan(point).target
    if target.kv_cache and target.export != "tt-transformers":
        yield (
            f"this was measured with the KV cache at {target.kv_cache}, which no config says: set "
            f"the compiler's to {kv_cache_option(target.kv_cache)}, and give eval "
            f"--kv-cache {target.kv_cache}"
        )


def _nothing_gained(results: SearchResults) -> Iterator[str]:
    objective, best = results.goal.objective, results.best
    others_passed = any(row.passed and row.point.rungs for row in results.rows)
    if best and not best.point.rungs and others_passed and objective in results.goal.timed:
        doubt = "" if results.spec.emulated else ": does your test load the config?"
        yield f"no config that passed beats the baseline's {objective.name} beyond its noise{doubt}"


def _coarse_metric(results: SearchResults) -> Iterator[str]:
    spec, threshold, baseline = results.spec, results.threshold, results.baseline
    if threshold is None or not results.goal.has_curve:
        return
    accuracies = {row.reading.accuracy for row in results.rows if row.reading and not row.void}
    images = results.start and results.start.inventory.task == "image"
    unit = "image" if images else "token"
    if spec.emulated:
        windows = spec.measured_windows if results.goal.figure.name.endswith("mean") else 1
        step = 100 / spec.windows if images else 100 / spec.scored_tokens / windows
    else:
        step = metric_step(accuracies, spec.scored_tokens)
    acts_as = step * math.ceil((threshold - PRINTED_STEP / 2) / step)
    said = f"the threshold is finer than the metric, which moves in steps of {step:.2f}"
    if step <= PRINTED_STEP:
        return
    if baseline is not None and 0 <= baseline - threshold < step - PRINTED_STEP:
        yield f"{said}: it allows a loss of {baseline - threshold:.2f}, less than one {unit}"
    elif spec.threshold is not None and threshold % 1 and acts_as - threshold > PRINTED_STEP:
        yield said if spec.emulated else f"{said}: {threshold:g} acts as {acts_as:.2f}"


def _real_products(results: SearchResults) -> Iterator[str]:
    real, leading, figure = results.as_device, results.goal.leading, results.goal.figure
    if not (real and leading):
        return
    baseline = real.baseline or results.baseline or 0
    threshold = leading.value * (baseline if leading.relative else 1)
    if not leading.allows(real.accuracy, threshold):
        shown = figure.text(round(threshold, 2) if figure.percent else threshold)
        yield (
            f"with the device's products ({real.math}, emulated) {figure.label} is "
            f"{figure.text(real.accuracy)}, which misses the threshold of {shown} there: "
            f"`mpconsole rerun {results.state.id} --set products=device` searches with them"
        )


def _poor_ranking(results: SearchResults) -> Iterator[str]:
    best = results.best.reading if results.best else None
    for row in results.rows:
        larger = best and row.reading and row.reading.lowered_share > best.lowered_share
        if row.point.role == "mlp" and row.passed and larger:
            yield "lowering every mlp passes and saves more: the scores rank this model poorly"
