"""What a reader of a search's result should know before trusting it."""

import math
from collections.abc import Iterator

from mpconsole.core.search.reading import PRINTED_STEP, metric_step, passes
from mpconsole.core.search.record import SearchRecord


def cautions(record: SearchRecord) -> Iterator[str]:
    yield from _coarse_metric(record)
    yield from _odd_trials(record)
    spec, threshold, held_out = record.spec, record.threshold, record.validation
    if spec.threshold and spec.threshold < 1 < (record.baseline or 0):
        yield (
            f"--threshold is in percent, so {spec.threshold:g} lets nearly anything pass: "
            f"for a share of the baseline, use --relative {spec.threshold:g}"
        )
    if held_out and threshold is not None and not passes(held_out.accuracy, threshold):
        yield (
            f"on hold-out windows {spec.metric_name} is {held_out.accuracy:.2f}, which misses the "
            f"threshold of {threshold:.2f}: raise the threshold, or measure more --windows"
        )


def _coarse_metric(record: SearchRecord) -> Iterator[str]:
    spec, threshold, baseline = record.spec, record.threshold, record.baseline
    if threshold is None:
        return
    accuracies = {row.reading.accuracy for row in record.rows if row.reading}
    if spec.emulated:
        step = 100 / spec.scored_tokens / (spec.windows if spec.metric.endswith("mean") else 1)
    else:
        step = metric_step(accuracies, spec.scored_tokens)
    acts_as = step * math.ceil((threshold - PRINTED_STEP / 2) / step)
    said = f"the threshold is finer than the metric, which moves in steps of {step:.2f}"
    if step <= PRINTED_STEP:
        return
    if baseline is not None and 0 <= baseline - threshold < step - PRINTED_STEP:
        yield f"{said}: it allows a loss of {baseline - threshold:.2f}, less than one token"
    elif spec.threshold is not None and threshold % 1 and acts_as - threshold > PRINTED_STEP:
        yield said if spec.emulated else f"{said}: {threshold:g} acts as {acts_as:.2f}"


def _odd_trials(record: SearchRecord) -> Iterator[str]:
    readings = [row.reading for row in record.rows if row.reading]
    alike = all(reading.figures == readings[0].figures for reading in readings)
    spanned = max(r.lowered_share for r in readings) - min(r.lowered_share for r in readings)
    if alike and spanned > 0.5 and not record.spec.emulated:
        yield "every trial gave the same figures: check that the test loads the config"
    best = record.best.reading if record.best else None
    for row in record.rows:
        larger = best and row.reading and row.reading.lowered_share > best.lowered_share
        if row.point.role == "mlp" and row.passed and larger:
            yield "lowering every mlp passes and saves more: the scores rank this model poorly"
