"""Benchmark sweeps as a kind of run."""

from pathlib import Path
from typing import Any

from mpconsole.core.bench import driver, xlml
from mpconsole.core.bench.destinations import check_destinations, destinations
from mpconsole.core.bench.results import (
    case_results,
    headline_of,
    headline_text,
    outline_of,
    results_by_entry,
    sweep_in,
    tally,
)
from mpconsole.core.bench.selection import Selection
from mpconsole.core.bench.sources import read_source, sweep_of
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.tables import tsv_text
from mpconsole.core.errors import InputError
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.records import Ended, Trial
from mpconsole.core.runs.state import RunState


class Bench(Kind[BenchSpec]):
    spec_type = BenchSpec

    def check(self, spec: BenchSpec) -> BenchSpec:
        sweep = sweep_of(read_source(spec))
        Selection.parse(spec.cases, sweep.count)
        if not (known := [entry for entry in sweep.entries if not entry.error]):
            raise InputError(f"{spec.config}: {sweep.entries[0].error}")
        check_destinations(spec, known)
        return spec

    async def drive(self, spec: BenchSpec, run: Run) -> Ended:
        return await driver.drive(spec, run)

    def title(self, spec: BenchSpec) -> str:
        return Path(spec.config).name + (" (chosen cases)" if spec.cases else "")

    def document(self, state: RunState) -> dict[str, Any]:
        if not (sweep := sweep_in(state)):
            return {"benchmarks": []}
        selection = Selection.parse(state.values["cases"], sweep.count)
        results = results_by_entry(state)
        tables = dict(enumerate(entry.table for entry in outline_of(state)))
        rows = [
            {
                "name": entry.name,
                "cases": [
                    entry.parameters(number - entry.first)
                    for number in selection.within(entry.first, entry.count)
                ],
                "results": [result.row() for result in results[entry.position]],
                "table": tables.get(entry.position),
                "error": entry.error or None,
            }
            for entry in sweep.entries
        ]
        return {"benchmarks": rows}

    def summary(self, state: RunState) -> list[str]:
        tables = [f"table: {entry.table}" for entry in outline_of(state) if entry.table]
        hint = f"`mpconsole export {state.id}` writes the tables"
        return [tally(state), *(tables or [hint] * bool(state.trials))]

    def trial_line(self, state: RunState, trial: Trial) -> str:
        return f"{trial.label}: {headline_text(headline_of(trial))}"

    def export_formats(self, state: RunState) -> dict[str, Path]:
        here = Path(state.values["workdir"])
        formats = {"tsv": here / f"bench-{state.id}", "xlml": here / f"bench-{state.id}.jsonl"}
        return formats if state.trials else {}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        spec = state.spec(BenchSpec)
        entries = {
            destinations(spec, results[0].case.entry, state).stem: results
            for results in results_by_entry(state).values()
        }
        if format == "xlml":
            measured = [(r, stem) for stem, rs in entries.items() for r in rs if r.trial.measured]
            return [ExportFile(to, "".join(xlml.report_line(*pair) for pair in measured))]
        if to.suffix.lower() == ".tsv":
            return [ExportFile(to, tsv_text(case_results(state)))]
        return [ExportFile(to / f"{stem}.tsv", tsv_text(rs)) for stem, rs in entries.items()]


KIND = Bench()
