"""The Search tab: set a search up on the left, and watch it on the right."""

import math

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.timer import Timer

from mpconsole.core.measure.models import default_model
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.spec import RunSpec, revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Confirm
from mpconsole.tui.console.run_view import KindView, ViewContext, already_launching, cannot_rerun
from mpconsole.tui.console.search import figures
from mpconsole.tui.console.search.settings import SearchForms
from mpconsole.tui.console.search.weight_map import WeightMap
from mpconsole.tui.console.widgets.plot import Chart, Plot, compact
from mpconsole.tui.console.widgets.table import Table

_NUDGE_SECONDS = 0.8  # presses of + or - within this time make one rerun


def _nudged(spec: SearchSpec, up: int) -> dict[str, float]:
    """A goal one step stricter, or one step looser."""
    if spec.share is not None:
        return {"share": round(min(1, max(0, spec.share - 0.05 * up)), 4)}
    if spec.threshold is not None and spec.is_fraction():
        return {"threshold": round(min(1, max(0, spec.threshold + 0.001 * up)), 10)}
    if spec.threshold is not None:
        return {"threshold": round(min(100, max(0, spec.threshold + up)), 2)}
    return {"relative": round(min(1, max(0, spec.kept + 0.01 * up)), 4)}


class _Curve(Plot):
    @action("plot.open", "enter", "measure", "Measure this point, and export it", footer=True)
    def open_point(self) -> None:
        if self.points:
            super().open_point()


class SearchView(KindView):
    kind = "search"

    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self.settings = SearchForms(SearchSpec(model=default_model()), self._show_map)
        self.plot = _Curve("Accuracy", empty="Trials and the predicted curve show here.")
        self.trials: Table[figures.TrialLine] = Table(
            "Trials", [], lambda line: line.number, empty="None yet.", follow=True, id="trials"
        )
        self.map = WeightMap(self._toggle_pins)
        self._results: SearchResults | None = None
        self._picked: figures.Pick | None = None
        self._nudge: tuple[SearchSpec, Timer] | None = None

    def compose(self) -> ComposeResult:
        with Horizontal(id="above"):
            yield self.settings
            with Vertical():
                yield self.status
                yield Horizontal(self.plot, self.trials)
        yield Horizontal(self.map, self.log_view, id="below")

    def draft(self) -> SearchSpec:
        return self.settings.spec

    def selected_trial(self) -> Trial | None:
        line = self.trials.current
        return line.row.trial if line and line.row and self._picked else None

    def show(self, state: RunState | None) -> None:
        before, results = self._results, SearchResults(state) if state else None
        self._results = results
        if not (before and before.state is state):
            self._open(results)
        if results and results.start and not self.map.plan:
            self.map.show_model(plan := results.start)
            size = f"{len(plan.weights)} weights · {compact(plan.elements)}"
            self.settings.describe_model(results.spec.model, size)
        if results:
            lines, spec = figures.lines_of(results), results.spec
            metric = "figure" if spec.pattern else spec.metric_name.removeprefix("TOP1 ")
            self.trials.set_rows(lines, figures.columns_for(metric, spec.emulated))
            self.plot.show(figures.chart_of(results, lines))
        self._show_map()

    def _open(self, results: SearchResults | None) -> None:
        self._picked = None
        self.trials.set_rows([])
        self.plot.show(Chart())
        self.map.show_model(None)
        if results:
            spec = results.spec
            self.plot.set_title(spec.metric_name + (" · emulated" if spec.emulated else ""))
        self._adopt(self.spec_to_carry_on())

    def _adopt(self, spec: RunSpec | None) -> None:
        if isinstance(spec, SearchSpec):
            self.settings.adopt(spec)

    def _show_map(self) -> None:
        results = self._results
        if not (results and results.start):
            self.map.show_config("", (), set())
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
        self.map.show_config(what, (weight.name for weight in plan.lowered), pinned)

    def _draft_fits_run(self) -> bool:
        draft, ran = self.draft(), self._results and self._results.spec
        return bool(ran and (draft.model, draft.target) == (ran.model, ran.target))

    def _toggle_pins(self, names: set[str]) -> None:
        from mpconsole.tui.console.search.pins import toggled

        assert self.map.plan
        if not self._draft_fits_run():
            self._adopt(self.stored_spec())
        self.settings.change({"pin": toggled(self.draft().pin, names, self.map.plan.groups)})
        self.notify(self.app.with_keys("{run.start} starts a search with these pins.").plain)

    def on_rows_highlighted(self, event: Table.Highlighted) -> None:
        if event.table is self.trials and self.trials.has_focus:
            self._pick_current_trial()

    def on_descendant_focus(self) -> None:
        if self.trials.has_focus:
            self._pick_current_trial()
        elif self.settings.has_focus_within and self._picked:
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

    def on_plot_selected(self, event: Plot.Selected) -> None:
        if obstacle := cannot_rerun(self):
            self.notify(f"Cannot measure this: {obstacle}.", severity="warning")
            return
        share = math.floor(event.point.payload.share * 1e6) / 1e6  # --share means "at least"
        question = f"Measure the config with {figures.percent(share)} lowered, and export it?"
        self.app.push_screen(Confirm("Measure", question, lambda: self.rerun({"share": share})))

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
        if not self._results:
            self.settings.change(_nudged(self.draft(), up))
            return
        spec, state = self._results.spec, self.state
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

    @action("search.goal", "t", "goal", "Set the threshold, or the share to lower")
    async def pick_goal(self) -> None:
        await self.settings.pick_goal()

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
