"""Runs side by side: what differs, and their curves on one plot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from textual.app import ComposeResult

from mpconsole.core.bench.changes import SeveralFigures
from mpconsole.core.bench.comparison import side_by_side
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import plural
from mpconsole.core.runs import control, results
from mpconsole.core.runs.comparison import Comparison, Line
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import ActionApp, action
from mpconsole.tui.console.dialogs.dialog import Dialog, Picker
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.plot import Plot, chart_of_curves
from mpconsole.tui.console.widgets.table import Explained

_RUNS: list[Column[RunState]] = [
    Column("run", lambda state: state.id, right=True),
    Column("status", lambda state: state.status),
    Column("what", lambda state: state.folder.name or results.title(state), flexible=True),
]


@dataclass(frozen=True, eq=False)
class _Row:
    label: str
    line: Line | None = None  # None for a heading


def _style(row: _Row) -> str:
    return look.HEADING if row.line is None else "" if row.line.differs else look.MUTED


def _column(place: int, name: str) -> Column[_Row]:
    def cell(row: _Row) -> str | None:
        return row.line.cell(place) if row.line else None

    def brief(row: _Row) -> str:
        return row.line.brief(place) if row.line else ""

    return Column(name, cell, style=_style, flexible=True, narrowest=15, brief=brief)


class _Lines(Explained[_Row]):
    def can_rest_on(self, row: _Row) -> bool:
        return row.line is not None

    def explanation(self, row: _Row) -> str:
        line = row.line
        return f"{line.label}: {' │ '.join(map(line.cell, range(len(line.texts))))}" if line else ""


def _no_curves(dialog: "ComparisonDialog") -> str:
    return "" if dialog.plot.points else "these runs have no curves"


class ComparisonDialog(Dialog[None]):
    def __init__(self, states: Sequence[RunState], comparison: Comparison) -> None:
        super().__init__(classes="-full")
        self._kind, self._ids = states[0].kind, [state.id for state in states]
        names = [results.caption(state) for state in states]
        rows = []
        for heading, lines in comparison.parts.items():
            rows += [_Row(heading), *(_Row(f" {line.label}", line) for line in lines)]
        labels = Column[_Row]("", lambda row: row.label, style=_style, flexible=True, narrowest=24)
        columns = [labels, *(_column(place, name) for place, name in enumerate(names))]
        self.table = _Lines("Compare", columns, key=id, id="lines")
        self.table.set_rows(rows)
        self.plot = Plot("Curves")
        if comparison.curves:
            self.plot.show(chart_of_curves(comparison.curves, names))

    def body(self) -> ComposeResult:
        yield self.table
        if self.plot.points:
            yield self.plot

    @action("compare.plot", "p", "plot", "Show the curves alone", footer=True, unless=_no_curves)
    def toggle_plot(self) -> None:
        self.toggle_class("-plot")
        self.set_focus(self.plot if self.has_class("-plot") else self.table)

    @action("compare.add", "C", "add a run", "Set one more run beside these", footer=True)
    def add_run(self) -> None:
        compare_with_another(self.app, self._kind, self._ids, self.dismiss)


def compare_with_another(
    app: ActionApp, kind: str, ids: Sequence[str], chosen: Callable[[], object] = lambda: None
) -> None:
    """Asks which run of their kind to set beside these."""

    def others() -> list[RunState]:
        runs = control.list_runs()[0]
        if found := [run for run in runs if run.kind == kind and run.id not in ids]:
            return found
        raise InputError(f"there is no other {kind} run to compare with")

    def ask(runs: list[RunState]) -> object:
        heading = f"compare {plural('run', len(ids))} {', '.join(ids)} with"
        return app.push_screen(Picker(heading, _RUNS, runs, choose))

    def choose(other: RunState) -> None:
        chosen()
        open_comparison(app, (other.id, *ids))

    app.in_background(others, ask)


def open_comparison(app: ActionApp, ids: Sequence[str], metrics: Sequence[str] = ()) -> None:
    """The oldest run comes first. If a benchmark reports several times, it asks which."""

    def read() -> tuple[list[RunState], Comparison] | SeveralFigures:
        states = [control.open_run(id) for id in sorted(ids, key=int)]
        try:
            comparison = results.compare(states, side_by_side(states, metrics) if metrics else None)
        except SeveralFigures as question:
            return question
        return states, comparison

    def show(found: tuple[list[RunState], Comparison] | SeveralFigures) -> object:
        if not isinstance(found, SeveralFigures):
            return app.push_screen(ComparisonDialog(*found))
        heading = f"compare {found.benchmark} by"
        return app.push_screen(Picker(heading, [Column[str]("", str)], found.names, choose))

    def choose(metric: str) -> None:
        open_comparison(app, ids, (*metrics, metric))

    app.in_background(read, show)
