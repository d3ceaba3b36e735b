"""Runs side by side."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from textual.app import ComposeResult

from mpconsole.core.bench.comparison import CaseChange, verdict_counts
from mpconsole.core.quantities import clock
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.table import Column, Table


@dataclass(frozen=True)
class _Fact:
    part: str
    name: str
    values: tuple[str, ...]

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if value is None or value in ([], {}):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _results(state: RunState) -> dict[str, Any]:
    """Those that fit a cell: of a list, such as a table's rows, only its length."""
    found: dict[str, Any] = {"status": state.status, "time": clock(state.seconds)}
    for name, value in msgspec.to_builtins(kind_named(state.kind).document(state)).items():
        if isinstance(value, dict):
            found |= {f"{name}.{part}": inner for part, inner in value.items()}
        else:
            found[name] = len(value) if isinstance(value, list | tuple) else value
    return found


def _facts(part: str, documents: Sequence[dict[str, Any]]) -> list[_Fact]:
    names = dict.fromkeys(name for document in documents for name in document)
    facts = (_Fact(part, name, tuple(_text(d.get(name)) for d in documents)) for name in names)
    return [fact for fact in facts if any(fact.values)]


def _column(position: int, state: RunState) -> Column[_Fact]:
    return Column(
        f"run {state.id} {state.folder.name}".strip(),
        lambda fact: fact.values[position],
        style=lambda fact: "" if fact.differs else look.MUTED,
        flexible=True,
    )


class Comparison(Dialog[None]):
    """What differs comes first, marked with a star."""

    def __init__(self, states: Sequence[RunState]) -> None:
        super().__init__(classes="-full")
        facts = _facts("setting", [state.values for state in states])
        facts += _facts("result", [_results(state) for state in states])
        columns: list[Column[_Fact]] = [
            Column("", lambda fact: "*" if fact.differs else "", style=look.WARNING),
            Column("", lambda fact: fact.part, style=look.MUTED, optional=True),
            Column("", lambda fact: fact.name),
            *(_column(position, state) for position, state in enumerate(states)),
        ]
        self.table = Table("Compare", columns, key=lambda fact: (fact.part, fact.name))
        self.table.set_rows(sorted(facts, key=lambda fact: not fact.differs))

    def body(self) -> ComposeResult:
        yield self.table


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
    _text_column(4, right=True),
    _text_column(5, flexible=True),
]


class BenchComparison(Dialog[None]):
    """Two sweeps case by case, regressions first."""

    def __init__(self, before: str, after: str, changes: list[CaseChange]) -> None:
        super().__init__(classes="-full")
        title = f"Run {before} → {after}: {verdict_counts(changes)}"
        self.table = Table(title, _COLUMNS, key=id)
        self.table.set_rows(changes)

    def body(self) -> ComposeResult:
        yield self.table
