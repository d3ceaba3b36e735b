"""A search as its journal tells it, for the commands, the report and the console."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from mpconsole.core.runs.records import Trial
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.holdout import Validation
from mpconsole.core.search.ladder import Ladder, Point
from mpconsole.core.search.paths import Paths
from mpconsole.core.search.reading import Reading, passes
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.stored import StoredPlan


class Predicted(msgspec.Struct, frozen=True, array_like=True):
    """A point of the forecast. `rerun --set share=...` measures and exports it."""

    share: float
    accuracy: float
    spread: float  # one standard deviation


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    point: Point
    reading: Reading | None
    passed: bool | None  # None without a reading, or without a threshold

    @property
    def verdict(self) -> str:
        if self.reading is None:
            return self.trial.outcome.replace("_", " ")
        if self.point.role == "baseline" and self.passed is not False:
            return "base"
        return {True: "PASS", False: "FAIL", None: ""}[self.passed]


class SearchRecord:
    """A snapshot: make a new one when the state changes. Each part is decoded on first use."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.spec = state.spec(SearchSpec)

    @cached_property
    def baseline(self) -> float | None:
        for trial in self.state.trials:
            if trial.measured and not msgspec.convert(trial.point, Point).rungs:
                return msgspec.convert(trial.result, Reading).accuracy
        return None

    @property
    def threshold(self) -> float | None:
        return self.spec.threshold_given(self.baseline)

    @cached_property
    def rows(self) -> list[TrialRow]:
        return [self.row(trial) for trial in self.state.trials]

    def row(self, trial: Trial) -> TrialRow:
        reading = msgspec.convert(trial.result, Reading) if trial.measured else None
        threshold = self.threshold
        passed = passes(reading.accuracy, threshold) if reading and threshold is not None else None
        return TrialRow(trial, msgspec.convert(trial.point, Point), reading, passed)

    @cached_property
    def best(self) -> TrialRow | None:
        """The result or, while the search goes on, the best pass so far."""
        point = self.state.fact("best", Point)
        return next((row for row in self.rows if row.point == point and row.reading), None)

    @cached_property
    def start(self) -> Plan | None:
        """Every weight's precision before the search lowers any."""
        stored = self.state.fact("start", StoredPlan)
        return stored.plan() if stored else None

    @cached_property
    def ladder(self) -> Ladder | None:
        """None until the model is scored. A group that is not on it is pinned."""
        return self.state.fact("ladder", Ladder)

    def plan(self, point: Point) -> Plan:
        assert self.start and self.ladder
        return self.start.lowering(self.ladder.weights(point))

    @property
    def curve(self) -> list[Predicted]:
        """The latest forecast, by rising share."""
        return self.state.fact("curve", list[Predicted]) or []

    @property
    def validation(self) -> Validation | None:
        """The winner on text that the search never saw. Only the emulator has it."""
        return self.state.fact("validation", Validation)

    @property
    def written(self) -> Paths | None:
        """The files of a search that has ended with a result."""
        return self.state.fact("paths", Paths) if self.state.status == "done" else None
