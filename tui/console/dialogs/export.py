"""The export of any kind of run: choose a format, look at it, write it, copy it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import NeedsRerun, kind_named
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.completion import paths
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.status import shorter_paths
from mpconsole.tui.console.widgets.table import Rows

_DIFF_STYLES = {"+": look.GOOD, "-": look.BAD, "@": look.ACCENT}
_PREVIEW_LINES = 5000
_CLIPBOARD_BYTES = 74_000  # OSC 52 strings past 100 kB, once in base64, are often dropped


@dataclass(frozen=True)
class _Preview:
    files: list[ExportFile] = field(default_factory=list)
    destinations: list[Text] = field(default_factory=list)
    text: list[Text] = field(default_factory=list)
    difference: list[Text] = field(default_factory=list)
    refusal: str = ""
    run: RunSpec | None = None  # that writes it, where that takes a worker
    changes: Mapping[str, str] = field(default_factory=dict)  # for a rerun that would fit


def _preview(state: RunState, trial: int | None, format: str, to: str, force: bool) -> _Preview:
    try:
        if spec := results.export_spec(state, format, to, trial):
            command = Text(shorter_paths(f"$ {kind_named(spec.kind).command(spec)}"))
            text = [Text("A run of its own writes this, and measures it. The Runs tab shows it.")]
            return _Preview(destinations=[command], text=text, difference=text, run=spec)
        files = results.plan_export(state, format, to, force=force, trial=trial)
    except NeedsRerun as error:
        refusal = [Text(f"✗ {error.cause}", look.BAD)]
        return _Preview(destinations=refusal, refusal=error.cause, changes=error.changes)
    except (InputError, OSError) as error:
        return _Preview(destinations=[Text(f"✗ {error}", look.BAD)], refusal=str(error))
    preview = _Preview(files)
    for file in files:
        try:
            difference = file.difference()
        except InputError as error:
            difference = str(error)
        fate = "new" if not file.path.exists() else "differs" if difference else "same"
        style = look.WARNING if fate == "differs" else look.GOOD
        size = f"  {byte_size(len(file.text.encode()))}"
        path = shorter_paths(str(file.path))
        line = Text.assemble((f"{fate} ", style), path, (size, look.MUTED))
        preview.destinations.append(line)
        if file.checkpoint:
            weights = shorter_paths(str(file.checkpoint.path))
            preview.destinations.append(Text.assemble(("with ", look.GOOD), weights))
        if len(files) > 1:
            preview.text.append(Text(f"── {file.path.name}", look.KEY))
        preview.text.extend(map(Text, _first_lines(file.text)))
        changes = _first_lines(difference or f"{file.path} would not change")
        preview.difference.extend(Text(line, _DIFF_STYLES.get(line[:1], "")) for line in changes)
    for warning in results.export_warnings(state, files):
        preview.destinations.append(Text(f"! {printable(warning)}", look.WARNING))
    return preview


def _first_lines(text: str) -> list[str]:
    lines = text.splitlines()
    more = [f"… and {len(lines) - _PREVIEW_LINES:,} more lines"][: len(lines) > _PREVIEW_LINES]
    return [printable(line[:1000]).expandtabs() for line in lines[:_PREVIEW_LINES]] + more


def _refused(dialog: "ExportDialog") -> str:
    return dialog.preview.refusal


def _needs_no_rerun(dialog: "ExportDialog") -> str:
    return "" if dialog.preview.changes else "no rerun would change this export"


class ExportDialog(Dialog[Mapping[str, str]]):
    """Answers with the changes for a rerun, if one is asked for."""

    def __init__(self, state: RunState, trial: int | None = None) -> None:
        super().__init__(classes="-full")
        self._state, self._trial = state, trial
        self._suggested = results.export_formats(state, trial)
        self._chosen: dict[str, str] = {}
        self._force = self._shows_difference = False
        self._requests = 0
        self.preview = _Preview(refusal="the preview is not ready yet")
        heading = f"Export trial {trial}" if trial else f"Export run {state.id}"
        self._formats = Rows[str](heading, [Column("", str)], str, id="formats")
        self._destination = TextPane("To", id="destination")
        self._destination.can_focus = False
        self._text = TextPane("Preview")

    def body(self) -> ComposeResult:
        with Horizontal():
            yield self._formats
            with Vertical():
                yield self._destination
                yield self._text

    def on_mount(self) -> None:
        self._formats.set_rows(list(self._suggested))

    def on_rows_highlighted(self) -> None:
        self._prepare()

    def on_rows_selected(self) -> None:
        offer = next(offer for offer in self.app.offers() if offer.action.id == "export.write")
        self.app.call_later(self.app.perform, offer)

    @property
    def _format(self) -> str:
        return self._formats.current or ""

    def _prepare(self) -> None:
        self._requests += 1
        request, format, force = self._requests, self._format, self._force
        self.preview = _Preview(refusal="the preview is not ready yet")

        def ready(preview: _Preview) -> None:
            if request == self._requests and self.is_attached:
                self.preview = preview
                self._show()

        self.app.in_background(
            lambda: _preview(self._state, self._trial, format, self._chosen.get(format, ""), force),
            ready,
        )

    def _show(self) -> None:
        self._destination.show(self.preview.destinations)
        self._text.set_title(
            "Difference from what is there" if self._shows_difference else "Preview"
        )
        self._text.show(self.preview.difference if self._shows_difference else self.preview.text)
        if changes := self.preview.changes:
            told = [f"  {name}: {value or 'cleared'}" for name, value in changes.items()]
            offer = self.app.with_keys("{export.rerun} reruns it so that it fits, with:")
            self._text.show([offer, *told])
        self._text.move_first()

    @action("export.write", "w", "write", "Write the files", footer=True, unless=_refused)
    def write(self) -> None:
        self._write("")

    @action("export.copy", "y", "write+copy", "Write, and copy too", footer=True, unless=_refused)
    def write_and_copy(self) -> None:
        if self.preview.run:
            raise InputError("a checkpoint cannot be copied")
        first, *others = self.preview.files
        if len(first.text.encode()) > _CLIPBOARD_BYTES:
            self._write("; too large for a terminal's clipboard")
        else:
            self._write(f", and copied {first.path.name if others else 'it'}")
            self.app.copy_to_clipboard(first.text)

    def _write(self, remark: str) -> None:
        if spec := self.preview.run:
            app = self.app
            self.dismiss(None)
            app.in_background(
                lambda: control.start(spec),
                lambda started: app.notify(f"Run {started.id} is writing the checkpoint."),
                saying="Checking the settings…",
            )
            return
        # Made afresh, since a table that is extended may have changed since the preview.
        to = self._chosen.get(self._format, "")
        files = results.plan_export(
            self._state, self._format, to, force=self._force, trial=self._trial
        )
        app, write = self.app, partial(results.write_export, self._state, files, self._trial)

        def written(notices: list[str]) -> None:
            paths = ", ".join(file.path.name if notices else str(file.path) for file in files)
            message = shorter_paths("; ".join([f"Wrote {paths}{remark}", *notices]) + ".")
            app.notify(message, severity="warning" if notices else "information")

        if any(file.checkpoint for file in files):
            app.in_background(write, written, saying="Copying the checkpoint…")
        else:
            written(write())
        self.dismiss(None)

    @action("export.diff", "d", "diff", "Show the difference, or the text again", footer=True)
    def toggle_difference(self) -> None:
        self._shows_difference = not self._shows_difference
        self._show()

    @action("export.to", "t", "to", "Choose where to write", footer=True)
    async def ask_destination(self) -> None:
        def choose(typed: str) -> None:
            self._chosen[self._format] = typed
            self._prepare()

        path = self._chosen.get(self._format) or self._suggested[self._format]
        await self.app.ask_text("write to", str(path), choose, complete=paths)

    @action(
        "export.rerun",
        "r",
        "rerun to fit",
        "Run again for this toolchain",
        footer=True,
        unless=_needs_no_rerun,
    )
    def rerun_to_fit(self) -> None:
        self.dismiss(self.preview.changes)

    @action("export.force", "F", "force", "Waive the export's safeguard, as --force does")
    def toggle_force(self) -> None:
        self._force = not self._force
        self._prepare()
