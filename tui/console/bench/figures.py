"""A benchmark run's cases as table columns, and as a chart with the roofline."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, cycle

from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.plan import EntryPlan, SweepPlan
from mpconsole.core.bench.results import CaseResult, figure, parameters_text
from mpconsole.core.quantities import byte_size
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.plot import Chart, ChartAxis, Dot, Series

_STYLES = {"measured": "", "skipped": look.MUTED, "failed": look.BAD, "timed_out": look.BAD}
_PER_SECOND = {"TFLOP/s": (1e12, "FLOP/s"), "GB/s": (1e9, "B/s")}


def _style(result: CaseResult) -> str:
    return _STYLES[result.status]


class CaseNames:
    """Names each case by the parameters that tell it from its benchmark's other cases."""

    def __init__(self) -> None:
        self._first: dict[str, Parameters] = {}
        self._varying: dict[str, set[str]] = defaultdict(set)

    def add(self, results: Sequence[CaseResult]) -> bool:
        """True if that changes the names of earlier ones."""
        before = sum(map(len, self._varying.values()))
        for case in (result.case for result in results):
            own, first = case.parameters, self._first.setdefault(case.entry.name, case.parameters)
            names = own.keys() | first.keys()
            self._varying[case.entry.name] |= {n for n in names if own.get(n) != first.get(n)}
        return sum(map(len, self._varying.values())) != before

    def full(self, result: CaseResult) -> str:
        return parameters_text(self._differing(result) or result.case.parameters)

    def brief(self, result: CaseResult) -> str:
        """The values alone, but a switch by its name."""
        return parameters_text(self._differing(result), named=False)

    def _differing(self, result: CaseResult) -> Parameters:
        varying = self._varying[result.case.entry.name]
        return {name: value for name, value in result.case.parameters.items() if name in varying}


def _unit(result: CaseResult) -> str:
    if result.trial.measured:
        return _flagged(result.headline.unit, result)
    return f"{'-' if result.status == 'skipped' else '✗'} {result.status.replace('_', ' ')}"


def _flagged(text: str, result: CaseResult) -> str:
    return f"{text} emulated".strip() if result.headline.emulated else text


def _share_of_roof(result: CaseResult) -> float | None:
    headline = result.headline
    return headline.rate / headline.roof if headline.rate and headline.roof else None


def _note(result: CaseResult) -> str:
    if result.trial.measured:
        return str(result.trial.result["metadata"].get("implementation", ""))
    return result.trial.detail


def case_columns(names: CaseNames) -> list[Column[CaseResult]]:
    return [
        Column("#", lambda result: result.case.number, right=True, style=look.MUTED),
        Column("benchmark", lambda result: result.case.entry.name, style=_style, flexible=True),
        Column("case", names.full, style=_style, brief=names.brief),
        Column("ms", lambda result: result.headline.ms, figure, right=True),
        Column("rate", lambda result: result.headline.rate, figure, right=True),
        Column("", _unit, style=_style),
        Column("of roof", _share_of_roof, "{:.0%}".format, right=True, optional=True),
        Column("ran as", _note, style=_style, flexible=True, optional=True),
    ]


def _plan_column(index: int, title: str) -> Column[EntryPlan]:
    def style(plan: EntryPlan) -> str:
        return look.BAD if plan.entry.error else look.WARNING if plan.unfit and index > 3 else ""

    words = title in ("benchmark", "note")
    return Column(
        title, lambda plan: plan.cells()[index], style=style, right=not words, flexible=words
    )


PLAN_COLUMNS = [_plan_column(index, title) for index, title in enumerate(SweepPlan.HEADER)]


def chart_of(results: Sequence[CaseResult]) -> Chart:
    """One benchmark's measured cases, with a series and a roofline for each dtype."""
    rated = [result for result in results if result.headline.rate]
    shown = rated or [result for result in results if result.headline.ms]
    factor, unit = _PER_SECOND[rated[0].headline.unit] if rated else (1, "ms")
    sized = all(result.headline.size for result in shown)  # a user's benchmark may give none
    by_dtype = defaultdict(list)
    for result in shown:
        by_dtype[_flagged(result.headline.dtype, result)].append(result)
    points: list[Series] = []
    roofs: list[Series] = []
    for (name, group), style, marker in zip(
        by_dtype.items(), cycle(look.SERIES), cycle(look.MARKERS)
    ):
        dots = [_point(result, factor, sized) for result in group]
        points.append(Series(name, dots, style, marker))
        if roof := _roofline(group, factor):
            label = "" if roofs else "roofline"
            roofs.append(Series(label, roof, style, marker="", line=True, selectable=False))
    x = ChartAxis("size", log=True, format=byte_size) if sized else ChartAxis("case")
    return Chart([*points, *roofs], x, ChartAxis(unit, log=True))


def _point(result: CaseResult, factor: float, sized: bool) -> Dot:
    headline, number = result.headline, result.case.number
    x = headline.size if sized and headline.size else number
    y = headline.rate * factor if headline.rate else headline.ms or 0
    return Dot(x, y, f"#{number} {parameters_text(result.case.parameters)}", number)


def _roofline(results: Sequence[CaseResult], factor: float) -> list[Dot]:
    """Bandwidth falls as caches are outgrown.

    A product's roof also goes by its shape, so their line follows the highest so far.
    """
    headlines = [result.headline for result in results]
    roofs = sorted((h.size, h.roof * factor) for h in headlines if h.size and h.roof)
    heights = [roof for _, roof in roofs]
    if headlines[0].unit == "TFLOP/s":
        heights = list(accumulate(heights, max))
    by_size = dict(zip((size for size, _ in roofs), heights, strict=True))
    return [Dot(size, height) for size, height in by_size.items()]
