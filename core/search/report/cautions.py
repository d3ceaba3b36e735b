"""What a reader should know before using a search's result."""

import math
from collections.abc import Iterator

from mpconsole.core.measure.figures import PRINTED_STEP, metric_step
from mpconsole.core.precision.targets import kv_cache_option
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults


def cautions(results: SearchResults) -> Iterator[str]:
    spec = results.spec
    yield from _coarse_metric(results)
    yield from _poor_ranking(results)
    yield from _nothing_gained(results)
    if results.best:
        yield from cache_cautions(results, results.best.point)
    if spec.threshold and spec.threshold < 1 < (results.baseline or 0):
        yield (
            f"--threshold is in percent, so {spec.threshold:g} lets nearly anything pass: "
            f"for a share of the baseline, use --relative {spec.threshold:g}"
        )
    if spec.max_trials and len(results.study.configs) >= spec.max_trials:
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
            f"the compiler's to {kv_cache_option(target.kv_cache)}"
        )


def _nothing_gained(results: SearchResults) -> Iterator[str]:
    objective, best = results.goal.objective, results.best
    others_passed = any(not results.misses(config) for config in results.study.lowered)
    if best and not best.point.rungs and others_passed and objective in results.goal.timed:
        doubt = ": does your test load the config?" if results.spec.has_own_test else ""
        yield f"no config that passed beats the baseline's {objective.name} beyond its noise{doubt}"


def _coarse_metric(results: SearchResults) -> Iterator[str]:
    """Of a device that scores so few tokens that its figure moves in steps."""
    spec, threshold, baseline = results.spec, results.study.threshold, results.baseline
    figure = results.goal.figure
    values = [value for c in results.study.measured for value in c.repeats(figure.name)]
    step = metric_step(values, spec.scored_tokens)
    is_one_prompt = spec.has_own_test or spec.protocol == "tt-xla"
    if threshold is None or not (step and figure.higher and is_one_prompt):
        return
    acts_as = step * math.ceil((threshold - PRINTED_STEP / 2) / step)
    said = f"the threshold is finer than the metric, which moves in steps of {step:.2f}"
    if baseline is not None and 0 <= baseline - threshold < step - PRINTED_STEP:
        yield f"{said}: it allows a loss of {baseline - threshold:.2f}, less than one token"
    elif spec.threshold is not None and threshold % 1 and acts_as - threshold > PRINTED_STEP:
        yield f"{said}: {threshold:g} acts as {acts_as:.2f}"


def _poor_ranking(results: SearchResults) -> Iterator[str]:
    best, ladder = results.best, results.study.ladder
    for config in results.study.measured:
        saves_more = best and ladder.share(config.point) > ladder.share(best.point)
        if config.point.role == "mlp" and saves_more and not results.misses(config):
            yield "lowering every mlp passes and saves more: the scores rank this model poorly"
