"""One log on the whole screen."""

from pathlib import Path

from textual.app import ComposeResult

from mpconsole.core.runs.journal import Trial
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.log_view import LogView


class LogDialog(Dialog[None]):
    def __init__(self, path: Path, trial: Trial | None) -> None:
        super().__init__(classes="-full")
        parts = (trial.label, trial.detail) if trial else ()
        self._view = LogView(" · ".join(filter(None, (*parts, str(path)))))
        self._path = path

    def body(self) -> ComposeResult:
        yield self._view

    def on_mount(self) -> None:
        self._view.open(self._path)
