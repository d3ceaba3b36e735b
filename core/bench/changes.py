"""What became of one case between two runs.

"Same" is a finding, as "slower" is: the whole range in which the change may lie must be within a
margin. A case of which neither can be shown is unclear.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from mpconsole.core.bench.reported import Figure, figures_in, figures_named, figures_to_compare
from mpconsole.core.bench.results import CaseResult, FurtherRound, figure, has_failed
from mpconsole.core.bench.spec import DEFAULT_TOLERANCE
from mpconsole.core.bench.timings import CARD_DRIFT, HOST_DRIFT, RANKS_DRIFT, Ratio, Round, Timing
from mpconsole.core.errors import InputError

DEFAULT_MARGIN = 40.0  # percent

Verdict = Literal[
    "broke", "slower", "unclear", "unreadable", "failed", "missing", "fixed", "faster", "same"
]
_GRAVEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)


def default_margin(tolerance: float) -> float:
    """Whoever tolerates less than the default does, wants less to pass for the same too."""
    return max(tolerance, DEFAULT_MARGIN * min(1, tolerance / DEFAULT_TOLERANCE))


class SeveralFigures(InputError):
    def __init__(self, benchmark: str, figures: Sequence[Figure]) -> None:
        self.benchmark, self.names = benchmark, [each.name for each in figures]
        kind = "rates" if figures[0].is_rate else "times"
        super().__init__(
            f"{benchmark} reports several {kind} ({', '.join(self.names)}): "
            "say which to compare, with --metric NAME"
        )


@dataclass(frozen=True)
class Criteria:
    tolerance: float = DEFAULT_TOLERANCE  # percent; a change counts if it is surely larger
    margin: float = DEFAULT_MARGIN  # percent; a case is the same if its change is surely smaller
    metrics: tuple[str, ...] = ()  # which of the user's own figures

    def verdict(self, ratio: Ratio) -> Verdict:
        tolerance, margin = 1 + self.tolerance / 100, 1 + self.margin / 100
        if ratio.low > tolerance:
            return "slower"
        if ratio.high < 1 / tolerance:
            return "faster"
        return "same" if 1 / margin <= ratio.low and ratio.high <= margin else "unclear"


@dataclass(frozen=True)
class Side:
    """A case in one of the runs."""

    result: CaseResult
    rounds: list[FurtherRound]

    @cached_property
    def columns(self) -> dict[str, Any]:
        return self.result.measurement.columns(self.result.case.parameters)


@dataclass(frozen=True)
class CaseChange:
    HEADER = ("verdict", "change", "between", "before", "after", "case", "note")

    before: CaseResult | None
    after: CaseResult | None
    label: str
    verdict: Verdict
    note: str = ""
    ratio: Ratio | None = None
    figures: tuple[Figure, Figure] | None = None  # those that the ratio is of

    @property
    def regressed(self) -> bool:
        return self.verdict in ("slower", "broke")

    @property
    def passes(self) -> bool:
        return self.verdict in ("same", "faster")

    @property
    def gravity(self) -> tuple[int, float]:
        """Sorts the gravest first."""
        ratio = self.ratio.value if self.ratio else 1
        return _GRAVEST_FIRST.index(self.verdict), -max(ratio, 1 / ratio)

    @property
    def summary(self) -> str:
        return " ".join(self.cells()[:2]).strip()

    @property
    def title(self) -> str:
        emulated = any(side and side.headline.emulated for side in (self.before, self.after))
        return f"{self.label} (emulated)" if emulated else self.label

    @property
    def times_ms(self) -> list[float | None]:
        if self.figures:
            return [each.ms for each in self.figures]
        return [side.headline.ms if side else None for side in (self.before, self.after)]

    @property
    def texts(self) -> list[str]:
        """What each run has of the case."""
        if self.figures:
            return [_figure_text(each) for each in self.figures]
        return [_result_text(side) for side in (self.before, self.after)]

    def cells(self) -> tuple[str, ...]:
        verdict = self.verdict.upper() if self.regressed else self.verdict
        change = between = ""
        if ratio := self.ratio:
            change = f"{_percent(ratio.value):+,.1f} %"
            between = f"{_percent(ratio.low):+,.0f} and {_percent(ratio.high):+,.0f} %"
        return verdict, change, between, *self.texts, self.title, self.note

    def document(self) -> dict[str, Any]:
        ratio, (before_ms, after_ms) = self.ratio, self.times_ms
        return {
            "case": self.label,
            "verdict": self.verdict,
            "passed": self.passes,
            "regressed": self.regressed,
            "change_percent": ratio and _percent(ratio.value),
            "interval_percent": ratio and [_percent(ratio.low), _percent(ratio.high)],
            "metric": (self.figures[1].name or None) if self.figures else None,
            "before_ms": before_ms,
            "after_ms": after_ms,
            "note": self.note or None,
            "before": self.before and self.before.row(),
            "after": self.after and self.after.row(),
        }


def change_of(
    label: str, before: Side | None, after: Side | None, criteria: Criteria
) -> CaseChange:
    """Of a case's several steps or chosen figures, the one that fared worst stands for it."""
    earlier, later = (side.result if side else None for side in (before, after))
    case = CaseChange(earlier, later, label, "missing")
    if not (before and after and before.result.trial.measured and after.result.trial.measured):
        return _unmeasured(case)
    try:
        pairs = _paired_figures(before, after, criteria.metrics)
    except _Unreadable as reason:
        return replace(case, verdict="unreadable", note=str(reason))
    changes = [_judged(case, old, new, criteria) for old, new in pairs]
    by_rounds = bool(before.rounds and after.rounds)
    if not (by_rounds or _is_builtin(after)):
        changes = [_judged_without_rounds(change, criteria) for change in changes]
    worst = min(changes, key=lambda change: change.gravity)
    if len(pairs) > 1 and worst.figures:
        worst = replace(worst, note=worst.note or worst.figures[1].name)
    was_chosen = figures_named(after.columns, criteria.metrics)
    if worst.passes and not (was_chosen or (by_rounds and _is_builtin(after))):
        return _checked_by_rates(worst, before, after, criteria)
    return worst


class _Unreadable(Exception):
    pass


def _unmeasured(case: CaseChange) -> CaseChange:
    before, after = case.before, case.after
    if after and has_failed(after.trial):
        verdict: Verdict = "broke" if before and before.trial.measured else "failed"
        return replace(case, verdict=verdict, note=after.trial.detail)
    if before and has_failed(before.trial) and after and after.trial.measured:
        return replace(case, verdict="fixed", note="there is no earlier time to compare with")
    reasons = (side.trial.detail for side in (after, before) if side and not side.trial.measured)
    return replace(case, note=next(reasons, ""))


def _judged(case: CaseChange, old: Figure, new: Figure, criteria: Criteria) -> CaseChange:
    case = replace(case, figures=(old, new))
    if not (old.timing and new.timing):
        name = old.name if new.timing else new.name
        return replace(case, verdict="unreadable", note=f"{name} is no positive number")
    ratio = Ratio.between(old.timing, new.timing)
    verdict = criteria.verdict(ratio)
    if verdict == "faster" and new.is_guess:
        verdict, case = "unclear", replace(case, note=f"{new.name} may be a time or a rate")
    elif verdict == "unclear" and ratio.host_has_moved:
        case = replace(case, note="the host's own speed changed")
    return replace(case, verdict=verdict, ratio=ratio)


def _judged_without_rounds(case: CaseChange, criteria: Criteria) -> CaseChange:
    """Where a user's own samples lie apart, only rounds could show that drift is the cause."""
    old, new = (each.timing for each in case.figures or ())
    if not (old and new):
        return case
    has_samples = old.low < old.high and new.low < new.high
    lie_apart = has_samples and new.low / old.high > 1 + criteria.tolerance / 100
    if case.verdict == "unclear" or (case.verdict == "same" and lie_apart):
        return replace(case, verdict="unclear", note=case.note or "run both with --rounds 5")
    return case


def _checked_by_rates(
    case: CaseChange, before: Side, after: Side, criteria: Criteria
) -> CaseChange:
    """A time may be of something else, such as compiling, or be fixed, as a load test's is."""
    earlier = {each.name: each.timing for each in figures_in(before.columns) if each.is_rate}
    for rate in figures_in(after.columns):
        if not (case.ratio and (old := earlier.get(rate.name))):
            continue
        explained = max(1, case.ratio.high) * (1 + criteria.tolerance / 100)
        if rate.timing is None or rate.timing.value / old.value > explained:
            return replace(case, verdict="unclear", note=f"{rate.name} fell, unlike the time")
    return case


def _is_builtin(side: Side) -> bool:
    return side.result.case.entry.builtin is not None


def _paired_figures(
    before: Side, after: Side, metrics: Sequence[str]
) -> list[tuple[Figure, Figure]]:
    # Rounds give a lower time than a median does, so they are set only beside rounds.
    by_rounds = bool(before.rounds and after.rounds)
    old, new = (
        _builtin_figures(side, by_rounds)
        if _is_builtin(side)
        else _own_figures(side, by_rounds, metrics)
        for side in (before, after)
    )
    if not (old and new):
        raise _Unreadable("it reports no time: name a column with --metric")
    if len(old) != len(new) or not all(map(Figure.measures_as, old, new)):
        names = (", ".join(each.name or "a time" for each in side) for side in (old, new))
        raise _Unreadable("it reported {}, and now {}".format(*names))
    return list(zip(old, new, strict=True))


def _builtin_figures(side: Side, by_rounds: bool) -> list[Figure]:
    drift = _drift_of(side.result)
    if by_rounds:
        timings = {
            step: Timing.of_rounds([each.steps[step] for each in side.rounds], drift)
            for step in side.rounds[0].steps
        }
    else:
        timings = {"": _first_timing(side, drift)}
    return [Figure(step, (), timing, False, True) for step, timing in timings.items()]


def _drift_of(result: CaseResult) -> float:
    """By the clock that timed it."""
    builtin, metadata = result.case.entry.builtin, result.measurement.metadata
    if builtin is None:
        return HOST_DRIFT
    work = builtin.problem(result.case.parameters, metadata["num_devices"]).work()
    if metadata["device"].startswith("cpu"):
        return RANKS_DRIFT if work.ranks > 1 else HOST_DRIFT
    return HOST_DRIFT if work.host_memory else CARD_DRIFT


def _first_timing(side: Side, drift: float) -> Timing:
    """From the runs that its row describes. The first release kept their spread only there."""
    ms, spread = side.result.headline.ms or 0, side.result.headline.spread
    if spread is None:
        row = next((each.timing for each in figures_in(side.columns) if each.timing), None)
        spread = (row.low / row.value, row.high / row.value) if row else (1, 1)
    if spread[0] == spread[1]:
        return Timing.lone(ms)
    return Timing(ms, ms * spread[0], ms * spread[1], drift)


def _own_figures(side: Side, by_rounds: bool, metrics: Sequence[str]) -> list[Figure]:
    figures = figures_to_compare(side.columns, metrics)
    if len(figures) > 1 and not figures_named(side.columns, metrics):
        raise SeveralFigures(side.result.case.entry.name, figures)
    return [_over_rounds(each, side) for each in figures] if by_rounds else figures


def _over_rounds(first: Figure, side: Side) -> Figure:
    later = [figures_named(each.columns, [first.name]) for each in side.rounds]
    timings = [first.timing, *(found[0].timing if found else None for found in later)]
    rounds = [Round(timing.value, timing.value) for timing in timings if timing]
    return replace(first, timing=Timing.of_rounds(rounds) if all(timings) else None)


def _percent(ratio: float) -> float:
    return (ratio - 1) * 100


def _figure_text(each: Figure) -> str:
    if each.timing is None:
        return "?"
    if each.in_ms:
        return f"{figure(each.ms)} ms"
    return f"{figure(1 / each.timing.value if each.is_rate else each.timing.value)} {each.name}"


def _result_text(result: CaseResult | None) -> str:
    if result is None:
        return "-"
    return f"{figure(result.headline.ms)} ms" if result.headline.ms else result.status
