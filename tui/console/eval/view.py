"""The Eval tab: measure a checkpoint or a config, read the verdict, and see what is to blame."""

from textual.app import ComposeResult
from textual.containers import Container

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import default_model
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.next_runs import score_like
from mpconsole.core.search.spec import EvalSpec
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.eval.blame_map import BlameMap
from mpconsole.tui.console.eval.blame_table import BlameTable
from mpconsole.tui.console.eval.settings import EvalForm
from mpconsole.tui.console.eval.shares import Shares
from mpconsole.tui.console.kind_view import KindView
from mpconsole.tui.console.pages import Page
from mpconsole.tui.console.run_view import ViewContext, already_launching, no_run
from mpconsole.tui.console.widgets.table import Rows

_BEFORE_ANY_RUN = "Each weight's part of the KL shows here. {eval.score} ranks a model's weights."


def _no_blame(view: "EvalView") -> str:
    state = view.state
    if state is None or view.shares:
        return no_run(view)
    if state.active:
        return "the blame comes at the end of the run"
    if state.kind == "eval":
        spec = state.spec(EvalSpec)
        if not spec.emulated:
            return "only the emulator finds the blame"
        if not spec.blame:
            return f"run {state.id} was asked for no blame"
    return f"run {state.id} has no blame"


def _no_culprits(view: "EvalView") -> str:
    if view.state and view.state.kind == "score":
        return "a ranking has no culprits"
    return _no_blame(view)


class EvalView(KindView):
    kind = "eval"
    other_kinds = ("score",)

    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self.settings = EvalForm(EvalSpec(model=default_model()), lambda: self.turn_to("settings"))
        self.table = BlameTable()
        self.map = BlameMap()
        self.shares: Shares | None = None
        self._shown: RunState | None = None
        self.pages = {
            "settings": Page("Settings", (self.settings, self.status)),
            "table": Page("Blame", (self.table,)),
            "result": Page("Verdict", (self.status,)),
            "detail": Page("Map", (self.map,)),
            "log": Page("Log", (self.log_view, self.status)),
        }

    def compose(self) -> ComposeResult:
        yield self.page_bar()
        yield Container(self.settings, self.status, id="verdict", classes="row")
        yield Container(self.table, self.map, classes="row")
        yield self.log_view

    def draft(self) -> EvalSpec:
        return self.settings.spec

    def adopt(self, spec: RunSpec | None) -> None:
        if isinstance(spec, EvalSpec):
            self.settings.adopt(spec)

    def stage(self) -> str:
        if not self.run_id:
            return "settings"
        if self.state and self.state.active:
            return "log"
        return "table" if self.shares and self.shares.blame.measured is None else "result"

    def next_step(self, state: RunState) -> str:
        if state.active or not self.shares:
            return super().next_step(state)
        if state.kind == "score":
            return "{page.table} ranks the weights, {page.detail} maps them"
        return "{page.table} lists the blame, {eval.raise} raises the culprits"

    def show(self, state: RunState | None) -> None:
        if state is not self._shown:
            self._shown = state
            self.adopt(self.spec_to_carry_on())
        blame = facts.BLAME.of(state) if state else None
        if blame and not blame.parts:
            blame = None
        if blame != (self.shares.blame if self.shares else None):
            stored = facts.PLAN.of(state) if state and blame else None
            self.shares = Shares(blame, stored.inventory if stored else None) if blame else None
            self.table.show(self.shares)
            self.map.show(self.shares)
        why = _no_blame(self)
        for pane in (self.table, self.map):
            pane.empty = f"{why[:1].upper()}{why[1:]}." if state else _BEFORE_ANY_RUN
            pane.redraw()

    def on_rows_highlighted(self, event: Rows.Highlighted) -> None:
        if event.table is self.table and (line := self.table.current):
            self.map.go_to_weight(line.worst_weight)

    def on_rows_selected(self, event: Rows.Selected) -> None:
        if event.table is self.table:
            self.map.go_to_weight(event.row.worst_weight)
            self.go_to_page("detail")

    def start_draft(self) -> None:
        spec = self.draft()
        if spec.emulated and not (spec.checkpoint or spec.config or spec.rules):
            self.settings.go_to("checkpoint")
            self.go_to_page("settings")
            raise InputError("Say what to measure first: a checkpoint, a config or rules.")
        self.start(spec)

    @action("eval.model", "M", "model", "Choose the original model")
    def pick_model(self) -> object:
        return self.settings.ask_for("model")

    @action("eval.checkpoint", "p", "checkpoint", "Choose the checkpoint to evaluate")
    def ask_checkpoint(self) -> object:
        return self.settings.ask_for("checkpoint")

    @action("eval.require", "t", "require", "Set the bounds that the verdict is judged by")
    def ask_requirements(self) -> object:
        return self.settings.ask_for("require")

    @action("page.table", "6", "blame", "Go to the blame or the sensitivity, as a table")
    def show_table(self) -> None:
        super().show_table()

    @action("page.result", "7", "verdict", "Go to the verdict")
    def show_result(self) -> None:
        super().show_result()

    @action("page.detail", "8", "map", "Go to the blame or the sensitivity, as a map")
    def show_detail(self) -> None:
        super().show_detail()

    @action(
        "eval.raise",
        "f",
        "raise culprits",
        "Set up the search that keeps the culprits higher",
        footer=True,
        unless=_no_culprits,
    )
    def raise_culprits(self) -> None:
        from mpconsole.core.search.culprits import raising_search

        assert self.state
        state = RunState.load(self.state.folder)  # the thread gets a state of its own

        async def offer(spec: RunSpec | None) -> None:
            if spec is None:
                raise InputError(f"No search of ours can raise the culprits of run {state.id}.")
            await self.context.set_up(spec, f"this search, which raises run {state.id}'s culprits")

        self.app.in_background(lambda: raising_search(EvalResults(state)), offer)

    @action(
        "eval.score",
        "w",
        "rank weights",
        "Rank the model's weights by sensitivity (score)",
        unless=already_launching,
    )
    async def edit_score(self) -> None:
        await self.edit_spec(score_like(self.draft()))
