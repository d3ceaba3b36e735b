"""A search's trials as a table, and as a chart with its forecast or its frontier."""

from bisect import bisect_left
from dataclasses import dataclass

import msgspec

from mpconsole.core.measure.figures import PATTERN, SHARE, SIZE, SPEED, Figure, figure_named
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.search.goal import SHARE_SLACK
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults, texts
from mpconsole.core.search.study import Row
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.plot import Chart, ChartAxis, Dot, Level, Series

_BEYOND = 1.2
_VERDICT_STYLES = {
    "BEST": f"bold {look.GOOD}",
    "PASS": look.GOOD,
    "FAIL": look.BAD,
    "base": look.ACCENT,
    "void": look.MUTED,
    "": "",
}


@dataclass(frozen=True)
class TrialLine:
    """A row of the table: a trial, or one that is being measured."""

    number: int
    config: LadderPoint
    share: float | None
    row: Row | None = None
    verdict: str = "…"


@dataclass(frozen=True)
class Pick:
    """What a point of the chart stands for."""

    config: LadderPoint
    share: float
    number: int | None = None  # of its trial, if it was measured


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def lines_of(results: SearchResults) -> list[TrialLine]:
    ladder = results.ladder
    lines = []
    for row in results.rows:
        verdict = "BEST" if results.best and row is results.best.row else results.verdict(row)
        share = ladder.share(row.point) if ladder else None
        lines.append(TrialLine(row.number, row.point, share, row, verdict))
    for job in results.state.running.values():
        if job.point is not None and ladder:
            config = msgspec.convert(job.point, LadderPoint)
            lines.append(TrialLine(len(lines) + 1, config, ladder.share(config)))
    return lines


def _verdict_style(line: TrialLine) -> str:
    return _VERDICT_STYLES.get(line.verdict, look.WARNING)


def _took(line: TrialLine) -> str:
    trial = line.row and line.row.trial
    return "" if not trial else "reused" if trial.reused else clock(trial.seconds)


def _across(results: SearchResults) -> Figure:
    """The cost that trials are laid out by. Between two levels, a size is shown as the share."""
    ladder, cost = results.ladder, [*results.goal.timed, *results.costs][0]
    plain = ladder is None or (ladder.has_two_levels and not results.spec.fit)
    return figure_named(SHARE) if plain and cost.name == SIZE else cost


def _share_name(results: SearchResults) -> str:
    """With more levels, it is the share of all that they can save."""
    return "saved" if results.ladder and not results.ladder.has_two_levels else "lowered"


def _heading(figure: Figure, results: SearchResults) -> str:
    short = {SHARE: _share_name(results), SIZE: "size", SPEED: "tok/s", PATTERN: "figure"}
    heading = short.get(figure.name, figure.label)
    return f"est. {heading}" if figure.name in results.estimated else heading


def columns_for(results: SearchResults) -> list[Column[TrialLine]]:
    def column(figure: Figure, *, optional: bool = False) -> Column[TrialLine]:
        def value(line: TrialLine) -> float | None:
            if figure.name == SHARE:
                return line.share
            return results.values(line.row).get(figure.name) if line.row else None

        return Column(_heading(figure, results), value, figure.text, right=True, optional=optional)

    def weights(line: TrialLine) -> int | None:
        return len(set(results.ladder.weights(line.config))) if results.ladder else None

    def windows(line: TrialLine) -> int | None:
        return len(line.row.reading.windows or ()) or None if line.row else None

    first = [_across(results), results.goal.figure]
    baseline = results.study.baseline_values or {}
    printed = (name for name in (SPEED, "ttft_ms", "pcc", "kl") if name in baseline)
    sampled = [Column("windows", windows, right=True, optional=True)]
    others = {f.name: f for f in (*map(figure_named, printed), *results.costs, *results.shown)}
    return [
        Column("#", lambda line: line.number, style=look.MUTED, right=True),
        *map(column, first),
        Column("", lambda line: line.verdict, style=_verdict_style),
        *([] if results.spec.has_own_test else sampled),
        Column("time", _took, style=look.MUTED, right=True, optional=True),
        *(column(f, optional=True) for f in reversed(others.values()) if f not in first),
        Column("weights", weights, right=True, optional=True),
    ]


def chart_of(results: SearchResults) -> Chart:
    across, figure = _across(results), results.goal.figure
    scale = 100 if across.name == SHARE else 1
    frontier = {config.row.number for config in results.frontier}
    groups: dict[str, list[Dot]] = {"pass": [], "fail": [], "best": [], "beaten": []}
    sizes = [each for each in results.costs if each != across]
    for config in results.study.measured:
        x, y = config.values.get(across.name), config.values.get(figure.name)
        if x is None or y is None:
            continue
        said = [f"{across.text(x)}: {figure.text(y)}", *filter(None, texts(config.values, sizes))]
        pick = Pick(config.point, config.values[SHARE], config.row.number)
        if config is results.best:
            group = "best"
        elif config.row.number not in frontier:
            group = "beaten"
        else:
            judged = results.passed(config.row) is not None
            group = "fail" if judged and results.study.misses(config) else "pass"
        groups[group].append(Dot(scale * x, y, " · ".join(said), pick))
    # Far beyond the trials the forecast is a guess, and would squeeze them into a corner.
    furthest = max((dot.x for dots in groups.values() for dot in dots), default=0)
    forecast = _forecast(results, _BEYOND * furthest or 100) if across.name == SHARE else []
    edge = [dot for dots in groups.values() for dot in dots if dot.payload.number in frontier]
    judged = any(results.passed(row) is not None for row in results.rows)
    series = [
        Series("predicted", forecast, "blue", marker="", line=True),
        Series(
            "frontier", [] if forecast else edge, "blue", marker="", line=True, selectable=False
        ),
        Series("beaten", groups["beaten"], look.MUTED, "·"),
        Series("fail", groups["fail"], look.BAD, "○"),
        Series("pass" if judged else "measured", groups["pass"], look.GOOD, "●"),
        Series("best", groups["best"], f"bold {look.GOOD}", "◉"),
    ]
    rules = [] if results.threshold is None else [Level("threshold", results.threshold)]
    if across.name == SHARE:
        x_axis = ChartAxis(f"share {_share_name(results)}", format="{:g}%".format)
    elif across.name == SIZE:
        x_axis = ChartAxis("whole model", format=byte_size)
    else:
        x_axis = ChartAxis(results.label(across))
    digits = 3 if figure.percent else 4
    return Chart(series, x_axis, ChartAxis(format=lambda y: f"{y:.{digits}g}"), rules)


def _forecast(results: SearchResults, reach: float) -> list[Dot]:
    shares = results.ladder.shares() if results.ladder else []
    form = ".1f" if abs(results.baseline or 100) > 10 else ".4f"
    return [
        Dot(
            100 * predicted.share,
            predicted.accuracy,
            f"{percent(predicted.share)}: {predicted.accuracy:{form}} ± {predicted.spread:{form}}",
            Pick(LadderPoint(bisect_left(shares, predicted.share - SHARE_SLACK)), predicted.share),
        )
        for predicted in results.curve
        if 100 * predicted.share <= reach
    ]
