"""The Search tab: set a search up, watch its trials, and read its result."""

import math

from textual import events
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.timer import Timer

from mpconsole.core.measure.models import default_model
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.results import next_step
from mpconsole.core.runs.spec import RunSpec, revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.goal import Requirement
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Confirm
from mpconsole.tui.console.kind_view import KindView
from mpconsole.tui.console.pages import Page
from mpconsole.tui.console.run_view import ViewContext, already_launching, cannot_rerun, no_run
from mpconsole.tui.console.search import figures
from mpconsole.tui.console.search.settings import SearchForm
from mpconsole.tui.console.search.weight_map import WeightMap
from mpconsole.tui.console.widgets.plot import Chart, Plot, compact
from mpconsole.tui.console.widgets.table import Table

_NUDGE_SECONDS = 0.8  # presses of + or - within this time make one rerun


def _nudged(spec: SearchSpec, up: int) -> dict[str, object]:
    """A goal one step stricter on accuracy, or one step looser."""
    if spec.share is not None:
        return {"share": round(min(1, max(0, spec.share - 0.05 * up)), 4)}
    if spec.fit is not None:
        return {"fit": float(f"{spec.fit * 1.02**up:.3g}")}
    if spec.threshold is not None and spec.pattern and spec.threshold <= 1:
        return {"threshold": round(min(1, max(0, spec.threshold + 0.001 * up)), 10)}
    if spec.threshold is not None:
        return {"threshold": round(min(100, max(0, spec.threshold + up)), 2)}
    if spec.is_relative:
        return {"relative": round(min(1, max(0, spec.kept + 0.01 * up)), 4)}
    required = [Requirement.parse(text, spec.figure) for text in spec.require]
    first = next((each for each in required if not each.figure.cost), required[0])
    nudged = str(first.stricter(up))
    return {
        "require": [
            nudged if r is first else t for r, t in zip(required, spec.require, strict=True)
        ]
    }


def _starts_highest(view: "SearchView") -> str:
    offered = view.results and view.results.wider_levels
    return cannot_rerun(view) or ("" if offered else "this run's baseline has not missed its goal")


def _no_trial(view: "SearchView") -> str:
    return no_run(view) or (
        "" if view.selected_trial() else "pick a trial in the table or the plot"
    )


class _Curve(Plot):
    @action(
        "plot.open", "enter", "export", "Export this point, measured first if need be", footer=True
    )
    def open_point(self) -> None:
        if self.points:
            super().open_point()


class SearchView(KindView):
    kind = "search"

    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self.settings = SearchForm(SearchSpec(model=default_model()), self._draft_changed)
        self.plot = _Curve("Accuracy", empty="Trials show here, by cost and accuracy.")
        self.trials: Table[figures.TrialLine] = Table(
            "Trials", [], lambda line: line.number, empty="None yet.", follow=True, id="trials"
        )
        self.map = WeightMap(self._toggle_pins)
        self.results: SearchResults | None = None
        self._picked: figures.Pick | None = None
        self._nudge: tuple[SearchSpec, Timer] | None = None
        self.pages = {
            "settings": Page("Settings", (self.settings, self.status)),
            "table": Page("Trials", (self.trials, self.status)),
            "result": Page("Result", (self.status,)),
            "detail": Page("Chart", (self.plot, self.map)),
            "log": Page("Log", (self.log_view,)),
        }

    def compose(self) -> ComposeResult:
        yield self.page_bar()
        with Container(classes="row"):
            yield self.settings
            with Vertical():
                yield self.status
                yield Container(self.plot, self.trials, classes="row")
        yield Container(self.map, self.log_view, id="below", classes="row")

    def draft(self) -> SearchSpec:
        return self.settings.spec

    def stage(self) -> str:
        return "result" if self.state and not self.state.active else super().stage()

    def next_step(self, state: RunState) -> str:
        results = self.results
        if results and results.wider_levels:
            return f"{{search.wider}} searches from bf16 down: {results.wider_levels}"
        if state.status == "unmet":
            return "{search.looser} loosens the goal, and reruns"
        if not (results and state.status == "done"):
            return ""
        if results.start and results.start.target.writes_gguf:
            return next_step(state)
        test = ", {search.device} then {run.start} runs it on your card" * results.spec.emulated
        usual = "{run.export} exports it, {run.evaluate} evaluates it, {run.sample} shows its text"
        return usual + test

    def selected_trial(self) -> Trial | None:
        line = self.trials.current
        return line.row.trial if line and line.row and self._picked else None

    def show(self, state: RunState | None) -> None:
        before, results = self.results, SearchResults(state) if state else None
        self.results = results
        if not (before and before.state is state):
            self._open(results)
        if results and results.start and not self.map.plan:
            self.map.show_model(plan := results.start)
            size = f"weights · {compact(plan.elements)}" if plan.inventory.sized else "modules"
            self.settings.describe_model(results.spec, f"{len(plan.weights)} {size}")
        if results:
            self.trials.set_rows(figures.lines_of(results), figures.columns_for(results))
            self.plot.show(figures.chart_of(results))
            at_end = self.trials.cursor == len(self.trials.rows) - 1
            if results.best and not results.state.active and at_end:
                self.trials.go_to(results.best.row.number)
        self._show_map()

    def _open(self, results: SearchResults | None) -> None:
        self._picked = None
        self.trials.set_rows([])
        self.plot.show(Chart())
        self.map.show_model(None)
        if results:
            spec = results.spec
            self.plot.set_title(spec.metric_name + (" · emulated" if spec.emulated else ""))
        self.adopt(self.spec_to_carry_on())

    def adopt(self, spec: RunSpec | None) -> None:
        if isinstance(spec, SearchSpec):
            self.settings.adopt(spec)

    def _draft_changed(self) -> None:
        self._show_map()
        if self.screen.focused is not self.map:  # which shows its own change
            self.turn_to("settings")

    def _show_map(self) -> None:
        results = self.results
        if not (results and results.start):
            self.map.show_config("", None, set())
            return
        what, config = "start", LadderPoint(0)
        if pick := self._picked:
            what, config = f"trial {pick.number}" if pick.number else "predicted", pick.config
        elif results.best:
            what, config = "best", results.best.point
        plan = results.plan(config) if results.ladder else results.start
        pinned = set()
        if globs := (self.draft() if self._draft_fits_run() else results.spec).pin:
            from mpconsole.tui.console.search.pins import pinned_by

            pinned = pinned_by(globs, results.start.groups)
        self.map.show_config(what, plan, pinned)

    def _draft_fits_run(self) -> bool:
        draft, ran = self.draft(), self.results and self.results.spec
        return bool(
            ran
            and all(getattr(draft, n) == getattr(ran, n) for n in ("model", "modules", "target"))
        )

    def _toggle_pins(self, names: set[str]) -> None:
        from mpconsole.tui.console.search.pins import toggled

        assert self.map.plan
        if not self._draft_fits_run():
            self.adopt(self.stored_spec())
        self.settings.change({"pin": toggled(self.draft().pin, names, self.map.plan.groups)})
        self.notify(self.app.with_keys("{run.start} starts a search with these pins.").plain)

    def on_rows_highlighted(self, event: Table.Highlighted) -> None:
        if event.table is self.trials and self.trials.has_focus:
            self._pick_current_trial()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if self.trials.has_focus:
            self._pick_current_trial()
        elif self.settings.has_focus and self._picked:
            self._pick(None)

    def _pick_current_trial(self) -> None:
        if line := self.trials.current:
            self._pick(figures.Pick(line.config, line.share or 0, line.number))

    def on_plot_highlighted(self, event: Plot.Highlighted) -> None:
        self.trials.go_to(event.point.payload.number)
        self._pick(event.point.payload)

    def _pick(self, pick: figures.Pick | None) -> None:
        self._picked = pick
        if not self.plot.has_focus:
            self.plot.go_to(pick)
        self.show_log_of(self.selected_trial() if pick and pick.number else None)
        self._show_map()

    async def on_rows_selected(self) -> None:
        await self.app.attempt(self.open_log)

    async def on_plot_selected(self, event: Plot.Selected) -> None:
        if event.point.payload.number:
            await self.app.attempt(self.export_trial)
            return
        if obstacle := cannot_rerun(self):
            self.notify(f"Cannot measure this: {obstacle}.", severity="warning")
            return
        share = math.floor(event.point.payload.share * 1e6) / 1e6  # --share means "at least"
        question = f"Measure the config with {figures.percent(share)} lowered, and export it?"
        goal = {"share": share, "require": None, "minimize": None}
        await self.app.push_screen(Confirm("Measure", question, lambda: self.rerun(goal)))

    @action("search.export", "E", "export trial", "Export the picked trial", unless=_no_trial)
    async def export_trial(self) -> None:
        assert self._picked
        await self.export(self._picked.number)

    @action(
        "search.wider", "b", "from bf16", "Rerun with bf16 above the levels", unless=_starts_highest
    )
    def start_higher(self) -> None:
        assert self.results
        self.rerun({"levels": self.results.wider_levels})

    @action(
        "search.stricter",
        "+ =",
        "stricter",
        "Raise the threshold and rerun",
        footer=True,
        unless=already_launching,
    )
    def raise_threshold(self) -> None:
        self._nudge_goal(1)

    @action(
        "search.looser",
        "-",
        "looser",
        "Lower the threshold and rerun",
        footer=True,
        unless=already_launching,
    )
    def lower_threshold(self) -> None:
        self._nudge_goal(-1)

    def _nudge_goal(self, up: int) -> None:
        if not self.results:
            self.settings.change(_nudged(self.draft(), up))
            return
        spec, state = self.results.spec, self.state
        if self._nudge:
            spec, timer = self._nudge
            timer.stop()
        changes = _nudged(spec, up)

        def rerun() -> None:
            self._nudge = None
            if self.state is state and not self.is_starting:
                self.rerun(changes)

        spec = revised(spec, changes)
        self._nudge = (spec, self.set_timer(_NUDGE_SECONDS, rerun))
        self.notify(f"Rerunning to {spec.goal_text}…")

    @action("search.model", "M", "model", "Choose the model")
    async def pick_model(self) -> None:
        await self.settings.pick_model()

    @action("search.goal", "t", "goal", "Set the accuracy to keep, a size, or a speed to seek")
    async def pick_goal(self) -> None:
        await self.settings.pick_goal()

    @action("search.levels", "v", "levels", "Choose the precisions to search among")
    async def pick_levels(self) -> None:
        await self.settings.pick_levels()

    @action("search.device", "d", "device", "Choose the emulator, or your own test")
    async def pick_device(self) -> None:
        await self.settings.pick_device()

    @action("search.round", "u", "round", "Switch error-compensated rounding on or off")
    def toggle_round(self) -> None:
        self.settings.change({"round": not self.draft().round})

    @action("search.policy", "p", "policy", "Edit the starting policy", footer=True)
    async def edit_policy(self) -> None:
        from mpconsole.tui.console.policy.editor import PolicyEditor

        def use(policy: str | None) -> None:
            if policy is not None:
                self.settings.change({"policy": policy})

        await self.app.push_screen(PolicyEditor(self.draft(), self.context.active_runs), use)
