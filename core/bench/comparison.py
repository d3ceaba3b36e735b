"""Runs, case by case. Cases are matched by benchmark and parameters, not by position."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mpconsole.core.bench.definitions import REPEATS
from mpconsole.core.bench.metrics import spread_in
from mpconsole.core.bench.results import CaseResult, case_results, figure, has_failed
from mpconsole.core.errors import InputError
from mpconsole.core.runs.comparison import Comparison, Line, time_curves
from mpconsole.core.runs.state import RunState

DEFAULT_TOLERANCE = 5.0  # percent

Verdict = Literal["slower", "faster", "same", "broke", "fixed", "unmatched"]


@dataclass(frozen=True)
class CaseChange:
    HEADER = ("verdict", "change", "spread", "before ms", "after ms", "case")

    before: CaseResult | None
    after: CaseResult | None
    label: str
    verdict: Verdict
    percent: float | None = None  # how much longer it takes now

    @property
    def regressed(self) -> bool:
        return self.verdict in ("slower", "broke")

    @property
    def spread_percent(self) -> float | None:
        """The wider of the two sides' spreads."""
        if self.percent is None or not (self.before and self.after):
            return None
        return 100 * max(high - low for low, high in map(_spread, (self.before, self.after)))

    def cells(self) -> tuple[str, ...]:
        percent = "" if self.percent is None else f"{self.percent:+.1f} %"
        verdict = self.verdict.upper() if self.regressed else self.verdict
        emulated = any(side and side.headline.emulated for side in (self.before, self.after))
        label = self.label + " (emulated)" * emulated
        spread = f"{self.spread_percent:.0f} %" if self.spread_percent else ""
        return verdict, percent, spread, _time(self.before), _time(self.after), label

    def document(self) -> dict[str, Any]:
        return {
            "case": self.label,
            "verdict": self.verdict,
            "regressed": self.regressed,
            "change_percent": self.percent,
            "spread_percent": self.spread_percent,
            "before": self.before and self.before.row(),
            "after": self.after and self.after.row(),
        }


def compare(
    before: RunState, after: RunState, tolerance: float = DEFAULT_TOLERANCE
) -> list[CaseChange]:
    """Regressions first, the worst at the top."""
    old, new = _keyed(before), _keyed(after)
    if not old.keys() & new.keys():
        raise InputError(f"runs {before.id} and {after.id} have no case in common")
    changes = [
        _change(old.get(key), new.get(key), either.trial.label, tolerance)
        for key, either in (old | new).items()
    ]
    return sorted(changes, key=_gravity)


def verdict_counts(changes: list[CaseChange]) -> str:
    counts = Counter(change.verdict for change in changes)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def side_by_side(states: Sequence[RunState]) -> Comparison:
    """Each run against the first: the cases that are not the same, regressions first."""
    runs = [_keyed(state) for state in states]
    found = []
    for key, either in {key: result for run in runs for key, result in run.items()}.items():
        sides, label = [run.get(key) for run in runs], either.trial.label
        changes = [_change(sides[0], side, label, DEFAULT_TOLERANCE) for side in sides[1:]]
        found.append((sides, changes))
    found.sort(key=lambda pair: min(map(_gravity, pair[1])))
    by_run = zip(*(changes for _, changes in found), strict=True)
    lines = [Line("against the first", ["", *(verdict_counts(list(own)) for own in by_run)])]
    for sides, changes in found:
        if any(change.verdict != "same" for change in changes):
            times = [side.headline.ms if side else None for side in sides]
            texts = [_time(s) + " ms" * bool(ms) for s, ms in zip(sides, times, strict=True)]
            verdicts = [" ".join(change.cells()[:2]).strip() for change in changes]
            lines.append(Line(changes[0].cells()[-1], texts, ["", *verdicts], times))
    every = [[side.headline.ms if side else None for side in sides] for sides, _ in found]
    emulated = any(result.headline.emulated for run in runs for result in run.values())
    curves = time_curves("case", every, "ms" + ", some emulated" * emulated)
    return Comparison({"cases": lines if found else []}, curves)


def _gravity(change: CaseChange) -> tuple[int, float]:
    order = ("broke", "slower", "fixed", "faster", "same", "unmatched")
    return order.index(change.verdict), -abs(change.percent or 0)


def _keyed(state: RunState) -> dict[tuple[str, int], CaseResult]:
    """A case that a sweep repeats is matched with the same repeat."""
    if state.kind != "bench":
        raise InputError(f"run {state.id} is a {state.kind} run, not a benchmark sweep")
    seen: Counter[str] = Counter()
    keyed = {}
    for result in case_results(state):
        settings = sorted(
            (k, str(v)) for k, v in result.case.parameters.items() if k not in REPEATS
        )
        key = f"{result.case.entry.name} {settings}"
        seen[key] += 1
        keyed[key, seen[key]] = result
    return keyed


def _change(
    before: CaseResult | None, after: CaseResult | None, label: str, tolerance: float
) -> CaseChange:
    if before is None or after is None:
        return CaseChange(before, after, label, "unmatched")
    if before.trial.measured and has_failed(after.trial):
        return CaseChange(before, after, label, "broke")
    if has_failed(before.trial) and after.trial.measured:
        return CaseChange(before, after, label, "fixed")
    old, new = _cost(before), _cost(after)
    if not (old and new):
        return CaseChange(before, after, label, "unmatched")
    percent = (new / old - 1) * 100
    quick, slow = (before, after) if percent > 0 else (after, before)
    gap = max(old, new) * _spread(slow)[0] / (min(old, new) * _spread(quick)[1]) - 1
    moved: Verdict = "slower" if percent > 0 else "faster"
    is_beyond = min(abs(percent), 100 * gap) > tolerance
    return CaseChange(before, after, label, moved if is_beyond else "same", percent)


def _spread(result: CaseResult) -> tuple[float, float]:
    return result.headline.spread or spread_in(result.measurement.metrics) or (1, 1)


def _cost(result: CaseResult) -> float | None:
    """The median time or, for a user's benchmark that gives only a rate, its inverse."""
    headline = result.headline
    return headline.ms or (1 / headline.rate if headline.rate else None)


def _time(result: CaseResult | None) -> str:
    if result is None:
        return "-"
    return figure(result.headline.ms) if result.trial.measured else result.status
