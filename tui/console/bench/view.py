"""The Bench tab: pick a sweep, see its plan, then watch its cases come in."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from textual.app import ComposeResult
from textual.containers import Container, Vertical

from mpconsole.core.bench.kind import failed_cases, rerun_cases
from mpconsole.core.bench.plan import EntryPlan, SweepPlan, plan_sweep
from mpconsole.core.bench.results import CaseResult, parameters_text, sweep_in
from mpconsole.core.bench.spec import BenchSpec, shipped_sweeps
from mpconsole.core.bench.sweep import Sweep
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import MAX_YAML_BYTES
from mpconsole.core.files.reading import read_text
from mpconsole.core.runs import control
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.spec import REMOTE_SETTINGS, revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.completion import paths
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.bench import figures
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.kind_view import KindView
from mpconsole.tui.console.pages import Page
from mpconsole.tui.console.run_view import ViewContext, cannot_rerun
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.form import Form, spec_field
from mpconsole.tui.console.widgets.plot import Plot
from mpconsole.tui.console.widgets.table import Rows, Table

SweepChoice = tuple[str, str]  # what `--config` takes, and a description

_MOST_FILES = 500
_SWEEP_COLUMNS: list[Column[SweepChoice]] = [
    Column("", lambda choice: choice[0]),
    Column("", lambda choice: choice[1], style=look.MUTED, flexible=True),
]


def find_sweeps() -> list[SweepChoice]:
    """Reads files, so it is for a background thread."""
    shipped = shipped_sweeps().items()
    choices = [(name, _description(read_text(path))) for name, path in shipped]
    nearby = chain.from_iterable(Path().glob(f"{'*/' * depth}*.y*ml") for depth in range(3))
    for path in sorted(islice(nearby, _MOST_FILES)):
        with suppress(InputError):
            if re.search(r"^\W?benchmarks\W?:", text := read_text(path, MAX_YAML_BYTES), re.M):
                choices.append((str(path), _description(text)))
    return choices


def _description(text: str) -> str:
    first = text.partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""


def _none_failed(view: "BenchView") -> str:
    return cannot_rerun(view) or ("" if view.has_failures else "no case has failed")


def _none_selected(view: "BenchView") -> str:
    return cannot_rerun(view) or view.cases.why_none_chosen


class _Cases(Table[CaseResult]):
    """A row names only what differs, so the border and the filter have all its parameters."""

    def searched_text(self, row: CaseResult) -> str:
        return f"{super().searched_text(row)} {parameters_text(row.case.parameters)}"

    def note(self) -> str:
        whole = printable(parameters_text(self.current.case.parameters)) if self.current else ""
        return " · ".join(filter(None, (super().note(), whole)))


class BenchView(KindView):
    kind = "bench"

    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self.settings = Form("Sweep", self._change)
        self.plan: Rows[EntryPlan] = Rows("Plan", figures.PLAN_COLUMNS, lambda p: p.entry.position)
        self.cases = _Cases(
            "Cases",
            [],
            lambda result: result.case.number,
            empty="Cases show here as they finish. Press {run.start} to start.",
            follow=True,
        )
        self.plot = Plot("Throughput", empty="The selected benchmark's throughput shows here.")
        self.has_failures = False
        self._draft = BenchSpec(config="quick")
        self._shown: RunState | None = None
        self._sweep: Sweep | None = None
        self._results: list[CaseResult] = []
        self._names = figures.CaseNames()
        self._plotted: tuple[str, int] | None = None
        self.pages = {
            "settings": Page("Sweep", (self.settings, self.plan)),
            "table": Page("Cases", (self.cases, self.status)),
            "result": Page("Result", (self.status,)),
            "detail": Page("Chart", (self.plot, self.cases)),
            "log": Page("Log", (self.log_view,)),
        }

    def compose(self) -> ComposeResult:
        yield self.page_bar()
        yield Container(self.settings, self.status, id="top", classes="row")
        yield self.cases
        yield Container(self.plot, Vertical(self.plan, self.log_view), classes="row")

    def draft(self) -> BenchSpec:
        return self._draft

    def selected_trial(self) -> Trial | None:
        return self.cases.current.trial if self.cases.current else None

    def show(self, state: RunState | None) -> None:
        if state is not self._shown or not self.settings.rows:
            self._open(state)
        if state and (sweep := self._sweep or sweep_in(state)):
            self._sweep, known = sweep, len(self._results)
            if known and state.trials[known - 1 : known] != [self._results[-1].trial]:
                self._results, known = [], 0  # a resume has dropped the failures, to try them again
            self._results += [CaseResult(sweep.case(t.point), t) for t in state.trials[known:]]
            if self._names.add(self._results[known:]):
                self.cases.refit()
        self.has_failures = bool(state and failed_cases(state))
        self.cases.set_rows(self._results)
        self._show_plot()

    def _open(self, state: RunState | None) -> None:
        self._shown, self._sweep, self._results, self._plotted = state, None, [], None
        self._names = figures.CaseNames()
        self.cases.set_rows([], figures.case_columns(self._names))
        spec = self.spec_to_carry_on()
        self._set_draft(
            revised(spec, {"cases": None}) if isinstance(spec, BenchSpec) else self._draft
        )

    def _change(self, name: str, text: str) -> None:
        self._set_draft(revised(self._draft, {name: text}))
        self.turn_to("settings")

    def _set_draft(self, spec: BenchSpec) -> None:
        self._draft = spec
        sweep = replace(spec_field(spec, "config"), name="sweep", edit=self.pick_sweep)
        others = (
            spec_field(spec, name)
            for name in ("output_path", "devices", *REMOTE_SETTINGS, "python", "map")
        )
        self.settings.set_rows([sweep, *others])

        def work() -> SweepPlan | str:
            try:
                return plan_sweep(spec)
            except InputError as error:
                return str(error)

        self.app.in_background(work, lambda plan: self._show_plan(spec, plan))

    def _show_plan(self, spec: BenchSpec, plan: SweepPlan | str) -> None:
        if spec is not self._draft:
            return
        self.plan.empty = printable(plan) if isinstance(plan, str) else ""
        self.plan.set_title("Plan" if isinstance(plan, str) else f"Plan · {plan.total()}")
        self.plan.set_rows([])  # so that the columns fit the new rows alone
        if isinstance(plan, SweepPlan):
            self.plan.set_rows(plan.entries)

    def _show_plot(self) -> None:
        current = self.cases.current
        name = current.case.entry.name if current else ""
        if (name, len(self._results)) != self._plotted:
            self._plotted = (name, len(self._results))
            self.plot.set_title(name or "Throughput")
            self.plot.show(
                figures.chart_of([r for r in self._results if r.case.entry.name == name])
            )
        self.plot.go_to(current and current.case.number)

    def on_rows_highlighted(self, event: Rows.Highlighted) -> None:
        if event.table is self.cases:
            self._show_plot()
            following = self.cases.cursor == len(self.cases.visible_rows) - 1
            self.show_log_of(None if following else self.selected_trial())

    def on_rows_selected(self, event: Rows.Selected) -> None:
        if event.table is self.plan:
            self.notify(event.row.cells()[-1] or "Every case fits.")
        elif event.table is self.cases and event.row.trial.job is None:
            self.notify(event.row.trial.detail)
        elif event.table is self.cases:
            self.app.call_later(self.app.attempt, self.open_log)

    def on_plot_highlighted(self, event: Plot.Highlighted) -> None:
        self.cases.go_to(event.point.payload)

    def on_plot_selected(self) -> None:
        self.app.call_later(self.app.attempt, self.open_log)

    @action("bench.sweep", "w", "sweep", "Pick a sweep", footer=True)
    def pick_sweep(self) -> None:
        def ask(found: list[SweepChoice]) -> object:
            now = self._draft.config
            picker = Picker(
                "sweep",
                _SWEEP_COLUMNS,
                found,
                lambda choice: self._change("config", choice[0]),
                typed=lambda text: (text, "this path"),
                placeholder="type to narrow the list, or a path",
                current=next((choice for choice in found if choice[0] == now), (now, "")),
                complete=paths,
            )
            return self.app.push_screen(picker)

        self.app.in_background(find_sweeps, ask)

    @action("bench.plan", "p", "plan", "Show the plan, or go back to the results", footer=True)
    def toggle_plan(self) -> None:
        if self.plan.has_focus:
            self.go_to_page("table")
        else:
            self._set_draft(self._draft)  # the file may have changed
            self.plan.focus()

    @action("bench.rerun_failed", "f", "rerun failed", footer=True, unless=_none_failed)
    def rerun_failed(self) -> None:
        assert self.state
        self._rerun_cases(self.state.id, failed_cases(self.state))

    @action(
        "bench.rerun_selected",
        "a",
        "rerun selected",
        "Run the marked cases again, or the one under the cursor",
        footer=True,
        unless=_none_selected,
    )
    def rerun_selected(self) -> None:
        assert self.state
        self._rerun_cases(self.state.id, [result.case.number for result in self.cases.chosen])

    def _rerun_cases(self, id: str, numbers: list[int]) -> None:
        self.launch(lambda: rerun_cases(control.open_run(id), numbers))
