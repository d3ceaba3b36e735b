"""What all dialogs share: a box over the view, their own footer, and Escape."""

from typing import TYPE_CHECKING, TypeVar

from textual import getters
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen

from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.footer import Footer

if TYPE_CHECKING:
    from mpconsole.tui.console.app import ConsoleApp

Answer = TypeVar("Answer")


class Dialog(ModalScreen[Answer | None], inherit_bindings=False):
    """Subclasses give `body`. With the class `-full`, the box takes the whole screen."""

    if TYPE_CHECKING:
        app = getters.app(ConsoleApp)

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
