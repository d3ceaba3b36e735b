"""Two dialogs on a run of any kind: all its settings, and one of its logs."""

from collections.abc import Callable
from pathlib import Path

from textual.app import ComposeResult

from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.secrets import Secrets
from mpconsole.core.runs.spec import RunSpec, revised, spec_values
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.form import Form, spec_field
from mpconsole.tui.console.widgets.log_view import LogView


class SpecDialog(Dialog[None]):
    """Stays open until `start` calls back, so that a refused spec can be put right."""

    def __init__(
        self, heading: str, spec: RunSpec, start: Callable[[RunSpec, Callable[[], object]], None]
    ) -> None:
        super().__init__()
        self.spec = spec
        self._start = start
        self._form = Form(heading, self._change)
        self._list_fields()

    def body(self) -> ComposeResult:
        yield self._form

    def _list_fields(self) -> None:
        names = sorted(spec_values(self.spec), key=lambda name: name in RunSpec.__struct_fields__)
        self._form.set_rows([spec_field(self.spec, name) for name in names])

    def _change(self, name: str, text: str) -> None:
        self.spec = revised(self.spec, {name: text})
        self._list_fields()

    @action("spec.start", "s", "start", "Start a run with these settings", footer=True)
    def start(self) -> None:
        self._start(self.spec, self.dismiss)


class LogDialog(Dialog[None]):
    def __init__(self, path: Path, trial: Trial | None, secrets: Secrets) -> None:
        super().__init__(classes="-full")
        parts = (trial.label, trial.detail) if trial else ()
        self._view = LogView(" · ".join(filter(None, (*parts, str(path)))))
        self._view.secrets = secrets
        self._path = path

    def body(self) -> ComposeResult:
        yield self._view

    def on_mount(self) -> None:
        self._view.open(self._path)
