"""A search from its spec to its files, and an eval as a search over one given config."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.checkpoints import checkpoint_source
from mpconsole.core.measure.devices import Candidate, EmulatedDevice
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import GREEDY, PERPLEXITY
from mpconsole.core.measure.protocol import Given, Rounding, cast_warnings, unmodelled_flags
from mpconsole.core.measure.runtime import RuntimeDevice
from mpconsole.core.measure.spec import CHECKPOINT
from mpconsole.core.measure.texts import Texts
from mpconsole.core.measure.trial_checkpoint import TrialCheckpoint
from mpconsole.core.measure.trial_output import TrialOutput
from mpconsole.core.measure.user_test import CommandDevice
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.runs.against import against_reasons
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.spec import spec_values
from mpconsole.core.runs.user_files import settle_files
from mpconsole.core.search import facts
from mpconsole.core.search.elsewhere import Elsewhere
from mpconsole.core.search.exploration import Device, Exploration
from mpconsole.core.search.gate import EvalResults, Gate
from mpconsole.core.search.gguf_result import check_in_llama_cpp, write_gguf
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.paths import (
    config_files,
    eval_config,
    eval_files,
    gguf_file,
    trial_folder,
)
from mpconsole.core.search.preparation import Prepared, prepare
from mpconsole.core.search.reference import check_reference
from mpconsole.core.search.regression import judge_against
from mpconsole.core.search.report.logs import save_logs
from mpconsole.core.search.report.reasons import why_unmet
from mpconsole.core.search.result_files import write_result
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.schedule import TASKS, eval_schedule
from mpconsole.core.search.spec import GOALS, EvalSpec, SearchSpec
from mpconsole.core.search.study import Study
from mpconsole.core.search.tasks import run_tasks, task_misses

_ROLES = {"baseline": "baseline", "mlp": "every mlp", "all": "everything"}


async def drive_search(spec: SearchSpec, run: Run) -> Ended:
    prepared = await prepare(spec, run)
    exploration = await _with_elsewhere(_search(spec, run, prepared), spec, prepared.start)
    if not run.state.trials and (parent := _parent_study(run)):
        exploration.inherit(parent)
    try:
        strategy = await exploration.explore()
    finally:
        if prepared.trial_folder:
            shutil.rmtree(prepared.trial_folder, ignore_errors=True)
        if prepared.paths.logs:
            save_logs(SearchResults(run.state), Path(prepared.paths.logs))
    if strategy.winner is None:
        return Ended(status="unmet", reason=why_unmet(SearchResults(run.state)))
    await exploration.validate(strategy, on_general_text=_may_be_overfitted(spec, run))
    if spec.evidence:
        await exploration.break_down(strategy)
    await write_result(spec, run, prepared, exploration.candidate(strategy.winner.point).plan)
    return Ended(status="done")


async def drive_eval(spec: EvalSpec, run: Run) -> Ended:
    gate = Gate.stored(run.state) or Gate.of(spec)  # a resume keeps its plan and its target
    plan, options = gate.plan, spec.options
    if gate.borrowed:
        facts.BORROWED.note(run, gate.borrowed)
    emulator, given = None, None
    if plan.target.writes_gguf or not spec.has_own_test:
        setup = spec.setup(plan.target, plan.inventory.revision)
        emulator = EmulatorClient(run, setup, partial(eval_schedule, spec, plan))
    if emulator and spec.checkpoint:
        gate, given = await _opened(spec, run, emulator, gate)
    facts.PLAN.note(run, StoredPlan.of(plan))
    used = set(map(Precision.parse, plan.labels.values()))
    for warning in (*plan.warnings, *cast_warnings(plan.target, used)):
        run.warn(warning)
    if gate.changes_nothing:  # it is right to read as the baseline does
        options = replace(options, trust=(*options.trust, "config"))

    def candidate(point: LadderPoint) -> Candidate:
        if given and point.rungs:
            return Candidate(point, "checkpoint", plan, given)
        return Candidate(point, _ROLES.get(point.role, "config"), gate.plan_at(point))

    def files(measured: Plan, to: Path) -> list[ExportFile]:
        return eval_files(spec, measured, to, verbatim=measured is plan)

    device: Device
    if plan.target.writes_gguf and (spec.output or spec.has_own_test):
        await run.lock_file(gguf_file(spec))
    checkpoint = None
    if emulator and not spec.has_own_test:
        device = _our_device(spec, run, emulator, None, plan)
    else:
        if emulator:
            folder = trial_folder(gguf_file(spec))
            checkpoint = TrialCheckpoint(run, emulator, None, plan, folder, by_name=False)
        output = TrialOutput(run, spec, spec.goal.needed, strict=True)
        path = eval_config(spec, plan.target)
        device = CommandDevice(run, spec, plan.target, output, path, files, checkpoint)
        if not device.private:
            await run.lock_file(path)
    exploration = Exploration(run, spec.goal, options, gate.ladder, candidate, device)
    exploration = await _with_elsewhere(exploration, spec, plan)
    try:
        strategy = await exploration.explore()
    finally:
        if checkpoint:
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
    settle_files(run.folder, keep=False)
    await exploration.validate(strategy)
    if spec.blame:
        await exploration.find_blame(strategy, spec.score_windows)
    if spec.evidence:
        await exploration.break_down(strategy)
    if strategy.winner and emulator and plan.target.writes_gguf:
        if spec.emulated and spec.confirm:
            await check_in_llama_cpp(run, emulator, plan, None)
        if spec.output:
            await write_gguf(run, emulator, plan, None, gguf_file(spec))
    if spec.tasks:
        run.progress(TASKS, 0, 1)
    await run_tasks(spec, run)
    await judge_against(spec, run)
    results = EvalResults(run.state)
    assert results.best
    misses = [] if strategy.winner else results.misses(results.best)
    misses += [*task_misses(run.state), *against_reasons(run.state)]
    if strategy.winner and not misses:
        return Ended(status="done")
    return Ended(status="unmet", reason="; ".join(misses))


async def _opened(
    spec: EvalSpec, run: Run, emulator: EmulatorClient, gate: Gate
) -> tuple[Gate, Given]:
    source = checkpoint_source(spec.checkpoint or "", spec.workdir)
    described = await emulator.describe(source)
    if gate.checkpoint and gate.checkpoint.digest != described.digest and run.state.trials:
        raise InputError(f"{source} has changed since this run began: start a new run")
    facts.GIVEN_CHECKPOINT.note(run, described)
    for note in described.notes:
        run.warn(note)
    return replace(gate, checkpoint=described), Given(source, described.digest)


async def _with_elsewhere(
    exploration: Exploration, spec: SearchSpec | EvalSpec, plan: Plan
) -> Exploration:
    if not isinstance(device := exploration.device, EmulatedDevice):
        return exploration
    texts = await Texts.of(exploration.run, spec, device.emulator, plan.inventory)
    return replace(exploration, elsewhere=Elsewhere(device, spec.goal, spec.options, texts))


def _search(spec: SearchSpec, run: Run, prepared: Prepared) -> Exploration:
    start, ladder, rounding = prepared.start, prepared.ladder, prepared.rounding

    def candidate(point: LadderPoint) -> Candidate:
        plan = ladder.plan(start, point)
        if plan.target.writes_gguf:
            return Candidate(point, _ROLES.get(point.role, plan.bits_text), plan)
        counts = [len(weights) for weights in plan.by_level().values()]
        by_level = f"levels {'/'.join(map(str, counts))}"
        label = by_level if len(counts) > 2 else f"{counts[1]} weights"
        return Candidate(point, _ROLES.get(point.role, label), plan)

    on = partial(Exploration, run, spec.goal, spec.options, ladder, candidate)
    if not spec.has_own_test:
        return on(_our_device(spec, run, prepared.emulator, rounding, start))
    checkpoint = None
    if prepared.trial_folder:
        by_name = CHECKPOINT not in (spec.command or "")
        checkpoint = TrialCheckpoint(
            run, prepared.emulator, rounding, start, prepared.trial_folder, by_name
        )
    output = TrialOutput(run, spec, spec.goal.needed, spec.pattern)
    config, render = Path(prepared.paths.config), partial(config_files, spec)
    device = CommandDevice(run, spec, start.target, output, config, render, checkpoint)
    return on(device, partial(check_reference, run, spec, device, start))


def _our_device(
    spec: SearchSpec | EvalSpec,
    run: Run,
    emulator: EmulatorClient,
    rounding: Rounding | None,
    plan: Plan,
) -> EmulatedDevice | RuntimeDevice:
    if spec.runtime:
        return RuntimeDevice(run, emulator, rounding, spec.programs(), spec.goal.needed)
    if flags := unmodelled_flags([*plan.precisions.values(), *plan.levels]):
        run.warn(f"The emulator does not model {', '.join(flags)}.")
    for name in (PERPLEXITY, GREEDY):
        if name in spec.goal.needed and plan.inventory.task != "causal":
            raise InputError(f"only a causal model has {name}, and {plan.inventory.name} is none")
    return EmulatedDevice(run, emulator, rounding, spec.goal.needed)


def _parent_study(run: Run) -> Study | None:
    """That of the run which this one is a rerun of, if nothing but the goal differs."""
    state, parent = run.state, run.parent()
    if parent is None or parent.toolchain != state.toolchain:
        return None
    if Intake.of(parent) not in (None, Intake.of(state)):
        return None
    before, now = (spec_values(each.spec(SearchSpec)) for each in (parent, state))
    changed = {name for name, value in now.items() if before[name] != value}
    if not (changed and changed <= set(GOALS)):
        return None
    theirs, ours = SearchResults(parent), SearchResults(state)
    same_model = theirs.start and ours.start and theirs.start.inventory == ours.start.inventory
    return theirs.study if same_model else None


def _may_be_overfitted(spec: SearchSpec, run: Run) -> bool:
    """Rounding that is fitted to the user's own text may do worse on other text."""
    if not (spec.emulated and spec.round and spec.corpus and spec.protocol == "windows"):
        return False
    # A model of proteins or images cannot read the general text.
    intake = Intake.of(run.state)
    return intake is not None and intake.unit == "record"
