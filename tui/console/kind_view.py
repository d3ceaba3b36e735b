"""The tab of one kind of run: it starts such runs, and steps through the earlier ones."""

from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import RunFolder, all_folders
from mpconsole.core.runs.journal import Created, JournalReader
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.run_view import RunView, already_launching, no_run
from mpconsole.tui.console.widgets.columns import Column

_LOOK_BACK = 200  # runs; older ones open from the Runs tab
_RUNS: list[Column[RunState]] = [
    Column("run", lambda state: state.id, right=True),
    Column("status", lambda state: state.status),
    Column("what", lambda state: state.folder.name or results.title(state), flexible=True),
]


class KindView(RunView):
    kind: ClassVar[str]

    @abstractmethod
    def draft(self) -> RunSpec:
        """The spec that the start key would run. May raise InputError."""

    def stage(self) -> str:
        return "table" if self.run_id else "settings"

    def spec_to_carry_on(self) -> RunSpec | None:
        """The shown run's spec, if the settings may take it over.

        An old run from another folder must not make the start key write into that one.
        """
        state = self.state
        with suppress(InputError):
            if state and (state.active or state.values["workdir"] == str(Path.cwd())):
                return self.stored_spec()
        return None

    def on_mount(self) -> None:
        self.status.empty = "Press {run.start} to start, or {run.settings} to see every setting."
        going = [s.id for s in self.context.active_runs.newest_first() if s.kind == self.kind]
        self.open_run(going[0] if going else self._first_of_kind(all_folders()))

    @action(
        "run.start", "s", "start", "Start a run as set here", footer=True, unless=already_launching
    )
    def start_draft(self) -> None:
        self.start(self.draft())

    @action(
        "run.settings", "S", "settings", "Edit every setting, then start", unless=already_launching
    )
    async def edit_draft(self) -> None:
        await self.edit_spec(self.draft())

    @action("run.older", "<", "go back", "Show the run before this one", unless=no_run)
    def show_older(self) -> None:
        self._step(older=True)

    @action("run.newer", ">", "go on", "Show the run after this one", unless=no_run)
    def show_newer(self) -> None:
        self._step(older=False)

    @action("run.compare", "C", "compare", "Compare with another run", footer=True, unless=no_run)
    def pick_run_to_compare(self) -> None:
        from mpconsole.tui.console.dialogs.comparison import open_comparison

        assert self.state
        shown = self.state.id

        def others() -> list[RunState]:
            runs = control.list_runs()[0]
            if found := [run for run in runs if run.kind == self.kind and run.id != shown]:
                return found
            raise InputError(f"there is no other {self.kind} run to compare with")

        def ask(runs: list[RunState]) -> object:
            return self.app.push_screen(Picker(f"compare run {shown} with", _RUNS, runs, choose))

        def choose(other: RunState) -> None:
            open_comparison(self.app, (other.id, shown))

        self.app.in_background(others, ask)

    def _step(self, older: bool) -> None:
        assert self.state
        here, folders = int(self.state.id), all_folders()
        before = [folder for folder in folders if int(folder.id) < here]
        after = [folder for folder in reversed(folders) if int(folder.id) > here]
        if found := self._first_of_kind(before if older else after):
            self.open_run(found)
        else:
            self.notify(f"There is no {'older' if older else 'newer'} {self.kind} run.")

    def _first_of_kind(self, folders: list[RunFolder]) -> str | None:
        for folder in folders[:_LOOK_BACK]:
            with suppress(InputError, OSError):
                first = next(JournalReader(folder.journal).read_new(), None)
                if isinstance(first, Created) and first.spec.get("kind") == self.kind:
                    return folder.id
        return None
