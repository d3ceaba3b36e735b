"""What all dialogs share, and the three simple ones: a line of text, yes or no, and a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from textual import getters
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input

from mpconsole.tui.console.actions import ActionApp, action
from mpconsole.tui.console.widgets.bars import Footer
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.table import Column, Row, Rows

Answer = TypeVar("Answer")


class Dialog(ModalScreen[Answer | None], inherit_bindings=False):
    """Subclasses give `body`. With the class `-full`, the box takes the whole screen."""

    if TYPE_CHECKING:
        app = getters.app(ActionApp)

    def __init__(self, heading: str = "", *, classes: str | None = None) -> None:
        super().__init__(classes=classes)
        self._heading = heading

    def body(self) -> ComposeResult:
        return []

    def compose(self) -> ComposeResult:
        with Vertical(id="box") as box:
            box.border_title = Content(self._heading)
            yield from self.body()
        yield Footer()

    def on_mount(self) -> None:
        # At once, or keys typed ahead would be lost.
        self.set_focus(next((w for w in self.query("#box *") if w.can_focus), None))

    def dismiss(self, result: Answer | None = None) -> AwaitComplete:
        """Only from the top: Textual would close whichever screen is there."""
        return super().dismiss(result) if self.is_top else AwaitComplete()

    @property
    def is_top(self) -> bool:
        return self.app.screen is self

    @action("dialog.close", "escape q", "close", "Close this dialog", footer=True)
    def close(self) -> None:
        if not self.app.back_in_pane():
            self.dismiss(None)


class LineInput(Input, inherit_bindings=False):
    """Enter, Escape, Up and Down go to the actions of whatever holds the field."""

    # With priority they run in the order typed, even when a slow link delivers keys in a batch.
    BINDINGS: ClassVar[list[BindingType]] = [
        replace(binding, priority=True)
        for binding in Binding.make_bindings(Input.BINDINGS)
        if binding.key != "enter"
    ]

    def __init__(self, value: str = "", placeholder: str = "", *, id: str | None = None) -> None:
        super().__init__(value, placeholder, compact=True, id=id)
        self.cursor_blink = False  # an idle console sends nothing

    def takes(self, key: str) -> bool:
        bound = (binding.key for binding in Binding.make_bindings(self.BINDINGS))
        return len(key) == 1 or key == "space" or key in bound


class Prompt(Dialog[None]):
    """Hands the text to `accept`. If that raises InputError, it says so and stays open."""

    def __init__(
        self, heading: str, text: str, accept: Callable[[str], object], placeholder: str = ""
    ) -> None:
        super().__init__(heading)
        self._field = LineInput(text, placeholder)
        self._accept = accept

    def body(self) -> ComposeResult:
        yield self._field

    @action("prompt.accept", "enter", "accept", "Accept what is typed", footer=True)
    def submit(self) -> None:
        self._accept(self._field.value.strip())
        self.dismiss(None)


class LivePrompt(Prompt):
    """Hands the text over as it is typed, and nothing on Escape."""

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.is_top:
            self._accept(event.value)

    def close(self) -> None:
        self._accept("")
        super().close()


class Confirm(Dialog[None]):
    def __init__(self, heading: str, question: str, proceed: Callable[[], object]) -> None:
        super().__init__(heading)
        self._question, self._proceed = question, proceed

    def body(self) -> ComposeResult:
        pane = TextPane()
        pane.can_focus = False
        pane.show([self._question])
        yield pane

    @action("confirm.yes", "y enter", "yes", "Go ahead", footer=True)
    def agree(self) -> object:
        self.dismiss(None)
        return self._proceed()

    @action("confirm.no", "n", "no", "Leave things as they are", footer=True)
    def refuse(self) -> None:
        self.dismiss(None)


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
