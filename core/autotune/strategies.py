"""Which config to time next. A strategy sees only the timings that it asked for."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import msgspec

from mpconsole.core.autotune.plan import KernelResult, Step
from mpconsole.core.points import Point
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.strategy import Strategy

LOOKAHEAD = 16


@dataclass(frozen=True)
class TuningSpace:
    """Shapes and configs are known by their positions here."""

    shapes: Sequence[Point]
    configs: Sequence[Point]
    offered: Sequence[Sequence[int]]  # for each shape, the configs that can be tried on it
    tasks: Sequence[int]  # for each shape, its number in the plan


@dataclass(frozen=True)
class Proposal:
    shape: int
    config: int
    likely_next: tuple[int, ...] = ()  # worth compiling alongside


class TuningStrategy(Strategy[Step]):
    """Asks for one config of a shape at a time, and for a step with none when it is done with it.

    Several shapes may be in flight at once. Subclasses give `budget` and `_choose`.
    """

    def __init__(self, space: TuningSpace) -> None:
        self.space = space
        self.measurements = 0
        self._shape_of = {task: shape for shape, task in enumerate(space.tasks)}
        self._untried = [dict.fromkeys(configs) for configs in space.offered]
        self._open = {shape: None for shape, left in enumerate(self._untried) if left}
        self._in_flight: dict[int, Proposal] = {}
        self._finished: list[int] = []  # shapes whose last step is yet to be asked for

    @property
    @abstractmethod
    def budget(self) -> int:
        """About how many measurements it means to take in all."""

    @abstractmethod
    def _choose(self) -> Proposal | None: ...

    def _learn(self, shape: int, config: int, ms: float | None) -> None:
        """`ms` is None for a config that failed."""

    def ask(self) -> Step | None:
        if not self._finished and (proposal := self._choose()):
            self._in_flight[proposal.shape] = proposal
            return Step(self.space.tasks[proposal.shape], proposal.config)
        return Step(self.space.tasks[self._finished.pop(0)]) if self._finished else None

    def tell(self, point: Step, trial: Trial) -> None:
        shape = self._shape_of[point.task]
        self._in_flight.pop(shape, None)
        if point.config is None:
            self._open.pop(shape, None)
            self._finished = [other for other in self._finished if other != shape]
            return
        result = msgspec.convert(trial.result or {}, KernelResult)
        self.measurements += 1
        self._learn(shape, point.config, result.ms)
        self._untried[shape].pop(point.config, None)
        if result.whole_shape or not self._untried[shape]:
            self._finish(shape)

    def likely_next(self, step: Step) -> tuple[int, ...]:
        """For a step in flight: the configs that may follow it."""
        return self._in_flight[self._shape_of[step.task]].likely_next

    def _finish(self, shape: int) -> None:
        if shape in self._open:
            del self._open[shape]
            self._finished.append(shape)


class Exhaustive(TuningStrategy):
    @cached_property
    def budget(self) -> int:
        return sum(len(configs) for configs in self.space.offered)

    def _choose(self) -> Proposal | None:
        for shape in self._open:
            if shape not in self._in_flight:
                config, *following = islice(self._untried[shape], LOOKAHEAD)
                return Proposal(shape, config, tuple(following))
        return None
