"""Sensitivity scores: tt-xla's file of them, and `score`, the kind of run that writes one.

The file is a JSON object from parameter name to number, most sensitive first. It has no room to say
whose scores they are, and its default path has only the last part of a model's name, which many
models share. So `score` leaves a note of their origin beside a file that it writes there.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, read_json, read_yaml
from mpconsole.core.files.walking import EXPERIMENTS
from mpconsole.core.files.writing import ExportFile, check_writable, write_atomically
from mpconsole.core.measure.blame import Blame, Part
from mpconsole.core.measure.blame_report import blame_chart, blame_document, blame_tables
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.models import (
    CONFIG,
    is_folder,
    local_folder,
    local_revision,
    model_source,
    weight_files,
)
from mpconsole.core.measure.protocol import SCORING
from mpconsole.core.measure.spec import ModelSpec, TrialSpec
from mpconsole.core.precision.plan import Plan, StoredPlan, some_of
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target, load_target, target_name
from mpconsole.core.quantities import number
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search import facts
from mpconsole.core.search.score_report import describe_score
from mpconsole.core.search.spec import TargetName


class Sensitivity(msgspec.Struct, frozen=True):
    scores: dict[str, float]  # per element, and never negative
    source: str  # for people
    in_nats: bool = False  # whether score x elements predicts the added KL
    warnings: tuple[str, ...] = ()
    middle: tuple[dict[str, float], ...] = ()  # as in protocol.Scores, if those were scored
    kv_caches: dict[str, float] = {}


class ForeignScores(InputError):
    """A scores file whose weights are not this model's."""


class ScoresOrigin(msgspec.Struct, frozen=True):
    """What a scores file was made for."""

    digest: str  # of the scores, since another program may write over the file
    model: str
    revision: str
    formats: tuple[str, ...]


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
    raise ForeignScores(f"{path} holds the scores of another model: {problem}")


def why_foreign(path: Path, spec: TrialSpec, target: Target) -> str:
    """What shows that a scores file was made for another model or target. Empty if nothing does.

    The best evidence decides: the note beside it, a run that gave these scores, or else its age.
    """
    if spec.modules:  # a list of names has no weights to tell it from another
        return ""
    model, digest = model_source(spec.model, spec.workdir), cache.digest(read_json(path))
    origin = _read_origin(path)
    if origin and origin.digest == digest:
        if origin.model != model:
            return f"they were made for {origin.model}"
        if origin.revision != (local_revision(model) or spec.inventory().revision):
            return "they were made for another revision of the model"
        if origin.formats != _formats(target):
            return f"they were made for other formats than {target.name} has now"
        return ""
    if reasons := [_why_run_differs(run, model, target) for run in _runs_that_scored(digest)]:
        return reasons[0] if all(reasons) else ""
    if _changed_since(model, path.stat().st_mtime):
        return "they are older than the model's weights"
    return ""


def _formats(target: Target) -> tuple[str, ...]:
    return target.high.label, target.low.label, target.block_axis


def _origin_path(scores: Path) -> Path:
    """Not named as JSON, so that no script takes it for more scores."""
    return scores.with_suffix(".origin")


def _read_origin(scores: Path) -> ScoresOrigin | None:
    path = _origin_path(scores)
    try:
        return convert(read_json(path), ScoresOrigin, path)
    except InputError:
        return None


def _runs_that_scored(digest: str) -> Iterator[RunState]:
    """The `score` runs that gave these very scores, wherever they wrote them."""
    for folder in all_folders():
        with suppress(InputError):  # a damaged run is no evidence
            settings = read_yaml(folder.spec)  # far shorter than a journal
            if isinstance(settings, dict) and settings.get("kind") == "score":
                state = RunState.load(folder)
                if _scores(state) and cache.digest(_scores(state)) == digest:
                    yield state


def _why_run_differs(run: RunState, model: str, target: Target) -> str:
    spec = run.spec(ScoreSpec)
    if model not in (spec.model.strip(), str(spec.path(spec.model.strip()))):
        return f"run {run.id} made them for {spec.model}"
    if target_name(spec.target) != target.name:
        return f"run {run.id} made them for {spec.target}"
    if _changed_since(model, run.created):
        return f"the model has changed since run {run.id} made them"
    return ""


def _changed_since(model: str, moment: float) -> bool:
    if (folder := local_folder(model)) is None:
        return False
    if is_folder(model):
        return any(f.is_file() and f.stat().st_mtime > moment for f in weight_files(folder))
    # A later download alone proves nothing, but one that followed another revision does.
    configs = folder.parent.glob(f"*/{CONFIG}")
    revisions_then = {config.parent for config in configs if config.lstat().st_mtime <= moment}
    return bool(revisions_then) and folder not in revisions_then


class ScoreSpec(ModelSpec, frozen=True, kw_only=True, tag="score"):
    target: TargetName = DEFAULT_TARGET
    output: Annotated[str | None, About("The scores file.", "PATH", "where search looks")] = None

    def output_path(self, target: Target) -> Path:
        return self.file(self.output or default_scores_path(self.model_name, target))


class ScoreKind(Kind[ScoreSpec]):
    spec_type = ScoreSpec

    def check(self, spec: ScoreSpec) -> ScoreSpec:
        target = load_target(spec.target, spec.workdir)
        if spec.corpora[1:]:
            raise InputError("scores are of one text: give one --corpus")
        check_writable(spec.output_path(target))
        spec.emulable_inventory(target)
        return spec

    async def drive(self, spec: ScoreSpec, run: Run) -> Ended:
        target = load_target(spec.target, spec.workdir)
        inventory = spec.emulable_inventory(target)
        setup = spec.setup(target, inventory.revision)
        emulator = EmulatorClient(run, setup, lambda estimate: {SCORING: estimate.scoring_seconds})
        scores = (await emulator.scores((target.high, target.low))).scores
        run.note("scores", scores)
        plan = Plan.all_high(inventory, target)
        facts.PLAN.note(run, StoredPlan.of(plan))
        facts.BLAME.note(run, _ranking(scores, plan))
        path = spec.output_path(target)
        if path == spec.path(default_scores_path(spec.model_name, target)):
            digest = cache.digest(scores)
            origin = ScoresOrigin(digest, setup.model, setup.revision, _formats(target))
            write_atomically(_origin_path(path), msgspec.json.encode(origin) + b"\n")
        replace_file(run.folder, path, scores_text(scores))
        run.note("output", str(path))
        return Ended(status="done")

    def outputs(self, spec: ScoreSpec) -> dict[str, Path]:
        return {"output": spec.output_path(load_target(spec.target, spec.workdir))}

    def title(self, spec: ScoreSpec) -> str:
        return f"{spec.model_name} for {target_name(spec.target)}"

    def document(self, state: RunState) -> dict[str, Any]:
        named = {"model": state.values["model"], "scores": state.fact("output", str)}
        return named | blame_document(facts.BLAME.of(state))

    def summary(self, state: RunState) -> list[str]:
        if not state.fact("output", str):
            return []
        lines = [f"{len(_scores(state))} weights scored"]
        if (ranking := facts.BLAME.of(state)) and ranking.parts:
            low = ranking.parts[0].format
            lines.append(
                f"lowering them all to {low} would add about {ranking.total:.3g} to the KL"
            )
        return lines

    def tables(self, state: RunState) -> list[Table]:
        return blame_tables(facts.BLAME.of(state))

    def chart(self, state: RunState) -> Bars | None:
        return blame_chart(facts.BLAME.of(state))

    def describe(self, state: RunState) -> Description:
        return describe_score(state)

    def files(self, state: RunState) -> dict[str, Path]:
        output = state.fact("output", str)
        return {"scores": Path(output)} if output else {}

    def export_formats(self, state: RunState) -> dict[str, Path]:
        return self.files(state)

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        return [ExportFile(to, scores_text(_scores(state)))]


def _ranking(scores: Mapping[str, float], plan: Plan) -> Blame:
    """By what each weight would add to the KL. A score is that for each of its elements."""
    scored = (weight for weight in plan.inventory.weights if weight.name in scores)
    low = plan.target.low.short
    parts = (
        Part(members={w.name: scores[w.name] * w.elements}, layer=w.layer, format=low)
        for w in scored
    )
    return Blame(parts=tuple(sorted(parts, key=lambda part: -part.kl)))


def _scores(state: RunState) -> dict[str, float]:
    return state.fact("scores", dict[str, float]) or {}


KIND = ScoreKind()
