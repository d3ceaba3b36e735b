"""The files that grow as cases finish: each entry's TSV table, and XLML's metrics_report.jsonl."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from mpconsole.core.bench import buckets
from mpconsole.core.bench.dialects import Folders
from mpconsole.core.bench.results import CaseResult
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Entry
from mpconsole.core.files import cache
from mpconsole.core.files.tables import table_text
from mpconsole.core.files.writing import append_line, check_writable, write_atomically
from mpconsole.core.runs.state import RunState

_REPORT = "metrics_report.jsonl"


@dataclass(frozen=True)
class Destinations:
    stem: str  # t_NAME_ID: the same after a resume, and different for every run and entry
    table: Path | None
    traces: Path | None
    report: Path | None
    dumps: Path | None


def destinations(spec: BenchSpec, entry: Entry, state: RunState) -> Destinations:
    stem = f"t_{entry.name}_{cache.digest(state.id, state.created, entry.position)[:10].upper()}"
    written = _folders(spec, entry)
    tables, traces, reports, dumps = (
        local_folder(spec, name, state) if name else None
        for name in msgspec.structs.astuple(written)
    )
    # A bucket's file cannot be added to, so another run's report would be lost.
    report = f"{stem}.jsonl" if buckets.is_bucket(written.xlml_metrics_dir) else _REPORT
    return Destinations(
        stem,
        tables and tables / f"{stem}.tsv",
        traces,
        reports and reports / report,
        dumps and dumps / stem,
    )


def local_folder(spec: BenchSpec, name: str, state: RunState) -> Path:
    return buckets.staged(name, state.folder) if buckets.is_bucket(name) else spec.path(name)


def check_destinations(spec: BenchSpec, entries: list[Entry]) -> None:
    every = [_folders(spec, entry) for entry in entries]
    for name in {name for folders in every for name in msgspec.structs.astuple(folders) if name}:
        if buckets.is_bucket(name):
            buckets.check(name)
        else:
            check_writable(spec.path(name), folder=True)
    for name in {folders.xlml_metrics_dir for folders in every}:
        if name and not buckets.is_bucket(name):
            check_writable(spec.path(name) / _REPORT)


def _folders(spec: BenchSpec, entry: Entry) -> Folders:
    folders = entry.folders
    if spec.output_path:
        root = f"{spec.output_path}/{entry.name}"
        folders = Folders(root, f"{root}/trace", root, f"{root}/hlo_graphs")
    if not entry.function:  # PyTorch has no XLA to dump
        folders = msgspec.structs.replace(folders, xla_dump_dir=None)
    return folders


def results_text(results: Iterable[CaseResult], delimiter: str = "\t") -> str:
    rows = [result.row() for result in sorted(results, key=lambda result: result.case.number)]
    columns = _columns(rows)
    return table_text([columns, *(_cells(row, columns) for row in rows)], delimiter)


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
        else:
            append_line(self._path, table_text([_cells(row, self._columns)], "\t"))

    def rewrite(self) -> None:
        if self._results:
            self._results.sort(key=lambda result: result.case.number)
            self._columns = _columns([result.row() for result in self._results])
            write_atomically(self._path, results_text(self._results))


def cell_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None else str(value)


def _columns(rows: list[dict[str, object]]) -> list[str]:
    """The fullest row gives the order, so a failed first case does not."""
    fullest = max(rows, key=len, default={})
    return list(dict.fromkeys(name for row in (fullest, *rows) for name in row))


def _cells(row: dict[str, object], columns: list[str]) -> list[str]:
    """The original's functions put some texts in quotes, and its tables take them off."""
    return [re.sub(r'^"([^"]*)"$', r"\1", cell_text(row.get(column))) for column in columns]


def report_line(result: CaseResult, stem: str) -> str:
    measurement, trial = result.measurement, result.trial
    dimensions = measurement.metadata | {
        "testsuite": "microbenchmark",
        "test_name": result.case.entry.name,
        "test_id": f"{stem}/{result.case.number}",
        "test_start_timestamp": _timestamp(trial.at - trial.seconds),
        "test_end_timestamp": _timestamp(trial.at),
    }
    metrics = {name: value for name, value in measurement.metrics.items() if value is not None}
    texts = {name: cell_text(value) for name, value in dimensions.items()}
    return json.dumps({"metrics": metrics, "dimensions": texts}) + "\n"


def catch_up(path: Path, lines: Iterable[str]) -> None:
    """After a resume: add those of `lines` that the killed runner did not, or not in full."""
    missing = {line.encode(): line for line in lines}
    if missing and path.exists():
        with path.open("rb+") as file:
            last = b""
            for last in file:
                missing.pop(last, None)
            if last and any(line.startswith(last) for line in missing):
                file.truncate(file.tell() - len(last))
    for line in missing.values():
        append_line(path, line)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class EntryOutput:
    """An entry's table and report. They start from the journal, which is the truth."""

    def __init__(self, to: Destinations, earlier: list[CaseResult]) -> None:
        self.to = to
        self._table = GrowingTable(to.table, earlier) if to.table else None
        if to.report:
            measured = (result for result in earlier if result.trial.measured)
            catch_up(to.report, (report_line(result, to.stem) for result in measured))

    def add(self, result: CaseResult) -> None:
        if self._table:
            self._table.add(result)
        if self.to.report and result.trial.measured:
            append_line(self.to.report, report_line(result, self.to.stem))

    def finish(self) -> None:
        if self._table:
            self._table.rewrite()
