"""Runs, case by case. Cases are matched by benchmark and parameters, not by position."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpconsole.core.bench.changes import CaseChange, Criteria, Side, change_of
from mpconsole.core.bench.definitions import REPEATS
from mpconsole.core.bench.reported import figures_named
from mpconsole.core.bench.results import case_label, case_results, rounds_of, sweep_in
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import SweepCase
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.runs.comparison import Comparison, Line, time_curves
from mpconsole.core.runs.state import RunState

# By a case's settings, and which repeat of them it is: its label, and its result if it has one.
_Cases = dict[tuple[str, int], tuple[str, Side | None]]


def compare(before: RunState, after: RunState, criteria: Criteria) -> list[CaseChange]:
    """The gravest first."""
    old, new = runs = _cases(before), _cases(after)
    if not old.keys() & new.keys():
        raise InputError(f"runs {before.id} and {after.id} have no case in common")
    criteria = _with_metrics(criteria, (before, after), runs)
    return sorted(_changes(old, new, criteria).values(), key=lambda change: change.gravity)


def passes(changes: Sequence[CaseChange]) -> bool:
    """Whether a gate lets the later run through."""
    return bool(changes) and all(change.passes for change in changes)


def verdict_counts(changes: Sequence[CaseChange]) -> str:
    counts = Counter(change.verdict for change in sorted(changes, key=lambda c: c.gravity))
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def gate_line(changes: Sequence[CaseChange], criteria: Criteria) -> str:
    if passes(changes):
        return f"passed: every case is faster, or the same to within {criteria.margin:g} %"
    held = verdict_counts([change for change in changes if not change.passes])
    return f"not passed: {held}"


def gate_document(changes: Sequence[CaseChange], criteria: Criteria) -> dict[str, Any]:
    return {
        "passed": passes(changes),
        "regressions": sum(change.regressed for change in changes),
        "verdicts": Counter(change.verdict for change in changes),
        "tolerance_percent": criteria.tolerance,
        "margin_percent": criteria.margin,
        "cases": [change.document() for change in changes],
    }


def side_by_side(states: Sequence[RunState], metrics: Sequence[str] = ()) -> Comparison:
    """Each run against the first: the cases that are not the same, the gravest first."""
    first, *later = runs = [_cases(state) for state in states]
    criteria = _with_metrics(Criteria(metrics=tuple(metrics)), states, runs)
    by_run = [_changes(first, run, criteria) for run in later]
    keys = dict.fromkeys(key for changes in by_run for key in changes)
    by_case = [[changes.get(key) for changes in by_run] for key in keys]
    by_case.sort(key=lambda changes: min(change.gravity for change in changes if change))

    judged = [list(changes.values()) for changes in by_run]
    passed = list(map(passes, judged))
    texts = ["passed" if each else "not passed" for each in passed]
    gate = [Line("as a gate", ["", *texts], values=[None, *passed])]
    lines = [Line("against the first", ["", *map(verdict_counts, judged)])]
    lines += (
        _case_line(changes)
        for changes in by_case
        if any(change and change.verdict != "same" for change in changes)
    )
    emulated = any(
        side and side.result.headline.emulated for run in runs for _, side in run.values()
    )
    curves = time_curves(
        "case", list(map(_times_ms, by_case)), "ms, some emulated" if emulated else "ms"
    )
    return Comparison({"verdict": gate, "cases": lines if keys else []}, curves)


def _case_line(changes: Sequence[CaseChange | None]) -> Line:
    """A change is None where neither that run nor the first has the case."""
    any_change = next(filter(None, changes))
    texts = [any_change.texts[0], *(change.texts[1] if change else "-" for change in changes)]
    verdicts = ["", *(change.summary if change else "" for change in changes)]
    return Line(any_change.title, texts, verdicts, _times_ms(changes), changes_matter_most=True)


def _times_ms(changes: Sequence[CaseChange | None]) -> list[float | None]:
    first = next(filter(None, changes)).times_ms[0]
    return [first, *(change.times_ms[1] if change else None for change in changes)]


def _changes(old: _Cases, new: _Cases, criteria: Criteria) -> dict[tuple[str, int], CaseChange]:
    absent = ("", None)
    return {
        key: change_of(label, old.get(key, absent)[1], new.get(key, absent)[1], criteria)
        for key, (label, _) in (old | new).items()
    }


def case_key(case: SweepCase) -> str:
    """What a case has in common with its like in another run."""
    settings = sorted((k, str(v)) for k, v in case.parameters.items() if k not in REPEATS)
    return f"{case.entry.name} {settings}"


def _cases(state: RunState) -> _Cases:
    """All that the run was to measure, so that one which stopped early does not pass."""
    if state.kind != "bench":
        raise InputError(f"run {state.id} is a {state.kind} run, not a benchmark sweep")
    if (sweep := sweep_in(state)) is None:
        return {}
    sides = {r.case.number: Side(r, rounds_of(state, r)) for r in case_results(state)}
    seen: Counter[str] = Counter()
    cases = {}
    for case in map(sweep.case, sweep.select(state.values["cases"])):
        key, side = case_key(case), sides.get(case.number)
        seen[key] += 1
        label = side.result.trial.label if side else state.secrets.mask(case_label(case))
        cases[key, seen[key]] = label, side
    return cases


def _with_metrics(
    criteria: Criteria, states: Sequence[RunState], runs: Sequence[_Cases]
) -> Criteria:
    """Those that are asked for now, which must exist, or else those that the runs were given."""
    if not criteria.metrics:
        given = (metric for state in states for metric in state.spec(BenchSpec).metric)
        return replace(criteria, metrics=tuple(dict.fromkeys(given)))
    sides = [side for run in runs for _, side in run.values() if side]
    own = [side.columns for side in sides if side.result.case.entry.function]
    for metric in criteria.metrics:
        if not any(figures_named(columns, [metric]) for columns in own):
            if not own:
                raise InputError("--metric chooses among the results of your own benchmarks")
            raise unknown("metric", metric, dict.fromkeys(name for each in own for name in each))
    return criteria
