"""A strategy on recorded timings, which it gets one at a time, as it asks for them."""

import asyncio
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property

from mpconsole.core.autotune.plan import HINDSIGHT, Hindsight, Origin, Plan, Result, Step, Task
from mpconsole.core.autotune.points import key_of
from mpconsole.core.autotune.recording import Recording, read_recording
from mpconsole.core.autotune.sources.source import Source
from mpconsole.core.autotune.strategies.choice import make_strategy
from mpconsole.core.autotune.strategies.strategy import Space, Strategy
from mpconsole.core.autotune.tally import Tally
from mpconsole.core.errors import InputError
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Trial

Timings = list[tuple[int, float | None]]


def space_of(recording: Recording) -> Space:
    return Space(recording.shapes, recording.configs, [list(row) for row in recording.timings])


def play(strategy: Strategy, recording: Recording) -> Iterator[dict[int, Timings]]:
    """After each measurement, the shapes that have just finished, with all that they were told."""
    told: list[Timings] = [[] for _ in recording.shapes]
    while proposal := strategy.ask():
        ms = recording.timings[proposal.shape][proposal.config]
        strategy.tell(proposal.shape, proposal.config, ms)
        told[proposal.shape].append((proposal.config, ms))
        yield {shape: told[shape] for shape in strategy.take_finished()}
    yield {shape: told[shape] for shape in strategy.take_finished()}


def over_best(found: Sequence[float | None], recording: Recording) -> float | None:
    """The geometric mean of each shape's time over the best recorded, where one was found."""
    ratios = [ms / (recording.best_ms(shape) or ms) for shape, ms in enumerate(found) if ms]
    return statistics.geometric_mean(ratios) if ratios else None


class Replay(Source):
    @cached_property
    def _recording(self) -> Recording:
        columns = (self.spec.shape_columns or "").replace(",", " ").split()
        return read_recording(self.spec.path(self.spec.replay or ""), columns)

    def draft(self) -> Plan:
        name, recording = self.spec.path(self.spec.replay or "").name, self._recording
        return Plan(
            Origin("replayed", name),
            tuple(Task(name.partition(".")[0], shape) for shape in recording.shapes),
            tuple(recording.configs),
            self.spec.table,
        )

    async def tune(self, run: Run, tally: Tally) -> None:
        """It is deterministic, so a resume plays it again, and records the shapes that it lacks."""
        plan, unfinished = tally.sheet.plan, set(tally.unfinished())
        if not (numbers := plan.to_tune):
            return
        recording = self._part_for(plan)
        strategy = make_strategy(self.spec.strategy, space_of(recording), self.spec.budget)
        found: list[float | None] = [None] * len(numbers)
        for count, finished in enumerate(play(strategy, recording)):
            for shape, timings in finished.items():
                found[shape] = min((ms for _, ms in timings if ms), default=None)
                if numbers[shape] in unfinished:
                    run.record(_trial(plan, numbers[shape], timings, found[shape] is not None))
                    tally.shape_finished()
            run.progress("replaying", min(count, strategy.budget - 1), strategy.budget)
            await asyncio.sleep(0)
        possible = sum(map(len, recording.timings))
        run.note(HINDSIGHT, Hindsight(possible, over_best(found, recording)))

    def _part_for(self, plan: Plan) -> Recording:
        whole = self._recording
        by_shape = dict(zip(map(key_of, whole.shapes), whole.timings, strict=True))
        shapes = [plan.tasks[number].shape for number in plan.to_tune]
        if whole.configs != list(plan.configs) or not by_shape.keys() >= set(map(key_of, shapes)):
            raise InputError(f"{self.spec.replay} has changed since this run began: rerun it")
        return Recording(shapes, whole.configs, [by_shape[key_of(shape)] for shape in shapes])


def _trial(plan: Plan, task: int, timings: Timings, ran: bool) -> Trial:
    return Trial(
        label=plan.tasks[task].label,
        point=Step(task),
        outcome="measured" if ran else "no_result",
        result=Result(timings=tuple(timings)),
        detail="" if ran else f"all {len(timings)} configs tried are recorded as failed",
    )
