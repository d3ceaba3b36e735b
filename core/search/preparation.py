"""All that comes before a search's first trial: its paths, its start, its rounding, its ladder."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import PLAN_FIGURES
from mpconsole.core.measure.models import is_folder
from mpconsole.core.measure.protocol import Rounding, cast_warnings
from mpconsole.core.precision.plan import Plan, StoredPlan, some_of
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.run import Run
from mpconsole.core.search import facts
from mpconsole.core.search.facts import Paths
from mpconsole.core.search.follow_up import rounding_of
from mpconsole.core.search.gguf_levels import at_every_level, beaten_by, levels_to_round
from mpconsole.core.search.ladder import Ladder, build_ladder
from mpconsole.core.search.paths import search_paths, trial_folder
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.schedule import search_schedule
from mpconsole.core.search.scores import Sensitivity
from mpconsole.core.search.space import SearchSpace, search_space
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.type_times import time_types


@dataclass(frozen=True)
class Prepared:
    paths: Paths
    start: Plan
    ladder: Ladder
    emulator: EmulatorClient
    rounding: Rounding | None

    @property
    def trial_folder(self) -> Path | None:
        return trial_folder(Path(self.paths.checkpoint)) if self.paths.checkpoint else None


async def prepare(spec: SearchSpec, run: Run) -> Prepared:
    """A resume keeps the first run's paths, start and ladder: its trials are steps of that one."""
    before = SearchResults(run.state)
    target = before.start.target if before.start else load_target(spec.target, spec.workdir)
    paths = facts.PATHS.of(run.state) or search_paths(spec, target)
    facts.PATHS.note(run, paths)
    for path in filter(None, (paths.config, paths.checkpoint)):
        await run.lock_file(Path(path))

    space = search_space(spec, target)
    start = before.start if before.start and before.ladder else space.start
    inventory = start.inventory
    # A hub's model is read at the revision that the search began with.
    is_editable = spec.modules or is_folder(inventory.model)
    if is_editable and inventory.revision != space.start.inventory.revision:
        raise InputError("the model has changed since the search began: rerun")
    facts.START.note(run, StoredPlan.of(start))

    setup = spec.setup(target, inventory.revision)
    schedule = partial(search_schedule, spec, start)
    emulator = EmulatorClient(run, setup, schedule, rounds=spec.round, effort=spec.effort)
    needs_times = not before.ladder and facts.TYPE_TIMES.of(run.state) is None
    if needs_times and (times := await time_types(spec, run, space, emulator)):
        facts.TYPE_TIMES.note(run, times)
    if spec.round and target.writes_gguf and facts.ROUNDED_LEVELS.of(run.state) is None:
        plain = await _score(spec, run, space, emulator, None)
        facts.ROUNDED_LEVELS.note(run, levels_to_round(plain, start, spec.goal))
    rounding = await rounding_of(run.state, emulator, start) if spec.round else None
    if rounding:
        facts.ROUNDING.note(run, rounding.digest)
        facts.FITTED_TOKENS.note(run, rounding.tokens)
    ladder = before.ladder or await _score(spec, run, space, emulator, rounding)
    facts.LADDER.note(run, ladder)
    return Prepared(paths, start, ladder, emulator, rounding)


async def _score(
    spec: SearchSpec,
    run: Run,
    space: SearchSpace,
    emulator: EmulatorClient,
    rounding: Rounding | None,
) -> Ladder:
    start, found = space.start, space.sensitivity
    if start.target.writes_gguf:
        found = await _gguf_scores(space, emulator, rounding)
    elif found is None and rounding:
        found = Sensitivity(rounding.scores, "the emulator", True, middle=rounding.middle)
    elif found is None and space.emulable:
        scores = await emulator.scores(start.levels, space.caches)
        found = Sensitivity(
            scores.scores, "the emulator", True, (), scores.middle, scores.kv_caches
        )
    used = [*start.precisions.values(), *start.levels]
    casts = [] if spec.round else cast_warnings(start.target, used)
    for warning in (*start.warnings, *(found.warnings if found else ()), *casts):
        run.warn(warning)
    facts.SCORED_BY.note(run, found.source if found else "")
    unscored = [g.name for g in space.free if found and not found.scores.keys() >= set(g.names)]
    free = [group for group in space.free if group.name not in unscored]
    if unscored:
        run.warn(f"no gradient reached {some_of(unscored)}: left unlowered")
    times = facts.TYPE_TIMES.of(run.state)
    size_counts = any(figure.name in PLAN_FIGURES for figure in spec.goal.figures)
    return build_ladder(
        start,
        free,
        found.scores if found else None,
        bool(found and found.in_nats),
        middle=found.middle if found else (),
        caches={dtype: found.kv_caches.get(dtype) if found else None for dtype in space.caches},
        kv_tokens=spec.kv_tokens,
        beaten_by=beaten_by(spec.goal) if start.target.writes_gguf else None,
        times=times,
        only_faster=times is not None and times.has_a_gain and not size_counts,
    )


async def _gguf_scores(
    space: SearchSpace, emulator: EmulatorClient, rounding: Rounding | None
) -> Sensitivity:
    start = space.start
    if space.sensitivity:  # a file's scores need not be in nats, so no others can join them
        return at_every_level(space.sensitivity, start, {}, {})
    scores = await emulator.scores((start.target.high, start.target.low))
    scored = Sensitivity(scores.scores, "the emulator", in_nats=True)
    return at_every_level(scored, start, scores.input_blocks, rounding.by_level if rounding else {})
