"""Titled boxes that draw only the lines in view, and send only those that changed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events, getters
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from mpconsole.tui.console import look
from mpconsole.tui.console.actions import ActionApp, action

_FAR = 1 << 60
_WHEEL_LINES = 3


class Pane(Widget, can_focus=True):
    """Subclasses give `draw`, and call `redraw` when what it shows may have changed."""

    ALLOW_SELECT: ClassVar[bool] = False

    if TYPE_CHECKING:
        app = getters.app(ActionApp)

    def __init__(self, title: str = "", *, empty: str = "", id: str | None = None) -> None:
        """`empty` says what to do next while there is nothing to draw; `{run.start}` is a key."""
        super().__init__(id=id)
        self.empty = empty
        self._drawn: list[tuple[Text, Strip]] = []
        self._drawn_size = (0, 0)
        self._captions = ("", "")
        self.set_title(title)

    def draw(self, width: int, height: int) -> Sequence[Text]:
        """The visible lines, from the top."""
        return []

    def note(self) -> str:
        """A few words for the bottom border, such as the position."""
        return ""

    def set_title(self, title: str) -> None:
        if title != self._captions[0]:
            self._captions = (title, self._captions[1])
            self.border_title = Content(title)

    def redraw(self) -> None:
        if not self.is_mounted or not self.size.area:
            self._drawn_size = (0, 0)
            self.refresh()  # or it would show its old lines when it is next seen
            return
        width = self.size.width
        if changed := [Region(0, y, width, 1) for y in self._draw_changed()]:
            self.refresh(*changed)
        if (note := self.note()) != self._captions[1]:
            self._captions = (self._captions[0], note)
            # The public attribute would have the whole pane drawn and sent again.
            self._border_subtitle = Content(note)
            left, top = self.content_offset
            self.refresh(Region(-left, self.outer_size.height - 1 - top, self.outer_size.width, 1))

    def render_line(self, y: int) -> Strip:
        return self._drawn[y][1] if y < len(self._drawn) else Strip.blank(self.size.width)

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_size != self.size:
            self._draw_changed()
        return super().render_lines(crop)

    def on_resize(self) -> None:
        self.redraw()

    def on_show(self) -> None:
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def _draw_changed(self) -> list[int]:
        width, height = self.size
        before = self._drawn if self._drawn_size == self.size else []
        lines = list(self.draw(width, height) or self._hint(width, height))[:height]
        lines += [Text()] * (height - len(lines))
        self._drawn, self._drawn_size, changed = [], (width, height), []
        base = self.rich_style
        for y, line in enumerate(lines):
            if before and before[y][0] == line and before[y][0].style == line.style:
                self._drawn.append(before[y])
            else:
                self._drawn.append((line, self._strip(line, width, base)))
                changed.append(y)
        return changed

    def _strip(self, line: Text, width: int, base: Style) -> Strip:
        console = self.app.console
        style = base + console.get_style(line.style)
        if line.spans:
            strip = Strip(line.render(console)).apply_style(style)
        else:
            strip = Strip([Segment(line.plain, style)])
        return strip.adjust_cell_length(width, style)

    def _hint(self, width: int, height: int) -> list[Text]:
        hint = self.app.with_keys(self.empty)
        lines = hint.wrap(self.app.console, width, justify="center")
        for line in lines:
            line.style = look.MUTED
        return [Text()] * ((height - len(lines)) // 2) + list(lines)


class ScrollingPane(Pane):
    """The keys and the wheel that move through a pane. Subclasses give `move`."""

    def move(self, lines: int) -> None:
        """Go down by `lines`, or up if it is negative, stopping at the ends."""

    @action("move.down", "down j", "down")
    def move_down(self) -> None:
        self.move(1)

    @action("move.up", "up k", "up")
    def move_up(self) -> None:
        self.move(-1)

    @action("move.page_down", "pagedown", "page down")
    def move_page_down(self) -> None:
        self.move(max(1, self.size.height - 1))

    @action("move.page_up", "pageup", "page up")
    def move_page_up(self) -> None:
        self.move(-max(1, self.size.height - 1))

    @action("move.first", "g home", "first", "Go to the first line")
    def move_first(self) -> None:
        self.move(-_FAR)

    @action("move.last", "G end", "last", "Go to the last line")
    def move_last(self) -> None:
        self.move(_FAR)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self.move(_WHEEL_LINES)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self.move(-_WHEEL_LINES)


class TextPane(ScrollingPane):
    """Lines of text, wrapped to the pane. A `str` is shown as it is, never read as markup."""

    def __init__(self, title: str = "", *, empty: str = "", id: str | None = None) -> None:
        super().__init__(title, empty=empty, id=id)
        self.lines: Sequence[Text | str] = ()
        self._top = 0
        self._more = False

    def show(self, lines: Sequence[Text | str]) -> None:
        if lines != self.lines:
            fits_text = self.is_mounted and self.styles.is_auto_height
            rows = self._rows_needed(self.size.width) if fits_text else 0
            self.lines = lines
            self._top = min(self._top, max(0, len(lines) - 1))
            if fits_text and rows != self._rows_needed(self.size.width):
                self.refresh(layout=True)
            self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        rows: list[Text] = []
        for line in self.lines[self._top : self._top + height + 1]:
            rows += self._wrapped(line, width)
        self._more = len(rows) > height
        return rows

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return self._rows_needed(width)

    def _rows_needed(self, width: int) -> int:
        lines = self.lines[: self.app.size.height]
        return sum(len(self._wrapped(line, width)) for line in lines) or 1

    def note(self) -> str:
        return f"{self._top + 1:,}/{len(self.lines):,}" if self._top or self._more else ""

    def move(self, lines: int) -> None:
        last_top, room = len(self.lines), self.size.height
        while last_top and (room := room - self._height_of(last_top - 1)) >= 0:
            last_top -= 1
        self._top = max(0, min(self._top + lines, last_top, len(self.lines) - 1))
        self.redraw()

    def _height_of(self, index: int) -> int:
        return len(self._wrapped(self.lines[index], self.size.width))

    def _wrapped(self, line: Text | str, width: int) -> list[Text]:
        text = Text(line) if isinstance(line, str) else line
        return list(text.wrap(self.app.console, max(1, width)))


class GridPane(Pane):
    """Cells under a cursor, with a label before each row. Subclasses give `extent` and `draw`."""

    WIDEST_CELL: ClassVar[int]
    TALLEST_CELL: ClassVar[int] = 1
    HEADING_ROWS: ClassVar[int] = 0

    def __init__(self, title: str, *, empty: str) -> None:
        super().__init__(title, empty=empty)
        self._row = self._column = self._top = self._left = 0
        self._margin = self._cell_width = self._cell_height = 1

    @property
    def extent(self) -> tuple[int, int]:
        """How many rows and columns there are."""
        return 0, 0

    def in_view(self, width: int, height: int, margin: int) -> tuple[range, range]:
        """The rows and columns to draw beside labels that take `margin` cells."""
        (rows, columns), room = self.extent, max(1, width - margin)
        self._margin, self._cell_width = margin, max(1, min(self.WIDEST_CELL, room // columns))
        depth = max(1, height - self.HEADING_ROWS)
        self._cell_height = max(1, min(self.TALLEST_CELL, depth // rows))
        down = _window(self._top, self._row, depth // self._cell_height, rows)
        across = _window(self._left, self._column, room // self._cell_width, columns)
        self._top, self._left = down.start, across.start
        return down, across

    def move(self, rows: int, columns: int) -> None:
        self._row = max(0, min(self._row + rows, self.extent[0] - 1))
        self._column = max(0, min(self._column + columns, self.extent[1] - 1))
        self.redraw()

    def move_to_click(self, event: events.Click) -> bool:
        if (offset := event.get_content_offset(self)) is None or not all(self.extent):
            return False
        row = self._top + (offset.y - self.HEADING_ROWS) // self._cell_height
        column = self._left + (offset.x - self._margin) // self._cell_width
        self.move(row - self._row, column - self._column)
        return True

    @action("move.down", "down j", "down")
    def move_down(self) -> None:
        self.move(1, 0)

    @action("move.up", "up k", "up")
    def move_up(self) -> None:
        self.move(-1, 0)


def _window(first: int, cursor: int, room: int, count: int) -> range:
    """`room` of `count` items, moved from `first` only as far as the cursor needs."""
    first = max(0, cursor - room + 1, min(first, cursor, count - room))
    return range(first, min(count, first + room))
