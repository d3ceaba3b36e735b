"""The tab of one kind of run: it starts such runs, and steps through the earlier ones."""

from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import RunFolder, all_folders
from mpconsole.core.runs.journal import Created, JournalReader
from mpconsole.core.runs.spec import RunSpec
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.run_view import RunView, already_launching, no_run

_LOOK_BACK = 200  # runs; older ones open from the Runs tab


class KindView(RunView):
    kind: ClassVar[str]
    other_kinds: ClassVar[tuple[str, ...]] = ()  # that it shows too

    @abstractmethod
    def draft(self) -> RunSpec:
        """The spec that the start key would run. May raise InputError."""

    def adopt(self, spec: RunSpec | None) -> None:
        """Let the settings take this over, if it is of their kind."""

    def take_draft(self, spec: RunSpec) -> None:
        """Show the settings, with a spec that another tab has made."""
        if self.state is None:  # a run that is still being read would bring its own settings
            self.open_run(None)
        self.adopt(spec)
        self.go_to_page("settings")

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
        going = [s.id for s in self.context.active_runs.newest_first() if self._shows(s.kind)]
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
        from mpconsole.tui.console.dialogs.comparison import compare_with_another

        assert self.state
        compare_with_another(self.app, self.state.kind, [self.state.id])

    def _step(self, older: bool) -> None:
        assert self.state
        here, folders = int(self.state.id), all_folders()
        before = [folder for folder in folders if int(folder.id) < here]
        after = [folder for folder in reversed(folders) if int(folder.id) > here]
        if found := self._first_of_kind(before if older else after):
            self.open_run(found)
        else:
            self.notify(f"There is no {'older' if older else 'newer'} {self.kind} run.")

    def _shows(self, kind: object) -> bool:
        return kind in (self.kind, *self.other_kinds)

    def _first_of_kind(self, folders: list[RunFolder]) -> str | None:
        for folder in folders[:_LOOK_BACK]:
            with suppress(InputError, OSError):
                first = next(JournalReader(folder.journal).read_new(), None)
                if isinstance(first, Created) and self._shows(first.spec.get("kind")):
                    return folder.id
        return None
