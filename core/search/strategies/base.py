"""What all search strategies share: the baseline, the threshold and the best pass."""

from abc import ABC, abstractmethod

from mpconsole.core.runs.records import Trial
from mpconsole.core.search.ladder import BASELINE, Ladder, Point
from mpconsole.core.search.reading import passes
from mpconsole.core.search.spec import SearchSpec


class SearchStrategy(ABC):
    """Measures the baseline first, and stops there if the threshold is above it."""

    def __init__(self, ladder: Ladder, spec: SearchSpec) -> None:
        self.ladder = ladder
        self.spec = spec
        self.measured: dict[Point, float] = {}
        self.pending: set[Point] = set()
        self.inherited = 0  # trials of an earlier run, which cost this one nothing

    @abstractmethod
    def propose(self) -> Point | None:
        """The next point beside those `pending`, or None if no other is worth a trial."""

    def expected_trials(self) -> int:
        """How many a search usually takes in all, for the progress bar."""
        return 2

    def trials_left(self) -> int:
        return max(self.expected_trials() - len(self.measured), 1) if self.pending else 0

    def ask(self) -> Point | None:
        point = self._next()
        if point is not None:
            self.pending.add(point)
        return point

    def tell(self, point: Point, trial: Trial) -> None:
        self.pending.discard(point)
        if trial.measured:
            self.measured[point] = trial.result["accuracy"]

    @property
    def steps(self) -> dict[int, float]:
        """The accuracy at each measured step of the ladder."""
        return {point.step: value for point, value in self.measured.items() if not point.extra}

    @property
    def baseline(self) -> float | None:
        return self.steps.get(0)

    @property
    def threshold(self) -> float | None:
        return self.spec.threshold_given(self.baseline)

    @property
    def winner(self) -> Point | None:
        """The highest step that was measured and passed."""
        threshold = self.threshold
        passed = [p for p, value in self.measured.items() if passes(value, threshold)]
        return max((p for p in passed if not p.extra), key=lambda p: p.step, default=None)

    @property
    def bracket(self) -> tuple[int, int]:
        """The highest pass, and the first failure above it or else one past the top."""
        low = self.winner.step if self.winner else 0
        return low, min((step for step in self.steps if step > low), default=len(self.ladder) + 1)

    def _next(self) -> Point | None:
        if self.baseline is None:
            relative = self.spec.threshold is None and self.spec.share is None
            if relative or not self.spec.skip_baselines:
                return None if self.pending else BASELINE
        elif self.winner is None and not passes(self.baseline, self.threshold):
            return None
        point = self.propose()
        if point is None and not self.pending and self.winner is None and self.baseline is None:
            return BASELINE  # nothing passed, and only a config that passed may be exported
        return point
