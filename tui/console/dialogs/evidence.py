"""The tables behind the result of a run of any kind, one below the other."""

from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult

from mpconsole.core.runs.exhibits import Table
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.exhibits import table_lines
from mpconsole.tui.console.widgets.pane import TextPane


class _Tables(TextPane):
    def __init__(self, title: str, tables: Sequence[Table]) -> None:
        super().__init__(title, id="evidence")
        self.tables = tables
        self._starts: list[int] = []  # the line of each table's title

    def on_resize(self) -> None:
        lines: list[Text] = []
        self._starts = []
        for table in self.tables:
            self._starts.append(len(lines))
            lines += [*table_lines(table, max(1, self.size.width)), Text()]
        self.show(lines[:-1])

    def note(self) -> str:
        """Names those that are out of sight below, which a reader would not know of."""
        bottom = self._top + self.size.height
        below = [t for t, start in zip(self.tables, self._starts, strict=False) if start >= bottom]
        more = f" and {len(below) - 1} more" if below[1:] else ""
        coming = f"below: {printable(below[0].title)}{more}" if below else ""
        return " · ".join(filter(None, (coming, super().note())))

    @action("evidence.next", "n", "next table", "Go to the next table", footer=True)
    def next_table(self) -> None:
        later = (start for start in self._starts if start > self._top)
        self.move(next(later, len(self.lines)) - self._top)

    @action("evidence.previous", "N", "previous table", "Go to the table before")
    def previous_table(self) -> None:
        earlier = (start for start in self._starts if start < self._top)
        self.move(max(earlier, default=0) - self._top)


class EvidenceDialog(Dialog[None]):
    def __init__(self, run: str, tables: Sequence[Table]) -> None:
        super().__init__(classes="-full")
        self._tables = _Tables(f"Evidence of run {run}", tables)

    def body(self) -> ComposeResult:
        yield self._tables
