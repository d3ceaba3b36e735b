"""A search's trials as a table, and as a chart beside its forecast."""

from bisect import bisect_left
from dataclasses import dataclass

import msgspec

from mpconsole.core.measure.figures import figure_text
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.search.goal import SHARE_SLACK
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults, TrialRow
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.plot import Chart, ChartAxis, Dot, Level, Series
from mpconsole.tui.console.widgets.table import Column

_VERDICT_STYLES = {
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
    row: TrialRow | None = None
    best: bool = False

    def figure(self, name: str) -> float | None:
        return getattr(self.row.reading, name, None) if self.row else None

    @property
    def verdict(self) -> str:
        if not self.row:
            return "…"
        failed = not (self.row.reading or self.row.void)  # four letters are all that fit
        return "BEST" if self.best else "ERR" if failed else self.row.verdict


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
    lines = [
        TrialLine(
            number, row.point, ladder.share(row.point) if ladder else None, row, row is results.best
        )
        for number, row in enumerate(results.rows, 1)
    ]
    for job in results.state.running.values():
        if job.point is not None and ladder:
            config = msgspec.convert(job.point, LadderPoint)
            lines.append(TrialLine(len(lines) + 1, config, ladder.share(config)))
    return lines


def _verdict_style(line: TrialLine) -> str:
    return f"bold {look.GOOD}" if line.best else _VERDICT_STYLES.get(line.verdict, look.WARNING)


def _took(line: TrialLine) -> str:
    trial = line.row and line.row.trial
    return "" if not trial else "reused" if trial.reused else clock(trial.seconds)


def _clipped(figure: float) -> str:
    return figure_text(figure)[:7]


def columns_for(metric: str, emulated: bool) -> list[Column[TrialLine]]:
    def figure(title: str, name: str, pattern: str) -> Column[TrialLine]:
        return Column(
            title, lambda line: line.figure(name), pattern.format, right=True, optional=True
        )

    return [
        Column("#", lambda line: line.number, style=look.MUTED, right=True),
        Column("lowered", lambda line: line.share, percent, right=True),
        Column(metric, lambda line: line.figure("accuracy"), _clipped, right=True),
        Column("", lambda line: line.verdict, style=_verdict_style),
        Column("time", _took, style=look.MUTED, right=True, optional=True),
        Column("saving", lambda line: line.figure("saving"), percent, right=True, optional=True),
        *([figure("KL", "kl", "{:.4f}")] if emulated else []),
        figure("weights", "lowered_weights", "{}"),
    ]


def chart_of(results: SearchResults, lines: list[TrialLine]) -> Chart:
    groups: dict[str, list[Dot]] = {"pass": [], "fail": [], "best": []}
    for line in lines:
        if line.row and not line.row.void and (reading := line.row.reading):
            size = (
                f"{byte_size(results.start.high_bytes * (1 - reading.saving))}"
                if results.start
                else ""
            )
            label = f"{percent(reading.lowered_share)}: {figure_text(reading.accuracy)} · {size}"
            pick = Pick(line.config, line.share or 0, line.number)
            group = "best" if line.best else "fail" if line.row.passed is False else "pass"
            groups[group].append(Dot(100 * pick.share, reading.accuracy, label, pick))
    shares = results.ladder.shares() if results.ladder else []
    form = ".4f" if results.fractional else ".1f"
    forecast = [
        Dot(
            100 * predicted.share,
            predicted.accuracy,
            f"{percent(predicted.share)}: {predicted.accuracy:{form}} ± {predicted.spread:{form}}",
            Pick(LadderPoint(bisect_left(shares, predicted.share - SHARE_SLACK)), predicted.share),
        )
        for predicted in results.curve
    ]
    judged = results.threshold is not None
    series = [
        Series("predicted", forecast, "blue", marker="", line=True),
        Series("fail", groups["fail"], look.BAD, "○"),
        Series("pass" if judged else "measured", groups["pass"], look.GOOD, "●"),
        Series("best", groups["best"], f"bold {look.GOOD}", "◉"),
    ]
    rules = [] if results.threshold is None else [Level("threshold", results.threshold)]
    across = ChartAxis("share lowered", format="{:g}%".format, low=0, high=100)
    return Chart(
        series,
        across,
        ChartAxis(format=("{:.4g}" if results.fractional else "{:.3g}").format),
        rules,
    )
