"""An entry's TSV table, which grows by a line as each case finishes."""

import json
from collections.abc import Iterable
from pathlib import Path

from mpconsole.core.bench.results import CaseResult
from mpconsole.core.files.tables import table_text
from mpconsole.core.files.writing import write_atomically


def tsv_text(results: Iterable[CaseResult]) -> str:
    rows = [result.row() for result in sorted(results, key=lambda result: result.case.number)]
    columns = _columns(rows)
    return table_text([columns, *(_cells(row, columns) for row in rows)], "\t")


class GrowingTable:
    """It is written anew only when a row brings a new column, and once in order at the end."""

    def __init__(self, path: Path, earlier: Iterable[CaseResult]) -> None:
        self._path = path
        self._results = list(earlier)
        self._columns: list[str] = []
        self.rewrite()

    def add(self, result: CaseResult) -> None:
        self._results.append(result)
        row = result.row()
        if row.keys() - self._columns or not self._path.exists():
            self.rewrite()
            return
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(table_text([_cells(row, self._columns)], "\t"))

    def rewrite(self) -> None:
        if self._results:
            self._results.sort(key=lambda result: result.case.number)
            self._columns = _columns([result.row() for result in self._results])
            write_atomically(self._path, tsv_text(self._results))


def cell_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None else str(value)


def _columns(rows: list[dict[str, object]]) -> list[str]:
    """The fullest row gives the order, so a failed first case does not."""
    fullest = max(rows, key=len, default={})
    return list(dict.fromkeys(name for row in (fullest, *rows) for name in row))


def _cells(row: dict[str, object], columns: list[str]) -> list[str]:
    return [cell_text(row.get(column)) for column in columns]
