"""A search as its journal tells it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from mpconsole.core.measure.figures import (
    SHARE,
    SIZE,
    SPEED,
    Figure,
    Reading,
    figure_named,
    figure_text,
)
from mpconsole.core.measure.validation import AsDevice, Validation
from mpconsole.core.precision.levels import wider_levels
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.paths import Paths
from mpconsole.core.search.spec import SearchSpec


class Predicted(msgspec.Struct, frozen=True, array_like=True):
    """A point of the forecast. `rerun --set share=...` measures and exports it."""

    share: float
    accuracy: float
    spread: float  # one standard deviation


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    point: LadderPoint
    reading: Reading | None
    passed: bool | None  # None without a reading, or without a threshold
    void: bool = False  # a check disproved it
    number: int = 0  # from 1
    accurate: bool = True  # it may still miss a requirement on its cost

    @property
    def verdict(self) -> str:
        if self.void:
            return "void"
        if self.reading is None:
            return self.trial.outcome.replace("_", " ")
        if self.point.role == "baseline" and self.accurate:
            return "base"
        return {True: "PASS", False: "FAIL", None: ""}[self.passed]


def trial_that_counts(trials: Sequence[Trial], goal: Goal, baseline: Reading | None) -> int:
    """Which of one config's trials: the baseline's first reading, and any other config's worst."""
    readings = {place: goal.read(trial) for place, trial in enumerate(trials) if trial.measured}
    if readings and not msgspec.convert(trials[0].point, LadderPoint).rungs:
        return min(readings)
    if not trials[-1].measured:
        return len(trials) - 1

    def merit(place: int) -> tuple[bool, float]:
        return goal.met(readings[place], baseline), goal.figure.sign * readings[place].accuracy

    return min(readings, key=merit)


class SearchResults:
    """A snapshot: make a new one when the state changes. Each part is decoded on first use."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.spec = state.spec(SearchSpec)
        self.goal = self.spec.goal

    @cached_property
    def void(self) -> set[float]:
        """The trials that a check disproved, by their times."""
        return self.state.fact("void", set[float]) or set()

    @cached_property
    def reference(self) -> Reading | None:
        """The baseline's reading."""
        for trial in self.state.trials:
            stands = trial.measured and trial.at not in self.void
            if stands and not msgspec.convert(trial.point, LadderPoint).rungs:
                return self.goal.read(trial)
        return None

    @property
    def baseline(self) -> float | None:
        return self.reference.accuracy if self.reference else None

    @property
    def threshold(self) -> float | None:
        return self.goal.threshold(self.reference)

    @cached_property
    def fractional(self) -> bool:
        """Whether the figure runs up to 1, as PCC does, and not up to 100."""
        return self.spec.is_fraction(row.reading.accuracy for row in self.rows if row.reading)

    @property
    def shown_threshold(self) -> float | None:
        """As it was typed, or else about as fine as the baseline was printed."""
        threshold = self.threshold
        if threshold is None or not (self.goal.leading and self.goal.leading.relative):
            return threshold
        if not self.goal.has_curve:
            return float(f"{threshold:.6g}")
        printed = len(figure_text(self.baseline or 0).partition(".")[2])
        return round(threshold, printed if threshold > 1 else printed + 2)

    @cached_property
    def rows(self) -> list[TrialRow]:
        return [self._row(number, trial) for number, trial in enumerate(self.state.trials, 1)]

    def _row(self, number: int, trial: Trial) -> TrialRow:
        goal, reference, void = self.goal, self.reference, trial.at in self.void
        point = msgspec.convert(trial.point, LadderPoint)
        if not trial.measured:
            return TrialRow(trial, point, None, None, void, number)
        reading = goal.read(trial)
        bounds = [r.bound(reference) for r in goal.requirements if r.figure.name != SHARE]
        judged = not void and (reading.rejected or (bounds and None not in bounds))
        passed = goal.met(reading, reference) if judged else None
        accurate = not judged or goal.keeps(reading, reference)
        return TrialRow(trial, point, reading, passed, void, number, accurate)

    @cached_property
    def counted(self) -> list[TrialRow]:
        """For each config with a reading, the trial that stands for it."""
        configs: dict[tuple[int, ...], list[TrialRow]] = {}
        for row in self.rows:
            if not row.void:
                configs.setdefault(row.point.rungs, []).append(row)
        rows = (
            rows[trial_that_counts([row.trial for row in rows], self.goal, self.reference)]
            for rows in configs.values()
        )
        return [row for row in rows if row.reading]

    @cached_property
    def best(self) -> TrialRow | None:
        """The result or, while the search goes on, the best pass so far."""
        point = self.state.fact("best", LadderPoint)
        rows = (row for row in self.counted if point and row.point.rungs == point.rungs)
        return next((row for row in rows if row.passed is not False), None)

    @cached_property
    def costs(self) -> list[Figure]:
        """What the goal weighs against accuracy: speeds, a size, or else the share lowered."""
        start = self.start
        sized = (
            start and start.inventory.sized and start.levels[0].weights != start.levels[-1].weights
        )
        size = figure_named(SIZE if sized else SHARE)
        named = (
            each if each in self.goal.timed else size for each in self.goal.figures if each.cost
        )
        return list(dict.fromkeys(named))

    def value(self, row: TrialRow, figure: Figure) -> float | None:
        """With several levels, the share is of all that they can save."""
        if figure.name == SHARE and self.ladder:
            return self.ladder.share(row.point)
        if figure.name == SIZE and row.reading and row.reading.model_bytes is None:
            return self.plan(row.point).model_bytes  # format 1 did not store it
        return row.reading.values.get(figure.name) if row.reading else None

    @cached_property
    def frontier(self) -> list[TrialRow]:
        """The measured configs that no other beats on accuracy and cost, least accurate last."""
        figures = [*(each for each in self.goal.figures if not each.cost), *self.costs]
        merits = {}
        for row in self.counted:
            values = [(figure.sign, self.value(row, figure)) for figure in figures]
            if len(known := [sign * value for sign, value in values if value is not None]) == len(
                values
            ):
                merits[row.number] = known

        def beaten(own: list[float]) -> bool:
            return any(
                other != own and all(map(operator.ge, other, own)) for other in merits.values()
            )

        numbers = sorted(merits, key=merits.__getitem__, reverse=True)
        return [self.rows[number - 1] for number in numbers if not beaten(merits[number])]

    @property
    def estimated(self) -> list[str]:
        """The figures that nothing measured."""
        return [SPEED] if self.spec.emulated and SPEED in self.goal.needed else []

    @property
    def shown(self) -> list[Figure]:
        """Those that each trial is listed with."""
        return [each for each in self.goal.figures if each.name in self.goal.needed]

    def texts(self, row: TrialRow, figures: Sequence[Figure]) -> list[str]:
        values = ((figure, self.value(row, figure)) for figure in figures)
        return ["" if value is None else figure.text(value) for figure, value in values]

    def label(self, figure: Figure) -> str:
        return figure.label + " (estimated)" * (figure.name in self.estimated)

    @property
    def wider_levels(self) -> str | None:
        """Those of a search that starts higher, if this one's baseline is not accurate enough."""
        reference, start = self.reference, self.start
        if not (reference and start) or self.goal.keeps(reference, reference):
            return None
        return wider_levels(start.levels, start.target)

    @cached_property
    def start(self) -> Plan | None:
        """Every weight's precision before the search lowers any."""
        stored = self.state.fact("start", StoredPlan)
        return stored.plan() if stored else None

    @cached_property
    def ladder(self) -> Ladder | None:
        """None until the model is scored. A group that is not on it is pinned."""
        return self.state.fact("ladder", Ladder)

    def plan(self, point: LadderPoint) -> Plan:
        assert self.start and self.ladder
        return self.ladder.plan(self.start, point)

    @property
    def curve(self) -> list[Predicted]:
        """The latest forecast, by rising share."""
        return self.state.fact("curve", list[Predicted]) or []

    @property
    def validation(self) -> Validation | None:
        """The winner on text that the search never saw. Only the emulator has it."""
        return self.state.fact("validation", Validation)

    @property
    def as_device(self) -> AsDevice | None:
        return self.state.fact("as_device", AsDevice)

    @property
    def written(self) -> Paths | None:
        """The files of a search that has ended with a result."""
        return self.state.fact("paths", Paths) if self.state.status == "done" else None
