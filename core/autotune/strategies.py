"""Which config to time next. A strategy sees only the timings that it asked for."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import msgspec

from mpconsole.core.autotune.plan import KernelResult, Step
from mpconsole.core.points import Point, distance
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.strategy import Strategy

LOOKAHEAD = 16

_CLOSE = 0.03  # two times this near may be in the wrong order, unless repeats show less noise
_DRIFT = 0.10  # likewise, where one is from an earlier run
_CONTENDERS, _MOST_TIMES = 3, 3


@dataclass(frozen=True)
class TuningSpace:
    """Shapes and configs are known by their positions here."""

    shapes: Sequence[Point]
    configs: Sequence[Point]
    offered: Sequence[Sequence[int]]  # for each shape, the configs that can be tried on it
    tasks: Sequence[int]  # each shape's number in the plan; those past the last only teach
    reused: Mapping[int, Mapping[int, float | None]] = field(default_factory=dict)  # earlier times
    hints: Mapping[int, Sequence[int]] = field(default_factory=dict)  # configs to try first
    noisy: bool = False  # timing a config again tells something new


@dataclass(frozen=True)
class Proposal:
    shape: int
    config: int
    likely_next: tuple[int, ...] = ()  # worth compiling alongside


def closest(config: Point, configs: Sequence[Point]) -> int:
    """The position of the one most like it, in the fields that it has."""
    alike = ({name: other.get(name) for name in config} for other in configs)
    return min(enumerate(alike), key=lambda pair: distance(config, pair[1]))[0]


class Rematches:
    """Which of a shape's fastest configs to time again, before one is called the winner."""

    def __init__(self, reused: Mapping[int, Mapping[int, float | None]]) -> None:
        self._reused = reused
        self._times: dict[int, dict[int, list[float]]] = {}
        self._squares, self._repeats = 0.0, 0  # of the changes from one time to the next

    def add(self, shape: int, config: int, ms: float | None) -> None:
        times = self._times.setdefault(shape, {}).setdefault(config, [])
        if ms and times:
            self._squares += math.log(ms / times[-1]) ** 2
            self._repeats += 1
        times[:] = [*times, ms] if ms else []

    def next_for(self, shape: int) -> int | None:
        times = self._times.get(shape, {})
        now = {config: statistics.median(own) if own else None for config, own in times.items()}
        known = {**self._reused.get(shape, {}), **now}
        ranked = sorted((ms, config) for config, ms in known.items() if ms)[:_CONTENDERS]
        close = [config for ms, config in ranked if self._may_win(ms, config, ranked[0], times)]
        if len(close) < 2 or times.keys().isdisjoint(close):
            return None
        config = min(close, key=lambda config: len(times.get(config, ())))
        rounds = len(times.get(config, ()))
        winners = {min(close, key=lambda c: times[c][at]) for at in range(rounds)}
        return config if rounds < 2 or (len(winners) > 1 and rounds < _MOST_TIMES) else None

    def _may_win(
        self, ms: float, config: int, best: tuple[float, int], times: Mapping[int, object]
    ) -> bool:
        noise = math.sqrt(self._squares / self._repeats) if self._repeats > 1 else math.inf
        margin = min(_CLOSE, 3 * noise) if config in times and best[1] in times else _DRIFT
        return config == best[1] or ms < best[0] * (1 + margin)


class TuningStrategy(Strategy[Step]):
    """Asks for one config of a shape at a time, and for a step with none when it is done with it.

    Several shapes may be in flight at once. Subclasses give `expected` and `_choose`.
    """

    def __init__(self, space: TuningSpace) -> None:
        self.space = space
        self.measurements = 0
        self._shape_of = {task: shape for shape, task in enumerate(space.tasks)}
        self._untried = [
            {config: None for config in configs if config not in space.reused.get(shape, ())}
            for shape, configs in enumerate(space.offered)
        ]
        self._open = {shape: None for shape, left in enumerate(self._untried) if left}
        self._in_flight: dict[int, Proposal] = {}
        # Shapes that need no new config, and whose last step is yet to be asked for.
        self._closing = {
            shape: None for shape in self._shape_of.values() if shape not in self._open
        }
        self._rematches = Rematches(space.reused)

    @property
    @abstractmethod
    def expected(self) -> int:
        """About how many measurements it will have taken in the end."""

    @abstractmethod
    def _choose(self) -> Proposal | None: ...

    def _learn(self, shape: int, config: int, ms: float | None) -> None:
        """Of a config's first timing. `ms` is None if it failed."""

    def ask(self) -> Step | None:
        if step := self._closing_step():
            return step
        return self._sent(proposal) if (proposal := self._choose()) else self._closing_step()

    def tell(self, point: Step, trial: Trial) -> None:
        shape = self._shape_of[point.task]
        if point.config is None:
            self._open.pop(shape, None)
            self._closing.pop(shape, None)
            return
        result = msgspec.convert(trial.result or {}, KernelResult)
        self.record(shape, point.config, result.ms)
        if result.whole_shape:
            self._finish(shape)

    def record(self, shape: int, config: int, ms: float | None) -> None:
        self._in_flight.pop(shape, None)
        self._rematches.add(shape, config, ms)
        if config in self._untried[shape]:
            self.measurements += 1
            del self._untried[shape][config]
            self._learn(shape, config, ms)
        if not self._untried[shape]:
            self._finish(shape)

    def likely_next(self, step: Step) -> tuple[int, ...]:
        """For a step in flight: the configs that may follow it."""
        return self._in_flight[self._shape_of[step.task]].likely_next

    def _sent(self, proposal: Proposal) -> Step:
        self._in_flight[proposal.shape] = proposal
        return Step(self.space.tasks[proposal.shape], proposal.config)

    def _closing_step(self) -> Step | None:
        shape = next((shape for shape in self._closing if shape not in self._in_flight), None)
        if shape is None:
            return None
        if self.space.noisy and (config := self._rematches.next_for(shape)) is not None:
            return self._sent(Proposal(shape, config))
        del self._closing[shape]
        return Step(self.space.tasks[shape])

    def _finish(self, shape: int) -> None:
        if shape in self._open:
            del self._open[shape]
            self._closing[shape] = None


class Exhaustive(TuningStrategy):
    @cached_property
    def expected(self) -> int:
        return self.measurements + sum(map(len, self._untried))

    def _choose(self) -> Proposal | None:
        for shape in self._open:
            if shape not in self._in_flight:
                config, *following = islice(self._untried[shape], LOOKAHEAD)
                return Proposal(shape, config, tuple(following))
        return None
