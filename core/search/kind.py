"""`search`, as the engine and the commands see it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.records import Ended, Trial
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.checks import check_search
from mpconsole.core.search.paths import Paths, experiment_config
from mpconsole.core.search.reading import Reading
from mpconsole.core.search.record import SearchRecord, TrialRow
from mpconsole.core.search.report import report_text
from mpconsole.core.search.space import config_files
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.targets.exporting import export_formats

if TYPE_CHECKING:
    from mpconsole.core.runs.context import Run

_REPORT = "report"


class SearchKind(Kind[SearchSpec]):
    spec_type = SearchSpec

    def check(self, spec: SearchSpec) -> SearchSpec:
        check_search(spec)
        return spec

    async def drive(self, spec: SearchSpec, run: "Run") -> Ended:
        from mpconsole.core.search.driver import drive_search  # only the runner pays for NumPy

        return await drive_search(spec, run)

    def title(self, spec: SearchSpec) -> str:
        return f"{spec.model_name}, {spec.goal_text}"

    def document(self, state: RunState) -> dict[str, Any]:
        record = SearchRecord(state)
        best, written = record.best.reading if record.best else None, record.written
        return {
            "model": record.spec.model,
            "target": record.spec.target,
            "emulated": record.spec.emulated,
            "metric": record.spec.metric,
            "threshold": None if record.threshold is None else round(record.threshold, 2),
            "baseline": record.baseline,
            "trials": sum(trial.measured for trial in state.trials),
            "reused_trials": sum(trial.reused for trial in state.trials),
            **_figures(best),
            "holdout": record.validation,
            **{name: getattr(written, name, None) for name in Paths.__struct_fields__},
            "history": [_history(row) for row in record.rows],
        }

    def summary(self, state: RunState) -> list[str]:
        record = SearchRecord(state)
        if not (record.best and (best := record.best.reading)):
            return []
        emulated = ", emulated" if record.spec.emulated else ""
        lines = [
            f"{100 * best.lowered_share:.1f} % lowered, {100 * best.saving:.1f} % smaller, "
            f"{record.spec.metric_name} {best.accuracy:.2f}{emulated}"
            + ("" if state.status == "done" else " (so far)")
        ]
        if held_out := record.validation:
            lines.append(
                f"hold-out, emulated: TOP1 mean {held_out.top1_mean}, p5 {held_out.top1_p5}, "
                f"KL {held_out.kl:.4f}"
            )
            if held_out.general_kl is not None:
                lines.append(f"general text, emulated: KL {held_out.general_kl:.4f}")
        written = msgspec.structs.asdict(record.written) if record.written else {}
        return lines + [f"{name}: {path}" for name, path in written.items() if path]

    def trial_line(self, state: RunState, trial: Trial) -> str:
        record = SearchRecord(state)
        row = record.row(trial)
        assert row.reading is not None
        marks = ["emulated"] * record.spec.emulated + ["reused"] * trial.reused
        return (
            f"{trial.label:<12} {100 * row.reading.lowered_share:5.1f} % lowered  "
            f"{record.spec.metric_name} {row.reading.accuracy:6.2f}  {row.verdict:<4}  "
            f"{', '.join(marks if trial.reused else [*marks, f'{trial.seconds:.0f} s'])}"
        )

    def export_formats(self, state: RunState) -> dict[str, Path]:
        record, paths = SearchRecord(state), state.fact("paths", Paths)
        if not (record.best and record.start and paths):
            return {}
        own = {record.start.target.export: Path(paths.config)}
        others = {name: experiment_config(record.spec, name) for name in export_formats()}
        return own | others | own | {_REPORT: Path(paths.report)}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        record, paths = SearchRecord(state), state.fact("paths", Paths)
        assert record.best and paths
        if state.active and to == Path(paths.config):
            raise InputError(f"run {state.id} is still using {to}: export to another file")
        if format == _REPORT:
            return [ExportFile(to, report_text(record))]
        if record.spec.round and not (record.written or force):
            raise InputError(
                f"this config needs the checkpoint that run {state.id} writes at its end"
            )
        return config_files(record.spec, record.plan(record.best.point), to, format)


def _figures(reading: Reading | None) -> dict[str, float | None]:
    figures = reading.figures if reading else {}
    fields = ("accuracy", "kl", "lowered_weights", "lowered_share", "saving")
    return {
        "top1_p5": figures.get("p5"),
        "top1_mean": figures.get("mean"),
        **{name: getattr(reading, name, None) for name in fields},
    }


def _history(row: TrialRow) -> dict[str, Any]:
    trial = row.trial
    return {
        "label": trial.label,
        "outcome": trial.outcome,
        "passed": row.passed,
        **_figures(row.reading),
        "seconds": trial.seconds,
        "reused": trial.reused,
    }


KIND = SearchKind()
