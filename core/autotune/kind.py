"""`mpconsole tune` as a kind of run."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune.command import CommandTuner
from mpconsole.core.autotune.driver import (
    TableWriter,
    Tuner,
    chosen_tasks,
    retunes,
    settle_plan,
    table_of,
)
from mpconsole.core.autotune.exhibits import describe_tuning, tuning_chart, tuning_tables
from mpconsole.core.autotune.gather import Gather
from mpconsole.core.autotune.kernels import KernelTuner
from mpconsole.core.autotune.pinned import pinned_files
from mpconsole.core.autotune.plan import PLAN, KernelResult, Step, TuningPlan
from mpconsole.core.autotune.replay import ReplayTuner
from mpconsole.core.autotune.results import (
    comparison,
    document,
    milliseconds,
    summary,
    tuning_results,
    winner_texts,
)
from mpconsole.core.autotune.spec import SOURCE_FIELDS, TuneSpec
from mpconsole.core.autotune.table import TABLE_FORMATS, TunedTable, fitting_formats
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.runs.comparison import Comparison, Quantity
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.state import RunState

_FILE_NAMES = {
    "vllm": "tuned-vllm.json",
    "python": "tuned_configs.py",
    "json": "tuned.json",
    "csv": "tuned.csv",
    "pinned": "pinned",
}


class TuneKind(Kind[TuneSpec]):
    spec_type = TuneSpec

    def check(self, spec: TuneSpec) -> TuneSpec:
        draft = (tuner := _tuner(spec)).draft()
        tuner.hints(draft.tasks)
        if spec.table and (table := table_of(spec, draft)):
            table.check()
        if spec.command or spec.replay:  # a warm run's shapes depend on its device
            chosen_tasks(spec.only, draft.tasks)
        return spec

    def devices(self, spec: TuneSpec) -> str | None:
        return KernelTuner(spec).devices() if spec.kernel or spec.in_features else spec.devices

    async def drive(self, spec: TuneSpec, run: Run) -> Ended:
        tuner, plan = _tuner(spec), run.state.fact(PLAN, TuningPlan)
        table = table_of(spec, plan or tuner.draft())
        for path in sorted(table.files()) if table else ():
            await run.lock_file(path)
        if plan is None:
            await settle_plan(tuner, run)
        writer = TableWriter(spec, run)
        with writer.saving():
            await tuner.tune(run, writer)
        return writer.ending()

    def title(self, spec: TuneSpec) -> str:
        if spec.in_features:
            modes = "row and col" if spec.mode == "auto" else spec.mode
            return f"gather {modes}, in_features {spec.in_features}"
        if spec.replay:
            return f"replay of {Path(spec.replay).name}"
        return spec.command or Path(spec.kernel or "").name

    def document(self, state: RunState) -> dict[str, Any]:
        return document(tuning_results(state))

    def summary(self, state: RunState) -> list[str]:
        return summary(tuning_results(state))

    def tables(self, state: RunState) -> list[Table]:
        return tuning_tables(tuning_results(state))

    def chart(self, state: RunState) -> Bars:
        return tuning_chart(tuning_results(state))

    def describe(self, state: RunState) -> Description:
        return describe_tuning(tuning_results(state))

    def files(self, state: RunState) -> dict[str, Path]:
        plan = tuning_results(state).plan
        return {"table": Path(plan.table)} if plan.tasks and plan.table else {}

    def outcome(self, state: RunState) -> list[Quantity]:
        results = tuning_results(state)
        counts = {
            "winners": sum(row.has_winner for row in results.rows),
            "failed": results.counts()["failed"],
            f"timings, {results.plan.origin.timing}": results.measurements,
        }
        return [Quantity(label, count, heading=label) for label, count in counts.items()]

    def compare(self, states: Sequence[RunState]) -> Comparison:
        return comparison([tuning_results(state) for state in states])

    def trial_line(self, state: RunState, trial: Trial) -> str:
        results, step = tuning_results(state), msgspec.convert(trial.point, Step)
        if step.config is None:
            winners = winner_texts([line.row for line in results.by_task[step.task]])
            return ("\n  " if len(winners) > 1 else " ").join([f"{trial.label}:", *winners])
        ms = milliseconds(msgspec.convert(trial.result, KernelResult).ms)
        return f"{trial.label}: {ms} ms, {results.plan.origin.timing}"

    def export_formats(self, state: RunState) -> dict[str, Path]:
        results, spec = tuning_results(state), state.spec(TuneSpec)
        if not any(row.has_winner for row in results.rows):
            return {}
        fitting = fitting_formats([task.shape for task in results.plan.tasks])
        names = _FILE_NAMES | {"polar": Gather(spec).default_table}
        return {name: spec.path(names[name]) for name in [*fitting, *TABLE_FORMATS, "pinned"]}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        results, spec = tuning_results(state), state.spec(TuneSpec)
        origin = results.plan.origin
        if origin.timing == "interpreted" and not (force or spec.force):
            raise InputError(f"run {state.id} was {origin.label}: export it with --force")
        if format == "pinned":
            return pinned_files(to, results.rows, CommandTuner(spec).candidates, origin)
        disputed = [row for row in results.rows if row.kernel_key and row.kernel_key.disputed]
        if disputed and TABLE_FORMATS[format].serves_nearest:
            raise InputError(
                f"the configs of {disputed[0].kernel} disagree on {disputed[0].key}, which a "
                f"{format} table would give another's winner: use the pinned, json or csv format"
            )
        winners = [row for row in results.rows if row.has_winner]
        table = TunedTable(format, to, results.plan.tasks, origin, force=force)
        return table.extended(winners, state.id, retuned=retunes(spec, results.plan))


def _tuner(spec: TuneSpec) -> Tuner:
    settings = settings_of(TuneSpec)
    flags = {name: setting.flag for name, setting in settings.items()}
    flags["check_outputs"] = "--no-check-outputs"
    given = [field for field in SOURCE_FIELDS if getattr(spec, field) is not None]
    if len(given) != 1:
        raise InputError(f"give one of {', '.join(flags[field] for field in SOURCE_FIELDS)}")
    for field in chain(*SOURCE_FIELDS.values()):
        is_set = getattr(spec, field) not in (settings[field].default, "")
        if is_set and field not in SOURCE_FIELDS[given[0]]:
            raise InputError(f"{flags[field]} does not go with {flags[given[0]]}")
    if spec.strategy == "observe" and (spec.candidates or spec.scratch or not spec.command):
        raise InputError("observe is for a --command, with no --candidates or --scratch")
    for field in ("budget", "start_from") if spec.method.name != "guided" else ():
        if getattr(spec, field):
            raise InputError(f"{flags[field]} is for --strategy guided")
    return {"command": CommandTuner, "replay": ReplayTuner}.get(given[0], KernelTuner)(spec)


KIND = TuneKind()
