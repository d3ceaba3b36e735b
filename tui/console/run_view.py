"""Views that show one run at a time, and the keys that act on that run."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from textual.widget import Widget

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import RunFolder, find_folder
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.kind import kind_named, read_spec
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.activity import ActiveRuns, DeviceWatch
from mpconsole.tui.console.dialogs.run import LogDialog, SpecDialog
from mpconsole.tui.console.pages import PagedView
from mpconsole.tui.console.widgets.log_view import LogView
from mpconsole.tui.console.widgets.status import StatusPane

LONG_JOURNAL_BYTES = 1 << 19  # some 1,500 trials
_REST_PER_SECOND_DRAWN = 10  # so a huge run is redrawn less often, and keys stay quick
_EVALUABLE = ("search", "pack")  # the kinds that write a checkpoint or a config


def is_long(folder: RunFolder) -> bool:
    """Whether reading it between two keys would stall the console."""
    return folder.journal.stat().st_size > LONG_JOURNAL_BYTES


def load_with_results(folder: RunFolder) -> RunState:
    """For a thread: the state, with all that its kind derives from it worked out already."""
    state = RunState.load(folder)
    kind_named(state.kind).summary(state)
    return state


@dataclass(frozen=True)
class ViewContext:
    """What the views share."""

    active_runs: ActiveRuns
    devices: DeviceWatch
    show_in_its_tab: Callable[[str, str], Awaitable[bool]]  # a run, by id and kind; False if none
    set_up: Callable[[RunSpec, str], Awaitable[None]]  # a spec in its tab, and what to call it


def no_run(view: "RunView") -> str:
    if view.state:
        return ""
    return "the run is still being read" if view.run_id else "there is no run yet"


def already_launching(view: "RunView") -> str:
    return "a run is being started" if view.is_starting else ""


def cannot_rerun(view: "RunView") -> str:
    return no_run(view) or already_launching(view)


def _not_active(view: "RunView") -> str:
    state = view.state
    return no_run(view) if not state else "" if state.active else _is(state)


def _not_stopped(view: "RunView") -> str:
    state = view.state
    if state and state.status not in ("cancelled", "interrupted", "failed"):
        return _is(state)
    return cannot_rerun(view)


def _has_no_model(view: "RunView") -> str:
    if view.state and view.state.kind not in ("search", "eval", "sample"):
        return f"a {view.state.kind} run has no lowered model"
    return no_run(view)


def _no_evidence(view: "RunView") -> str:
    state = view.state
    if state is None or view.has_evidence:
        return no_run(view)
    return "it comes at the end of the run" if state.active else f"run {state.id} has no tables"


def _nothing_to_evaluate(view: "RunView") -> str:
    state = view.state
    if state is None:
        return no_run(view)
    if state.kind not in _EVALUABLE:
        return f"run {state.id} is no search or packed export"
    return "" if state.status == "done" else _is(state)


def _is(state: RunState) -> str:
    return f"run {state.id} is {state.status}"


def _telling_log(state: RunState) -> tuple[str, Path | None]:
    """Whose it is, and the log: that which explains a failure, or else the latest."""
    path = (state.failure_log if state.status == "failed" else None) or state.latest_log
    job = state.jobs.get(int(path.stem)) if path else None
    return printable(f"run {state.id}" + (f" · {job.label} · {job.device}" if job else "")), path


class RunView(PagedView):
    """Subclasses lay out `status` and `log_view` among their own panes, and give `show`."""

    def __init__(self, context: ViewContext) -> None:
        super().__init__()
        self.context = context
        self.state: RunState | None = None
        self.has_evidence = False  # whether the shown run has any tables
        self.status = StatusPane()
        self.log_view = LogView()
        self.last_focus: Widget | None = None
        self.is_starting = False
        self._awaited: RunFolder | None = None
        self._logged_trial: Trial | None = None
        self._shown_revision = -1
        self._stage = ""
        self._rest_until = 0.0

    @property
    def run_id(self) -> str | None:
        """Of the run that is shown, or is being read to be."""
        run = self.state or self._awaited
        return run.id if run else None

    def show(self, state: RunState | None) -> None:
        """Fill the panes. Called for another run, and whenever this one's journal grows."""

    def selected_trial(self) -> Trial | None:
        """The trial under the cursor, whose log the log key opens."""
        return None

    def next_step(self, state: RunState) -> str:
        """What to do with the run now. `{run.export}` stands for that action's key."""
        if state.status != "done" or state.kind == "sample":
            return ""
        return "{run.evaluate} evaluates it" if state.kind == "pack" else "{run.export} exports it"

    def stage(self) -> str:
        """The page that matters most as the run stands."""
        return "table"

    def focus_to_resume(self) -> Widget:
        last = self.last_focus
        return last if last and last in self.pages[self.page].panes else self.first_focus()

    def open_run(self, id: str | None) -> None:
        state, self._awaited = None, None
        try:
            folder = find_folder(id) if id else None
            if folder and is_long(folder):
                self._open_in_background(folder)
            elif folder:
                state = RunState.load(folder)
        except (InputError, OSError) as error:
            self.notify(str(error), severity="error")
        self._take(state)

    def _open_in_background(self, folder: RunFolder) -> None:
        def arrived(state: RunState) -> None:
            if self._awaited is folder:
                self._awaited = None
                self._take(state)

        self._awaited = folder
        self.app.in_background(
            lambda: load_with_results(folder), arrived, saying=f"Reading run {folder.id}…"
        )

    def _take(self, state: RunState | None) -> None:
        self.state, self._logged_trial, self._stage = state, None, self.page
        self.has_evidence = False
        self.show_again()

    def tick(self) -> None:
        """Follow the journal. The main screen calls this while the view is shown."""
        if not (state := self.state):
            return
        try:
            state.refresh()
        except FileNotFoundError:
            self.open_run(None)
            return
        if state.revision != self._shown_revision and time.monotonic() > self._rest_until:
            self.show_again()
        elif state.active:
            self.status.show_time(state)

    def show_again(self) -> None:
        began, state = time.thread_time(), self.state
        self._shown_revision = state.revision if state else -1
        try:
            self.show(state)
            if state and not self.has_evidence:  # a tuning's are large, and never go away
                self.has_evidence = bool(kind_named(state.kind).tables(state))
            self.status.show_run(state, self._steps(state) if state else "")
        except (InputError, OSError, msgspec.MsgspecError) as error:
            self.notify(f"This run cannot be shown in full: {error}", severity="error")
        self.show_log_of(self._logged_trial)
        if self.page == self._stage:  # one who has turned to another page stays there
            self.turn_to(self.stage())
        self._stage = self.stage()
        self.app.refresh_keys()
        self._rest_until = time.monotonic() + (time.thread_time() - began) * _REST_PER_SECOND_DRAWN

    def _steps(self, state: RunState) -> str:
        evidence = "{run.evidence} shows the evidence" if self.has_evidence else ""
        return ", ".join(filter(None, (self.next_step(state), evidence)))

    def show_log_of(self, trial: Trial | None) -> None:
        """Keep the log pane on one trial; with None, let it follow the run."""
        self._logged_trial, state, view = trial, self.state, self.log_view
        if state:
            view.secrets = state.secrets
        if state and trial:
            view.set_title(f"Log · run {state.id} · {trial.label}")
            view.open(None if trial.job is None else state.folder.log(trial.job))
        elif view.following or not state or not view.is_showing_under(state.folder.path):
            whose, path = _telling_log(state) if state else ("", None)
            view.set_title(f"Log · {whose}" if whose else "Log")
            view.open(path)

    def start(self, spec: RunSpec, parent: str | None = None) -> None:
        """Check a spec in the background, start it, and show the run."""
        self.launch(lambda: control.start(spec, parent=parent))

    def rerun(self, changes: Mapping[str, Any] | None = None) -> None:
        """Start the shown run again, with some settings changed."""
        if state := self.state:
            self.launch(lambda: control.rerun(state, changes))

    def launch(
        self, begin: Callable[[], RunState], then: Callable[[], object] | None = None
    ) -> None:
        def work() -> RunState:
            try:
                return begin()
            finally:
                self.is_starting = False

        def started(state: RunState) -> None:
            self.context.active_runs.expect(state)
            self.open_run(state.id)
            if then:
                then()

        self.is_starting = True
        self.app.in_background(work, started, saying="Checking the settings…")

    @action("run.rerun", "r", "rerun", "Run this again", footer=True, unless=cannot_rerun)
    def rerun_unchanged(self) -> None:
        self.rerun()

    @action("run.edit", "R", "edit+rerun", "Edit, then rerun", footer=True, unless=cannot_rerun)
    async def edit_and_rerun(self) -> None:
        assert self.state
        await self.edit_spec(self.stored_spec(), self.state.id)

    def stored_spec(self) -> RunSpec:
        """The shown run's spec to start from. The journal's copy has its secrets masked."""
        assert self.state
        return read_spec(self.state.folder.spec)

    async def edit_spec(self, spec: RunSpec, parent: str | None = None) -> None:
        def start(edited: RunSpec, close: Callable[[], object]) -> None:
            if not self.is_starting:
                self.launch(lambda: control.start(edited, parent=parent), close)

        heading = f"Rerun {parent}" if parent else f"New {spec.kind}"
        await self.app.push_screen(SpecDialog(heading, spec, start))

    @action("run.cancel", "x", "cancel", "Stop this run", footer=True, unless=_not_active)
    def cancel(self) -> None:
        assert self.state
        id = self.state.id  # the thread gets a state of its own
        self.notify(f"Stopping run {id}…")
        self.app.in_background(lambda: control.cancel(control.open_run(id)), lambda _: self.tick())

    @action(
        "run.resume", "c", "resume", "Go on where this stopped", footer=True, unless=_not_stopped
    )
    def resume(self) -> None:
        assert self.state
        id = self.state.id
        self.launch(lambda: control.resume(control.open_run(id)))

    @action("run.export", "e", "export", "Preview and write the result", footer=True, unless=no_run)
    async def export(self, trial: int | None = None) -> None:
        from mpconsole.tui.console.dialogs.export import ExportDialog

        def closed(changes: Mapping[str, str] | None) -> None:
            if changes:
                self.launch(lambda: control.rerun(state, changes))

        assert self.state
        state = RunState.load(self.state.folder)
        await self.app.push_screen(ExportDialog(state, trial), closed)

    @action(
        "run.evidence",
        "i",
        "show evidence",
        "Show the evidence: the tables behind the result",
        unless=_no_evidence,
    )
    async def show_evidence(self) -> None:
        from mpconsole.tui.console.dialogs.evidence import EvidenceDialog

        assert self.state
        tables = kind_named(self.state.kind).tables(self.state)
        await self.app.push_screen(EvidenceDialog(self.state.id, tables))

    @action(
        "run.evaluate",
        "V",
        "evaluate",
        "Evaluate its checkpoint or config, in the Eval tab",
        unless=_nothing_to_evaluate,
    )
    async def evaluate(self) -> None:
        from mpconsole.core.search.next_runs import eval_of

        assert self.state
        await self.context.set_up(eval_of(self.state), f"this eval of run {self.state.id}")

    @action("run.sample", "T", "text", "Compare the lowered model's text", unless=_has_no_model)
    async def sample(self) -> None:
        from mpconsole.tui.console.dialogs.sample import SampleDialog

        assert self.state
        trial, trials = self.selected_trial(), self.state.trials
        number = trials.index(trial) + 1 if trial and self.state.kind == "search" else None
        await self.app.push_screen(SampleDialog(RunState.load(self.state.folder), number))

    @action("run.log", "l", "log", "Open the selected trial's log", footer=True, unless=no_run)
    async def open_log(self) -> None:
        assert self.state
        trial = self.selected_trial()
        job = trial.job if trial else None
        if trial and job is None:
            raise InputError(f"{trial.label} has no log: no process ran for it in this run")
        state = self.state
        whose, path = _telling_log(state)
        if trial and job is not None:
            whose = " · ".join(filter(None, (f"run {state.id}", trial.label, trial.detail)))
            path = state.folder.log(job)
        await self.app.push_screen(LogDialog(path or state.folder.runner_log, whose, state.secrets))

    @action("run.name", "m", "name", "Name this run", unless=no_run)
    async def ask_name(self) -> None:
        assert self.state
        folder = self.state.folder

        def rename(name: str) -> None:
            folder.rename(name)
            self.show_again()

        await self.app.ask_text(f"name of run {folder.id}", folder.name, rename)

    @action("run.copy", "y", "copy", "Copy the command that repeats this run", unless=no_run)
    def copy_command(self) -> None:
        assert self.state
        self.app.copy_to_clipboard(command := results.repeat_command(self.state))
        self.notify(f"Copied: {command}")
