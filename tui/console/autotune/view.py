"""The Autotune tab: a live table of shapes, a map of their times, and one shape's candidates."""

import math
from dataclasses import replace
from itertools import chain

from textual.app import ComposeResult
from textual.containers import Container

from mpconsole.core.autotune.driver import selector
from mpconsole.core.autotune.plan import ConfigTiming
from mpconsole.core.autotune.results import TuningResults, tuning_results
from mpconsole.core.autotune.spec import SOURCE_FIELDS, TuneSpec
from mpconsole.core.points import label, names_of, varying_names
from mpconsole.core.runs.journal import Outcome, Trial
from mpconsole.core.runs.settings import About, settings_of
from mpconsole.core.runs.spec import revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.autotune.columns import ShapeLine, candidate_columns, shape_columns
from mpconsole.tui.console.autotune.heat_map import HeatMap
from mpconsole.tui.console.kind_view import KindView
from mpconsole.tui.console.pages import Page
from mpconsole.tui.console.run_view import ViewContext, cannot_rerun
from mpconsole.tui.console.widgets.form import Field, Form, spec_field
from mpconsole.tui.console.widgets.table import Table

_SOURCES = {
    "gather matmuls": "in_features",
    "my script": "command",
    "my kernel": "kernel",
    "a recording": "replay",
}


class TuneForm(Form):
    """The few settings that most tuning runs need."""

    def __init__(self) -> None:
        super().__init__("Settings", self._set)
        self.spec = TuneSpec(in_features=4096)
        self._source = "in_features"
        self._list_fields()

    def adopt(self, spec: TuneSpec) -> None:
        self.spec = revised(spec, {"only": None})
        self._source = next(name for name in SOURCE_FIELDS if getattr(spec, name) is not None)
        self._list_fields()

    def _set(self, name: str, text: str) -> None:
        if name != "tune":
            self.spec = revised(self.spec, {name: text})
        elif _SOURCES[text] != self._source:
            self._source = _SOURCES[text]
            stale = chain(SOURCE_FIELDS, *SOURCE_FIELDS.values(), ["strategy", "budget", "table"])
            self.spec = revised(self.spec, dict.fromkeys(stale))
        self._list_fields()

    def _list_fields(self) -> None:
        spec, source = self.spec, self._source
        title = next(title for title, name in _SOURCES.items() if name == source)
        fields = [
            Field("tune", title, choices=list(_SOURCES), about=About("Where timings come from.")),
            spec_field(spec, source, example=True),
        ]
        if source == "in_features":
            fields.append(spec_field(spec, "mode"))
        if "grid" in SOURCE_FIELDS[source]:
            about = settings_of(TuneSpec)["grid"].about
            hint = "the usual" if source == "in_features" else about.example
            fields.append(Field("grid", " ".join(spec.grid), hint, about=about))
        if source == "command":
            fields += [spec_field(spec, "check_outputs"), spec_field(spec, "scratch")]
        strategy = replace(spec_field(spec, "strategy"), hint=spec.method.name)
        self.set_rows([*fields, strategy, spec_field(spec, "table")])


def _cannot_tune_now(view: "AutotuneView") -> str:
    active = view.state and view.state.active
    return "wait for the run to end, or cancel it" if active else cannot_rerun(view)


def _cannot_retune(view: "AutotuneView") -> str:
    return _cannot_tune_now(view) or view.shapes.why_none_chosen


def _none_failed(view: "AutotuneView") -> str:
    return _cannot_tune_now(view) or ("" if view.failed_tasks else "no shape failed")


class AutotuneView(KindView):
    kind = "tune"

    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self.settings = TuneForm()
        self.shapes: Table[ShapeLine] = Table(
            "Shapes", [], lambda entry: entry.key, empty="Press {run.start} to tune.", id="shapes"
        )
        self.heat_map = HeatMap(lambda entry: self.shapes.go_to(entry.key))
        self.candidates: Table[ConfigTiming] = Table("Candidates", [], id, id="candidates")
        self.failed_tasks: list[int] = []
        self._results: TuningResults | None = None
        self._entries: list[list[ShapeLine]] = []
        self._sizes: list[str] = []
        self._picked = False  # until a shape is, the log follows the run
        self.pages = {
            "settings": Page("Settings", (self.settings, self.status)),
            "table": Page("Shapes", (self.shapes, self.status)),
            "result": Page("Result", (self.status, self.heat_map)),
            "detail": Page("Candidates", (self.candidates, self.shapes)),
            "log": Page("Log", (self.log_view,)),
        }

    def compose(self) -> ComposeResult:
        yield self.page_bar()
        yield Container(self.settings, self.status, id="tune-top", classes="row")
        yield Container(self.shapes, self.heat_map, id="tune-shapes", classes="row")
        yield Container(self.candidates, self.log_view, classes="row")

    def draft(self) -> TuneSpec:
        return self.settings.spec

    def selected_trial(self) -> Trial | None:
        if (entry := self.shapes.current) is None:
            return None
        tried = self.candidates.current if self.candidates.has_focus else None
        job, cause = (tried.job, tried.failure) if tried else (entry.line.job, entry.row.detail)
        failed = cause and (tried or not entry.row.has_winner)
        outcome: Outcome = "no_result" if failed else "measured"
        return Trial(
            label=self._shape_label(entry), point=None, outcome=outcome, detail=cause, job=job
        )

    def show(self, state: RunState | None) -> None:
        if self._results is None or self._results.state is not state:
            self._open(state)
        if (results := self._results) is None:
            return
        changed = results.take_changes()
        if relayout := len(self._entries) != len(results.by_task):
            self._entries, changed = [[] for _ in results.by_task], set(range(len(results.by_task)))
            shapes = [task.shape for task in results.plan.tasks]
            self._sizes = varying_names(shapes) or names_of(shapes)
            self.shapes.set_title(f"Shapes · {results.plan.origin.timing}")
        for task in changed:
            lines = results.by_task[task]
            relayout |= not results.plan.tasks[task].kernel  # a command's kernels show as it runs
            self._entries[task] = [ShapeLine((task, n), line) for n, line in enumerate(lines)]
        if changed:
            entries = [entry for entries in self._entries for entry in entries]
            self.failed_tasks = results.failed_tasks()
            self.heat_map.show(entries, relayout=relayout)
            self.shapes.set_rows(entries, shape_columns(results, entries, self._sizes))
        if changed or not results.state.active:  # at the end, the log turns to the selected shape
            self._show_detail()

    def _open(self, state: RunState | None) -> None:
        self._results = tuning_results(state) if state else None
        self._entries, self.failed_tasks, self._picked = [], [], False
        self.shapes.set_rows([])
        self.heat_map.show([], relayout=True)
        self._show_detail()
        if isinstance(spec := self.spec_to_carry_on(), TuneSpec):
            self.settings.adopt(spec)

    def _show_detail(self) -> None:
        entry = self.shapes.current
        self.candidates.set_title(
            "Candidates" + (f" · {self._shape_label(entry)}" if entry else "")
        )
        if entry is None:
            self.candidates.empty = "The configs tried on the selected shape show here."
            self.candidates.set_rows([])
            return
        line = entry.line
        cause = (
            [ConfigTiming({}, None, line.row.detail, line.job)]
            if line.row.status == "failed"
            else []
        )
        self.candidates.empty = "Kept, not measured here." if line.row.has_winner else "None yet."
        tries = sorted(line.tries, key=lambda tried: tried.ms or math.inf)
        self.candidates.set_rows(tries or cause, candidate_columns(line))
        if self._picked or not (self.state and self.state.active):
            self.show_log_of(self.selected_trial())

    def _shape_label(self, entry: ShapeLine) -> str:
        sizes = label({name: entry.row.shape.get(name) for name in self._sizes})
        return printable(sizes or f"key {entry.row.key}")

    def on_rows_highlighted(self, event: Table.Highlighted) -> None:
        if event.table is self.shapes and (entry := self.shapes.current):
            self._picked |= self.shapes.cursor > 0
            self.heat_map.go_to(entry)
            self._show_detail()
            self.candidates.move(-self.candidates.cursor)
        elif event.table is self.candidates and self.candidates.has_focus:
            self._picked = True
            self.show_log_of(self.selected_trial())

    async def on_rows_selected(self, event: Table.Selected) -> None:
        if event.table is self.shapes:
            self.candidates.focus()
        else:
            await self.app.attempt(self.open_log)

    @action(
        "tune.retune",
        "t",
        "retune",
        "Tune the selected or the marked shapes again",
        footer=True,
        unless=_cannot_retune,
    )
    def retune_chosen(self) -> None:
        self._retune([entry.key[0] for entry in self.shapes.chosen])

    @action(
        "tune.retune_failed",
        "f",
        "retune failed",
        "Tune the failed shapes again",
        footer=True,
        unless=_none_failed,
    )
    def retune_failed(self) -> None:
        self._retune(self.failed_tasks)

    def _retune(self, tasks: list[int]) -> None:
        assert self._results
        plan = self._results.plan
        self.rerun({"only": [selector(plan.tasks[task]) for task in dict.fromkeys(tasks)]})
