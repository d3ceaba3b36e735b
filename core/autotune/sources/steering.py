"""Between a tuning strategy and the engine: steps go out, and finished shapes are recorded."""

import msgspec

from mpconsole.core.autotune.plan import Result, Step
from mpconsole.core.autotune.sheet import every_candidate_failed
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.autotune.strategies.choice import make_strategy
from mpconsole.core.autotune.strategies.strategy import Space
from mpconsole.core.autotune.tally import Tally
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Trial


class Steering:
    def __init__(self, spec: TuneSpec, run: Run, tally: Tally) -> None:
        self._run, self._tally = run, tally
        plan = tally.sheet.plan
        self._tasks = plan.to_tune
        self._shape_of = {task: shape for shape, task in enumerate(self._tasks)}
        # As one more trait of a shape, the kernel lets the row and col kernels teach each other.
        shapes = [{"": plan.tasks[n].kernel, **plan.tasks[n].shape} for n in self._tasks]
        space = Space(shapes, plan.configs, [range(len(plan.configs))] * len(shapes))
        self._strategy = make_strategy(spec.strategy, space, spec.budget)
        self._likely_next: dict[int, tuple[int, ...]] = {}
        self._hopeless: dict[int, str] = {}
        self._measurements = 0

    def ask(self) -> Step | None:
        proposal = self._strategy.ask()
        for shape in self._strategy.take_finished():
            self._record_end(self._tasks[shape])
        while self._hopeless:
            self._record_end(*self._hopeless.popitem())
        if proposal is None:
            return None
        self._tally.sheet.update()
        budget = max(self._strategy.budget, self._measurements + 1)
        self._run.progress("measurements", self._measurements, budget)
        task = self._tasks[proposal.shape]
        self._likely_next[task] = proposal.likely_next
        return Step(task, proposal.config)

    def tell(self, point: Step, trial: Trial) -> None:
        shape, result = self._shape_of[point.task], msgspec.convert(trial.result or {}, Result)
        if point.config is None:
            self._hopeless.pop(point.task, None)
            self._strategy.close(shape)
            return
        self._measurements += 1
        self._strategy.tell(shape, point.config, result.ms)
        if result.whole_shape:
            self._hopeless[point.task] = trial.detail
            self._strategy.close(shape)

    def likely_next(self, step: Step) -> tuple[int, ...]:
        return self._likely_next.pop(step.task)

    def _record_end(self, task: int, cause: str = "") -> None:
        sheet = self._tally.sheet
        sheet.update()
        (line,) = sheet.by_task[task]
        won = line.row.ms is not None
        self._run.record(
            Trial(
                label=sheet.plan.tasks[task].label,
                point=Step(task),
                outcome="measured" if won else "no_result",
                detail="" if won else cause or every_candidate_failed(line.tries),
            )
        )
        self._tally.shape_finished()
