"""Runs a sweep: every case is a trial, and each result is written out as it comes."""

from collections.abc import Iterable

from mpconsole.core.bench import xlml
from mpconsole.core.bench.destinations import Destinations, destinations
from mpconsole.core.bench.jobs import CaseJob
from mpconsole.core.bench.results import SKIPPED, CaseResult, Outline, has_failed, results_by_entry
from mpconsole.core.bench.selection import Selection
from mpconsole.core.bench.sources import Source, read_source, sweep_of
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Entry
from mpconsole.core.bench.tables import GrowingTable
from mpconsole.core.bench.work import Unfit
from mpconsole.core.devices.presets import presets
from mpconsole.core.errors import InputError
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Ended, Trial
from mpconsole.core.runs.strategy import InOrder, explore


class EntryOutput:
    """An entry's table and report. They start from the journal, which is the truth."""

    def __init__(self, to: Destinations, earlier: list[CaseResult]) -> None:
        self.to = to
        self._table = GrowingTable(to.table, earlier) if to.table else None
        if to.report:
            measured = (result for result in earlier if result.trial.measured)
            xlml.catch_up(to.report, (xlml.report_line(result, to.stem) for result in measured))

    def add(self, result: CaseResult) -> None:
        if self._table:
            self._table.add(result)
        if self.to.report and result.trial.measured:
            xlml.append_line(self.to.report, xlml.report_line(result, self.to.stem))

    def finish(self) -> None:
        if self._table:
            self._table.rewrite()


async def drive(spec: BenchSpec, run: Run) -> Ended:
    if (source := run.state.fact("source", Source)) is None:
        run.note("source", source := read_source(spec))
    sweep = sweep_of(source)
    selection = Selection.parse(spec.cases, sweep.count)
    wanted = [selection.within(entry.first, entry.count) for entry in sweep.entries]
    unknown = [e.error for e, cases in zip(sweep.entries, wanted, strict=True) if cases and e.error]
    for warning in (*sweep.warnings, *unknown):
        run.warn(warning)
    chosen = [Selection(()) if e.error else wanted[e.position] for e in sweep.entries]
    outputs = _outputs(spec, run, sweep.entries)
    run.note(
        "outline", [_outline(e, chosen[e.position], outputs[e.position]) for e in sweep.entries]
    )
    total = sum(map(len, chosen))

    async def measure(number: int) -> Trial:
        case = sweep.case(number)
        output = outputs[case.entry.position]
        trial = await _trial(run, CaseJob(spec, case, output.to, run.widest))
        output.add(CaseResult(case, trial))
        if case.entry.builtin and _missed_its_card(trial):
            run.warn(f"PyTorch cannot use {trial.device}, so the built-ins measure the CPU instead")
        run.progress("cases", len(run.state.trials), total)
        return trial

    run.progress("cases", len(run.state.trials), total)
    await explore(run, InOrder(number for cases in chosen for number in cases), int, measure)
    for output in outputs:
        output.finish()
    return _ending(run.state.trials, unknown)


def _outputs(spec: BenchSpec, run: Run, entries: Iterable[Entry]) -> list[EntryOutput]:
    earlier = results_by_entry(run.state)
    return [EntryOutput(destinations(spec, e, run.state), earlier[e.position]) for e in entries]


def _outline(entry: Entry, chosen: Selection, output: EntryOutput) -> Outline:
    table = output.to.table
    return Outline(entry.name, entry.count, len(chosen), str(table) if table and chosen else None)


async def _trial(run: Run, case_job: CaseJob) -> Trial:
    point, label = case_job.case.number, case_job.label
    try:
        job = case_job.job()
    except Unfit as reason:
        detail = f"skipped: {reason}"
        return run.record(
            Trial(label=label, point=point, outcome="no_result", result=SKIPPED, detail=detail)
        )
    except InputError as error:  # values that are each valid, but not together
        return run.record(Trial(label=label, point=point, outcome="no_result", detail=str(error)))
    return await run.trial(job, point, case_job.judge)


def _missed_its_card(trial: Trial) -> bool:
    if not trial.measured or not trial.result["metadata"]["device"].startswith("cpu"):
        return False
    return any(f"{vendor}:" in trial.device for vendor in presets().vendors)


def _ending(trials: list[Trial], unknown: list[str]) -> Ended:
    reasons = unknown[:1] + [f"{len(unknown) - 1} more names are unknown"] * (len(unknown) > 1)
    if failed := [trial for trial in trials if has_failed(trial)]:
        first = f"{failed[0].label}: {failed[0].detail}"
        reasons.append(f"{len(failed):,} of {len(trials):,} cases failed, first {first}")
    return Ended(status="failed", reason="; ".join(reasons)) if reasons else Ended(status="done")
