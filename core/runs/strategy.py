"""The loop between a strategy, which decides, and the slots, which measure."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, Protocol, TypeVar

import msgspec

from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run

P = TypeVar("P")


class Strategy(Protocol[P]):
    """Pure: it starts no process and reads no file."""

    def ask(self) -> P | None:
        """The next point. None means none for now or, with none in flight, none ever again."""

    def tell(self, point: P, trial: Trial) -> None:
        """What became of a point. A resume tells of points that this instance never asked for."""


class InOrder(Generic[P]):
    """Each point once, first to last."""

    def __init__(self, points: Iterable[P]) -> None:
        self._told: set[P] = set()
        self._pending = (point for point in points if point not in self._told)

    def ask(self) -> P | None:
        return next(self._pending, None)

    def tell(self, point: P, trial: Trial) -> None:
        self._told.add(point)


async def explore(
    run: Run,
    strategy: Strategy[P],
    point_type: type[P],
    measure: Callable[[P], Awaitable[Trial]],
    width: int | None = None,
) -> None:
    """Tell the strategy the journal's trials, then go on from there, on all the run's slots."""
    for trial in list(run.state.trials):
        strategy.tell(msgspec.convert(trial.point, point_type), trial)
    await run_trials(strategy, measure, lambda: width or run.width)


async def run_trials(
    strategy: Strategy[P], measure: Callable[[P], Awaitable[Trial]], width: Callable[[], int]
) -> None:
    """Keep `width` trials going until the strategy asks for no more."""
    in_flight: dict[asyncio.Future[Trial], P] = {}
    try:
        while True:
            while len(in_flight) < width() and (point := strategy.ask()) is not None:
                in_flight[asyncio.ensure_future(measure(point))] = point
            if not in_flight:
                return
            finished, _ = await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in in_flight if task in finished]:
                strategy.tell(in_flight.pop(task), task.result())
    finally:
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)
