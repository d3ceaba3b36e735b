"""A search or an eval as its journal tells it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mpconsole.core.measure.blame import Blame
from mpconsole.core.measure.breakdown import Slice
from mpconsole.core.measure.figures import SHARE, SIZE, SPEED, Figure, figure_named
from mpconsole.core.measure.speed import estimated_speed
from mpconsole.core.measure.validation import AsDevice, Validation
from mpconsole.core.precision.levels import wider_levels
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.facts import Confidence, Paths, Predicted
from mpconsole.core.search.goal import Requirement, Values
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from mpconsole.core.search.study import Config, Row, Study, frontier


@dataclass(frozen=True)
class Extent:
    """How far a config or a checkpoint is lowered."""

    text: str  # `68.0 % lowered`, or `4.25 bits a weight`
    lowered_weights: int
    lowered_share: float
    saving: float
    model_bytes: int | None


class Results(ABC):
    """A snapshot: make a new one when the state changes. Each part is decoded on first use."""

    def __init__(self, state: RunState, spec: SearchSpec | EvalSpec) -> None:
        self.state = state
        self.spec = spec
        self.goal = spec.goal

    @cached_property
    @abstractmethod
    def start(self) -> Plan | None:
        """The baseline's."""

    @cached_property
    @abstractmethod
    def ladder(self) -> Ladder | None:
        """None until the trials can begin."""

    @cached_property
    @abstractmethod
    def best(self) -> Config | None:
        """The result or, while a search goes on, the best config so far."""

    @abstractmethod
    def plan(self, point: LadderPoint) -> Plan: ...

    def extent(self, point: LadderPoint) -> "Extent":
        plan = self.plan(point)
        # With many levels nearly everything is lowered, so the share would say little.
        text = f"{plan.bits_text} a weight" if plan.target.writes_gguf else plan.lowered_text
        return Extent(text, len(plan.lowered), plan.lowered_share, plan.saving, plan.model_bytes)

    @cached_property
    def blame(self) -> Blame | None:
        return facts.BLAME.of(self.state)

    @cached_property
    def breakdown(self) -> list[Slice]:
        return facts.BREAKDOWN.of(self.state) or []

    @cached_property
    def study(self) -> Study:
        void = facts.VOID.of(self.state) or ()
        return Study(self.goal, self.ladder or Ladder(()), self.state.trials, void, 0, self._known)

    @property
    def rows(self) -> list[Row]:
        return self.study.rows

    @property
    def baseline(self) -> float | None:
        """Its accuracy."""
        return self.accuracy(self.study.baseline_values or {})

    def accuracy(self, figures: Values) -> float | None:
        figure = self.goal.figure
        return figure.printed(figures[figure.name]) if figure.name in figures else None

    @property
    def threshold(self) -> float | None:
        """As it was typed, or else about as fine as the baseline's figure."""
        threshold, leading = self.study.threshold, self.goal.leading
        if threshold is None or not (leading and leading.relative):
            return threshold
        return float(f"{leading.figure.printed(threshold):.6g}")

    def values(self, row: Row) -> Values:
        """Of that one trial."""
        return {**self._known(row.point), **row.reading.figures}

    def _known(self, point: LadderPoint) -> Values:
        """With several levels, the share is of all that they can save."""
        assert self.ladder
        known = self.ladder.sizes(point)
        if SIZE not in known and (size := self.plan(point).model_bytes):
            known[SIZE] = size
        if self.estimated:
            known[SPEED] = estimated_speed(self.plan(point))
        return known

    def passed(self, row: Row) -> bool | None:
        """At face value. None where there is nothing to judge, or nothing yet to judge it by."""
        if row.void or not row.measured:
            return None
        if row.rejected:
            return False
        requirements, baseline = self.goal.requirements, self._baseline_beside(row)
        bounds = [each.bound(baseline) for each in requirements if each.figure.name != SHARE]
        if not bounds or None in bounds:
            return None
        return all(each.holds(self.values(row), baseline) for each in requirements)

    def _baseline_beside(self, row: Row) -> Values | None:
        """On the same windows, so that a trial's mark stays as later ones come in."""
        baseline, windows = self.study.baseline, row.reading.windows
        for other in baseline.measured if baseline and windows else ():
            if len(other.reading.windows or ()) == len(windows or ()):
                return self.values(other)
        return self.study.baseline_values

    def verdict(self, row: Row) -> str:
        if row.void:
            return "void"
        if not row.trial.measured:
            return row.trial.outcome.replace("_", " ")
        if row.fault and not row.measured:
            return row.fault.cause
        passed = self.passed(row)
        if row.point.role == "baseline":
            inaccurate = any(not each.figure.cost for each in self.study.missed(self.values(row)))
            return "FAIL" if passed is False and (inaccurate or row.rejected) else "base"
        return {True: "PASS", False: "FAIL", None: ""}[passed]

    @cached_property
    def confidence(self) -> Confidence:
        return facts.CONFIDENCE.of(self.state) or Confidence({}, [])

    @property
    def is_settled(self) -> bool:
        """Whether its configs have had their verdicts."""
        return facts.CONFIDENCE.of(self.state) is not None

    def is_unproven(self, config: Config) -> bool:
        return bool(self._unproven(config))

    def _unproven(self, config: Config) -> list[Requirement]:
        unproven = self.confidence.unproven
        places = (place for point, place in unproven if point.rungs == config.point.rungs)
        return [self.goal.requirements[place] for place in places]

    def misses(self, config: Config) -> list[str]:
        """Why it is not known to meet the goal, in sentences."""
        if (missed := self.study.misses(config)) or not self.is_unproven(config):
            return missed
        return [self.study.too_near(config, each) for each in self._unproven(config)]

    @property
    def estimated(self) -> list[str]:
        """The figures that nothing measured."""
        return [SPEED] if self.spec.emulated and SPEED in self.goal.needed else []

    @property
    def shown(self) -> list[Figure]:
        """Those that each trial is listed with."""
        figures = [each for each in self.goal.figures if each.name in self.goal.needed]
        return list(dict.fromkeys([self.study.figure, *figures]))

    def label(self, figure: Figure) -> str:
        return f"{figure.label} (estimated)" if figure.name in self.estimated else figure.label

    @property
    def validation(self) -> Validation | None:
        """Only the emulator has it."""
        return facts.VALIDATION.of(self.state)

    @property
    def as_device(self) -> AsDevice | None:
        return facts.AS_DEVICE.of(self.state)


class SearchResults(Results):
    spec: SearchSpec

    def __init__(self, state: RunState) -> None:
        super().__init__(state, state.spec(SearchSpec))

    @cached_property
    def start(self) -> Plan | None:
        stored = facts.START.of(self.state)
        return stored.plan() if stored else None

    @cached_property
    def ladder(self) -> Ladder | None:
        """A group that is not on it is pinned."""
        return facts.LADDER.of(self.state)

    def plan(self, point: LadderPoint) -> Plan:
        assert self.start and self.ladder
        return self.ladder.plan(self.start, point)

    @cached_property
    def best(self) -> Config | None:
        point = facts.BEST.of(self.state)
        config = self.study.config(point) if point else None
        if config is None or not config.measured or self.state.status == "unmet":
            return None
        return None if self.study.misses(config) else config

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

    @cached_property
    def frontier(self) -> list[Config]:
        """The measured configs that no other beats on accuracy and cost, least accurate last."""
        figures = [*(each for each in self.goal.figures if not each.cost), *self.costs]
        merits = {}
        for config in self.study.measured:
            values = config.values
            if all(figure.name in values for figure in figures):
                merits[config] = [each.sign * each.printed(values[each.name]) for each in figures]
        return frontier(merits)

    @property
    def wider_levels(self) -> str | None:
        """Those of a search that starts higher, if this one's baseline is not accurate enough."""
        baseline, start = self.study.baseline, self.start
        if not (baseline and start):
            return None
        if self.study.looks_accurate(baseline) and not self.is_unproven(baseline):
            return None
        return wider_levels(start.levels, start.target)

    @property
    def curve(self) -> list[Predicted]:
        """The latest forecast, by rising share."""
        return facts.CURVE.of(self.state) or []

    @property
    def written(self) -> Paths | None:
        """The files of a search that has ended with a result."""
        return facts.PATHS.of(self.state) if self.state.status == "done" else None


def texts(values: Values, figures: Sequence[Figure]) -> list[str]:
    """Empty for a figure that is missing."""
    return [each.text(values[each.name]) if each.name in values else "" for each in figures]
