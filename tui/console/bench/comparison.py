"""Two benchmark runs side by side, regressions first."""

from textual.app import ComposeResult

from mpconsole.core.bench.comparison import DEFAULT_TOLERANCE, CaseChange, verdict_counts
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Table

_STYLES = {"faster": look.GOOD, "fixed": look.GOOD, "unmatched": look.MUTED}


def _style(change: CaseChange) -> str:
    return look.BAD if change.regressed else _STYLES.get(change.verdict, "")


def _text_column(index: int, *, right: bool = False, flexible: bool = False) -> Column[CaseChange]:
    title = CaseChange.HEADER[index]
    return Column(title, lambda c: c.cells()[index], style=_style, right=right, flexible=flexible)


_COLUMNS: list[Column[CaseChange]] = [
    _text_column(0),
    Column("change", lambda c: c.percent, "{:+.1f} %".format, style=_style, right=True),
    _text_column(2, right=True),
    _text_column(3, right=True),
    _text_column(4, flexible=True),
]


class BenchComparison(Dialog[None]):
    def __init__(self, before: str, after: str, changes: list[CaseChange]) -> None:
        super().__init__(classes="-full")
        title = f"Run {before} → {after}: {verdict_counts(changes)} (±{DEFAULT_TOLERANCE:g} %)"
        self.table = Table(title, _COLUMNS, key=id)
        self.table.set_rows(changes)

    def body(self) -> ComposeResult:
        yield self.table
