"""A titled box that draws only the lines in view, and sends only those that changed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import getters
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from mpconsole.tui.console import look

if TYPE_CHECKING:
    from mpconsole.tui.console.app import ConsoleApp


class Pane(Widget, can_focus=True):
    """Subclasses give `draw`, and call `redraw` when what it shows may have changed."""

    ALLOW_SELECT: ClassVar[bool] = False

    if TYPE_CHECKING:
        app = getters.app(ConsoleApp)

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
