"""The list of runs, with the one under the cursor and the devices below it."""

import os
import time
from pathlib import Path

from textual.app import ComposeResult

from mpconsole.core.files import cache
from mpconsole.core.files.home import private_folder
from mpconsole.core.quantities import Ranges, byte_size, clock, date_and_time, plural
from mpconsole.core.runs import control
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Confirm
from mpconsole.tui.console.pages import Page
from mpconsole.tui.console.run_view import RunView, ViewContext
from mpconsole.tui.console.runs.devices import DevicePane
from mpconsole.tui.console.runs.listing import Listing, RunLine, line_of
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Table

_SLICE_SECONDS = 0.008
_SETTLING_SECONDS = 3.0  # a new folder gets its journal a moment after it is made
_UNKNOWN = ("?", look.BAD)


def _what(line: RunLine) -> str:
    return " · ".join(filter(None, (line.name, line.title)))


_COLUMNS: list[Column[RunLine]] = [
    Column("run", lambda line: line.id, right=True),
    Column("kind", lambda line: line.kind),
    Column(
        "status",
        lambda line: line.status,
        lambda status: f"{look.STATUSES.get(status, _UNKNOWN)[0]} {status}",
        lambda line: look.STATUSES.get(line.status, _UNKNOWN)[1],
    ),
    Column("time", lambda line: line.seconds, clock, right=True, optional=True),
    Column("started", lambda line: line.created, date_and_time, look.MUTED, optional=True),
    Column(
        "what",
        _what,
        style=lambda line: look.HEADING if line.name else "",
        flexible=True,
        narrowest=20,
    ),
    Column("result", lambda line: line.result, flexible=True, narrowest=20),
]


def _cannot_delete(view: "RunsView") -> str:
    going = (line for line in view.table.chosen if line.status in ("queued", "running"))
    told = (f"run {line.id} is {line.status}: cancel it first" for line in going)
    return next(told, view.table.why_none_chosen)


def _too_few(view: "RunsView") -> str:
    return "" if len(view.table.marked) > 1 else "mark two or more runs first"


def _cache_in_use(view: "RunsView") -> str:
    return "a run may be using it" if view.context.active_runs else ""


class RunsView(RunView):
    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        empty = "No runs yet. Press {tab.search} to set up a first search."
        self.table = Table("Runs", _COLUMNS, lambda line: line.id, empty=empty, id="runs")
        self.devices = DevicePane()
        self._listing = Listing()
        self._scanning = False
        self._seen: object = None
        self.pages = {
            "table": Page("Runs", (self.table, self.status)),
            "result": Page("Result", (self.status,)),
            "detail": Page("Devices", (self.devices,)),
            "log": Page("Log", (self.log_view,)),
        }

    def compose(self) -> ComposeResult:
        yield self.page_bar()
        yield self.table
        yield self.status
        yield self.log_view
        yield self.devices

    def on_mount(self) -> None:
        self.turn_to("table")

    def stage(self) -> str:
        return self.page

    def on_hide(self) -> None:
        self._seen = None

    def tick(self) -> None:
        super().tick()
        self.devices.show(self.context.devices)
        going = self.context.active_runs.newest_first()
        changed = private_folder("runs").stat().st_mtime
        seen = (changed, 0 < time.time() - changed < _SETTLING_SECONDS, [s.id for s in going])
        if seen != self._seen and not self._scanning:
            self._seen = seen
            self._scan()
        elif any([self._listing.note(state) for state in going]):  # noqa: C419
            self.table.set_rows(self._listing.lines)

    def _scan(self) -> None:
        self._scanning = self._listing.scan(_SLICE_SECONDS)
        if self._scanning:
            self.set_timer(0.001, self._scan)
        elif long := self._listing.take_long():
            self.app.in_background(lambda: list(map(line_of, long)), self._list_long)
        # Until the scan ends, the table only needs enough rows to fill the pane.
        if not self._scanning or len(self.table.rows) < self.app.size.height:
            self.table.set_rows(self._listing.lines)

    def _list_long(self, lines: list[RunLine]) -> None:
        self._listing.fill_in(lines)
        self.table.set_rows(self._listing.lines)

    def show(self, state: RunState | None) -> None:
        if state and self._listing.note(state):
            self.table.set_rows(self._listing.lines)

    def open_run(self, id: str | None) -> None:
        super().open_run(id)
        if self.run_id:
            self.table.go_to(int(self.run_id))

    def on_rows_highlighted(self) -> None:
        line = self.table.current
        if line and self.run_id != str(line.id):
            self.open_run(str(line.id))

    async def on_rows_selected(self, event: Table.Selected) -> None:
        if event.table is not self.table:
            return
        if not await self.context.show_in_its_tab(str(event.row.id), event.row.kind) and self.state:
            self.go_to_page("result")
            self.screen.maximize(self.status, container=False)

    @action("runs.compare", "C", "compare", "Compare marked runs", footer=True, unless=_too_few)
    def compare(self) -> None:
        from mpconsole.tui.console.dialogs.comparison import open_comparison

        open_comparison(self.app, [str(id) for id in self.table.marked])

    @action(
        "runs.delete",
        "D",
        "delete",
        "Delete this run, or those marked",
        footer=True,
        unless=_cannot_delete,
    )
    async def ask_to_delete(self) -> None:
        lines, hidden = self.table.chosen, len(self.table.marked) - len(self.table.chosen)
        named = f"{plural('run', len(lines))} {Ranges.of(line.id for line in lines)}"

        def delete() -> list[Path]:
            states = (control.open_run(str(line.id)) for line in lines)
            return [copy for state in states for copy in control.delete(state)]

        def deleted(kept: list[Path]) -> None:
            self.tick()
            where = f" Your old files are kept in {os.path.commonpath(kept)}" if kept else ""
            self.notify(f"Deleted {named}.{where}")

        question = f"Delete {named}, with the logs? Exports stay, as do copies of your own files."
        if hidden > 0:
            question += f" So does what is marked but hidden by the filter ({hidden})."
        listed = [f"{line.id}  {line.kind}  {_what(line)}" for line in lines]
        await self.app.push_screen(
            Confirm("Delete", question, lambda: self.app.in_background(delete, deleted), listed)
        )

    @action("runs.clean", "K", "clean the cache", "Empty the cache", unless=_cache_in_use)
    def ask_to_clean(self) -> None:
        def ask(size: int) -> object:
            def proceed() -> None:
                self.app.in_background(
                    control.clear_cache, lambda _: self.notify(f"Freed {byte_size(size)}.")
                )

            question = (
                f"Delete {byte_size(size)} of cached references, scores, roundings and trials? "
                "They are made again when needed. Runs and exports stay."
            )
            return self.app.push_screen(Confirm("Clean the cache", question, proceed))

        self.app.in_background(cache.size, ask)
