"""What every search strategy knows: its trials, which of them passed, and the winner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from mpconsole.core.measure.figures import Reading, Scale
from mpconsole.core.measure.trial_output import ran_out_of_memory
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.ladder import BASELINE, Ladder, LadderPoint
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.forecast import Forecast, forecast


class SearchStrategy(ABC):
    """Measures the baseline first, and stops there if even that is not accurate enough."""

    climbs = True  # whether its trials are steps of the ladder

    def __init__(self, ladder: Ladder, spec: SearchSpec) -> None:
        self.ladder = ladder
        self.spec = spec
        self.goal = spec.goal
        self.tried: list[LadderPoint] = []  # in order
        self.readings: dict[LadderPoint, Reading] = {}
        self.failed: set[LadderPoint] = set()  # gave no result on a device that works
        self.too_large: set[LadderPoint] = set()  # ran out of memory, as all below them would
        self.pending: set[LadderPoint] = set()
        self.inherited = 0  # trials of an earlier run, which cost this one nothing

    @abstractmethod
    def propose(self) -> LadderPoint | None:
        """The next point beside those `pending`, or None if no other is worth a trial."""

    def expected_trials(self) -> int:
        """How many a search usually takes in all, for the progress bar."""
        return 2

    def trials_left(self) -> int:
        expected = min(self.expected_trials(), self.spec.max_trials or self.expected_trials())
        return max(expected - len(self.readings), 1) if self.pending else 0

    def ask(self) -> LadderPoint | None:
        point = self._next() if self.allowance > 0 else None
        if point is not None:
            self.pending.add(point)
        return point

    def tell(self, point: LadderPoint, trial: Trial) -> None:
        self.pending.discard(point)
        if point not in self.tried:
            self.tried.append(point)
        if trial.measured:
            self.readings[point] = self.goal.read(trial)
        elif ran_out_of_memory(trial) and all(p.step > point.step for p in self.readings):
            self.too_large.add(point)
        else:
            self.failed.add(point)

    def believe(self, trials: Iterable[tuple[LadderPoint, Trial]]) -> None:
        """These trials in place of all that it was told."""
        told = list(trials)
        self.tried = [point for point, _ in told]
        self.readings, self.failed, self.too_large = {}, set(), set()
        for point, trial in sorted(told, key=lambda each: not each[1].measured):
            self.tell(point, trial)

    @property
    def allowance(self) -> float:
        """How many more configs `--max-trials` allows."""
        spent = len(self.tried) + len(self.pending) - self.inherited
        return (self.spec.max_trials or float("inf")) - spent

    @property
    def measured(self) -> dict[LadderPoint, float]:
        return {point: reading.accuracy for point, reading in self.readings.items()}

    @property
    def reference(self) -> Reading | None:
        """The baseline's reading."""
        return next((reading for point, reading in self.readings.items() if not point.rungs), None)

    @property
    def baseline(self) -> float | None:
        return self.reference.accuracy if self.reference else None

    @property
    def threshold(self) -> float | None:
        return self.goal.threshold(self.reference)

    @property
    def accurate(self) -> list[LadderPoint]:
        reference = self.reference
        return [p for p, reading in self.readings.items() if self.goal.keeps(reading, reference)]

    @property
    def passed(self) -> list[LadderPoint]:
        reference = self.reference
        return [p for p, reading in self.readings.items() if self.goal.met(reading, reference)]

    @property
    def winner(self) -> LadderPoint | None:
        """The highest step that was measured and passed."""
        return max((p for p in self.passed if not p.extra), key=lambda p: p.step, default=None)

    @property
    def bracket(self) -> tuple[int, int]:
        """The highest step that is accurate or too large, and the first failure above it."""
        low = max(steps_of(self.accurate) or steps_of(self.too_large), default=0)
        above = (step for step in steps_of([*self.readings, *self.failed]) if step > low)
        return low, min(above, default=len(self.ladder) + 1)

    def decides(self, point: LadderPoint) -> bool:
        """Whether the result rests on this point's reading."""
        return point.step in self.bracket

    @property
    def scale(self) -> Scale:
        if self.spec.is_fraction(self.measured.values()):
            return Scale.of_fraction(
                self.goal.leading.value if self.goal.leading else self.spec.kept
            )
        return Scale()

    @property
    def points(self) -> dict[int, float]:
        """The accuracy at each measured step, on the forecast's scale. Empty if it has none."""
        scale, known = self.scale, self.climbs and self.goal.has_curve
        return {p.step: scale.points(y) for p, y in self.measured.items() if known and not p.extra}

    def forecast(self) -> Forecast:
        return forecast(self.ladder, self.points, self.spec.scored_tokens)

    def _next(self) -> LadderPoint | None:
        if (reference := self.reference) is None:
            if not (self.climbs and self.spec.skip_baselines and self.goal.is_absolute):
                return None if self.pending else BASELINE
        elif not self.accurate:
            return None
        point = self.propose()
        untried = reference is None and not self.too_large
        if point is None and not self.pending and self.winner is None and untried:
            return BASELINE  # nothing passed, and only a config that passed may be exported
        return point


def steps_of(points: Iterable[LadderPoint]) -> list[int]:
    return [point.step for point in points if not point.extra]
