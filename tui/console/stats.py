"""An nvdlfw_inspect statistics log as a layer-by-statistic table, which follows the file."""

import math
import re
import time
from pathlib import Path

from textual.app import ComposeResult

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.streams.stats_log import Statistic, StatsLog, TensorStats
from mpconsole.tui.completion import paths
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.plot import Chart, ChartAxis, Dot, Plot, Series
from mpconsole.tui.console.widgets.table import Table

_NOT_FINITE = "!"
_POLL_SECONDS = 0.5
_CATCH_UP_SECONDS = 0.01  # between the pieces of a long log, so that keys are still heard
_WIDE = 120


class _Latest(float):
    """Sorts as the latest value, and carries the series to draw."""

    series: Statistic


def sparkline(series: Statistic, width: int) -> str:
    """The series from its start, each bar the highest of its stretch, on a scale of its own."""
    values = [value for _, value in series.points]
    bars, span = min(width, len(values)), series.high - series.low
    line = ""
    for bar in range(bars):
        stretch = values[bar * len(values) // bars : (bar + 1) * len(values) // bars]
        if not all(map(math.isfinite, stretch)):
            line += _NOT_FINITE
        else:
            height = (max(stretch) - series.low) / span if 0 < span < math.inf else 0
            line += look.bar(height)
    return line.rjust(width)


def stats_columns(log: StatsLog, *, wide: bool) -> list[Column[TensorStats]]:
    prefix = log.shared_prefix()

    def layer(row: TensorStats) -> str:
        name = row.layer.removeprefix(prefix)
        return name if wide else re.sub(r"\..*\.", "…", name)

    return [
        Column("layer", layer, flexible=True),
        Column("tensor", lambda row: row.tensor),
        *(_statistic(name, trend_width=12 if wide else 4) for name in log.statistics()),
    ]


def _statistic(name: str, trend_width: int) -> Column[TensorStats]:
    def reading(row: TensorStats) -> _Latest | None:
        if name not in row.series:
            return None
        value = _Latest(row.series[name].latest)
        value.series = row.series[name]
        return value

    def style(row: TensorStats) -> str:
        return look.BAD if name in row.series and row.series[name].not_finite else ""

    def text(value: _Latest) -> str:
        return f"{value:.4g} {sparkline(value.series, trend_width)}"

    return Column(name, reading, text, style, right=True)


class StatsScreen(Dialog[None]):
    CSS_PATH = "stats.tcss"

    def __init__(self, path: Path | None = None) -> None:
        super().__init__(classes="-full")
        self._path = path
        self._log: StatsLog | None = None
        self._plotted = 0
        self._shown_at = 0.0
        self._stale = False
        self.table: Table[TensorStats] = Table(
            "Stats",
            [],
            key=lambda row: (row.layer, row.tensor),
            empty="Press {stats.open} to open an nvdlfw_inspect statistics log.",
        )
        self.plot = Plot("Trend")

    def body(self) -> ComposeResult:
        yield self.table
        yield self.plot

    def on_mount(self) -> None:
        path = self._path
        self.app.call_later(self.app.attempt, (lambda: self._open(path)) if path else self.ask_path)
        self._poll()

    @action("stats.open", "L", "open log", "Open another statistics log", footer=True)
    async def ask_path(self) -> None:
        def accept(typed: str) -> None:
            self._open(user_path(typed))

        hint = "nvdlfw_inspect_globalrank-0.log, or the folder given as log_dir"
        await self.app.ask_text("stats log", str(self._path or ""), accept, hint, complete=paths)

    @action("stats.next", "s", "statistic", "Plot the row's next statistic", footer=True)
    def plot_next(self) -> None:
        self._plotted += 1
        self._show_plot()

    def on_rows_highlighted(self) -> None:
        self._show_plot()

    def on_resize(self) -> None:
        self._show()

    def _open(self, path: Path) -> None:
        log = StatsLog(path)
        log.read_more()
        self._path, self._log = path, log
        self.table.empty = f"No statistics in {log.path} yet. They will show as they are written."
        self.table.set_rows([])
        self._show()

    def _poll(self) -> None:
        more = False
        try:
            more = self._log is not None and self._log.read_more()
        except InputError as error:  # what was read stays, and the file may come back
            self.table.set_title(str(error))
        self._stale |= more
        if self._stale and time.monotonic() - self._shown_at > _POLL_SECONDS:
            self._show()
        self.set_timer(
            _CATCH_UP_SECONDS if self._log and self._log.behind else _POLL_SECONDS, self._poll
        )

    def _show(self) -> None:
        if (log := self._log) is None:
            return
        self._stale, self._shown_at = False, time.monotonic()
        at_top = self.table.cursor == 0
        self.table.set_rows(log.rows(), stats_columns(log, wide=self.app.size.width >= _WIDE))
        if at_top:
            self.table.move_first()
        reached = "" if log.iteration is None else f" · iteration {log.iteration:,}"
        self.table.set_title(f"{log.path.name}{reached} · worst underflow first")
        self._show_plot()

    def _show_plot(self) -> None:
        if (row := self.table.current) is None or self._log is None:
            self.plot.show(Chart())
            return
        names = [name for name in self._log.statistics() if name in row.series]
        name = names[self._plotted % len(names)]
        series = row.series[name]
        points = [Dot(step, value, f"{value:g} at {step:,}") for step, value in series.points]
        faults = f" · {series.not_finite} not finite" if series.not_finite else ""
        layer = row.layer.removeprefix(self._log.shared_prefix())
        self.plot.set_title(f"{layer} · {row.tensor} · {name}{faults}")
        line = Series(name, points, marker="" if len(points) > 1 else "●", line=True)
        self.plot.show(Chart([line], x=ChartAxis("iteration")))
