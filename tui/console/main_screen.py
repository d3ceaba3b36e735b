"""The tabs, the header and the footer, and the one clock that keeps them current."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, cast

from textual import getters
from textual.app import ComposeResult
from textual.containers import Container
from textual.screen import Screen

from mpconsole.core.errors import InputError
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.recovery import recover_all
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console.actions import ActionApp, action
from mpconsole.tui.console.activity import ActiveRuns, DeviceWatch
from mpconsole.tui.console.widgets.bars import Footer, Header

if TYPE_CHECKING:
    from mpconsole.tui.console.kind_view import KindView
    from mpconsole.tui.console.run_view import RunView
_BUSY_SECONDS, _IDLE_SECONDS = 0.25, 1.0


@dataclass(frozen=True)
class Tab:
    """Its view's module is imported when the tab is first shown."""

    title: str
    module: str
    view: str

    def view_class(self) -> "type[RunView]":
        module = import_module(f"mpconsole.tui.console.{self.module}")
        return getattr(module, self.view)  # type: ignore[no-any-return]


TABS = {
    "search": Tab("Search", "search.view", "SearchView"),
    "tune": Tab("Autotune", "autotune.view", "AutotuneView"),
    "bench": Tab("Bench", "bench.view", "BenchView"),
    "runs": Tab("Runs", "runs.view", "RunsView"),
    "eval": Tab("Eval", "eval.view", "EvalView"),
}
# The tab that shows each kind of run. The others show in the list of runs.
_TAB_OF_KIND = {
    "search": "search",
    "tune": "tune",
    "bench": "bench",
    "eval": "eval",
    "score": "eval",
}


class MainScreen(Screen[None], inherit_bindings=False):
    if TYPE_CHECKING:
        app = getters.app(ActionApp)

    def __init__(self, app: ActionApp, tab: str, opened: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self.active_runs = ActiveRuns()
        self.devices = DeviceWatch(app, self.show_header)
        self.tab, self._opened = tab, opened
        self.ready = asyncio.Event()
        self._views: dict[str, RunView] = {}
        self._header = Header("tab", {name: tab.title for name, tab in TABS.items()}, self.show_tab)

    @property
    def view(self) -> "RunView | None":
        return self._views.get(self.tab)

    @property
    def is_starting(self) -> bool:
        return any(view.is_starting for view in self._views.values())

    def compose(self) -> ComposeResult:
        yield self._header
        yield Container(id="views")
        yield Footer()

    def on_mount(self) -> None:
        self._header.show(self.tab, "")
        self.call_after_refresh(self._open_first_tab)  # so the frame does not wait for its imports

    async def _open_first_tab(self) -> None:
        try:
            self.active_runs.poll()
            if not self.tab and (running := self.active_runs.newest_first()):
                if not await self.show_in_its_tab(running[0].id, running[0].kind):
                    (await self.show_tab("runs")).open_run(running[0].id)
            else:
                await self.show_tab(self.tab or "search")
            self._tick()
            await self._opened()
            self.call_after_refresh(self.devices.want_readings)
        finally:
            self.ready.set()

    async def show_tab(self, name: str) -> "RunView":
        self.minimize()
        if self.view:
            self.view.last_focus, self.view.display = self.focused, False
        if name not in self._views:
            from mpconsole.tui.console.run_view import ViewContext

            context = ViewContext(self.active_runs, self.devices, self.show_in_its_tab, self.set_up)
            view = TABS[name].view_class()(context)
            await self.query_one("#views").mount(view)
            self._views[name] = view
        view, self.tab = self._views[name], name
        view.display = True
        view.tick()
        self.set_focus(view.focus_to_resume())
        self.show_header()
        self.app.refresh_keys()
        return view

    async def show_in_its_tab(self, id: str, kind: str) -> bool:
        if kind in _TAB_OF_KIND:
            (await self.show_tab(_TAB_OF_KIND[kind])).open_run(id)
        return kind in _TAB_OF_KIND

    async def set_up(self, spec: RunSpec, what: str) -> None:
        """Put a spec in the settings of its tab, ready to start."""
        view = cast("KindView", await self.show_tab(_TAB_OF_KIND[spec.kind]))
        view.take_draft(spec)
        self.notify(self.app.with_keys(f"{{run.start}} starts {what}.").plain)

    def _tick(self) -> None:
        try:
            for state in self.active_runs.poll():
                self._announce(state)
            self.devices.poll_holders()
            if self.view:
                self.view.tick()
        except (InputError, OSError) as error:  # as when a shared home is away for a moment
            self.notify(str(error), severity="error")
        self.show_header()
        self.set_timer(_BUSY_SECONDS if self.active_runs else _IDLE_SECONDS, self._tick)

    def show_header(self) -> None:
        statuses = [state.status for state in self.active_runs.newest_first()]
        counts = [f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)]
        self._header.show(
            self.tab, " · ".join(filter(None, (self.devices.summary, ", ".join(counts))))
        )

    def _announce(self, state: RunState) -> None:
        self.app.bell()
        result = "".join(kind_named(state.kind).summary(state)[:1])
        told = state.reason or (result if state.status == "done" else "")
        self.notify(
            f"Run {state.id} {state.status}{': ' if told else '.'}{told}",
            severity="information" if state.status in ("done", "cancelled") else "warning",
        )
        if state.status == "interrupted":
            self.app.in_background(recover_all, lambda _: None)

    @action("tab.search", "1", "search", "Go to the Search tab")
    async def show_search(self) -> None:
        await self.show_tab("search")

    @action("tab.tune", "2", "autotune", "Go to the Autotune tab")
    async def show_autotune(self) -> None:
        await self.show_tab("tune")

    @action("tab.bench", "3", "bench", "Go to the Bench tab")
    async def show_bench(self) -> None:
        await self.show_tab("bench")

    @action("tab.runs", "4", "runs", "Go to the Runs tab")
    async def show_runs(self) -> None:
        await self.show_tab("runs")

    # 5 to 9 are a tab's pages.
    @action("tab.eval", "0", "eval", "Go to the Eval tab: verdict, blame, sensitivity")
    async def show_eval(self) -> None:
        await self.show_tab("eval")

    @action("stats.open", "L", "stats log", "Open a log of quantisation statistics")
    async def open_stats_log(self) -> None:
        from mpconsole.tui.console.stats import StatsScreen

        await self.app.push_screen(StatsScreen())
