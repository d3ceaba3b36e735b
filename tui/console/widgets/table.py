"""A table of any length: only the rows in view are ever formatted for drawing."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

from rich.cells import cell_len
from rich.text import Span, Text
from textual import events
from textual.geometry import Size
from textual.message import Message

from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.columns import (
    GAP,
    Column,
    Row,
    cut,
    cut_apart,
    share_width,
    sorted_rows,
)
from mpconsole.tui.console.widgets.pane import ScrollingPane

_ROWS_A_STEP = 100
_ROOM_TO_EXPLAIN = 10  # rows


@dataclass
class _RowMessage(Message):
    table: "Rows[Any]"
    row: Any

    @property
    def control(self) -> "Rows[Any]":
        return self.table


def _no_rows(table: "Rows[Any]") -> str:
    return "" if table.visible_rows else "there are no rows"


class Rows(ScrollingPane, Generic[Row]):
    """Rows of any type under a cursor, which stays with its row's `key` as they change."""

    CURSOR_OUTLASTS_FOCUS: ClassVar[bool] = True

    class Highlighted(_RowMessage):
        """The cursor is on another row."""

    class Selected(_RowMessage):
        """Enter, or a double click."""

    def __init__(
        self,
        title: str,
        columns: Sequence[Column[Row]],
        key: Callable[[Row], Hashable],
        *,
        empty: str = "",
        follow: bool = False,
        id: str | None = None,
    ) -> None:
        """With `follow`, a cursor on the last row stays on the last as rows arrive."""
        super().__init__(title, empty=empty, id=id)
        self.columns, self.key, self.follow = columns, key, follow
        self.rows: Sequence[Row] = ()
        self.visible_rows: Sequence[Row] = ()
        self.cursor = 0
        self.filter = ""
        self.order: tuple[int, bool] | None = None  # column, and whether it descends
        self.marked: set[Hashable] = set()
        self._top = self._first_column = 0
        self._gap, self._room = GAP, 0
        self._texts: dict[int, list[str]] = {}  # of the rows in view, by column
        self._wanted: dict[int, tuple[int, int]] = {}
        self._widths: dict[int, int] = {}
        self._searchable: dict[Hashable, tuple[Row, str]] = {}

    @property
    def current(self) -> Row | None:
        return self.visible_rows[self.cursor] if self.visible_rows else None

    def set_rows(self, rows: Sequence[Row], columns: Sequence[Column[Row]] | None = None) -> None:
        """Show `rows`. One that has changed must be a new object."""
        if columns is not None:
            if [c.title for c in columns] != [c.title for c in self.columns]:
                self.order, self._first_column = None, 0
                self.refit()
            self.columns = columns
        if not rows:
            self.refit()
        if len(rows) != len(self.rows) and self.styles.is_auto_height:
            self.refresh(layout=True)
        self.rows = list(rows)
        if self.marked:
            self.marked &= set(map(self.key, rows))
        self._arrange(follow=self.follow and self.order is None)

    def refit(self) -> None:
        """Forget how wide the columns were, and what they said."""
        self._wanted, self._searchable = {}, {}

    def can_rest_on(self, row: Row) -> bool:
        """The cursor steps over a row that is only a heading."""
        return True

    def searched_text(self, row: Row) -> str:
        return " ".join([column.text(row) for column in self.columns])

    def set_filter(self, words: str) -> None:
        """Keep the rows that hold every word, and none of those written as `!word`."""
        self.filter = words.strip()
        self._arrange()

    def set_order(self, order: tuple[int, bool] | None) -> None:
        self.order = order
        self._arrange()
        self.move(-self.cursor)

    def go_to(self, key: Hashable) -> None:
        if (position := self._position(key)) is not None:
            self.move(position - self.cursor)

    def move(self, lines: int) -> None:
        cursor = self._resting(self.cursor + lines, 1 if lines >= 0 else -1)
        if cursor != self.cursor:
            self.cursor = cursor
            self.post_message(self.Highlighted(self, self.current))
            self.redraw()

    def _resting(self, place: int, step: int) -> int:
        rows = self.visible_rows
        place = max(0, min(place, len(rows) - 1))
        near = (at for at in (place, place + step, place - step) if 0 <= at < len(rows))
        return next((at for at in near if self.can_rest_on(rows[at])), place)

    @action("table.open", "enter", "open", "Open this row", unless=_no_rows)
    def open_row(self) -> object:
        return self.post_message(self.Selected(self, self.current))

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        if offset.y < self._heading_rows:
            self._sort_at(offset.x)
        elif (index := self._top + offset.y - self._heading_rows) < len(self.visible_rows):
            self.move(index - self.cursor)
            if event.chain == 2:
                self.app.call_later(self.app.attempt, self.open_row)

    def draw(self, width: int, height: int) -> list[Text]:
        if not self.visible_rows:
            return [Text(f" Nothing matches {self.filter!r}.", look.MUTED)] if self.rows else []
        room = max(1, height - self._heading_rows)
        last_top = max(0, len(self.visible_rows) - room)
        under_heading = self.cursor > 0 and not self.can_rest_on(self.visible_rows[self.cursor - 1])
        first = self.cursor - under_heading
        self._top = max(self.cursor - room + 1, min(self._top, first, last_top))
        rows = self.visible_rows[self._top : self._top + room]
        wanted = self._measure(rows)
        self._widths, self._gap = share_width(self.columns, wanted, width - 1)
        cells = {index: self._cells(index, rows) for index in self._widths}
        titles = {i: cut(self._heading(i), wide) for i, wide in self._widths.items()}
        lines = [Text(self._line(" ", titles).plain, look.HEADING)] * self._heading_rows
        for place, row in enumerate(rows):
            own = {index: texts[place] for index, texts in cells.items()}
            lines.append(self._row_line(row, own, self._top + place == self.cursor))
        self._room = room
        return lines

    def _measure(self, rows: Sequence[Row]) -> dict[int, tuple[int, int]]:
        """Columns only widen, so that they stand still while rows scroll."""
        for index, column in enumerate(self.columns):
            texts = self._texts[index] = [printable(column.text(row)) for row in rows]
            title, (most, least) = cell_len(self._heading(index)), self._wanted.get(index, (1, 1))
            most = max(most, title, *map(cell_len, texts))
            if (brief := column.brief) and not column.flexible:
                least = max(least, title, *(cell_len(printable(brief(row))) for row in rows))
            else:
                least = min(most, column.narrowest) if column.flexible else most
            self._wanted[index] = most, least
        return {i: self._wanted[i] for i in range(self._first_column, len(self.columns))}

    def _cells(self, index: int, rows: Sequence[Row]) -> list[str]:
        """A flexible column turns brief cell by cell, and any other as a whole."""
        column, width, texts = self.columns[index], self._widths[index], self._texts[index]
        if (brief := column.brief) and width < self._wanted[index][0]:
            texts = [
                text if column.flexible and cell_len(text) <= width else printable(brief(row))
                for row, text in zip(rows, texts, strict=True)
            ]
        return cut_apart(texts, width)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self.rows) + self._heading_rows)

    def note(self) -> str:
        parts = [f"/{self.filter}"] if self.filter else []
        if self.marked:
            shown = sum(self.key(row) in self.marked for row in self.visible_rows)
            hidden = len(self.marked) - shown
            parts.append(f"{len(self.marked)} marked" + f", {hidden} hidden" * bool(hidden))
        if len(self.visible_rows) > self._room or self.filter:
            count = len(self.visible_rows)
            parts.append(f"{min(self.cursor + 1, count):,}/{count:,}")
        return " · ".join(parts)

    @property
    def shows_cursor(self) -> bool:
        return self.has_focus or not self.can_focus

    @property
    def _heading_rows(self) -> int:
        return int(any(column.title for column in self.columns))

    def _heading(self, index: int) -> str:
        arrow = "▲▼"[self.order[1]] if self.order and self.order[0] == index else ""
        return printable(self.columns[index].title) + arrow

    def _row_line(self, row: Row, cells: Mapping[int, str], under_cursor: bool) -> Text:
        under_cursor &= self.shows_cursor or self.CURSOR_OUTLASTS_FOCUS
        mark = "•" if self.key(row) in self.marked else "▸" if under_cursor else " "
        if under_cursor and self.shows_cursor:
            return Text(self._line(mark, cells).plain, f"{look.CURSOR} {look.ACCENT}")
        return self._line(mark, cells, row)

    def _line(self, mark: str, cells: Mapping[int, str], row: Row | None = None) -> Text:
        text, spans = mark, [Span(0, 1, look.KEY)]
        for index, width in self._widths.items():
            column = self.columns[index]
            cell = column.fitted(cells[index], width)
            if row is not None and (style := column.style_of(row)):
                spans.append(Span(len(text), len(text) + len(cell), style))
            text += cell + " " * self._gap
        return Text(text, spans=spans)

    def _sort_at(self, x: int) -> None:
        for index, width in self._widths.items():
            if (x := x - width - self._gap) < 0:
                self.set_order((index, self.order == (index, False)))
                return

    def _position(self, key: Hashable) -> int | None:
        rows = self.visible_rows
        if self.cursor < len(rows) and self.key(rows[self.cursor]) == key:
            return self.cursor
        return next((index for index, row in enumerate(rows) if self.key(row) == key), None)

    def _arrange(self, follow: bool = False) -> None:
        before = None if self.current is None else self.key(self.current)
        at_end = self.cursor >= len(self.visible_rows) - 1
        rows = self.rows
        for word in self.filter.lower().split():
            wanted, text = not word.startswith("!"), word.removeprefix("!")
            rows = [row for row in rows if not text or (text in self._text_of(row)) == wanted]
        if self.order:
            rows = sorted_rows(rows, self.columns[self.order[0]], self.order[1])
        self.visible_rows = rows
        last = max(0, len(rows) - 1)
        position = last if follow and at_end else self._position(before)
        self.cursor = self._resting(self.cursor if position is None else position, 1)
        if self.current is not None and self.key(self.current) != before:
            self.post_message(self.Highlighted(self, self.current))
        self.redraw()

    def _text_of(self, row: Row) -> str:
        known = self._searchable.get(key := self.key(row))
        if known is None or known[0] is not row:
            known = self._searchable[key] = (row, self.searched_text(row).lower())
        return known[1]


class Filtered(Rows[Row]):
    """Rows that the user can filter, and scroll sideways."""

    def note(self) -> str:
        more = bool(self.visible_rows) and len(self._widths) < len(self.columns)
        return " · ".join(filter(None, (super().note(), "← → more columns" * more)))

    @action("table.filter", "/", "filter", "Filter by words; !word leaves rows out", footer=True)
    async def ask_filter(self) -> None:
        await self.app.ask_text("filter", self.filter, self.set_filter, live=True)
        self.run_worker(self._prepare_filter(), group="filter", exclusive=True)

    async def _prepare_filter(self) -> None:
        """Format the rows a few at a time while the user reaches for the first letter."""
        for number, row in enumerate(self.rows, 1):
            self._text_of(row)
            if number % _ROWS_A_STEP == 0:
                await asyncio.sleep(0)

    @action("table.right", "right", "right", "Show the columns further right")
    def scroll_columns_right(self) -> None:
        if self._first_column + len(self._widths) < len(self.columns):
            self._first_column += 1
            self.redraw()

    @action("table.left", "left", "left", "Show the columns further left")
    def scroll_columns_left(self) -> None:
        self._first_column = max(self._first_column - 1, 0)
        self.redraw()

    def back(self) -> bool:
        """Escape drops the filter, if there is one."""
        had = bool(self.filter)
        self.set_filter("")
        return had


class Explained(Filtered[Row]):
    """Where there is room, the last lines say more of the row under the cursor."""

    LINES_TO_EXPLAIN: ClassVar[int] = 2

    @abstractmethod
    def explanation(self, row: Row) -> str: ...

    def draw(self, width: int, height: int) -> list[Text]:
        if height < _ROOM_TO_EXPLAIN:
            return super().draw(width, height)
        lines = super().draw(width, room := height - 1 - self.LINES_TO_EXPLAIN)
        if not self.has_focus or self.current is None:
            return lines
        told = Text(printable(self.explanation(self.current))).wrap(
            self.app.console, max(1, width - 2)
        )
        rule = Text("─" * width, look.MUTED)
        return [*lines, *[Text()] * (room - len(lines)), rule, *(Text(" ") + t for t in told)]


class Table(Filtered[Row]):
    """Rows that the user can also sort and mark."""

    @property
    def chosen(self) -> list[Row]:
        """The marked rows that the filter shows or, with no marks, the one under the cursor."""
        if self.marked:
            return [row for row in self.visible_rows if self.key(row) in self.marked]
        return [] if self.current is None else [self.current]

    @property
    def why_none_chosen(self) -> str:
        if self.chosen:
            return ""
        return "the filter hides every marked row" if self.marked else "no row is selected"

    @action("table.sort", "o", "sort", "Sort by the next column", footer=True, unless=_no_rows)
    def sort_by_next(self) -> None:
        later = (index for index in self._widths if not self.order or index > self.order[0])
        self.set_order(next(((index, False) for index in later), None))

    @action("table.reverse", "O", "reverse", "Reverse the order", unless=_no_rows)
    def reverse_order(self) -> None:
        index, descending = self.order or (0, False)
        self.set_order((index, not descending))

    @action("table.mark", "space", "mark", "Mark or unmark this row", unless=_no_rows)
    def toggle_mark(self) -> None:
        self.marked ^= {self.key(self.visible_rows[self.cursor])}
        self.move(1)
        self.redraw()

    def back(self) -> bool:
        """Escape drops the marks too."""
        had, self.marked = bool(self.marked), set()
        return super().back() or had
