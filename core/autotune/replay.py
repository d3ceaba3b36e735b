"""`tune --replay`: a strategy on a CSV of timings, which it gets one at a time, as it asks."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from mpconsole.core.autotune.driver import TableWriter, Tuner
from mpconsole.core.autotune.plan import (
    HINDSIGHT,
    Hindsight,
    KernelResult,
    Origin,
    ReplayResult,
    Step,
    Task,
    Timings,
    TuningPlan,
)
from mpconsole.core.autotune.strategies import TuningStrategy
from mpconsole.core.autotune.timings_file import TimingsFile, read_timings
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.points import key_of
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.strategy import run_trials


async def replay(
    strategy: TuningStrategy,
    file: TimingsFile,
    finished: Callable[[int, Timings], object] = lambda task, timings: None,
    advanced: Callable[[], object] = lambda: None,
) -> dict[int, Timings]:
    """Answer the strategy from the file. Gives what it tried for each task, as does `finished`."""
    recorded = dict(zip(strategy.space.tasks, file.timings, strict=True))
    tried: dict[int, Timings] = {task: [] for task in recorded}

    async def look_up(step: Step) -> Trial:
        ms = None
        if step.config is None:
            finished(step.task, tried[step.task])
        else:
            ms = recorded[step.task][step.config]
            tried[step.task].append((step.config, ms))
            advanced()
        return Trial(label="", point=step, outcome="measured", result=KernelResult(ms))

    await run_trials(strategy, look_up, lambda: 1)
    return tried


def fastest(timings: Timings) -> float | None:
    return min((ms for _, ms in timings if ms), default=None)


def over_best(found: Sequence[float | None], file: TimingsFile) -> float | None:
    """The geometric mean of each shape's time over the best recorded, where one was found."""
    ratios = [ms / (file.best_ms(shape) or ms) for shape, ms in enumerate(found) if ms]
    return statistics.geometric_mean(ratios) if ratios else None


class ReplayTuner(Tuner):
    @cached_property
    def _file(self) -> TimingsFile:
        columns = (self.spec.shape_columns or "").replace(",", " ").split()
        return read_timings(self.spec.path(self.spec.replay or ""), columns)

    @cached_property
    def _digest(self) -> str:
        file = self._file
        return cache.digest(file.shapes, file.configs, [[*times.items()] for times in file.timings])

    def draft(self) -> TuningPlan:
        name, file = self.spec.path(self.spec.replay or "").name, self._file
        plan = TuningPlan(
            Origin("replayed", name),
            tuple(Task(name.partition(".")[0], shape) for shape in file.shapes),
            tuple(file.configs),
            self.spec.table,
            self._digest,
        )
        return self.with_hints(plan)

    async def tune(self, run: Run, writer: TableWriter) -> None:
        """The journal gets a trial a shape. A replay is deterministic, so a resume starts over."""
        plan, unfinished = writer.results.plan, set(writer.unfinished())
        if not plan.to_tune:
            return
        file = self._part_for(plan)
        if ignored := self._file.ignored:
            run.warn(f"left out, as neither shape nor config: {', '.join(ignored)}")
        hints = {shape: plan.tasks[task].hints for shape, task in enumerate(plan.to_tune)}
        strategy = self.spec.method.strategy(replace(file.space(plan.to_tune), hints=hints))

        def finished(task: int, timings: Timings) -> None:
            if task in unfinished:
                run.add_trial(_trial(plan, task, timings))
                writer.shape_finished()

        def advanced() -> None:
            done = strategy.measurements
            run.progress("replaying", done, max(strategy.expected, done + 1))

        tried = await replay(strategy, file, finished, advanced)
        ratio = over_best([fastest(timings) for timings in tried.values()], file)
        run.note(HINDSIGHT, Hindsight(sum(map(len, file.timings)), ratio))

    def _part_for(self, plan: TuningPlan) -> TimingsFile:
        whole = self._file
        by_shape = dict(zip(map(key_of, whole.shapes), whole.timings, strict=True))
        shapes = [plan.tasks[number].shape for number in plan.to_tune]
        has_all = by_shape.keys() >= set(map(key_of, shapes))
        if plan.digest not in ("", self._digest) or whole.configs != [*plan.configs] or not has_all:
            raise InputError(f"{self.spec.replay} no longer reads as when this run began: rerun it")
        return TimingsFile(shapes, whole.configs, [by_shape[key_of(shape)] for shape in shapes])


def _trial(plan: TuningPlan, task: int, timings: Timings) -> Trial:
    ran = fastest(timings) is not None
    return Trial(
        label=plan.tasks[task].label,
        point=Step(task),
        outcome="measured" if ran else "no_result",
        result=ReplayResult(timings),
        detail="" if ran else f"all {len(timings)} configs tried are recorded as failed",
    )
