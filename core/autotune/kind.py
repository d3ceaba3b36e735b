"""`mpconsole tune` as a kind of run."""

from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune import report
from mpconsole.core.autotune.gather import Gather
from mpconsole.core.autotune.plan import PLAN, Plan, Result, Step
from mpconsole.core.autotune.planning import chosen_tasks, settle_plan, table_of
from mpconsole.core.autotune.sheet import sheet_of
from mpconsole.core.autotune.sources.command import Command
from mpconsole.core.autotune.sources.replay import Replay
from mpconsole.core.autotune.sources.source import Source
from mpconsole.core.autotune.sources.warm import Warm
from mpconsole.core.autotune.spec import SOURCE_FIELDS, TuneSpec
from mpconsole.core.autotune.tables.table import LAYOUTS, Table, fitting_formats
from mpconsole.core.autotune.tally import Tally
from mpconsole.core.errors import InputError
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.records import Ended, Trial
from mpconsole.core.runs.state import RunState

_FILE_NAMES = {
    "vllm": "tuned-vllm.json",
    "python": "tuned_configs.py",
    "json": "tuned.json",
    "csv": "tuned.csv",
}


class Tune(Kind[TuneSpec]):
    spec_type = TuneSpec

    def check(self, spec: TuneSpec) -> TuneSpec:
        draft = _source(spec).draft()
        if spec.table and (table := table_of(spec, draft)):
            table.check()
        if spec.command or spec.replay:  # a warm run's shapes depend on its device
            chosen_tasks(spec.only, draft.tasks)
        return spec

    async def drive(self, spec: TuneSpec, run: Run) -> Ended:
        source, plan = _source(spec), run.state.fact(PLAN, Plan)
        table = table_of(spec, plan or source.draft())
        for path in sorted(table.files()) if table else ():
            await run.lock_file(path)
        if plan is None:
            settle_plan(spec, run, await source.plan(run))
        tally = Tally(spec, run)
        with tally.saving():
            await source.tune(run, tally)
        return tally.ending()

    def title(self, spec: TuneSpec) -> str:
        if spec.in_features:
            modes = "row and col" if spec.mode == "auto" else spec.mode
            return f"gather {modes}, in_features {spec.in_features}"
        if spec.replay:
            return f"replay of {Path(spec.replay).name}"
        return spec.command or Path(spec.kernel or "").name

    def document(self, state: RunState) -> dict[str, Any]:
        return report.document(sheet_of(state))

    def summary(self, state: RunState) -> list[str]:
        return report.summary(sheet_of(state))

    def trial_line(self, state: RunState, trial: Trial) -> str:
        sheet, step = sheet_of(state), msgspec.convert(trial.point, Step)
        if step.config is None:
            winners = (report.winner_text(line.row) for line in sheet.by_task[step.task])
            return f"{trial.label}: {'; '.join(winners)}"
        ms = report.milliseconds(msgspec.convert(trial.result, Result).ms)
        return f"{trial.label}: {ms} ms, {sheet.plan.origin.timing}"

    def export_formats(self, state: RunState) -> dict[str, Path]:
        sheet, spec = sheet_of(state), state.spec(TuneSpec)
        if not any(row.has_winner for row in sheet.rows):
            return {}
        fitting = fitting_formats([task.shape for task in sheet.plan.tasks])
        names = _FILE_NAMES | {"polar": Gather(spec).default_table}
        return {name: spec.path(names[name]) for name in [*fitting, *LAYOUTS]}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        sheet, spec = sheet_of(state), state.spec(TuneSpec)
        origin = sheet.plan.origin
        if origin.timing == "interpreted" and not (force or spec.force):
            raise InputError(f"run {state.id} was {origin.label}: export it with --force")
        table = Table(format, to, sheet.plan.tasks, origin, force=force)
        winners = [row for row in sheet.rows if row.has_winner]
        return table.extended(winners, state.id, retuned=bool(spec.only))


def _source(spec: TuneSpec) -> Source:
    given = [field for field in SOURCE_FIELDS if getattr(spec, field) is not None]
    if len(given) != 1:
        raise InputError(f"give one of {', '.join(map(_flag, SOURCE_FIELDS))}")
    for field in chain(*SOURCE_FIELDS.values()):
        if getattr(spec, field) and field not in SOURCE_FIELDS[given[0]]:
            raise InputError(f"{_flag(field)} does not go with {_flag(given[0])}")
    if spec.command and spec.strategy == "guided":
        raise InputError("a command's own autotuner tries every config: for guided, use --kernel")
    if spec.budget and spec.strategy == "exhaustive":
        raise InputError("--budget is for the guided strategy")
    return {"command": Command, "replay": Replay}.get(given[0], Warm)(spec)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


KIND = Tune()
