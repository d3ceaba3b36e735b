"""The columns of the stats table: each statistic's latest value, after its trend."""

import math
import re

from mpconsole.core.streams.stats_log import Statistic, StatsLog, TensorStats
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column

_BARS = "▁▂▃▄▅▆▇█"
_NOT_FINITE = "!"


class _Reading(float):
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
            line += _BARS[round(height * (len(_BARS) - 1))]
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
    def reading(row: TensorStats) -> _Reading | None:
        if name not in row.series:
            return None
        value = _Reading(row.series[name].latest)
        value.series = row.series[name]
        return value

    def style(row: TensorStats) -> str:
        return look.BAD if name in row.series and row.series[name].not_finite else ""

    def text(value: _Reading) -> str:
        return f"{value:.4g} {sparkline(value.series, trend_width)}"

    return Column(name, reading, text, style, right=True)
