"""Time, shape by shape."""

import math
from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events

from mpconsole.core.autotune.results import milliseconds
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.autotune.columns import MARKS, Entry
from mpconsole.tui.console.autotune.heat_layout import Layout, lay_out
from mpconsole.tui.console.widgets.pane import Pane
from mpconsole.tui.console.widgets.scrolling import first_in_view

_LEVELS = "▁▂▃▄▅▆▇█"
_COLOURS = ("blue", "cyan", "yellow", "red")
_WIDEST_CELL = 7
_WIDEST_LABEL = 16
_LAID_OUT_AT_ONCE = 1500


def _empty(pane: "HeatMap") -> str:
    return "" if pane.grid.cells else "the map comes with the first run"


class HeatMap(Pane):
    def __init__(self, select: Callable[[Entry], object]) -> None:
        super().__init__("Time", empty="Each shape's time shows here.")
        self.grid = Layout()
        self._select = select
        self._entries: Sequence[Entry] = ()
        self._wanted: tuple[Sequence[Entry], int] | None = None  # while a thread is at it
        self._range = (0.0, 0.0)
        self._turns = self._row = self._column = self._top = self._left = 0
        self._margin = self._cell_width = 1

    def show(self, entries: Sequence[Entry], *, relayout: bool) -> None:
        self._entries = entries
        if relayout:
            self._lay_out()
        times = [entry.row.ms for entry in entries if entry.row.ms]
        self._range = min(times, default=0.0), max(times, default=0.0)
        self.redraw()

    def go_to(self, entry: Entry) -> None:
        self._row, self._column = self.grid.places.get(entry.key, (self._row, self._column))
        self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        if not self.grid.cells:
            return []
        self._margin = min(_WIDEST_LABEL, max(map(len, self.grid.down))) + 1
        room = max(1, width - self._margin)
        self._cell_width = max(1, min(_WIDEST_CELL, room // len(self.grid.across)))
        across, down = room // self._cell_width, max(1, height - 1)
        self._left = first_in_view(self._left, self._column, across, len(self.grid.across))
        self._top = first_in_view(self._top, self._row, down, len(self.grid.down))
        columns = range(self._left, min(len(self.grid.across), self._left + across))
        rows = range(self._top, min(len(self.grid.down), self._top + down))
        return [self._ruler(columns, width), *(self._line(row, columns) for row in rows)]

    def note(self) -> str:
        low, high = map(milliseconds, self._range)
        return f"{_LEVELS[0]} {low} {_LEVELS[-1]} {high} ms" if self._range[0] else ""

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

    def _lay_out_in_background(self, asked: tuple[Sequence[Entry], int]) -> None:
        def arrived(layout: Layout) -> None:
            if self._wanted is not None:
                self._adopt(layout)
            if self._wanted is None or self._wanted is asked:
                self._wanted = None
            else:
                self._lay_out_in_background(self._wanted)

        self.app.in_background(lambda: lay_out(*asked), arrived)

    def _adopt(self, layout: Layout) -> None:
        self.grid = layout
        self._row = max(0, min(self._row, len(layout.down) - 1))
        self._column = max(0, min(self._column, len(layout.across) - 1))
        self.set_title(f"Time · {layout.axes}" if layout.axes else "Time")
        self.redraw()

    def _shown(self, cell: tuple[int, int]) -> Entry | None:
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
            cell = glyph * filled if glyph in _LEVELS else glyph.center(filled)
            if (row, column) == (self._row, self._column):
                cell, style = "◆".center(filled, cell[0] if glyph in _LEVELS else " "), "bold"
            line.append(cell, style).append(" " * (self._cell_width - filled))
        return line

    def _look(self, entry: Entry | None) -> tuple[str, str]:
        if entry is None:
            return " ", ""
        if not entry.row.ms:
            return MARKS[entry.row.status]
        low, high = self._range
        share = math.log(entry.row.ms / low) / math.log(high / low) if high > low else 0.5
        level = max(0, min(len(_LEVELS) - 1, int(share * len(_LEVELS))))
        return _LEVELS[level], _COLOURS[level * len(_COLOURS) // len(_LEVELS)]

    def _ruler(self, columns: range, width: int) -> Text:
        text = ""
        for place, column in enumerate(columns):
            start, label = self._margin + place * self._cell_width, self.grid.across[column]
            if start > len(text) and start + len(label) <= width:
                text = text.ljust(start) + label
        return Text(text, look.MUTED)

    def _move(self, rows: int, columns: int) -> None:
        self._row = max(0, min(self._row + rows, len(self.grid.down) - 1))
        self._column = max(0, min(self._column + columns, len(self.grid.across) - 1))
        if entry := self._shown((self._row, self._column)):
            self._select(entry)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if self.grid.cells and (offset := event.get_content_offset(self)) is not None:
            column = self._left + (offset.x - self._margin) // self._cell_width
            self._move(self._top + offset.y - 1 - self._row, column - self._column)

    @action("heat.turn", "a", "axes", "Run another size across the map", footer=True, unless=_empty)
    def turn(self) -> None:
        self._turns += 1
        self._lay_out()
        self._move(0, 0)

    @action("move.down", "down j", "down")
    def move_down(self) -> None:
        self._move(1, 0)

    @action("move.up", "up k", "up")
    def move_up(self) -> None:
        self._move(-1, 0)

    @action("heat.right", "right", "right", "Go to the next larger size")
    def move_right(self) -> None:
        self._move(0, 1)

    @action("heat.left", "left", "left", "Go to the next smaller size")
    def move_left(self) -> None:
        self._move(0, -1)
