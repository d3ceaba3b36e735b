"""A chart in a pane, with a cursor that picks a point."""

from dataclasses import dataclass

from rich.text import Text
from textual import events
from textual.message import Message

from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.chart import Canvas, Chart, Point
from mpconsole.tui.console.widgets.pane import Pane


@dataclass
class _PointMessage(Message):
    plot: "Plot"
    point: Point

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
        self.points: list[Point] = []  # those that can be picked, left to right
        self.current: Point | None = None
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

        def distance(point: Point) -> int:
            x, y = place(point)
            return (x - offset.x) ** 2 + (2 * (y - offset.y)) ** 2  # cells are twice as tall

        self._pick(min(self.points, key=distance))
        if event.chain == 2:
            self.open_point()

    def _step(self, points: int) -> None:
        here = next((i for i, point in enumerate(self.points) if point is self.current), None)
        index = 0 if here is None else here + points
        self._pick(self.points[max(0, min(index, len(self.points) - 1))])

    def _pick(self, point: Point) -> None:
        self.current = point
        self.post_message(self.Highlighted(self, point))
        self.redraw()
