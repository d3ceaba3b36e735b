"""Which config to time next. A strategy sees only the timings that it asked for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from mpconsole.core.points import Point

LOOKAHEAD = 16


@dataclass(frozen=True)
class TuningSpace:
    """Shapes and configs are known by their positions here."""

    shapes: Sequence[Point]
    configs: Sequence[Point]
    offered: Sequence[Sequence[int]]  # for each shape, the configs that can be tried on it


@dataclass(frozen=True)
class Proposal:
    shape: int
    config: int
    likely_next: tuple[int, ...] = ()  # worth compiling alongside


class TuningStrategy(ABC):
    """Several shapes may be in flight at once, each with one measurement.

    To resume, tell a new strategy the old timings and close the shapes that had finished.
    """

    def __init__(self, space: TuningSpace) -> None:
        self.space = space
        self._untried = [dict.fromkeys(configs) for configs in space.offered]
        self._open = {shape: None for shape, left in enumerate(self._untried) if left}
        self._in_flight: set[int] = set()
        self._finished: list[int] = []

    @property
    @abstractmethod
    def budget(self) -> int:
        """About how many measurements it means to take in all."""

    @abstractmethod
    def _choose(self) -> Proposal | None: ...

    def ask(self) -> Proposal | None:
        """None means: nothing until a timing in flight is told. With none in flight, the end."""
        if proposal := self._choose():
            self._in_flight.add(proposal.shape)
        return proposal

    def tell(self, shape: int, config: int, ms: float | None) -> None:
        """`ms` is None for a config that failed."""
        self._in_flight.discard(shape)
        self._untried[shape].pop(config, None)
        if not self._untried[shape]:
            self._finish(shape)

    def close(self, shape: int) -> None:
        """Propose nothing more for this shape."""
        self._in_flight.discard(shape)
        self._open.pop(shape, None)
        if shape in self._finished:
            self._finished.remove(shape)

    def take_finished(self) -> list[int]:
        """The shapes that it has become done with since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def _finish(self, shape: int) -> None:
        if shape in self._open:
            del self._open[shape]
            self._finished.append(shape)


class Exhaustive(TuningStrategy):
    @property
    def budget(self) -> int:
        return sum(len(configs) for configs in self.space.offered)

    def _choose(self) -> Proposal | None:
        for shape in self._open:
            if shape not in self._in_flight:
                config, *following = islice(self._untried[shape], LOOKAHEAD)
                return Proposal(shape, config, tuple(following))
        return None
