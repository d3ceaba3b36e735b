"""Two dialogs on a run of any kind: all its settings, and one of its logs."""

from collections.abc import Callable
from pathlib import Path

from textual.app import ComposeResult

from mpconsole.core.runs.secrets import Secrets
from mpconsole.core.runs.settings import grouped_settings
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.form import Form, edited, heading, spec_field
from mpconsole.tui.console.widgets.log_view import LogView


class SpecDialog(Dialog[None]):
    """Stays open until `start` calls back, so that a refused spec can be put right."""

    def __init__(
        self, title: str, spec: RunSpec, start: Callable[[RunSpec, Callable[[], object]], None]
    ) -> None:
        super().__init__(classes="-full")
        self.spec = spec
        self._shows_all = False
        self._start = start
        self._form = Form(title, self._change)
        self._list_fields()

    def body(self) -> ComposeResult:
        yield self._form

    def _list_fields(self) -> None:
        spec, fields = self.spec, []
        unused = set(() if self._shows_all else spec.unused())
        for title, settings in grouped_settings(type(spec)).items():
            # One that is set stays in sight, so that it can be cleared.
            names = [
                s.name
                for s in settings
                if s.name not in unused or getattr(spec, s.name) != s.default
            ]
            fields += [heading(title), *(spec_field(spec, n) for n in names)] if names else []
        self._form.set_rows(fields)

    def _change(self, name: str, text: str) -> None:
        self.spec = edited(self.spec, name, text)
        self._list_fields()

    @action("spec.all", "a", "all", "Show or hide the settings that do not apply", footer=True)
    def toggle_all(self) -> None:
        self._shows_all = not self._shows_all
        self._list_fields()

    @action("spec.start", "s", "start", "Start a run with these settings", footer=True)
    def start(self) -> None:
        self._start(self.spec, self.dismiss)


class LogDialog(Dialog[None]):
    def __init__(self, path: Path, title: str, secrets: Secrets) -> None:
        super().__init__(classes="-full")
        self._view = LogView(printable(f"{title} · {path}"))
        self._view.secrets = secrets
        self._path = path

    def body(self) -> ComposeResult:
        yield self._view

    def on_mount(self) -> None:
        self._view.open(self._path)
