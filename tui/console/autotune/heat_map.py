"""Time, shape by shape: one size runs across the map, and the others run down."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rich.text import Text
from textual import events

from mpconsole.core.autotune.results import milliseconds
from mpconsole.core.points import Point, Value, sort_key, varying_names
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.autotune.columns import MARKS, ShapeLine, key_parts, short_kernels
from mpconsole.tui.console.widgets.pane import GridPane

Cell = tuple[int, int]  # row and column

_KERNEL = " kernel"  # no axis of a grid can have this name
_COLOURS = ("blue", "cyan", "yellow", "red")
_WIDEST_LABEL = 16
_LAID_OUT_AT_ONCE = 1500


@dataclass(frozen=True)
class HeatLayout:
    cells: dict[Cell, list[int]] = field(default_factory=dict)  # positions among the entries
    places: dict[tuple[int, int], Cell] = field(default_factory=dict)  # by an entry's key
    down: Sequence[str] = ()
    across: Sequence[str] = ()
    axes: str = ""


def lay_out(entries: Sequence[ShapeLine], turns: int) -> HeatLayout:
    """Scattered shapes would leave most of a full map empty, so they share the cells of two."""
    kernels = short_kernels(entries)
    first = next(iter(kernels.values()), None)  # for a command that has named no kernel yet
    points: list[Point] = [
        {_KERNEL: kernels.get(entry.row.full_name, first), **(entry.row.shape or _key_parts(entry))}
        for entry in entries
    ]
    values = {name: {point.get(name) for point in points} for name in varying_names(points)}
    widest = sorted(values, key=lambda name: (name == _KERNEL, -len(values[name])))
    x = widest[turns % len(widest)] if widest else ""
    ys = [name for name in values if name != x]
    if math.prod(map(len, values.values())) > 4 * len(points):
        ys = [name for name in widest if name != x][:1]
    positions = [(tuple(point.get(name) for name in ys), point.get(x)) for point in points]
    rows = sorted({row for row, _ in positions}, key=lambda row: list(map(sort_key, row)))
    columns = sorted({column for _, column in positions}, key=sort_key)
    row_of = {row: number for number, row in enumerate(rows)}
    column_of = {column: number for number, column in enumerate(columns)}
    layout = HeatLayout(
        down=[_text(*row) for row in rows],
        across=[_text(column) for column in columns],
        axes=printable(" × ".join(filter(None, [", ".join(y.strip() for y in ys), x.strip()]))),
    )
    for number, (row, column) in enumerate(positions):
        cell = layout.places[entries[number].key] = row_of[row], column_of[column]
        layout.cells.setdefault(cell, []).append(number)
    return layout


def _key_parts(entry: ShapeLine) -> Point:
    """A program that is run once has no shapes but its kernels' keys."""
    parts = (int(part) if part.isdecimal() else part for part in key_parts(entry))
    return {f"key {place}": part for place, part in enumerate(parts, 1)}


def _text(*values: Value) -> str:
    return printable(" ".join(str(value) for value in values if value is not None))


def _empty(pane: "HeatMap") -> str:
    return "" if pane.grid.cells else "the map comes with the first run"


class HeatMap(GridPane):
    WIDEST_CELL, HEADING_ROWS = 7, 1

    def __init__(self, select: Callable[[ShapeLine], object]) -> None:
        super().__init__("Time", empty="Each shape's time shows here.")
        self.grid = HeatLayout()
        self._select = select
        self._entries: Sequence[ShapeLine] = ()
        self._wanted: tuple[Sequence[ShapeLine], int] | None = None  # while a thread is at it
        self._range = (0.0, 0.0)
        self._turns = 0

    def show(self, entries: Sequence[ShapeLine], *, relayout: bool) -> None:
        self._entries = entries
        if relayout:
            self._lay_out()
        times = [entry.row.ms for entry in entries if entry.row.ms]
        self._range = min(times, default=0.0), max(times, default=0.0)
        self.redraw()

    def go_to(self, entry: ShapeLine) -> None:
        self._row, self._column = self.grid.places.get(entry.key, (self._row, self._column))
        self.redraw()

    @property
    def extent(self) -> tuple[int, int]:
        return len(self.grid.down), len(self.grid.across)

    def draw(self, width: int, height: int) -> list[Text]:
        if not self.grid.cells:
            return []
        margin = min(_WIDEST_LABEL, max(map(len, self.grid.down))) + 1
        rows, columns = self.in_view(width, height, margin)
        return [self._ruler(columns, width), *(self._line(row, columns) for row in rows)]

    def note(self) -> str:
        low, high = map(milliseconds, self._range)
        return f"{look.BARS[0]} {low} {look.BARS[-1]} {high} ms" if self._range[0] else ""

    def _lay_out(self) -> None:
        """Many shapes are laid out in a thread, one layout at a time."""
        entries, turns = self._entries, self._turns
        if len(entries) <= _LAID_OUT_AT_ONCE:
            self._wanted = None
            self._adopt(lay_out(entries, turns))
            return
        busy, self._wanted = self._wanted is not None, (entries, turns)
        if not busy:
            self._lay_out_in_background(self._wanted)

    def _lay_out_in_background(self, asked: tuple[Sequence[ShapeLine], int]) -> None:
        def arrived(layout: HeatLayout) -> None:
            if self._wanted is not None:
                self._adopt(layout)
            if self._wanted is None or self._wanted is asked:
                self._wanted = None
            else:
                self._lay_out_in_background(self._wanted)

        self.app.in_background(lambda: lay_out(*asked), arrived)

    def _adopt(self, layout: HeatLayout) -> None:
        self.grid = layout
        self.set_title(f"Time · {layout.axes}" if layout.axes else "Time")
        super().move(0, 0)

    def _shown(self, cell: tuple[int, int]) -> ShapeLine | None:
        """Of a cell's shapes, one that failed, or else the slowest."""
        numbers = self.grid.cells.get(cell, ())  # of a layout that may be a moment behind
        entries = (self._entries[number] for number in numbers if number < len(self._entries))
        return max(entries, key=lambda e: (e.row.status == "failed", e.row.ms or 0), default=None)

    def _line(self, row: int, columns: range) -> Text:
        label = self.grid.down[row][-self._margin + 1 :].rjust(self._margin - 1) + " "
        line = Text.assemble((label, look.HEADING if row == self._row else look.MUTED))
        filled = self._cell_width - (self._cell_width > 2)
        for column in columns:
            glyph, style = self._look(self._shown((row, column)))
            cell = glyph * filled if glyph in look.BARS else glyph.center(filled)
            if (row, column) == (self._row, self._column):
                cell, style = "◆".center(filled, cell[0] if glyph in look.BARS else " "), "bold"
            line.append(cell, style).append(" " * (self._cell_width - filled))
        return line

    def _look(self, entry: ShapeLine | None) -> tuple[str, str]:
        if entry is None:
            return " ", ""
        if not entry.row.ms:
            return MARKS[entry.row.status]
        low, high = self._range
        share = math.log(entry.row.ms / low) / math.log(high / low) if high > low else 0.5
        level = max(0, min(len(look.BARS) - 1, int(share * len(look.BARS))))
        return look.BARS[level], _COLOURS[level * len(_COLOURS) // len(look.BARS)]

    def _ruler(self, columns: range, width: int) -> Text:
        text = ""
        for place, column in enumerate(columns):
            start, label = self._margin + place * self._cell_width, self.grid.across[column]
            if start > len(text) and start + len(label) <= width:
                text = text.ljust(start) + label
        return Text(text, look.MUTED)

    def move(self, rows: int, columns: int) -> None:
        super().move(rows, columns)
        if entry := self._shown((self._row, self._column)):
            self._select(entry)

    def on_click(self, event: events.Click) -> None:
        self.move_to_click(event)

    @action("heat.turn", "a", "axes", "Run another size across the map", footer=True, unless=_empty)
    def turn(self) -> None:
        self._turns += 1
        self._lay_out()
        self.move(0, 0)

    @action("heat.right", "right", "right", "Go to the next larger size")
    def move_right(self) -> None:
        self.move(0, 1)

    @action("heat.left", "left", "left", "Go to the next smaller size")
    def move_left(self) -> None:
        self.move(0, -1)
