"""Sensitivity scores: tt-xla's file of them, and `score`, the kind of run that writes one.

The file is a JSON object from parameter name to number, most sensitive first.
"""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.files.writing import ExportFile, check_writable
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target, load_target
from mpconsole.core.quantities import number
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search.spec import TargetName

EXPERIMENTS = Path("mixed_precision_experiments")


class Sensitivity(msgspec.Struct, frozen=True):
    scores: dict[str, float]  # per element, and never negative
    source: str  # for people
    in_nats: bool = False  # whether score x elements predicts the added KL
    warnings: tuple[str, ...] = ()
    middle: tuple[dict[str, float], ...] = ()  # as in protocol.Scores, if those were scored
    kv_caches: dict[str, float] = {}


def default_scores_path(model_name: str, target: Target) -> Path:
    """Scores depend on the formats, so other targets do not share tt-xla's file."""
    mark = "" if target.name == DEFAULT_TARGET else f".{target.name}"
    return EXPERIMENTS / "sensitivity_scores" / model_name / f"sensitivity_{model_name}{mark}.json"


def scores_text(scores: Mapping[str, float]) -> str:
    return json.dumps(dict(sorted(scores.items(), key=lambda item: -item[1])), indent=2) + "\n"


def read_scores(path: Path, plan: Plan) -> Sensitivity:
    """The file's order decides. Its numbers count too, where they agree with that order."""
    document = read_json(path)
    if not isinstance(document, dict) or not document:
        raise InputError(f"{path} is not a scores file: expected parameter names with numbers")
    given = {
        name: number(value, f"{path}: the score of {name}") for name, value in document.items()
    }
    _check_model(path, given, plan)
    warnings = []
    rising = _descending(dict(reversed(given.items())))
    ranks = rising and all(score.is_integer() for score in given.values())
    if not (_descending(given) or ranks):
        if list(given) in (sorted(given), [w.name for w in plan.weights if w.name in given]):
            given = dict(sorted(given.items(), key=lambda item: -item[1]))
            warnings.append(f"{path} is sorted by name, so its numbers give the order")
        else:
            warnings.append(f"the numbers in {path} disagree with its order; the order is used")
    if not _descending(given) or min(given.values()) < 0 or len(set(given.values())) == 1:
        given = {name: float(len(given) - place) for place, name in enumerate(given)}
    return Sensitivity(given, str(path), warnings=tuple(warnings))


def _descending(scores: Mapping[str, float]) -> bool:
    return all(first >= second for first, second in pairwise(scores.values()))


def _check_model(path: Path, scores: Mapping[str, float], plan: Plan) -> None:
    inventory = plan.inventory
    known = {w.name for w in inventory.weights} | {other.name for other in inventory.unlowerable}
    scored_layers = {weight.layer for weight in plan.weights if weight.name in scores}
    if strangers := [name for name in scores if name not in known]:
        problem = f"{inventory.name} has no {some_of(strangers)}"
    elif not scored_layers:
        problem = f"it scores no weight of {inventory.name} that can be lowered"
    elif absent := {weight.layer for weight in plan.weights} - scored_layers - {None}:
        problem = (
            f"it scores nothing in layer {min(filter(None, absent), default=0)} of {inventory.name}"
        )
    else:
        return
    raise InputError(f"{path} holds the scores of another model: {problem}")


class ScoreSpec(ModelSpec, frozen=True, kw_only=True, tag="score"):
    target: TargetName = DEFAULT_TARGET
    output: Annotated[str | None, About("The scores file.", "PATH", "where search looks")] = None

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
        emulator = EmulatorClient(run, spec.setup(target, spec.emulable_inventory(target).revision))
        scores = (await emulator.scores((target.high, target.low))).scores
        run.note("scores", scores)
        replace_file(run.folder, spec.output_path(target), scores_text(scores))
        run.note("output", str(spec.output_path(target)))
        return Ended(status="done")

    def outputs(self, spec: ScoreSpec) -> dict[str, Path]:
        return {"output": spec.output_path(load_target(spec.target, spec.workdir))}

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
