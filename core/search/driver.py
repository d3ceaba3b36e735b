"""A search from its spec to its files: prepare, explore, validate, write."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.corpus import corpus_digest, read_corpus
from mpconsole.core.measure.devices import Candidate, EmulatedDevice, reused_trial
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import emulated_figures
from mpconsole.core.measure.models import local_revision
from mpconsole.core.measure.preflight import software_key
from mpconsole.core.measure.protocol import (
    Measurement,
    Rounding,
    cast_warnings,
    emulation_notes,
    math_label,
    runs_at,
)
from mpconsole.core.measure.spec import CHECKPOINT
from mpconsole.core.measure.trial_checkpoint import TrialCheckpoint
from mpconsole.core.measure.trial_output import TrialOutput
from mpconsole.core.measure.user_test import CommandDevice
from mpconsole.core.measure.validation import AsDevice, validation
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan, StoredPlan, some_of
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.spec import spec_values
from mpconsole.core.runs.strategy import explore
from mpconsole.core.runs.user_files import borrow_file, replace_file
from mpconsole.core.search.cautions import cautions, why_unmet
from mpconsole.core.search.doubt import Doubting, Voice
from mpconsole.core.search.ladder import Ladder, LadderPoint, build_ladder
from mpconsole.core.search.paths import Paths, config_files, search_paths
from mpconsole.core.search.reference import check_reference
from mpconsole.core.search.report import report_text, save_logs
from mpconsole.core.search.results import Predicted, SearchResults, TrialRow
from mpconsole.core.search.scores import Sensitivity
from mpconsole.core.search.space import SearchSpace, search_space
from mpconsole.core.search.spec import GOALS, SearchSpec
from mpconsole.core.search.strategies.base import SearchStrategy
from mpconsole.core.search.strategies.choice import strategy_for

_MEASURED_WITH = ("inputs", "software", "rounding")  # facts


async def drive_search(spec: SearchSpec, run: Run) -> Ended:
    search = await _prepare(spec, run)
    try:
        winner = await search.explore()
    finally:
        if search.trial_folder:
            shutil.rmtree(search.trial_folder, ignore_errors=True)
        if search.paths.logs:
            save_logs(SearchResults(run.state), Path(search.paths.logs))
    if winner is None:
        return Ended(status="unmet", reason=why_unmet(SearchResults(run.state)))
    await search.conclude(search.candidate(winner).plan)
    return Ended(status="done")


async def _prepare(spec: SearchSpec, run: Run) -> "_Search":
    """A resume keeps the first run's paths, start and ladder: its trials are steps of that one."""
    results = SearchResults(run.state)
    target = results.start.target if results.start else load_target(spec.target, spec.workdir)
    paths = run.state.fact("paths", Paths) or search_paths(spec, target)
    run.note("paths", paths)
    await run.lock_file(Path(paths.config))

    space = search_space(spec, target)
    start = results.start if results.start and results.ladder else space.start
    run.note("start", StoredPlan.of(start))
    setup = spec.setup(target, start.inventory.revision)
    revision = space.start.inventory.revision if spec.modules else local_revision(setup.model)
    inputs = cache.digest(revision, corpus_digest(setup.corpus))
    if run.state.trials and inputs != run.state.fact("inputs", str):
        raise InputError("the model or the corpus has changed since the earlier trials: rerun")
    run.note("inputs", inputs)
    if (spec.emulated or spec.round) and not run.state.trials:
        run.note("software", software_key())
    elif spec.emulated and run.state.fact("software", str) != software_key():
        run.warn(
            "the emulator has changed since the earlier trials, so their figures may not compare "
            f"with the new ones: `mpconsole rerun {run.state.id}` measures all again"
        )

    emulator = EmulatorClient(run, setup, rounds=spec.round, effort=spec.effort)
    rounding = await emulator.round(start) if spec.round else None
    if rounding:
        if run.state.trials and run.state.fact("rounding", str) != rounding.digest:
            run.warn(
                "the weights had to be rounded again, so the earlier trials measured other "
                f"values: `mpconsole rerun {run.state.id}` measures all again"
            )
        run.note("rounding", rounding.digest)
        run.note("fitted_tokens", rounding.tokens)
    if (ladder := results.ladder) is None:
        ladder = await _score(spec, run, space, emulator, rounding)
        run.note("ladder", ladder)
    return _Search(spec, run, paths, start, ladder, emulator, rounding)


async def _score(
    spec: SearchSpec,
    run: Run,
    space: SearchSpace,
    emulator: EmulatorClient,
    rounding: Rounding | None,
) -> Ladder:
    start, found = space.start, space.sensitivity
    if found is None and rounding:
        found = Sensitivity(rounding.scores, "the emulator", True, middle=rounding.middle)
    elif found is None and space.emulable:
        scores = await emulator.scores(start.levels, space.caches)
        found = Sensitivity(
            scores.scores, "the emulator", True, (), scores.middle, scores.kv_caches
        )
    for warning in (*start.warnings, *(found.warnings if found else ()), *_notes(spec, start)):
        run.warn(warning)
    run.note("scored_by", found.source if found else "")
    unscored = [g.name for g in space.free if found and not found.scores.keys() >= set(g.names)]
    free = [group for group in space.free if group.name not in unscored]
    if unscored:
        run.warn(f"no gradient reached {some_of(unscored)}: left unlowered")
    return build_ladder(
        start,
        free,
        found.scores if found else None,
        bool(found and found.in_nats),
        middle=found.middle if found else (),
        caches={dtype: found.kv_caches.get(dtype) if found else None for dtype in space.caches},
        kv_tokens=spec.kv_tokens,
    )


def _notes(spec: SearchSpec, start: Plan) -> list[str]:
    used = [*start.precisions.values(), *start.levels]
    casts = [] if spec.round else cast_warnings(start.target, used)
    math = runs_at(start.target) if spec.products == "device" else None
    return casts + (emulation_notes([math] if math else used) if spec.emulated else [])


@dataclass(frozen=True)
class _Search:
    spec: SearchSpec
    run: Run
    paths: Paths
    start: Plan
    ladder: Ladder
    emulator: EmulatorClient
    rounding: Rounding | None

    @property
    def trial_folder(self) -> Path | None:
        """Apart from the exported checkpoint, which a search that fails must leave as it was."""
        if self.paths.checkpoint is None or self.spec.emulated:
            return None
        exported = Path(self.paths.checkpoint)
        return exported.with_name(f".{exported.name}.trial")

    def candidate(self, point: LadderPoint) -> Candidate:
        plan = self.ladder.plan(self.start, point)
        named = {"baseline": "baseline", "mlp": "every mlp", "all": "everything"}
        counts = [len(weights) for weights in plan.by_level().values()]
        by_level = f"levels {'/'.join(map(str, counts))}"
        label = by_level if len(counts) > 2 else f"{counts[1]} weights"
        return Candidate(point, named.get(point.role, label), plan)

    async def explore(self) -> LadderPoint | None:
        strategy = strategy_for(self.ladder, self.spec)
        self._inherit()
        strategy.inherited = self.run.state.fact("inherited", int) or 0
        await (self._on_the_emulator if self.spec.emulated else self._on_a_device)(strategy)
        self._publish(strategy)
        return strategy.winner

    async def _on_the_emulator(self, strategy: SearchStrategy) -> None:
        """It gives the same figures every time, so there is nothing to doubt."""
        device = EmulatedDevice(self.run, self.emulator, self.spec.goal.needed, self.rounding)

        async def measure(point: LadderPoint) -> Trial:
            self._publish(strategy)
            trial = await device.measure(self.candidate(point))
            if not trial.measured:
                raise RunError(
                    f"the trial of {trial.label} gave no result ({trial.detail}); "
                    f"`mpconsole resume {self.run.state.id}` tries it again"
                )
            return trial

        await explore(self.run, strategy, LadderPoint, measure)

    async def _on_a_device(self, strategy: SearchStrategy) -> None:
        run, device = self.run, self._user_device()
        voice = Voice(run.warn, run.state.id, device.why_ignored)
        doubting = Doubting(strategy, SearchResults(run.state).void, voice)

        def note_void() -> None:
            if doubting.void != SearchResults(run.state).void:
                run.note("void", sorted(doubting.void))

        async def measure(point: LadderPoint) -> Trial:
            note_void()
            if not doubting.checking:  # else the best so far may be the very reading in doubt
                self._publish(strategy)
            candidate = self.candidate(point)
            await check_reference(run, self.spec, device, candidate.plan, self.start)
            if any(row.point.rungs == point.rungs for row in SearchResults(run.state).rows):
                candidate = replace(candidate, label=f"{candidate.label} again")
            return await device.measure(candidate)

        try:
            await explore(run, doubting, LadderPoint, measure, self._width(device))
        finally:
            note_void()

    def _width(self, device: CommandDevice) -> int | None:
        run, cards = self.run, self.spec.devices_per_trial
        if cards > run.widest:
            raise InputError(f"a trial needs {cards} devices on one host, and has {run.widest}")
        if device.shared_file and run.width // cards > 1:
            run.warn(f"trials run one at a time, since they share {device.shared_file}")
        return 1 if device.shared_file else run.width // cards if cards > 1 else None

    async def conclude(self, plan: Plan) -> None:
        spec, run = self.spec, self.run
        if spec.emulated:
            await self._validate(plan)
        files = config_files(spec, plan, Path(self.paths.config))
        for caution in chain(cautions(SearchResults(run.state)), *(file.notes for file in files)):
            run.warn(caution)
        if self.paths.checkpoint:
            await self._write_checkpoint(plan, Path(self.paths.checkpoint))
        # Borrowed, so that the old files come back unless the run's end is in the journal.
        for file in files:
            borrow_file(run.folder, file.path, file.text)
        replace_file(run.folder, Path(self.paths.report), report_text(SearchResults(run.state)))

    async def _validate(self, plan: Plan) -> None:
        spec, emulator, rounding = self.spec, self.emulator, self.rounding
        own_text = spec.corpus and spec.protocol == "windows"
        narrow = spec.round and own_text and not self._reads_sequences()
        requests = {"holdout": emulator.measure_request(plan, rounding, "holdout")}
        if narrow:
            requests["general"] = emulator.measure_request(plan, rounding, "general")
        if (real := emulator.as_device_request(plan, rounding)) != emulator.measure_request(
            plan, rounding
        ):
            requests["as the device"] = real
        measured = await emulator.measure(", ".join(requests), *requests.values())
        found = dict(zip(requests, measured, strict=True))
        if (math := runs_at(plan.target)) and (winner := found.get("as the device")):
            await self._note_as_device(math, winner)
        figure = spec.goal.figure.name
        self.run.note("validation", validation(found["holdout"], figure, found.get("general")))

    async def _note_as_device(self, math: Precision, winner: Measurement) -> None:
        """The search chose by exact products, which flatter a config."""
        goal = self.spec.goal
        figures, leading, baseline = emulated_figures(winner), goal.leading, None
        accuracy, threshold = figures[goal.figure.name], SearchResults(self.run.state).threshold
        if leading and leading.relative and not leading.allows(accuracy, threshold):
            request = self.emulator.as_device_request(self.start, self.rounding)
            (start,) = await self.emulator.measure("baseline, as the device", request)
            baseline = emulated_figures(start)[goal.figure.name]
        top1 = figures["top1_p5"], figures["top1_mean"]
        self.run.note("as_device", AsDevice(math_label(math), accuracy, *top1, winner.kl, baseline))

    def _reads_sequences(self) -> bool:
        """A protein model cannot read the general text."""
        return read_corpus(self.spec.setup(self.start.target).corpus).sequences

    def _user_device(self) -> CommandDevice:
        spec, target, checkpoint = self.spec, self.start.target, None
        output = TrialOutput(self.run, spec, spec.goal.needed, spec.pattern)
        if self.trial_folder and self.rounding:
            parts = self.emulator, self.rounding, self.start, self.trial_folder
            checkpoint = TrialCheckpoint(self.run, *parts, CHECKPOINT not in (spec.command or ""))
        config, render = Path(self.paths.config), partial(config_files, spec)
        return CommandDevice(self.run, spec, target, output, config, render, checkpoint)

    async def _write_checkpoint(self, plan: Plan, folder: Path) -> None:
        assert self.rounding is not None
        self.run.note(
            "checkpoint", await self.emulator.write_checkpoint(plan, self.rounding, folder)
        )
        name, target = plan.inventory.name, plan.target
        if target.model_variable and folder.name != name:
            self.run.warn(
                f"{target.name} picks a model's settings by its folder's name: "
                f"give {target.model_variable} a link named {name} to {folder}"
            )

    def _inherit(self) -> None:
        known, needed = (
            {row.point for row in SearchResults(self.run.state).rows},
            self.spec.goal.needed,
        )
        for row in _inherited_trials(self.run):
            on_ladder = all(index < len(self.ladder) for index in row.point.rungs)
            reading = row.reading
            if (
                reading
                and on_ladder
                and row.point not in known
                and set(needed) <= set(reading.figures)
            ):
                candidate = self.candidate(row.point)
                if candidate.digest == reading.config:
                    again = {
                        "accuracy": reading.figures[needed[0]],
                        "model_bytes": candidate.plan.model_bytes,
                    }
                    self.run.add_trial(
                        reused_trial(candidate, msgspec.structs.replace(reading, **again))
                    )
                    self.run.note("inherited", len(self.run.state.trials))

    def _publish(self, strategy: SearchStrategy) -> None:
        """Put the best config so far and the forecast in the journal, for the console."""
        if strategy.winner is not None:
            self.run.note("best", strategy.winner)
        if strategy.points and self.ladder.has_two_levels:
            belief, scale = strategy.forecast(), strategy.scale
            columns = (belief.shares, belief.accuracy(), belief.spread().round(2) / scale.factor)
            curve = zip(*(column.tolist() for column in columns), strict=True)
            self.run.note("curve", [Predicted(at, scale.figure(y), by) for at, y, by in curve])
        done = len(strategy.readings)
        self.run.progress("trials", done, done + strategy.trials_left())


def _inherited_trials(run: Run) -> list[TrialRow]:
    """Only if nothing but the goal differs: a user's test can change without our knowing."""
    state, parent = run.state, run.parent()
    if parent is None or parent.toolchain != state.toolchain:
        return []
    before, now = (spec_values(each.spec(SearchSpec)) for each in (parent, state))
    changed = {name for name, value in now.items() if before[name] != value}
    alike = all(parent.fact(name, str) == state.fact(name, str) for name in _MEASURED_WITH)
    rows = SearchResults(parent).rows if alike and changed and changed <= set(GOALS) else []
    return [row for row in rows if not row.void]
