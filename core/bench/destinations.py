"""Where an entry's output goes."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from mpconsole.core import cache
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Entry, Folders
from mpconsole.core.files.writing import check_writable
from mpconsole.core.runs.state import RunState


@dataclass(frozen=True)
class Destinations:
    stem: str  # t_NAME_ID: the same after a resume, and different for every run and entry
    table: Path | None
    traces: Path | None
    report: Path | None
    dumps: Path | None


def destinations(spec: BenchSpec, entry: Entry, state: RunState) -> Destinations:
    stem = f"t_{entry.name}_{cache.digest(state.id, state.created, entry.position)[:10].upper()}"
    tables, traces, reports, dumps = _folders(spec, entry)
    return Destinations(
        stem,
        tables and tables / f"{stem}.tsv",
        traces,
        reports and reports / "metrics_report.jsonl",
        dumps and dumps / stem,
    )


def check_destinations(spec: BenchSpec, entries: list[Entry]) -> None:
    every = [_folders(spec, entry) for entry in entries]
    for folder in {folder for folders in every for folder in folders if folder}:
        check_writable(folder, folder=True)
    for reports in {folders[2] for folders in every if folders[2]}:
        check_writable(reports / "metrics_report.jsonl")


def _folders(spec: BenchSpec, entry: Entry) -> list[Path | None]:
    folders = entry.folders
    if spec.output_path:
        root = f"{spec.output_path}/{entry.name}"
        folders = Folders(root, f"{root}/trace", root, f"{root}/hlo_graphs")
    if not entry.function:  # PyTorch has no XLA to dump
        folders = msgspec.structs.replace(folders, xla_dump_dir=None)
    return [spec.path(name) if name else None for name in msgspec.structs.astuple(folders)]
