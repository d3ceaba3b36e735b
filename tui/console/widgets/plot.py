"""Charts in characters, with a cursor that picks a point. Lines are drawn in Braille dots."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, groupby, pairwise
from typing import Any

from rich.text import Text
from textual import events
from textual.message import Message

from mpconsole.core.runs.comparison import Curves
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.pane import Pane

_BRAILLE = 0x2800
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_MARGIN = 0.04
_MOST_DECADES = 250  # with its margin, still a float


def compact(value: float) -> str:
    """1500 as 1.5k."""
    for size, suffix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


@dataclass(frozen=True)
class ChartAxis:
    label: str = ""
    log: bool = False
    format: Callable[[float], str] = field(default=compact, compare=False)
    low: float | None = None  # None: fit the data
    high: float | None = None


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    label: str = ""  # shown while it is selected
    payload: Any = None


@dataclass(frozen=True)
class Series:
    """Give each its own `marker`, so that they can be told apart without colour."""

    name: str
    points: Sequence[Dot]
    style: str = look.ACCENT
    marker: str = "●"  # "" for a bare line
    line: bool = False
    selectable: bool = True


@dataclass(frozen=True)
class Level:
    """A dashed level, such as a threshold."""

    name: str
    y: float
    style: str = look.WARNING


@dataclass(frozen=True)
class Chart:
    series: Sequence[Series] = ()
    x: ChartAxis = ChartAxis()
    y: ChartAxis = ChartAxis()
    rules: Sequence[Level] = ()

    def drawable(self, series: Series) -> list[Dot]:
        return [p for p in series.points if _fits(p.x, self.x) and _fits(p.y, self.y)]


def chart_of_curves(curves: Curves, names: Sequence[str]) -> Chart:
    series = []
    looks = zip(names, curves.points, cycle(look.SERIES), cycle(look.MARKERS))
    for name, points, style, marker in looks:
        dots = [Dot(x, y, f"{name}: {x:.4g}, {y:.4g}") for x, y in points]
        series.append(Series(name, dots, style, marker, line=True))
    y = ChartAxis(curves.y, curves.logarithmic, "{:.4g}".format)
    return Chart(series, ChartAxis(curves.x, format="{:g}".format), y)


def _fits(value: float, axis: ChartAxis) -> bool:
    return math.isfinite(value) and (value > 0 or not axis.log)


class _Scale:
    """Maps an axis's values onto 0 to 1."""

    def __init__(self, axis: ChartAxis, values: Sequence[float]) -> None:
        self._log = axis.log
        low, high = self._linear(min(values)), self._linear(max(values))
        margin = (high - low) * _MARGIN or abs(high) * _MARGIN or 1
        self.low = low - margin if axis.low is None else self._linear(axis.low)
        self.high = high + margin if axis.high is None else self._linear(axis.high)
        if self.high <= self.low:
            self.high = self.low + 1

    def _linear(self, value: float) -> float:
        return min(math.log10(value), _MOST_DECADES) if self._log else value

    def share(self, value: float) -> float:
        return min(1, max(0, (self._linear(value) - self.low) / (self.high - self.low)))

    def ticks(self, most: int) -> list[float]:
        """Round values within the range."""
        if self._log and self.high - self.low > 1.5:
            decades = range(math.ceil(self.low), math.floor(self.high) + 1)
            return [10.0**power for power in decades[:: math.ceil(len(decades) / most)]]
        low, high = (10**self.low, 10**self.high) if self._log else (self.low, self.high)
        power = 10.0 ** math.floor(math.log10((high - low) / most))
        step = next(power * k for k in (1, 2, 5, 10, 20) if (high - low) / (power * k) <= most)
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


class Canvas:
    """A chart laid out at one size."""

    def __init__(self, chart: Chart, width: int, height: int) -> None:
        self._chart = chart
        points = [point for series in chart.series for point in chart.drawable(series)]
        rules = [rule for rule in chart.rules if _fits(rule.y, chart.y)]
        self._x = _Scale(chart.x, [point.x for point in points])
        self._y = _Scale(chart.y, [point.y for point in points] + [rule.y for rule in rules])
        self._has_legend = height >= 7
        self._rows = max(1, height - 1 - self._has_legend)
        ticks = self._y.ticks(max(2, self._rows // 2))
        self._labels = {self._row(y): (chart.y.format(y), look.MUTED) for y in ticks}
        self._labels |= {self._row(r.y): (chart.y.format(r.y), r.style) for r in rules}
        self._left = max((len(label) for label, _ in self._labels.values()), default=0) + 2
        self._columns = max(1, width - self._left)
        self._cells: dict[tuple[int, int], tuple[str, str]] = {}
        for rule in rules:
            row = self._row(rule.y)
            self._cells |= {(x, row): ("╌", rule.style) for x in range(self._columns)}
        for series in chart.series:
            if series.line:
                self._trace(series)
        for series in chart.series:
            if series.marker:
                for point in chart.drawable(series):
                    self._cells[self._cell(point)] = (series.marker, series.style)

    def place(self, point: Dot) -> tuple[int, int]:
        """Where a point is in the pane."""
        x, y = self._cell(point)
        return self._left + x, y + self._has_legend

    def lines(self, selected: Dot | None) -> list[Text]:
        cells = dict(self._cells)
        if selected is not None:
            glyph, style = cells.get(cell := self._cell(selected), ("◆", look.ACCENT))
            cells[cell] = ("◆" if ord(glyph) >= _BRAILLE else glyph, f"{style} {look.CURSOR}")
        lines = [self._legend()] if self._has_legend else []
        for y in range(self._rows):
            label, style = self._labels.get(y, ("", ""))
            axis = " ┤" if label else " │"
            line = Text.assemble((label.rjust(self._left - 2), style), (axis, look.MUTED))
            row = (cells.get((x, y), (" ", "")) for x in range(self._columns))
            for style, run in groupby(row, key=lambda cell: cell[1]):
                line.append("".join(glyph for glyph, _ in run), style)
            lines.append(line)
        return [*lines, self._x_labels()]

    def _dot(self, point: Dot) -> tuple[int, int]:
        return round(self._x.share(point.x) * (self._columns * 2 - 1)), self._dot_row(point.y)

    def _dot_row(self, y: float) -> int:
        return round((1 - self._y.share(y)) * (self._rows * 4 - 1))

    def _row(self, y: float) -> int:
        return self._dot_row(y) // 4

    def _cell(self, point: Dot) -> tuple[int, int]:
        x, y = self._dot(point)
        return x // 2, y // 4

    def _trace(self, series: Series) -> None:
        corners = sorted(self._chart.drawable(series), key=lambda point: point.x)
        bits: dict[tuple[int, int], int] = {}
        for start, end in pairwise(map(self._dot, corners)):
            for x, y in _dots_between(start, end):
                cell = (x // 2, y // 4)
                bits[cell] = bits.get(cell, 0) | _DOT_BITS[y % 4][x % 2]
        self._cells |= {cell: (chr(_BRAILLE + dots), series.style) for cell, dots in bits.items()}

    def _legend(self) -> Text:
        legend = Text.assemble((printable(self._chart.y.label), look.MUTED))
        keys = [(s.marker or "⠤", s.name, s.style) for s in self._chart.series if s.points]
        for glyph, name, style in keys + [("╌", r.name, r.style) for r in self._chart.rules]:
            entry = Text.assemble("  ", (glyph, style), (f" {printable(name)}", look.MUTED))
            if name and len(legend) + len(entry) <= self._left + self._columns:
                legend.append_text(entry)
        return legend

    def _x_labels(self) -> Text:
        axis, width = self._chart.x, self._left + self._columns
        text = ""
        for tick in self._x.ticks(max(2, self._columns // 9)):
            label = axis.format(tick)
            centre = self._left + round(self._x.share(tick) * (self._columns - 1))
            start = min(centre - len(label) // 2, width - len(label))
            if start > len(text):
                text = text.ljust(start) + label
        return Text(text, look.MUTED)


def _dots_between(start: tuple[int, int], end: tuple[int, int]) -> Iterator[tuple[int, int]]:
    across, down = end[0] - start[0], end[1] - start[1]
    steps = max(abs(across), abs(down), 1)
    for step in range(steps + 1):
        yield start[0] + round(across * step / steps), start[1] + round(down * step / steps)


@dataclass
class _PointMessage(Message):
    plot: "Plot"
    point: Dot

    @property
    def control(self) -> "Plot":
        return self.plot


def _no_points(plot: "Plot") -> str:
    return "" if plot.points else "there are no points yet"


class Plot(Pane):
    class Highlighted(_PointMessage):
        """The user moved the cursor to another point."""

    class Selected(_PointMessage):
        """Enter, or a double click."""

    def __init__(self, title: str = "", *, empty: str = "", id: str | None = None) -> None:
        super().__init__(title, empty=empty, id=id)
        self.chart = Chart()
        self.points: list[Dot] = []  # those that can be picked, left to right
        self.current: Dot | None = None
        self._canvas: tuple[tuple[int, int], Canvas] | None = None

    def show(self, chart: Chart) -> None:
        if chart == self.chart:
            return
        self.chart, self._canvas = chart, None
        pickable = (p for s in chart.series if s.selectable for p in chart.drawable(s))
        self.points = sorted(pickable, key=lambda point: (point.x, point.y))
        if (was := self.current) is not None:
            self.current = min(
                self.points, key=lambda p: (abs(p.x - was.x), abs(p.y - was.y)), default=None
            )
        self.redraw()

    def go_to(self, payload: object) -> None:
        """Put the cursor on the point that carries `payload`, or on none. Posts no message."""
        self.current = next((point for point in self.points if point.payload == payload), None)
        self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        if not any(map(self.chart.drawable, self.chart.series)):
            return []
        if self._canvas is None or self._canvas[0] != (width, height):
            self._canvas = ((width, height), Canvas(self.chart, width, height))
        return self._canvas[1].lines(self.current)

    def note(self) -> str:
        point, chart = self.current, self.chart
        if point is None:
            return printable(chart.x.label) if self._canvas else ""
        return printable(point.label) or f"{chart.x.format(point.x)}, {chart.y.format(point.y)}"

    @action("plot.next", "right", "pick", "Go to the next point", footer=True, unless=_no_points)
    def next_point(self) -> None:
        self._step(1)

    @action("plot.previous", "left", "previous point", unless=_no_points)
    def previous_point(self) -> None:
        self._step(-1)

    @action("plot.forward", "up k", "forward", "Go a tenth of the way right", unless=_no_points)
    def leap_forward(self) -> None:
        self._step(max(1, len(self.points) // 10))

    @action("plot.backward", "down j", "back", "Go a tenth of the way left", unless=_no_points)
    def leap_backward(self) -> None:
        self._step(-max(1, len(self.points) // 10))

    @action("plot.open", "enter", "open", "Open this point", unless=_no_points)
    def open_point(self) -> None:
        if self.current is None:
            self._step(1)
        else:
            self.post_message(self.Selected(self, self.current))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or self._canvas is None or not self.points:
            return
        place = self._canvas[1].place

        def distance(point: Dot) -> int:
            x, y = place(point)
            return (x - offset.x) ** 2 + (2 * (y - offset.y)) ** 2  # cells are twice as tall

        self._pick(min(self.points, key=distance))
        if event.chain == 2:
            self.open_point()

    def _step(self, points: int) -> None:
        here = next((i for i, point in enumerate(self.points) if point is self.current), None)
        index = 0 if here is None else here + points
        self._pick(self.points[max(0, min(index, len(self.points) - 1))])

    def _pick(self, point: Dot) -> None:
        self.current = point
        self.post_message(self.Highlighted(self, point))
        self.redraw()
