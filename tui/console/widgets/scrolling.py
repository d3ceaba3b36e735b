"""Panes that are longer than their box."""

from collections.abc import Sequence

from rich.text import Text
from textual import events
from textual.geometry import Size

from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.pane import Pane

_FAR = 1 << 60
_WHEEL_LINES = 3


def first_in_view(first: int, cursor: int, room: int, count: int) -> int:
    """Where a window of `room` items starts, having moved only as far as the cursor needs."""
    return max(0, cursor - room + 1, min(first, cursor, count - room))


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
