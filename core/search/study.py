"""The one history of a search or an eval: its trials, and the configs that they measured."""

import operator
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from mpconsole.core.measure.figures import Figure, figure_named
from mpconsole.core.measure.reading import EMULATED_CAUSES, Fault, Reading, Windows
from mpconsole.core.quantities import plural
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.goal import Goal, Requirement, Values
from mpconsole.core.search.ladder import Ladder, LadderPoint

# With these, the test gave its figures, and the config has failed whatever they are.
_REJECTIONS = ("rejected", "signal", *EMULATED_CAUSES)


@dataclass(frozen=True, eq=False)
class Row:
    """One trial."""

    number: int  # from 1
    trial: Trial
    point: LadderPoint
    reading: Reading
    fault: Fault | None  # the reading's, unless the baseline's test ends the same way
    void: bool  # a check has disproved it
    earlier: bool  # it is from before a resume or a rerun, and the test may have changed since

    @property
    def rejected(self) -> bool:
        return self.fault is not None and self.fault.cause in _REJECTIONS

    @property
    def measured(self) -> bool:
        """Whether its figures count. Those before a crash or a hang may be running totals."""
        return self.fault is None or self.rejected


@dataclass(frozen=True, eq=False)
class Config:
    """All that stands of one point's trials."""

    rows: Sequence[Row]  # none of them void
    known: Values  # without a trial

    @property
    def point(self) -> LadderPoint:
        return self.rows[0].point

    @cached_property
    def measured(self) -> list[Row]:
        return [row for row in self.rows if row.measured]

    @property
    def row(self) -> Row:
        """The trial that stands for it. On the emulator, each holds the windows of those before."""
        if not self.measured:
            return self.rows[-1]
        return self.measured[-1] if self.windows else self.measured[0]

    @property
    def windows(self) -> Windows | None:
        return self.measured[-1].reading.windows if self.measured else None

    @property
    def basis(self) -> str:
        """What its figures rest on: `96 windows`, or `4 readings`."""
        count = len(self.measured)
        return self.windows.text if self.windows else f"{count} {plural('reading', count)}"

    @cached_property
    def fault(self) -> Fault | None:
        """Why it fails whatever its figures. A later reading makes up for a crash or a hang."""
        return next((row.fault for row in self.rows if row.rejected), self.rows[-1].fault)

    def repeats(self, figure: str) -> list[float]:
        """Each independent reading of a figure."""
        is_cumulative = self.windows is not None and self.windows.column(figure)
        rows = self.measured[-1:] if is_cumulative else self.measured
        return [row.reading.figures[figure] for row in rows if figure in row.reading.figures]

    @cached_property
    def figures(self) -> dict[str, float]:
        """The mean of its readings, which is exact where they are all alike."""
        names = dict.fromkeys(name for row in self.measured for name in row.reading.figures)
        repeats = {name: self.repeats(name) for name in names}
        return {name: statistics.mean(values) for name, values in repeats.items() if values}

    @cached_property
    def values(self) -> Values:
        """Every figure that a goal can name."""
        return {**self.known, **self.figures}


class Study:
    """A snapshot: make a new one for each new trial.

    Void trials are known by their times, since a resume drops the failed ones, and numbers shift.
    """

    def __init__(
        self,
        goal: Goal,
        ladder: Ladder,
        trials: Sequence[Trial],
        void: Collection[float] = (),
        earlier_jobs: int = 0,
        known: Callable[[LadderPoint], Values] | None = None,
    ) -> None:
        """`earlier_jobs` had been launched before this runner started.

        `known` gives the figures that need no trial. By default, the ladder does.
        """
        known = known or ladder.sizes
        self.goal = goal
        self.ladder = ladder
        self.rows = _rows(trials, void, earlier_jobs)
        self.standing = [row for row in self.rows if not row.void]
        by_config: dict[tuple[int, ...], list[Row]] = {}
        for row in self.standing:
            by_config.setdefault(row.point.rungs, []).append(row)
        self._configs = {
            rungs: Config(rows, known(rows[0].point)) for rungs, rows in by_config.items()
        }
        self.configs = list(self._configs.values())  # in the order of their first trials
        self.measured = [config for config in self.configs if config.measured]
        self.lowered = [config for config in self.measured if config.point.rungs]

    def config(self, point: LadderPoint) -> Config | None:
        return self._configs.get(point.rungs)

    @property
    def baseline(self) -> Config | None:
        """None until it has a reading."""
        config = self._configs.get(())
        return config if config and config.measured else None

    @property
    def baseline_values(self) -> Values | None:
        return self.baseline.values if self.baseline else None

    @cached_property
    def figure(self) -> Figure:
        """The accuracy that the checks watch. An eval may name none, and take what is printed."""
        printed = self.measured[0].figures if self.measured else {}
        if not printed or self.goal.figure.name in printed:
            return self.goal.figure
        figures = [figure_named(name) for name in printed]
        means_first = sorted(figures, key=lambda each: (each.cost, each.name != "top1_mean"))
        return means_first[0]

    @property
    def threshold(self) -> float | None:
        return self.goal.threshold(self.baseline_values)

    def accuracies(self, figures: Values) -> dict[str, float]:
        """Less the times, which differ even where nothing else does."""
        timed = {figure.name for figure in self.goal.timed}
        return {
            name: value
            for name, value in figures.items()
            if not (name in timed or figure_named(name).cost)
        }

    def missed(self, values: Values) -> list[Requirement]:
        """At face value, with no thought of noise."""
        baseline = self.baseline_values
        return [each for each in self.goal.requirements if not each.holds(values, baseline)]

    def misses(self, config: Config) -> list[str]:
        """Likewise, as sentences."""
        said = [
            each.miss(config.values, self.baseline_values) for each in self.missed(config.values)
        ]
        return [*said, str(config.fault)] if config.fault else said

    def too_near(self, config: Config, requirement: Requirement) -> str:
        """A sentence on one that holds at face value, and is not proved."""
        figure = requirement.figure
        return (
            f"{figure.label} is {figure.text(config.values[figure.name])} on {config.basis}, "
            f"too near {requirement.text(self.baseline_values)} to be 95 % sure"
        )

    def looks_accurate(self, config: Config) -> bool:
        """At face value. It may still miss a requirement on a cost."""
        return not config.fault and all(each.figure.cost for each in self.missed(config.values))

    @cached_property
    def too_large(self) -> list[Config]:
        """Those that ran out of memory, as all below them would."""
        return [
            config
            for config in self.configs
            if config.fault
            and config.fault.cause == "out_of_memory"
            and all(other.point.step > config.point.step for other in self.measured)
        ]


def frontier(merits: dict[Config, list[float]]) -> list[Config]:
    """Those that no other beats on every merit, the best on the first merit first."""

    def beaten(own: list[float]) -> bool:
        return any(other != own and all(map(operator.ge, other, own)) for other in merits.values())

    ordered = sorted(merits, key=merits.__getitem__, reverse=True)
    return [config for config in ordered if not beaten(merits[config])]


def ladder_steps(configs: Iterable[Config]) -> list[int]:
    """Of those that are steps of the ladder."""
    return [config.point.step for config in configs if not config.point.extra]


def _rows(trials: Sequence[Trial], void: Collection[float], earlier_jobs: int) -> list[Row]:
    points = [msgspec.convert(trial.point, LadderPoint) for trial in trials]
    readings = [Reading.of(trial) for trial in trials]
    # Some tests always abort or hang in their teardown, which then says nothing of a config.
    usual_endings = [
        reading.fault
        for trial, point, reading in zip(trials, points, readings, strict=True)
        if trial.measured and not point.rungs and trial.at not in void
    ]
    rows = []
    for place, (trial, point, reading) in enumerate(zip(trials, points, readings, strict=True)):
        fault = reading.fault
        if fault and trial.measured and fault.cause not in ("rejected", *EMULATED_CAUSES):
            shared = [fault.is_like(ending) for ending in usual_endings]
            if not point.rungs or (shared and all(shared)):
                fault = None
            elif any(shared):  # it comes and goes whatever the config, so it is worth a retry
                fault = Fault("crashed", fault.detail, fault.exit_code)
        earlier = trial.job is None or trial.job <= earlier_jobs
        rows.append(Row(place + 1, trial, point, reading, fault, trial.at in void, earlier))
    return rows
