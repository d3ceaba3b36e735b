"""`bench` as a kind of run: every case is a trial, and each result is written out as it comes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpconsole.core.bench import buckets
from mpconsole.core.bench.changes import SeveralFigures
from mpconsole.core.bench.comparison import side_by_side
from mpconsole.core.bench.exhibits import describe_sweep, sweep_chart, sweep_tables
from mpconsole.core.bench.jobs import CaseJob
from mpconsole.core.bench.outputs import (
    EntryOutput,
    check_destinations,
    destinations,
    local_folder,
    report_line,
    results_text,
)
from mpconsole.core.bench.plan import check_device
from mpconsole.core.bench.regression import check_against, judge_against
from mpconsole.core.bench.reported import figures_named, figures_to_compare
from mpconsole.core.bench.results import (
    SKIPPED,
    CaseResult,
    Outline,
    case_counts,
    case_results,
    has_failed,
    headline_of,
    headline_text,
    outline_of,
    results_by_entry,
    sweep_in,
)
from mpconsole.core.bench.rounds import LEAST_ROUNDS, ROUNDS, Passes
from mpconsole.core.bench.spec import BenchSpec, SweepFile, read_sweep_file, table_paths
from mpconsole.core.bench.sweep import Entry, sweep_of
from mpconsole.core.bench.work import Unfit
from mpconsole.core.devices.vendors import device_config
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.quantities import Ranges
from mpconsole.core.runs import control
from mpconsole.core.runs.against import against_document, against_reasons, against_tables
from mpconsole.core.runs.comparison import Comparison, Quantity
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.health import HealthCheck, Probe, spread
from mpconsole.core.runs.inputs import Input
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.progress import UNKNOWN
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.strategy import InOrder, explore
from mpconsole.core.runs.user_files import replace_file


class BenchKind(Kind[BenchSpec]):
    spec_type = BenchSpec

    def check(self, spec: BenchSpec) -> BenchSpec:
        sweep = sweep_of(read_sweep_file(spec))
        selection = sweep.select(spec.cases)
        if not (known := [entry for entry in sweep.entries if not entry.error]):
            raise InputError(f"{spec.config}: {sweep.entries[0].error}")
        check_destinations(spec, known)
        if any(entry.builtin and selection.within(entry.first, entry.count) for entry in known):
            check_device(spec)
        check_against(spec, sweep)
        return spec

    def inputs(self, spec: BenchSpec) -> list[Input]:
        return [*super().inputs(spec), *(Input(path, "csv_shapes") for path in table_paths(spec))]

    async def drive(self, spec: BenchSpec, run: Run) -> Ended:
        return await _drive(spec, run)

    def title(self, spec: BenchSpec) -> str:
        return Path(spec.config).name + (" (chosen cases)" if spec.cases else "")

    def document(self, state: RunState) -> dict[str, Any]:
        if not (sweep := sweep_in(state)):
            return {"benchmarks": [], **against_document(state)}
        selection = sweep.select(state.values["cases"])
        results = results_by_entry(state)
        tables = dict(enumerate(entry.table for entry in outline_of(state)))
        rows = [
            {
                "name": entry.name,
                "cases": [
                    BY_FORM.mask_named(entry.parameters(number - entry.first))
                    for number in selection.within(entry.first, entry.count)
                ],
                "results": [result.row() for result in results[entry.position]],
                "table": tables.get(entry.position),
                "error": entry.error or None,
            }
            for entry in sweep.entries
        ]
        return {"benchmarks": rows, **against_document(state)}

    def tables(self, state: RunState) -> list[Table]:
        return [*against_tables(state), *sweep_tables(state)]

    def chart(self, state: RunState) -> Bars:
        return sweep_chart(state)

    def describe(self, state: RunState) -> Description:
        return describe_sweep(state)

    def summary(self, state: RunState) -> list[str]:
        """A table in a bucket is no file of this host, so only the summary can name it."""
        uploaded = [f"table: {table}" for table in _tables(state) if buckets.is_bucket(table)]
        return [case_counts(state), *uploaded]

    def files(self, state: RunState) -> dict[str, Path]:
        local = [table for table in _tables(state) if not buckets.is_bucket(table)]
        return {f"table#{number}": Path(table) for number, table in enumerate(local, 1)}

    def next_step(self, state: RunState) -> str:
        return "" if _tables(state) else f"`mpconsole export {state.id}` writes the tables"

    def outcome(self, state: RunState) -> list[Quantity]:
        counts = {
            "cases measured": sum(trial.measured for trial in state.trials),
            "cases failed": len(failed_cases(state)),
        }
        return [Quantity(label, count, heading=label) for label, count in counts.items()]

    def compare(self, states: Sequence[RunState]) -> Comparison:
        return side_by_side(states)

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
            return [ExportFile(to, "".join(report_line(*pair) for pair in measured))]
        if delimiter := {".tsv": "\t", ".csv": ","}.get(to.suffix.lower()):
            return [ExportFile(to, results_text(case_results(state), delimiter))]
        return [ExportFile(to / f"{stem}.tsv", results_text(rs)) for stem, rs in entries.items()]


KIND = BenchKind()


def _tables(state: RunState) -> list[str]:
    return [entry.table for entry in outline_of(state) if entry.table]


async def _drive(spec: BenchSpec, run: Run) -> Ended:
    if (source := run.state.fact("source", SweepFile)) is None:
        run.note("source", source := read_sweep_file(spec))
    sweep = sweep_of(source)
    selection = sweep.select(spec.cases)
    wanted = [selection.within(entry.first, entry.count) for entry in sweep.entries]
    unknown = [e.error for e, cases in zip(sweep.entries, wanted, strict=True) if cases and e.error]
    for warning in (*sweep.warnings, *unknown):
        run.warn(warning)
    chosen = [Ranges(()) if e.error else wanted[e.position] for e in sweep.entries]
    outputs = _outputs(spec, run, sweep.entries)
    run.note(
        "outline",
        [_outline(e, chosen[e.position], outputs[e.position], run) for e in sweep.entries],
    )
    total = sum(map(len, chosen))

    def without_output(number: int) -> CaseJob:
        case = sweep.case(number)
        nowhere = replace(outputs[case.entry.position].to, traces=None, dumps=None)
        return CaseJob(spec, source, case, nowhere, run.widest, run.folder)

    def probe(number: int) -> Probe | None:
        case_job = without_output(number)
        with suppress(Unfit, InputError):
            return Probe(case_job.job(), case_job.judge)
        return None

    health = HealthCheck(run, spec.check_after, int, probe, _samples(chosen), has_failed)

    async def measure(number: int) -> Trial:
        case = sweep.case(number)
        output = outputs[case.entry.position]
        trial = await _trial(health, CaseJob(spec, source, case, output.to, run.widest, run.folder))
        output.add(result := CaseResult(case, trial))
        if case.entry.function and (question := _which_time(result, spec.metric)):
            run.warn(question)
        if case.entry.builtin and _missed_its_card(trial):
            run.warn(f"PyTorch cannot use {trial.device}, so the built-ins measure the CPU instead")
        run.progress("cases", len(run.state.trials), total)
        return trial

    if spec.rounds or spec.against or any(e.builtin for e in sweep.entries if chosen[e.position]):
        run.expect({"cases": UNKNOWN, ROUNDS: UNKNOWN})
    run.progress("cases", len(run.state.trials), total)
    await explore(run, InOrder(number for cases in chosen for number in cases), int, measure)
    for output in outputs:
        output.finish()
    if spec.output_path and any(entry.dialect == "current" for entry in sweep.entries):
        summary = local_folder(spec, spec.output_path, run.state) / "summary.csv"
        replace_file(run.folder, summary, results_text(case_results(run.state), ","))
    await buckets.upload(run.folder)
    own_rounds = LEAST_ROUNDS if spec.against else 0  # one reading says little of its noise
    passes = Passes(run, spec.rounds, without_output, own_rounds)
    await passes.make(case_results(run.state))
    await judge_against(spec, run, passes)
    return _ending(run.state, unknown)


def _samples(chosen: list[Ranges]) -> list[int]:
    """Cases of different entries come first: all of one entry may fail for its own reason."""
    numbers = sorted(n for cases in chosen for span in cases.spans for n in spread(span))
    return list(dict.fromkeys([*spread(sorted(set(numbers))), *numbers]))


def _outputs(spec: BenchSpec, run: Run, entries: Iterable[Entry]) -> list[EntryOutput]:
    earlier = results_by_entry(run.state)
    return [EntryOutput(destinations(spec, e, run.state), earlier[e.position]) for e in entries]


def _outline(entry: Entry, chosen: Ranges, output: EntryOutput, run: Run) -> Outline:
    table = buckets.shown(output.to.table, run.folder) if output.to.table and chosen else None
    return Outline(entry.name, entry.count, len(chosen), table)


async def _trial(health: HealthCheck[int], case_job: CaseJob) -> Trial:
    run, point, label = health.run, case_job.case.number, case_job.label
    try:
        job = case_job.job()
    except Unfit as reason:
        detail = f"skipped: {reason}"
        return run.add_trial(
            Trial(label=label, point=point, outcome="no_result", result=SKIPPED, detail=detail)
        )
    except InputError as error:  # values that are each valid, but not together
        return run.add_trial(
            Trial(label=label, point=point, outcome="no_result", detail=str(error))
        )
    return await health.trial(job, point, case_job.judge)


def _which_time(result: CaseResult, metrics: Sequence[str]) -> str:
    columns = result.measurement.columns(result.case.parameters)
    times = [each for each in figures_to_compare(columns) if not each.is_rate]
    if len(times) < 2 or figures_named(columns, metrics):
        return ""
    return str(SeveralFigures(result.case.entry.name, times))


def _missed_its_card(trial: Trial) -> bool:
    if not trial.measured or not trial.result["metadata"]["device"].startswith("cpu"):
        return False
    return any(f"{vendor}:" in trial.device for vendor in device_config().vendors)


def _ending(state: RunState, unknown: list[str]) -> Ended:
    trials = state.trials
    reasons = unknown[:1] + [f"{len(unknown) - 1} more names are unknown"] * (len(unknown) > 1)
    if failed := [trial for trial in trials if has_failed(trial)]:
        first = f"{failed[0].label}: {failed[0].detail}"
        reasons.append(f"{len(failed):,} of {len(trials):,} cases failed, first {first}")
    if worse := against_reasons(state):
        return Ended(status="unmet", reason="; ".join([*worse, *reasons]))
    return Ended(status="failed", reason="; ".join(reasons)) if reasons else Ended(status="done")


def failed_cases(state: RunState) -> list[int]:
    return [trial.point for trial in state.trials if has_failed(trial)]


def rerun_cases(
    state: RunState, numbers: Iterable[int], changes: Mapping[str, object] | None = None
) -> RunState:
    """The sweep is read again, so a fix to it counts, as long as its cases keep their numbers."""
    spec = state.spec(BenchSpec)
    now = [(entry.name, entry.count) for entry in sweep_of(read_sweep_file(spec)).entries]
    if now != [(entry.name, entry.count) for entry in outline_of(state)]:
        raise InputError(f"{spec.config} has other cases than run {state.id} had: rerun all of it")
    return control.rerun(state, {**(changes or {}), "cases": str(Ranges.of(numbers))})
