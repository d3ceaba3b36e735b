"""One-line questions at the foot of the screen."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.widgets import Input

from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.line_input import LineInput
from mpconsole.tui.console.widgets.scrolling import TextPane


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
