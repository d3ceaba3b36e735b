"""What all dialogs share, and the three simple ones: a line of text, yes or no, and a choice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input

from mpconsole.core.streams.lines import printable
from mpconsole.tui.completion import Completer, shared_start
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import ActionApp, action
from mpconsole.tui.console.widgets.bars import Footer
from mpconsole.tui.console.widgets.columns import Column, Row
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.table import Rows

Answer = TypeVar("Answer")

_MOST_COMPLETIONS = 200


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


def _completes_nothing(dialog: "_Typing") -> str:
    return "" if dialog.completer else "this is no path"


class _Typing(Dialog[None]):
    """A dialog round one line of text, which Tab completes as a shell would."""

    def __init__(self, heading: str, field: LineInput, completer: Completer | None) -> None:
        super().__init__(heading)
        self._field, self.completer = field, completer
        self._completions = TextPane(id="completions")
        self._completions.can_focus = self._completions.display = False

    def body(self) -> ComposeResult:
        yield self._field
        yield self._completions

    @action(
        "prompt.complete",
        "tab",
        "complete",
        "Complete a path or a test's name",
        footer=True,
        unless=_completes_nothing,
    )
    def complete(self) -> None:
        assert self.completer
        typed = self._field.value
        found = self.completer(typed)
        self._field.value = shared = shared_start(found) or typed
        self._field.action_end()
        folder = len(re.sub(r"[^/ :]*$", "", shared))
        names = "  ".join(each[folder:] for each in found[:_MOST_COMPLETIONS])
        self._completions.show([Text(printable(names) or "nothing begins so", look.MUTED)])
        self._completions.display = len(found) != 1


class Prompt(_Typing):
    """Hands the text to `accept`. If that raises InputError, it says so and stays open."""

    def __init__(
        self,
        heading: str,
        text: str,
        accept: Callable[[str], object],
        placeholder: str = "",
        complete: Completer | None = None,
    ) -> None:
        super().__init__(heading, LineInput(text, placeholder), complete)
        self._accept = accept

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
    def __init__(
        self, heading: str, question: str, proceed: Callable[[], object], listed: Sequence[str] = ()
    ) -> None:
        """`listed` names what would be lost."""
        super().__init__(heading)
        self._lines = [question, *([""] if listed else []), *map(printable, listed)]
        self._proceed = proceed

    def body(self) -> ComposeResult:
        pane = TextPane()
        pane.show(self._lines)
        yield pane

    @action("confirm.yes", "y enter", "yes", "Go ahead", footer=True)
    def agree(self) -> object:
        self.dismiss(None)
        return self._proceed()

    @action("confirm.no", "n", "no", "Leave things as they are", footer=True)
    def refuse(self) -> None:
        self.dismiss(None)


class Picker(_Typing, Generic[Row]):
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
        current: Row | None = None,
        complete: Completer | None = None,
    ) -> None:
        """It opens on the `current` row, which is put first if it is none of the `rows`."""
        super().__init__(heading, LineInput(placeholder=placeholder), complete)
        rows = rows if current is None or current in rows else [current, *rows]
        self._rows, self._choose, self._typed = rows, choose, typed
        self._list = Rows("", columns, key=id)
        self._list.can_focus = False
        self._list.styles.height = min(len(rows) + 1, 15)
        self._list.set_rows(rows)
        self._list.cursor = 0 if current is None else rows.index(current)
        self._text = ""

    def body(self) -> ComposeResult:
        yield from super().body()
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
