"""`score`: a run that writes a scores file."""

from pathlib import Path
from typing import Any

from mpconsole.core.emulation.client import Emulator
from mpconsole.core.emulation.spec import ModelSpec
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.files.writing import check_writable
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.records import Ended
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.scores.file import default_scores_path, scores_text
from mpconsole.core.targets.target import DEFAULT_TARGET, Target, load_target


class ScoreSpec(ModelSpec, frozen=True, kw_only=True, tag="score"):
    target: str = DEFAULT_TARGET
    output: str | None = None

    def output_path(self, target: Target) -> Path:
        return self.file(self.output or default_scores_path(self.model_name, target))


class ScoreKind(Kind[ScoreSpec]):
    spec_type = ScoreSpec

    def check(self, spec: ScoreSpec) -> ScoreSpec:
        target = load_target(spec.target, spec.workdir)
        check_writable(spec.output_path(target))
        spec.emulable_inventory(target)
        return spec

    async def drive(self, spec: ScoreSpec, run: Run) -> Ended:
        target = load_target(spec.target, spec.workdir)
        emulator = Emulator(run, spec.setup(target, spec.emulable_inventory(target).revision))
        await emulator.download()
        scores = await emulator.scores(target)
        run.note("scores", scores)
        replace_file(run.folder, spec.output_path(target), scores_text(scores))
        run.note("output", str(spec.output_path(target)))
        return Ended(status="done")

    def title(self, spec: ScoreSpec) -> str:
        return f"{spec.model_name} for {Path(spec.target).stem}"

    def document(self, state: RunState) -> dict[str, Any]:
        return {"model": state.values["model"], "scores": state.fact("output", str)}

    def summary(self, state: RunState) -> list[str]:
        output = state.fact("output", str)
        return [f"{len(_scores(state))} weights scored", f"scores: {output}"] if output else []

    def export_formats(self, state: RunState) -> dict[str, Path]:
        output = state.fact("output", str)
        return {"scores": Path(output)} if output else {}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        return [ExportFile(to, scores_text(_scores(state)))]


def _scores(state: RunState) -> dict[str, float]:
    return state.fact("scores", dict[str, float]) or {}


KIND = ScoreKind()
