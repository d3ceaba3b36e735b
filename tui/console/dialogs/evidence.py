"""The tables behind the result of a run of any kind, one below the other."""

from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult

from mpconsole.core.runs.exhibits import Table
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.exhibits import table_lines
from mpconsole.tui.console.widgets.pane import TextPane


def _all_are_whole(pane: "_Tables") -> str:
    is_cut = any(len(table.rows[: table.brief]) < len(table.rows) for table in pane.tables)
    return "" if is_cut else "every row is shown"


class _Tables(TextPane):
    def __init__(self, title: str, tables: Sequence[Table]) -> None:
        super().__init__(title, id="evidence")
        self.tables = tables
        self._whole = False
        self._starts: list[int] = []  # the line of each table's title

    def on_resize(self) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        lines: list[Text] = []
        self._starts = []
        for table in self.tables:
            self._starts.append(len(lines))
            lines += [*table_lines(table, max(1, self.size.width), whole=self._whole), Text()]
        self.show(lines[:-1])

    @action("evidence.next", "n", "next table", "Go to the next table", footer=True)
    def next_table(self) -> None:
        later = (start for start in self._starts if start > self._top)
        self.move(next(later, len(self.lines)) - self._top)

    @action("evidence.previous", "N", "previous table", "Go to the table before")
    def previous_table(self) -> None:
        earlier = (start for start in self._starts if start < self._top)
        self.move(max(earlier, default=0) - self._top)

    @action(
        "evidence.all",
        "a",
        "all rows",
        "Show every row of the long tables, or only their first",
        footer=True,
        unless=_all_are_whole,
    )
    def toggle_whole(self) -> None:
        reading = sum(start <= self._top for start in self._starts[1:])
        self._whole = not self._whole
        self._lay_out()
        self.move(self._starts[reading] - self._top)


class EvidenceDialog(Dialog[None]):
    def __init__(self, run: str, tables: Sequence[Table]) -> None:
        super().__init__(classes="-full")
        self._tables = _Tables(f"Evidence of run {run}", tables)

    def body(self) -> ComposeResult:
        yield self._tables
