"""The stages of each kind of run that uses the emulator, and how long each should take."""

from mpconsole.core.measure.protocol import (
    ENCODING,
    ROUNDING,
    SCORING,
    WINDOWS_FACTOR,
    WRITING_TEXT,
    Estimate,
    answer_lengths,
)
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.progress import UNKNOWN, Schedule
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.samplers.expected_gain import USUAL_TRIALS
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from mpconsole.core.search.study import Config, Study

TIMING_TYPES, TRIALS, LAST_CHECKS, TASKS = "timing each type", "trials", "last checks", "tasks"

# Each of these is a time over that of a trial with as many tokens, as SmolLM2-135M gives it.
_LONG_WINDOW = 1.6  # attention weighs more there
_BLAME = 3.0
_IN_LLAMA_CPP = 3.0  # with the writing of its two files

# llama-bench compares two blank files for each type. For SmolLM2-135M, that takes this many trials.
_TIMING_A_TYPE = 1.2


def search_schedule(spec: SearchSpec, start: Plan, estimate: Estimate) -> Schedule:
    rounding = {}
    if spec.round:
        rounding = {WRITING_TEXT: estimate.writing_seconds} if estimate.writing_seconds else {}
        rounding[ROUNDING] = estimate.rounding_seconds
    scoring = {SCORING: estimate.scoring_seconds}
    if start.target.writes_gguf:  # its scores tell which levels are worth rounding
        first = {ENCODING: estimate.encoding_seconds} | scoring | rounding
    else:
        first = rounding | scoring
    if spec.times_types:
        types = len(start.levels) - 1
        first = {TIMING_TYPES: types * _TIMING_A_TYPE * estimate.trial_seconds} | first
    searches = bool(spec.goal.objective.cost)
    windows = windows_left(spec.goal, spec.windows, USUAL_TRIALS[spec.effort] if searches else 2)
    return first | _trials_and_checks(spec, spec.goal, start, windows, estimate)


def eval_schedule(spec: EvalSpec, plan: Plan, estimate: Estimate) -> Schedule:
    windows = windows_left(spec.goal, spec.windows, 1 if spec.goal.is_absolute else 2)
    stages = _trials_and_checks(spec, spec.goal, plan, windows, estimate)
    if spec.blame and spec.emulated:
        stages[LAST_CHECKS] += _BLAME * estimate.trial_seconds
    return stages | ({TASKS: UNKNOWN} if spec.tasks else {})


def windows_left(
    goal: Goal,
    first: int,
    new_configs: int,
    study: Study | None = None,
    leader: Config | None = None,
) -> int:
    """That are still to go through the model, if a verdict takes the last look, as most do.

    A trial begins with the `first` windows. The unrounded model's pass counts as another config's.
    """

    def length(config: Config | None) -> int:
        return len(config.windows) if config and config.windows else 0

    measured = study.measured if study else []
    available = min((c.windows.available for c in measured if c.windows), default=None)
    last = WINDOWS_FACTOR * first if goal.accuracy else first
    last = min(last, available or last)
    beyond_first = [length(leader if leader and leader.point.rungs else None)]
    if not goal.is_absolute:
        beyond_first.append(length(study.baseline if study else None))
    reference = last - max(map(length, measured), default=0)
    further = sum(last - max(first, each) for each in beyond_first)
    # A rival to the first config that is measured to the end may be measured as far. Half of its
    # windows are counted beforehand, and once it has come, it is the leader.
    is_settled = any(length(config) == last for config in measured if config.point.rungs)
    rival = (last - first) // 2 if goal.objective.cost and new_configs and not is_settled else 0
    return max(0, first * new_configs + further + reference + rival)


def windows_done(study: Study) -> int:
    """Likewise, but for those that were cached, which took no time."""
    counts = []
    for config in study.measured:
        before = fresh = 0
        for row in config.measured:
            length = len(row.reading.windows or ())
            fresh += 0 if row.trial.reused else length - before
            before = length
        counts.append(fresh)
    return sum(counts) + max(counts, default=0)


def trials_seconds(trials: float, estimate: Estimate, *, in_runtime: bool) -> float:
    """`trials` counts each by its windows, over those that a trial begins with."""
    return trials * estimate.trial_seconds * (_IN_LLAMA_CPP if in_runtime else 1)


def _trials_and_checks(
    spec: TrialSpec, goal: Goal, plan: Plan, windows: int, estimate: Estimate
) -> dict[str, float]:
    if spec.has_own_test:
        return {TRIALS: UNKNOWN}
    trials = trials_seconds(windows / spec.windows, estimate, in_runtime=bool(spec.runtime))
    return {TRIALS: trials, LAST_CHECKS: _last_checks(spec, goal, plan, estimate)}


def _last_checks(spec: TrialSpec, goal: Goal, plan: Plan, estimate: Estimate) -> float:
    """All that follows the last trial, up to the result's files."""
    trial = estimate.trial_seconds
    saves = plan.target.writes_gguf or (isinstance(spec, SearchSpec) and spec.round)
    seconds = estimate.saving_seconds if saves else 0.0
    if not spec.emulated:
        return seconds
    is_causal = plan.inventory.task == "causal"
    long_window = _LONG_WINDOW * trial * spec.long_tokens / (spec.windows * spec.window_tokens)
    if is_causal and (goal.requirements or spec.evidence):
        passes = 2 + (not goal.is_absolute) + spec.evidence  # with the baseline's, and the floor's
        seconds += passes * long_window
    if spec.evidence:
        seconds += trial  # the noise floor
    if spec.evidence and is_causal:
        prompt, answer = answer_lengths(spec.window_tokens)
        seconds += answer * estimate.token_seconds
        seconds += 3 * trial * (prompt + answer) / spec.window_tokens  # each model reads them
    further = max(0, len(spec.corpora) - 1)
    seconds += further * trial * windows_left(goal, spec.windows, 2) / spec.windows
    if plan.target.writes_gguf and spec.confirm:
        seconds += _IN_LLAMA_CPP * trial
    return seconds
