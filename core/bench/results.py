"""A benchmark run's journal, read as cases and rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any, Literal

import msgspec

from mpconsole.core.bench.definitions import REPEATS
from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.metrics import CaseMetrics, Headline
from mpconsole.core.bench.spec import SweepFile
from mpconsole.core.bench.sweep import Sweep, SweepCase, sweep_of
from mpconsole.core.bench.timings import Round
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.state import RunState

SKIPPED = "skipped"  # the `result` of a trial that was not run

CaseStatus = Literal["measured", "skipped", "failed", "timed_out"]


class Outline(msgspec.Struct, frozen=True):
    """An entry in brief, so that a list of runs need parse no sweep."""

    name: str
    count: int
    chosen: int  # of its cases, those that this run is to measure
    table: str | None


class FurtherRound(msgspec.Struct, frozen=True, omit_defaults=True):
    """A case that was timed again. The journal keeps each as a fact."""

    device: str = ""
    steps: dict[str, Round] = {}  # of a built-in
    overhead: float = 0  # seconds that it took, beyond those that it was to fill
    columns: dict[str, Any] = {}  # of the user's own benchmark


@dataclass(frozen=True)
class CaseResult:
    case: SweepCase
    trial: Trial

    @property
    def status(self) -> CaseStatus:
        return status_of(self.trial)

    @cached_property
    def headline(self) -> Headline:
        return headline_of(self.trial)

    @property
    def measurement(self) -> CaseMetrics:
        if self.trial.measured:
            return msgspec.convert(self.trial.result, CaseMetrics)
        return CaseMetrics(BY_FORM.mask_named(self.case.parameters), {}, Headline())

    def row(self) -> dict[str, Any]:
        measurement = self.measurement
        outcome = {
            "benchmark_name": self.case.entry.name,
            "case": self.case.number,
            "status": self.status,
            "reason": self.trial.detail.removeprefix(f"{SKIPPED}: "),
        }
        row = measurement.metadata | measurement.metrics
        # A user's own column of the same name keeps its place and its value.
        return row | {f"mpconsole_{k}" if k in row else k: v for k, v in outcome.items()}


def status_of(trial: Trial) -> CaseStatus:
    if trial.outcome in ("measured", "timed_out"):
        return "measured" if trial.measured else "timed_out"
    return "skipped" if trial.result == SKIPPED else "failed"


def has_failed(trial: Trial) -> bool:
    return status_of(trial) in ("failed", "timed_out")


def headline_of(trial: Trial) -> Headline:
    return msgspec.convert(trial.result["headline"], Headline) if trial.measured else Headline()


def outline_of(state: RunState) -> list[Outline]:
    return state.fact("outline", list[Outline]) or []


def sweep_in(state: RunState) -> Sweep | None:
    """None for the moment before the runner has read it."""
    source = state.fact("source", SweepFile)
    return sweep_of(source) if source else None


def case_results(state: RunState) -> list[CaseResult]:
    """In the sweep's order, whichever order they finished in."""
    sweep = sweep_in(state)
    trials = sorted(state.trials, key=lambda trial: trial.point)
    return [CaseResult(sweep.case(trial.point), trial) for trial in trials] if sweep else []


def results_by_entry(state: RunState) -> defaultdict[int, list[CaseResult]]:
    grouped = defaultdict(list)
    for result in case_results(state):
        grouped[result.case.entry.position].append(result)
    return grouped


def round_name(result: CaseResult, place: int) -> str:
    return f"case {result.case.number}, round {place}"


def rounds_of(state: RunState, result: CaseResult) -> list[FurtherRound]:
    facts = (state.fact(round_name(result, place), FurtherRound) for place in count())
    return list(filter(None, takewhile(bool, facts)))


def case_label(case: SweepCase) -> str:
    return f"{case.entry.name} {parameters_text(case.parameters)}".strip()


def case_counts(state: RunState) -> str:
    counts = Counter(map(status_of, state.trials))
    total = sum(entry.chosen for entry in outline_of(state))
    parts = [f"{counts.pop('measured', 0):,} of {total:,} cases measured"]
    return ", ".join(parts + [f"{n:,} {kind.replace('_', ' ')}" for kind, n in counts.items()])


def parameters_text(parameters: Parameters, *, named: bool = True) -> str:
    """A switch always has its name."""
    shown = (pair for pair in BY_FORM.mask_named(parameters).items() if pair[0] not in REPEATS)
    return " ".join(f"{n}={v}" if named or isinstance(v, bool) else str(v) for n, v in shown)


def figure(value: float | None) -> str:
    """Three digits or more, and never an exponent."""
    if value is None:
        return ""
    decimals = next((d for d in range(8) if abs(value) >= 10.0 ** (2 - d)), 0)
    return f"{value:,.{decimals}f}"


def _rate_text(headline: Headline) -> str:
    """With its unit. A CPU's TFLOP/s would be mostly zeros."""
    if headline.rate is not None and headline.unit == "TFLOP/s" and headline.rate < 1:
        return f"{figure(headline.rate * 1000)} GFLOP/s"
    return f"{figure(headline.rate)} {headline.unit}".strip()


def headline_text(headline: Headline) -> str:
    time = "" if headline.ms is None else f"{figure(headline.ms)} ms"
    parts = (time, _rate_text(headline), "emulated" * headline.emulated)
    return ", ".join(filter(None, parts)) or "measured"
