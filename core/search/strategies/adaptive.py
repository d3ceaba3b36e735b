"""A search that learns from the device what each group harms, and what it saves.

Each trial is one of two kinds. An *attempt* is the knapsack's answer, and is worth its chance to
pass times its gain. A *probe* lowers a part of the name hierarchy, as in group testing, and is
worth what its reading would add to the knapsack's value. The search stops when neither is worth
the effort.
"""

import math

import numpy as np

from mpconsole.core.measure.figures import (
    PLAN_FIGURES,
    PRINTED_STEP,
    SHARE,
    SIZE,
    Figure,
    Reading,
    metric_step,
)
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.base import SearchStrategy
from mpconsole.core.search.strategies.damage import PARTICLES, Devices, Observation
from mpconsole.core.search.strategies.moves import Array, Indices, Moves
from mpconsole.core.search.strategies.outlook import Need, Outlook
from mpconsole.core.search.strategies.timing import Savings, learn_savings

# A further trial must be expected to take this much off the cost.
_GAIN = {"quick": 0.02, "normal": 0.005, "thorough": 0.001}
_LOSS_FOR_COST = 10  # where the loss is what is minimised, the bar is so many times higher
_LAST_ATTEMPTS = 2  # under --max-trials, as a probe pays only through a later attempt


class AdaptiveSearch(SearchStrategy):
    climbs = False

    def __init__(self, ladder: Ladder, spec: SearchSpec) -> None:
        super().__init__(ladder, spec)
        self._moves = Moves(ladder)
        self._devices = Devices(ladder, self._moves)
        self._timings: dict[Figure, tuple[dict[LadderPoint, float], Savings]] = {}

    def propose(self) -> LadderPoint | None:
        moves, goal, winner = self._moves, self.goal, self.winner
        if winner is not None and not (goal.objective.cost or winner.rungs):
            return None  # the baseline is small enough, and loses nothing
        self._learn()
        outlook = Outlook(
            moves,
            self._devices,
            self._limits(),
            self._savings(goal.objective) if goal.objective.cost else None,
            [self._need(each.figure, each.bound(self.reference) or 0.0) for each in goal.costs],
            best=None if winner is None else moves.depths(winner),
            tried=self._depths(self.tried),
            failures=self._depths([p for p in self.tried if p not in self.accurate]),
            pending=self._depths(list(self.pending)),
        )
        bar = _GAIN[self.spec.effort] * (1 if goal.objective.cost else _LOSS_FOR_COST)
        chosen = outlook.choose(bar, may_probe=self.allowance > _LAST_ATTEMPTS)
        return None if chosen is None else moves.point(chosen)

    def expected_trials(self) -> int:
        return 7 if self.ladder.scored else round(4 * math.log2(self._moves.groups + 1))

    @property
    def winner(self) -> LadderPoint | None:
        """Of those that passed. A time is judged by all the trials, so that luck does not win."""
        objective, passed = self.goal.objective, self.passed
        if not (objective.cost and passed):
            return max(
                passed, key=lambda p: objective.sign * self.readings[p].accuracy, default=None
            )
        savings, taken = self._savings(objective), self._moves.taken(self._depths(passed))
        best = int((taken @ savings.mean).argmax())
        baseline = next((point for point in passed if not point.rungs), None)
        return passed[best] if baseline is None or savings.is_real(taken[best]) else baseline

    def decides(self, point: LadderPoint) -> bool:
        return point == self.winner

    def _depths(self, points: list[LadderPoint]) -> Indices:
        depths = [self._moves.depths(point) for point in points]
        return np.array(depths, dtype=np.int64).reshape(len(points), self._moves.groups)

    def _learn(self) -> None:
        units = self._units()
        observations = [
            Observation(tuple(self._moves.depths(point).tolist()), self._evidence(point))
            for point in self.tried
            if point.rungs
        ]
        if observations[: len(self._devices.seen)] != self._devices.seen:  # a check has undone some
            self._devices = Devices(self.ladder, self._moves)
        self._devices.resolution = max(self._step(figure) / unit for figure, unit in units)
        self._devices.learn(observations)

    def _units(self) -> list[tuple[Figure, float]]:
        """For each figure of accuracy, the fall from the baseline that is a loss of 1."""
        reference, figure = self.reference, self.goal.figure
        assert reference is not None
        if not self.goal.objective.cost:  # any unit will do, so it is the first fall
            falls = (abs(reference.accuracy - r.accuracy) for r in self.readings.values())
            return [(figure, next(filter(None, falls), 1.0))]
        units = []
        for each in self.goal.accuracy:
            start, step = reference.values[each.figure.name], self._step(each.figure)
            allowed = abs(start - (each.bound(reference) or 0.0))
            if step:  # halfway between the last step that passes and the first that does not
                allowed = step * ((allowed + PRINTED_STEP) // step + 0.5)
            units.append((each.figure, allowed or 1e-6 * abs(start) or 1e-12))
        return units

    def _step(self, figure: Figure) -> float:
        """Between two values that the figure can have, where that is coarse."""
        values = [
            r.figures[figure.name] for r in self.readings.values() if figure.name in r.figures
        ]
        step = metric_step(values, self.spec.scored_tokens) if figure.percent else 0.0
        return step if step > PRINTED_STEP else 0.0

    def _loss(self, reading: Reading) -> float:
        assert self.reference is not None
        start, values = self.reference.values, reading.values
        return max(
            figure.sign * (start[figure.name] - values[figure.name]) / unit
            for figure, unit in self._units()
            if figure.name in values
        )

    def _evidence(self, point: LadderPoint) -> float | None:
        """Its loss, unless it failed for a cause that its figures do not show."""
        if (reading := self.readings.get(point)) is None:
            return None
        loss = self._loss(reading)
        return None if reading.rejected and loss <= min(self._highest_accepted, 1) else loss

    @property
    def _highest_accepted(self) -> float:
        return max(self._loss(self.readings[point]) for point in self.accurate)

    def _limits(self) -> Array:
        """The most loss that passes. A test's own assertion may be stricter than the goal."""
        if not self.goal.objective.cost:
            winner = self.winner
            return np.full(PARTICLES, self._loss(self.readings[winner]) if winner else np.inf)
        accepted = self._highest_accepted
        rejected = [self._loss(reading) for reading in self.readings.values() if reading.rejected]
        lowest = min((loss for loss in rejected if loss > accepted), default=np.inf)
        return np.linspace(accepted, lowest, PARTICLES) if lowest <= 1 else np.ones(PARTICLES)

    def _savings(self, figure: Figure, *, exact: bool = False) -> Savings:
        rungs = self.ladder.rungs
        if figure.name == SIZE and exact:
            return Savings(np.array([rung.bytes for rung in rungs]) / (self.ladder.bytes or 1))
        if figure.name in PLAN_FIGURES:
            return Savings(np.array([rung.share for rung in rungs]) / self.ladder.whole)
        timed = {
            p: r.values[figure.name] for p, r in self.readings.items() if figure.name in r.values
        }
        if self._timings.get(figure, (None,))[0] != timed:
            savings = learn_savings(
                self._moves,
                np.array([rung.seconds for rung in rungs]),
                self._moves.taken(self._depths(list(timed))),
                np.array([self._cost(figure, value) for value in timed.values()]),
            )
            self._timings[figure] = timed, savings
        return self._timings[figure][1]

    def _need(self, figure: Figure, bound: float) -> Need:
        savings = self._savings(figure, exact=True)
        if figure.name == SHARE:
            return Need(savings, (bound - self.ladder.start_share) / self.ladder.whole)
        return Need(savings, 1 - self._cost(figure, bound))

    def _cost(self, figure: Figure, value: float) -> float:
        """Over the baseline's. Times add up and rates do not, so a rate is turned over."""
        assert self.reference is not None
        start = self.reference.values[figure.name]
        if figure.higher and min(start, value) > 0:
            return start / value
        return max(1 - figure.sign * (value - start) / (abs(start) or 1.0), 1e-3)
