"""`search`, as the engine and the commands see it, with the checks that come before it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files.documents import read_json
from mpconsole.core.files.writing import ExportFile, check_writable
from mpconsole.core.measure.figures import SIZE, known_figure
from mpconsole.core.measure.preflight import check_checkpoint_folder, check_packer, check_roundable
from mpconsole.core.measure.spec import CHECKPOINT, CONFIG
from mpconsole.core.precision.exports.convert import ANY_PLAN, export_formats, noted
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.levels import level_names, parse_levels
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target, load_target
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.comparison import Comparison, Line, Quantity
from mpconsole.core.runs.exhibits import Description, Scatter, Table
from mpconsole.core.runs.inputs import Input, command_files
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import CARD, REPORT, Kind, NeedsRerun
from mpconsole.core.runs.spec import RunSpec, revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.card_files import card_export, card_files, card_formats
from mpconsole.core.search.comparison import changed_weights, config_outcome, search_curves
from mpconsole.core.search.facts import Paths
from mpconsole.core.search.follow_up import changes_for_target
from mpconsole.core.search.goal import SHARE_SLACK, check_figures, check_percentages
from mpconsole.core.search.packing import pack_spec
from mpconsole.core.search.paths import (
    GGUF,
    card_beside,
    check_clear_of_checkpoint,
    check_gguf_file,
    config_files,
    experiment_config,
    packed_format,
    search_paths,
)
from mpconsole.core.search.report.cautions import cache_cautions
from mpconsole.core.search.report.chart import trials_chart
from mpconsole.core.search.report.description import describe_search
from mpconsole.core.search.report.document import search_document
from mpconsole.core.search.report.tables import evidence_tables
from mpconsole.core.search.report.text import next_step, search_lines, trial_line
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.rounded_export import with_weights
from mpconsole.core.search.space import SearchSpace, scores_file, search_space
from mpconsole.core.search.spec import EXCLUSIVE_GOALS, SearchSpec
from mpconsole.core.streams.figures import PatternRecogniser

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

_TYPES_ALONE = "this has the types alone: the GGUF file has the values that were measured"


class SearchKind(Kind[SearchSpec]):
    spec_type = SearchSpec

    def check(self, spec: SearchSpec) -> SearchSpec:
        if spec.modules and spec.target == DEFAULT_TARGET:
            spec = msgspec.structs.replace(spec, target="ttnn")
        if spec.names_llama_cpp and spec.target == DEFAULT_TARGET:
            spec = msgspec.structs.replace(spec, target=LLAMA_CPP)
        check_search(spec)
        return spec

    def inputs(self, spec: SearchSpec) -> list[Input]:
        target = load_target(spec.target, spec.workdir)
        inputs = super().inputs(spec)
        if scores := scores_file(spec, target):
            inputs.append(Input(scores, "the scores"))
        # A test that is not told where its config is may well have that file on its command line.
        config = None if spec.has_private_config(target) else search_paths(spec, target).config
        stem = config and Path(config).resolve().with_suffix("")  # ttnn's has three forms
        named = command_files(spec, spec.command or "")
        others = (file for file in named if file.resolve().with_suffix("") != stem)
        return [*inputs, *(Input(file, "--command") for file in others)]

    def destinations(self, spec: SearchSpec) -> list[Path]:
        target = load_target(spec.target, spec.workdir)
        paths, lowest = search_paths(spec, target), search_space(spec, target).lowest
        configs = [file.path for file in config_files(spec, lowest, Path(paths.config))]
        named = map(Path, filter(None, (paths.report, paths.logs, paths.checkpoint)))
        if target.writes_gguf and paths.checkpoint:
            return [*configs, *named, card_beside(Path(paths.checkpoint))]
        return [*configs, *named]

    def outputs(self, spec: SearchSpec) -> dict[str, Path]:
        target = load_target(spec.target, spec.workdir)
        paths = search_paths(spec, target)
        # A test that reads its config from one place must find it there. Each run keeps a copy.
        if target.writes_gguf and paths.checkpoint:
            return {"output": Path(paths.checkpoint), "results": Path(paths.report)}
        config = paths.config if spec.emulated or spec.has_private_config(target) else None
        named = {"output": config, "results": paths.report, "checkpoint": paths.checkpoint}
        return {name: Path(path) for name, path in named.items() if path}

    async def drive(self, spec: SearchSpec, run: "Run") -> Ended:
        from mpconsole.core.search.driver import drive_search  # only the runner pays for NumPy

        return await drive_search(spec, run)

    def title(self, spec: SearchSpec) -> str:
        return f"{spec.model_name}, {spec.goal_text}"

    def document(self, state: RunState) -> dict[str, Any]:
        return search_document(SearchResults(state))

    def summary(self, state: RunState) -> list[str]:
        return list(search_lines(SearchResults(state)))

    def tables(self, state: RunState) -> list[Table]:
        return evidence_tables(SearchResults(state))

    def chart(self, state: RunState) -> Scatter | None:
        return trials_chart(SearchResults(state))

    def describe(self, state: RunState) -> Description:
        return describe_search(SearchResults(state))

    def files(self, state: RunState) -> dict[str, Path]:
        written = SearchResults(state).written
        paths = msgspec.structs.asdict(written) if written else {}
        return {name: Path(path) for name, path in paths.items() if path} | card_files(state)

    def next_step(self, state: RunState) -> str:
        return next_step(SearchResults(state))

    def outcome(self, state: RunState) -> list[Quantity]:
        return [*config_outcome(SearchResults(state)), Quantity("trials", len(state.trials))]

    def compare(self, states: Sequence[RunState]) -> Comparison:
        searches = [SearchResults(state) for state in states]
        plans = [each.plan(each.best.point) if each.best else None for each in searches]
        goal = Line("goal", [each.spec.goal_text for each in searches])  # a default one too
        parts = {"settings": [goal] if goal.differs else [], "weights": changed_weights(plans)}
        return Comparison(parts, search_curves(searches))

    def trial_line(self, state: RunState, trial: Trial) -> str:
        return trial_line(SearchResults(state), trial)

    def export_formats(self, state: RunState) -> dict[str, Path]:
        results, paths = SearchResults(state), facts.PATHS.of(state)
        if not (results.best and paths):
            return {}
        return _config_formats(results) | {REPORT: Path(paths.report)} | card_formats(state)

    def check_export(self, state: RunState, to: Path) -> None:
        if (paths := facts.PATHS.of(state)) is None:
            return
        if state.active and to == Path(paths.config):
            raise InputError(f"run {state.id} is still using {to}: export to another file")
        if paths.checkpoint:
            check_clear_of_checkpoint([to], Path(paths.checkpoint))

    def export_spec(
        self, state: RunState, format: str, to: str, trial: int | None
    ) -> RunSpec | None:
        return pack_spec(state, format, to, trial)

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        if format == CARD:
            return card_export(state, to)
        results = SearchResults(state)
        assert results.best
        plan = results.plan(results.best.point)
        files = _exported(results, plan, to, format)
        if plan.target.writes_gguf:
            return noted(files, [_TYPES_ALONE])
        if results.spec.round and (results.written or not force):
            files = with_weights(results, files)
        elif results.spec.round:
            files = noted(files, ["this comes without the rounded weights that were measured"])
        if results.spec.round and plan.target.packs_rounded(plan.levels[-1].weights):
            files = noted(files, ["this has the formats alone: the checkpoint has the rounding"])
        return noted(files, list(cache_cautions(results, results.best.point)))

    def trial_formats(self, state: RunState, number: int) -> dict[str, Path]:
        results = SearchResults(state)
        if not 0 < number <= len(results.rows):
            raise InputError(f"run {state.id} has {len(results.rows)} trials, so no trial {number}")
        formats = _config_formats(results).items()
        return {name: path.with_stem(f"{path.stem}.trial-{number}") for name, path in formats}

    def export_trial(self, state: RunState, number: int, format: str, to: Path) -> list[ExportFile]:
        results = SearchResults(state)
        row = results.rows[number - 1]
        if state.active and to == _config_formats(results)[format]:
            raise InputError(f"run {state.id} is still using {to}: export to another file")
        config = results.study.config(row.point)
        needs_weights = results.spec.round and not results.plan(row.point).target.writes_gguf
        if needs_weights and config is not results.best:
            raise InputError(
                f"trial {number} needs a checkpoint of its own: rerun with a goal that it meets"
            )
        files = _exported(results, results.plan(row.point), to, format)
        if needs_weights:
            files = with_weights(results, files)
        files = noted(files, list(cache_cautions(results, row.point)))
        if row.void or config is None or not config.measured:
            return noted(files, [f"trial {number} has no reading that stands"])
        misses = [] if results.passed(row) is None else results.misses(config)
        return noted(files, [f"in trial {number}, {miss}" for miss in misses])


def _exported(results: SearchResults, plan: Plan, to: Path, format: str) -> list[ExportFile]:
    """Where the plan does not fit, a search for that toolchain is offered, if it would start."""
    try:
        return config_files(results.spec, plan, to, format)
    except InputError as misfit:
        if format in plan.target.exports:
            raise
        changes = changes_for_target(results.spec, format)
        try:
            check_search(revised(results.spec, changes))
        except (InputError, RunError):
            raise misfit from None
        raise NeedsRerun(str(misfit), results.state, changes) from None


def _config_formats(results: SearchResults) -> dict[str, Path]:
    paths = facts.PATHS.of(results.state)
    assert results.start and paths
    own = {results.start.target.export: Path(paths.config)}
    names = export_formats() if results.start.inventory.sized else results.start.target.exports
    others = {name: experiment_config(results.spec, name) for name in names}
    packed = packed_format(results.spec, results.start.target)
    if results.start.target.writes_gguf and paths.checkpoint:
        return own | {GGUF: Path(paths.checkpoint), ANY_PLAN: others[ANY_PLAN]}
    return own | others | own | packed


KIND = SearchKind()


def check_search(spec: SearchSpec) -> None:
    spec.check_model()
    target = load_target(spec.target, spec.workdir)
    spec.check_device(target)
    _check_goal(spec, target)
    _check_rounding(spec, target)
    levels = parse_levels(spec.levels, target) if spec.levels is not None else (target.low,)
    if spec.round and not target.writes_gguf:
        check_roundable(levels[-1].weights, packed=target.serves_packed)
        if target.packs_rounded(levels[-1].weights):
            check_packer()
    paths = search_paths(spec, target)
    _check_paths(paths, target)
    if scores := scores_file(spec, target):
        read_json(scores)  # a malformed file need not wait for the model's inspection
    space = search_space(spec, target)
    _check_reach(spec, space)
    spec.check_shards(space.lowest)
    for file in config_files(spec, space.lowest, Path(paths.config)):
        check_writable(file.path)


def _check_goal(spec: SearchSpec, target: Target) -> None:
    for names in EXCLUSIVE_GOALS:
        if len(given := [f"--{name}" for name in names if getattr(spec, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} are different goals: give one")
    if spec.pattern is not None:
        PatternRecogniser(spec.pattern)
        if not spec.has_own_test:
            raise InputError("--pattern reads your own test's output: add --test or --command")
    goal = spec.goal
    check_percentages(spec.require, spec.figure)
    check_figures(spec, goal.requirements, goal.objective, by_pattern=spec.pattern is not None)
    objective = goal.objective
    if not (objective.cost or goal.costs):
        raise InputError(
            f"nothing beats the baseline's {objective.label}: bound a cost with --fit or --require"
        )
    usual = known_figure(objective.name)
    if usual and usual.higher != objective.higher and objective.name not in spec.figure:
        flag = "--maximize" if usual.higher else "--minimize"
        raise InputError(
            f"{'more' if usual.higher else 'less'} {objective.name} is better: use {flag}"
        )
    if spec.modules and not (spec.output or spec.has_private_config(target)):
        raise InputError(
            f"nothing would tell your test each policy: give --env-prefix, {CONFIG} in --command, "
            "or the file that it reads as --output"
        )


def _check_rounding(spec: SearchSpec, target: Target) -> None:
    if target.writes_gguf:
        if spec.checkpoint:
            raise InputError(f"for {target.name}, the checkpoint is the GGUF file: use --output")
        return
    if spec.round and spec.modules:
        raise InputError("--round changes the weights, so it needs a --model")
    loads_checkpoint = CHECKPOINT in (spec.command or "")
    if not spec.round and (loads_checkpoint or spec.checkpoint):
        raise InputError("only --round writes a checkpoint: add it")


def _check_paths(paths: Paths, target: Target) -> None:
    if paths.checkpoint and target.writes_gguf:
        check_gguf_file(Path(paths.checkpoint))
    check_writable(Path(paths.config))
    check_writable(Path(paths.report))
    if paths.logs:
        check_writable(Path(paths.logs), folder=True)
    if paths.checkpoint and not target.writes_gguf:
        check_checkpoint_folder(Path(paths.checkpoint))
        check_clear_of_checkpoint(map(Path, (paths.config, paths.report)), Path(paths.checkpoint))


def _check_reach(spec: SearchSpec, space: SearchSpace) -> None:
    lowest = space.lowest
    if spec.share is not None and len(lowest.levels) > 2:
        raise InputError("--share is for two levels: with more, give a size with --fit")
    if spec.share is not None and spec.share > (most := lowest.lowered_share) + SHARE_SLACK:
        raise InputError(f"--share {spec.share:g} is out of reach: pins leave at most {most:.3f}")
    for each in spec.goal.costs:
        sized = each.figure.name == SIZE and not each.figure.higher
        bound = each.value * ((space.start.model_bytes or 0) if each.relative else 1)
        if sized and not each.allows(least := lowest.model_bytes or 0, bound):
            last = level_names(lowest.levels)[-1]
            if lowest.target.writes_gguf:
                last = "the lowest level that its width allows"
            raise InputError(
                f"{byte_size(bound)} is out of reach: with all that can be lowered at "
                f"{last}, the model takes {byte_size(least)} "
                f"({least:,} bytes)"
            )
