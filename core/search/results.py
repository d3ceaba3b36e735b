"""A search as its journal tells it, and what a reader should know before trusting it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from mpconsole.core.measure.figures import (
    PRINTED_STEP,
    AsDevice,
    Reading,
    Validation,
    figure_text,
    metric_step,
    passes,
)
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.paths import Paths
from mpconsole.core.search.spec import SearchSpec


class Predicted(msgspec.Struct, frozen=True, array_like=True):
    """A point of the forecast. `rerun --set share=...` measures and exports it."""

    share: float
    accuracy: float
    spread: float  # one standard deviation


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    point: LadderPoint
    reading: Reading | None
    passed: bool | None  # None without a reading, or without a threshold
    void: bool = False  # a check disproved it

    @property
    def verdict(self) -> str:
        if self.void:
            return "void"
        if self.reading is None:
            return self.trial.outcome.replace("_", " ")
        if self.point.role == "baseline" and self.passed is not False:
            return "base"
        return {True: "PASS", False: "FAIL", None: ""}[self.passed]


def trial_that_counts(trials: Sequence[Trial], *, baseline: bool) -> int:
    """Which of one config's trials: the baseline's first reading, and any other config's worst."""
    readings = [place for place, trial in enumerate(trials) if trial.measured]
    if baseline and readings:
        return readings[0]
    if not trials[-1].measured:
        return len(trials) - 1
    return min(readings, key=lambda place: trials[place].result["accuracy"])


class SearchResults:
    """A snapshot: make a new one when the state changes. Each part is decoded on first use."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.spec = state.spec(SearchSpec)

    @cached_property
    def void(self) -> set[float]:
        """The trials that a check disproved, by their times."""
        return self.state.fact("void", set[float]) or set()

    @cached_property
    def baseline(self) -> float | None:
        for trial in self.state.trials:
            stands = trial.measured and trial.at not in self.void
            if stands and not msgspec.convert(trial.point, LadderPoint).rungs:
                return msgspec.convert(trial.result, Reading).accuracy
        return None

    @property
    def threshold(self) -> float | None:
        return self.spec.threshold_given(self.baseline)

    @cached_property
    def fractional(self) -> bool:
        """Whether the figure runs up to 1, as PCC does, and not up to 100."""
        return self.spec.is_fraction(row.reading.accuracy for row in self.rows if row.reading)

    @property
    def shown_threshold(self) -> float | None:
        """As it was typed, or else about as fine as the baseline was printed."""
        threshold = self.threshold
        if threshold is None or self.spec.threshold is not None:
            return threshold
        printed = len(figure_text(self.baseline or 0).partition(".")[2])
        return round(threshold, printed if threshold > 1 else printed + 2)

    @cached_property
    def rows(self) -> list[TrialRow]:
        return [self.row(trial) for trial in self.state.trials]

    def row(self, trial: Trial) -> TrialRow:
        reading = msgspec.convert(trial.result, Reading) if trial.measured else None
        threshold, void = self.threshold, trial.at in self.void
        judged = threshold is not None and not void
        passed = passes(reading.accuracy, threshold) if reading and judged else None
        return TrialRow(trial, msgspec.convert(trial.point, LadderPoint), reading, passed, void)

    @cached_property
    def best(self) -> TrialRow | None:
        """The result or, while the search goes on, the best pass so far."""
        point = self.state.fact("best", LadderPoint)
        rows = [row for row in self.rows if row.point == point and not row.void]
        if not (point and rows):
            return None
        row = rows[trial_that_counts([row.trial for row in rows], baseline=not point.rungs)]
        return row if row.reading and row.passed is not False else None

    @cached_property
    def start(self) -> Plan | None:
        """Every weight's precision before the search lowers any."""
        stored = self.state.fact("start", StoredPlan)
        return stored.plan() if stored else None

    @cached_property
    def ladder(self) -> Ladder | None:
        """None until the model is scored. A group that is not on it is pinned."""
        return self.state.fact("ladder", Ladder)

    def plan(self, point: LadderPoint) -> Plan:
        assert self.start and self.ladder
        return self.start.lowering(self.ladder.weights(point))

    @property
    def curve(self) -> list[Predicted]:
        """The latest forecast, by rising share."""
        return self.state.fact("curve", list[Predicted]) or []

    @property
    def validation(self) -> Validation | None:
        """The winner on text that the search never saw. Only the emulator has it."""
        return self.state.fact("validation", Validation)

    @property
    def as_device(self) -> AsDevice | None:
        return self.state.fact("as_device", AsDevice)

    @property
    def written(self) -> Paths | None:
        """The files of a search that has ended with a result."""
        return self.state.fact("paths", Paths) if self.state.status == "done" else None


def cautions(results: SearchResults) -> Iterator[str]:
    yield from _coarse_metric(results)
    yield from _poor_ranking(results)
    yield from _real_products(results)
    spec, threshold, held_out = results.spec, results.threshold, results.validation
    if spec.threshold and spec.threshold < 1 < (results.baseline or 0):
        yield (
            f"--threshold is in percent, so {spec.threshold:g} lets nearly anything pass: "
            f"for a share of the baseline, use --relative {spec.threshold:g}"
        )
    comparable = threshold is not None and spec.protocol == "windows"
    if held_out and comparable and not passes(held_out.accuracy, threshold):
        yield (
            f"on hold-out windows {spec.metric_name} is {held_out.accuracy:.2f}, which misses the "
            f"threshold of {threshold:.2f}: raise the threshold, or measure more --windows"
        )


def _coarse_metric(results: SearchResults) -> Iterator[str]:
    spec, threshold, baseline = results.spec, results.threshold, results.baseline
    if threshold is None:
        return
    accuracies = {row.reading.accuracy for row in results.rows if row.reading and not row.void}
    if spec.emulated:
        windows = spec.measured_windows if spec.metric.endswith("mean") else 1
        step = 100 / spec.scored_tokens / windows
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


def _real_products(results: SearchResults) -> Iterator[str]:
    if not (real := results.as_device):
        return
    threshold = results.spec.threshold_given(real.baseline or results.baseline)
    if threshold is not None and not passes(real.accuracy, threshold):
        yield (
            f"with the device's products ({real.math}, emulated) {results.spec.metric_name} is "
            f"{real.accuracy:.2f}, which misses the threshold of {threshold:.2f} there: "
            f"`mpconsole rerun {results.state.id} --set products=device` searches with them"
        )


def _poor_ranking(results: SearchResults) -> Iterator[str]:
    best = results.best.reading if results.best else None
    for row in results.rows:
        larger = best and row.reading and row.reading.lowered_share > best.lowered_share
        if row.point.role == "mlp" and row.passed and larger:
            yield "lowering every mlp passes and saves more: the scores rank this model poorly"
