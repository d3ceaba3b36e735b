"""A search from its spec to its files: prepare, explore, validate, write."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.corpus import corpus_digest, read_corpus
from mpconsole.core.measure.devices import (
    Candidate,
    CommandDevice,
    Device,
    EmulatedDevice,
    TrialCheckpoint,
    UserTest,
    reused_trial,
)
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import validation
from mpconsole.core.measure.models import local_revision
from mpconsole.core.measure.preflight import software_key
from mpconsole.core.measure.protocol import Rounding, emulation_notes
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.strategy import explore
from mpconsole.core.runs.user_files import borrow_file, replace_file
from mpconsole.core.search.forecast import forecast
from mpconsole.core.search.ladder import Ladder, LadderPoint, build_ladder
from mpconsole.core.search.paths import Paths, config_files, search_paths
from mpconsole.core.search.report import report_text, save_logs
from mpconsole.core.search.results import Predicted, SearchResults, TrialRow, cautions
from mpconsole.core.search.scores import Sensitivity
from mpconsole.core.search.space import search_space
from mpconsole.core.search.spec import GOALS, SearchSpec
from mpconsole.core.search.strategies import SearchStrategy, strategy_for


async def drive_search(spec: SearchSpec, run: Run) -> Ended:
    search = await _prepare(spec, run)
    try:
        winner = await search.explore()
    finally:
        if search.trial_checkpoint:
            shutil.rmtree(search.trial_checkpoint, ignore_errors=True)
        if search.paths.logs:
            save_logs(SearchResults(run.state), Path(search.paths.logs))
    if winner is None:
        results = SearchResults(run.state)
        return Ended(
            status="unmet",
            reason=f"the threshold of {results.threshold:.2f} cannot be met: with nothing lowered, "
            f"{spec.metric_name} is {results.baseline:.2f}",
        )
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
    inputs = cache.digest(local_revision(setup.model), corpus_digest(setup.corpus))
    if run.state.trials and inputs != run.state.fact("inputs", str):
        raise InputError("the model or the corpus has changed since the earlier trials: rerun")
    run.note("inputs", inputs)
    if (spec.emulated or spec.round) and not run.state.trials:
        run.note("software", software_key())

    emulator, rounding = EmulatorClient(run, setup), None
    if spec.emulated or spec.round or not (space.sensitivity or results.ladder):
        await emulator.download()
    if spec.round:
        rounding = await emulator.round(target, (weight.name for weight in start.weights))
    ladder = results.ladder
    if ladder is None:
        sensitivity = space.sensitivity or Sensitivity(
            rounding.scores if rounding else await emulator.scores(target), "the emulator", True
        )
        ladder = build_ladder(start, space.free, sensitivity.scores, sensitivity.in_nats)
        notes = emulation_notes([*start.precisions.values(), target.low]) if spec.emulated else []
        for warning in (*start.warnings, *sensitivity.warnings, *notes):
            run.warn(warning)
        run.note("scored_by", sensitivity.source)
        run.note("ladder", ladder)
    return _Search(spec, run, paths, start, ladder, emulator, rounding)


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
    def trial_checkpoint(self) -> Path | None:
        """Apart from the exported one, which a search that fails must leave as it was."""
        if self.paths.checkpoint is None or self.spec.emulated:
            return None
        exported = Path(self.paths.checkpoint)
        return exported.with_name(f".{exported.name}.trial")

    def candidate(self, point: LadderPoint) -> Candidate:
        plan = self.start.lowering(self.ladder.weights(point))
        named = {"baseline": "baseline", "mlp": "every mlp", "all": "everything"}
        return Candidate(point, named.get(point.role, f"{len(plan.lowered)} weights"), plan)

    async def explore(self) -> LadderPoint | None:
        strategy, device = strategy_for(self.ladder, self.spec), self._device()
        if device.shared_file and self.run.width > 1:
            self.run.warn(f"trials run one at a time, since they share {device.shared_file}")
        self._inherit()
        strategy.inherited = self.run.state.fact("inherited", int) or 0

        async def measure(point: LadderPoint) -> Trial:
            self._publish(strategy)
            trial = await device.measure(self.candidate(point))
            if not trial.measured:
                raise RunError(
                    f"the trial of {trial.label} gave no result ({trial.detail}); "
                    f"`mpconsole resume {self.run.state.id}` tries it again"
                )
            return trial

        await explore(self.run, strategy, LadderPoint, measure, 1 if device.shared_file else None)
        self._publish(strategy)
        return strategy.winner

    async def conclude(self, plan: Plan) -> None:
        spec, run = self.spec, self.run
        if spec.emulated:
            holdout = await self.emulator.measure(plan, self.rounding, "holdout")
            narrow = spec.round and spec.corpus and not self._reads_sequences()
            general = (
                await self.emulator.measure(plan, self.rounding, "general") if narrow else None
            )
            run.note("validation", validation(holdout, spec.metric, general))
        for caution in cautions(SearchResults(run.state)):
            run.warn(caution)
        if self.paths.checkpoint:
            await self._write_checkpoint(plan, Path(self.paths.checkpoint))
        # Borrowed, so that the old files come back unless the run's end is in the journal.
        for file in config_files(spec, plan, Path(self.paths.config)):
            borrow_file(run.folder, file.path, file.text)
        replace_file(run.folder, Path(self.paths.report), report_text(SearchResults(run.state)))

    def _reads_sequences(self) -> bool:
        """A protein model cannot read the general text."""
        return read_corpus(self.spec.setup(self.start.target).corpus).sequences

    def _device(self) -> Device:
        spec, folder = self.spec, self.trial_checkpoint
        if spec.emulated:
            return EmulatedDevice(self.run, self.emulator, spec.metric, self.rounding)
        test = UserTest(spec.test, spec.command or "", spec.pattern, spec.metric, spec.linger)
        checkpoint = TrialCheckpoint(folder, self._write_checkpoint) if folder else None
        render = partial(config_files, spec)
        return CommandDevice(self.run, spec, test, Path(self.paths.config), render, checkpoint)

    async def _write_checkpoint(self, plan: Plan, folder: Path) -> None:
        assert self.rounding is not None
        await self.emulator.write_checkpoint(plan, self.rounding, folder)

    def _inherit(self) -> None:
        known = {row.point for row in SearchResults(self.run.state).rows}
        for row in _inherited_trials(self.run):
            on_ladder = all(index < len(self.ladder) for index in row.point.rungs)
            if row.reading and on_ladder and row.point not in known:
                candidate = self.candidate(row.point)
                if candidate.digest == row.reading.config:
                    self.run.add_trial(reused_trial(candidate, row.reading))
                    self.run.note("inherited", len(self.run.state.trials))

    def _publish(self, strategy: SearchStrategy) -> None:
        """Put the best config so far and the forecast in the journal, for the console."""
        if strategy.winner is not None:
            self.run.note("best", strategy.winner)
        if strategy.steps:
            belief = forecast(self.ladder, strategy.steps, self.spec.scored_tokens)
            columns = (belief.shares, belief.accuracy().round(2), belief.spread().round(2))
            curve = zip(*(column.tolist() for column in columns), strict=True)
            self.run.note("curve", [Predicted(*point) for point in curve])
        done = len(strategy.measured)
        self.run.progress("trials", done, done + strategy.trials_left())


def _inherited_trials(run: Run) -> list[TrialRow]:
    """Only if nothing but the goal differs: a user's test can change without our knowing."""
    state, parent = run.state, run.parent()
    if parent is None or parent.toolchain != state.toolchain:
        return []
    changed = {name for name, value in state.values.items() if parent.values.get(name) != value}
    alike = all(parent.fact(name, str) == state.fact(name, str) for name in ("inputs", "software"))
    return SearchResults(parent).rows if alike and changed and changed <= set(GOALS) else []
