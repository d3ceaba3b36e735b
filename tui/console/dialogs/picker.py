"""Choose a row by typing part of it."""

from collections.abc import Callable, Sequence
from typing import Generic

from textual.app import ComposeResult
from textual.widgets import Input

from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.columns import Column, Row
from mpconsole.tui.console.widgets.line_input import LineInput
from mpconsole.tui.console.widgets.table import Rows


class Picker(Dialog[None], Generic[Row]):
    """Hands a row to `choose`, once it has closed. With `typed`, any text can become a row."""

    def __init__(
        self,
        heading: str,
        columns: Sequence[Column[Row]],
        rows: Sequence[Row],
        choose: Callable[[Row], object],
        *,
        typed: Callable[[str], Row] | None = None,
        placeholder: str = "type to narrow the list",
    ) -> None:
        super().__init__(heading)
        self._rows, self._choose, self._typed = rows, choose, typed
        self._field = LineInput(placeholder=placeholder)
        self._list = Rows("", columns, key=id)
        self._list.can_focus = False
        self._list.styles.height = min(len(rows) + 1, 15)
        self._list.set_rows(rows)
        self._text = ""

    def body(self) -> ComposeResult:
        yield self._field
        yield self._list

    def on_input_changed(self, event: Input.Changed) -> None:
        self._narrow()

    def _narrow(self) -> None:
        if (text := self._field.value.strip()) == self._text:
            return
        self._text = text
        rows = list(self._rows)
        if text and self._typed:
            rows.append(self._typed(text))
        self._list.set_rows(rows)
        self._list.set_filter(text)
        self._list.move_first()

    @action("picker.choose", "enter", "choose", "Choose this row", footer=True)
    def choose_row(self) -> object:
        self._narrow()
        if (row := self._list.current) is None or not self.is_top:
            return None
        self.dismiss(None)
        return self._choose(row)

    def on_rows_selected(self) -> None:
        self.app.call_later(self.app.attempt, self.choose_row)

    @action("picker.down", "down", "down", footer=True)
    def next_row(self) -> None:
        self._narrow()
        self._list.move(1)

    @action("picker.up", "up", "up", footer=True)
    def previous_row(self) -> None:
        self._narrow()
        self._list.move(-1)
