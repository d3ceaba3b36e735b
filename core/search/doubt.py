"""A real device may lie, hang or change, so a search's readings are checked before they decide.

There are two checks. A *repeat* measures a config again. A *control* measures a config that is
known to be good, to see that the device is as it was. A trial that a check disproves is *void*.
Which check is due follows from the trials alone, so a resume goes on where the run was.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from mpconsole.core.errors import RunError
from mpconsole.core.measure.figures import Reading, figure_named
from mpconsole.core.measure.trial_output import ran_out_of_memory
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.plausibility import Plausibility
from mpconsole.core.search.results import trial_that_counts
from mpconsole.core.search.strategies.base import SearchStrategy

_MOST_DISPROVED = 5  # by then, no reading of the device is worth having
_WIDE_SPAN = 0.25  # of the share: configs this far apart never give the same figures
_WIDE_SPEEDS = 0.1  # times this far apart are not noise


@dataclass(frozen=True)
class Voice:
    """What the checks need for speaking to the user."""

    warn: Callable[[str], None]
    run: str
    why_ignored: str  # the likely cause, as a sentence, should the test ignore our config


@dataclass(frozen=True)
class _Seen:
    number: int  # its place in time
    point: LadderPoint
    trial: Trial
    goal: Goal

    @cached_property
    def reading(self) -> Reading:
        return self.goal.read(self.trial)

    @property
    def accuracy(self) -> float:
        return self.reading.accuracy

    @cached_property
    def figures(self) -> dict[str, float]:
        """Less the times, which differ even where nothing else does."""
        costs = {figure.name for figure in self.goal.timed}
        return {
            n: y
            for n, y in self.reading.figures.items()
            if not (n in costs or figure_named(n).cost)
        }

    @property
    def said(self) -> str:
        """What the device gave, for a sentence."""
        measured = self.trial.measured
        return (
            self.goal.figure.text(self.accuracy) if measured else f"no result ({self.trial.detail})"
        )


def _measured(trials: Iterable[_Seen]) -> list[_Seen]:
    return [seen for seen in trials if seen.trial.measured]


def _tries(trials: Iterable[_Seen]) -> int:
    return sum(1 if seen.trial.measured else seen.trial.attempts for seen in trials)


class Doubting:
    """A strategy around another, which it tells only what stands. `ask` raises to end the run."""

    def __init__(self, strategy: SearchStrategy, void: Iterable[float], voice: Voice) -> None:
        self.strategy = strategy
        self.void = set(void)  # trials, by their times
        self.checking: LadderPoint | None = None
        self._spec, self._voice = strategy.spec, voice
        self._seen: list[_Seen] = []
        self._disproved = 0
        self._take_stock()

    def tell(self, point: LadderPoint, trial: Trial) -> None:
        self._seen.append(_Seen(len(self._seen), point, trial, self.strategy.goal))
        self.strategy.pending.discard(point)
        self.checking = None
        self._take_stock()

    def ask(self) -> LadderPoint | None:
        if self.checking:
            return None
        check = self._due()
        if check is None and (point := self.strategy.ask()) is not None:
            return point
        if self.strategy.pending:  # a check runs alone, so that "since" has one meaning
            return None
        self.checking = check or self._due_at_the_end()
        return self.checking

    def _take_stock(self) -> None:
        self._standing = [seen for seen in self._seen if seen.trial.at not in self.void]
        self._configs: dict[tuple[int, ...], list[_Seen]] = {}
        for seen in self._standing:
            self._configs.setdefault(seen.point.rungs, []).append(seen)
        baseline = next((seen.reading for seen in _measured(self._configs.get((), []))), None)
        self._counted = [
            trials[trial_that_counts([seen.trial for seen in trials], self.strategy.goal, baseline)]
            for trials in self._configs.values()
        ]
        self.strategy.believe((seen.point, seen.trial) for seen in self._counted)
        self._plausible = Plausibility.of(self.strategy)

    def _due(self) -> LadderPoint | None:
        for check in (self._for_the_baseline, self._for_the_device, self._for_each_config):
            if point := check():
                return point
        # Once a surprise has proved true, the forecast does not fit this device.
        if self._repeats or self._all_alike:
            return None
        return self._surprise(self._read_once)

    def _due_at_the_end(self) -> LadderPoint | None:
        if point := self._for_an_ignored_config():
            return point
        deciding = [seen for seen in self._read_once if self.strategy.decides(seen.point)]
        extreme = (seen.point for seen in deciding if self._plausible.extreme(seen.accuracy))
        if point := next(extreme, None) or self._surprise(deciding):
            return point
        if self._spec.confirm and any(seen.point == self.strategy.winner for seen in deciding):
            return self.strategy.winner
        lowered = [trials[0] for rungs, trials in self._configs.items() if rungs]
        if lowered and not self._controlled_since(lowered[-1]) and self._ending_is_suspect():
            return self._control
        if lowered and not self._lowered_readings:
            last = self._configs[lowered[-1].point.rungs][-1]
            raise self._error(
                [], f"no lowered config runs: that of {last.trial.label} gave {last.said}"
            )
        return None

    def _for_the_baseline(self) -> LadderPoint | None:
        trials = self._configs.get((), [])
        if not (readings := _measured(trials)):
            if not trials or (self.strategy.too_large and self._lowered_readings):
                return None
            if _tries(trials) <= self._spec.retries:
                return BASELINE
            raise self._error([], self._baseline_failure(trials[-1]))
        first, *again = readings
        if "baseline" in self._spec.trust or not self._plausible.odd_baseline(first.reading):
            return None
        if not again:
            return BASELINE if trials[-1] is first else None  # a failure is the next check's
        if not (self._agree(first, again[0]) and self._plausible.odd_baseline(again[0].reading)):
            self._disprove([first], f"the baseline gave {first.said}, and then {again[0].said}")
            return self._for_the_baseline()
        if self._plausible.impossible_baseline(first.reading):
            raise self._error(
                self._standing,
                f"the baseline gave {first.said}, and again {again[0].said}, which no working "
                f"model does: check the card and the test, then {self._resume}. If it is right, "
                "add --trust baseline",
            )
        return None

    def _baseline_failure(self, failed: _Seen) -> str:
        said = f"the baseline gave {failed.said}"
        if not ran_out_of_memory(failed.trial):
            return f"{said}; {self._resume} tries it again"
        if self._spec.skip_baselines and self.strategy.goal.is_absolute:
            return f"{said}, and no other config has run either; {self._resume} tries again"
        return (
            f"{said}. With nothing lowered the model does not fit. To search among configs that "
            "do, give --skip-baselines with --threshold or --share; or give a trial more cards"
        )

    def _for_the_device(self) -> LadderPoint | None:
        """A control that is off is measured once more, since it may be the one that lies."""
        if not (controls := self._controls):
            return None
        first = controls[0]
        good = list(takewhile(lambda seen: self._agree(first, seen), controls))
        if not (since := controls[len(good) :]):
            ended_so = any(seen.point.rungs == first.point.rungs for seen in self._after(good[-1]))
            return first.point if ended_so else None  # a resume, after the device had changed
        changed = f"{first.trial.label} gave {first.said} at first, and later {since[0].said}"
        tainted = self._after(good[-1])
        if self._agree(first, since[-1]):
            self._disprove(tainted[:-1], f"the device was off for a while: {changed}")
            return None
        if _tries(since) < 2:
            return first.point
        raise self._error(
            tainted,
            f"the device has changed: {changed}. Reset it, and {self._resume}; "
            f"or `mpconsole rerun {self._voice.run}` starts afresh",
        )

    def _for_each_config(self) -> LadderPoint | None:
        controlling = self._control.rungs
        for rungs, trials in self._configs.items():
            if rungs not in ((), controlling) and (point := self._for_a_config(trials)):
                return point
        return None

    def _for_a_config(self, trials: list[_Seen]) -> LadderPoint | None:
        last = trials[-1]
        if not last.trial.measured:
            return None if last.point in self.strategy.too_large else self._for_a_failure(trials)
        *before, _ = _measured(trials)
        if before and not self._agree(before[-1], last):
            label, earlier = trials[0].trial.label, before[-1].said
            self._disprove(before, f"the trial of {label} gave {earlier}, and then {last.said}")
            return self._due()
        if before or not self._plausible.extreme(last.accuracy):
            return None
        if any(self._beyond_one_cliff(last, seen) for seen in self._repeats):
            return None
        return last.point if self._controlled_since(last) else self._control

    def _for_a_failure(self, trials: list[_Seen]) -> LadderPoint | None:
        failures = [seen for seen in trials if not seen.trial.measured]
        last = failures[-1]
        if not self._controlled_since(failures[0]):
            return self._control
        # The control vouches only for the card that it ran on.
        cards = {seen.trial.device for seen in self._controls[-1:]}
        elsewhere = len(failures) == 1 and last.trial.device not in cards
        if _tries(failures) <= self._spec.retries or elsewhere:
            return last.point
        self._voice.warn(
            f"the trial of {trials[0].trial.label} gave {last.said} on a device that works, "
            "so that config counts as failed"
        )
        return None

    def _for_an_ignored_config(self) -> LadderPoint | None:
        strategy, readings = self.strategy, _measured(self._counted)
        proven = any(seen.reading.applied for seen in readings)
        felt = strategy.failed or strategy.too_large or self._speed_changed
        if "config" in self._spec.trust or proven or felt or not self._lowered_readings:
            return None
        if strategy.baseline is None and not strategy.goal.objective.cost:
            self._voice.warn("with one trial, nothing shows that the test loaded the config")
            return None
        if strategy.baseline is None:
            return BASELINE if self._all_alike else None
        top = next((s for s in readings if len(s.point.rungs) == len(strategy.ladder)), None)
        if self._all_alike and top is None:
            return LadderPoint(len(strategy.ladder), role="all")
        if top is None or not self._agree(self._controls[0], top):
            return None
        if not self._all_alike:
            # Figures that differ prove that the config counts only if the baseline's do not.
            first, *again = self._controls
            if not again:
                return BASELINE
            if all(seen.figures == first.figures for seen in again):
                return None
        raise self._error(
            self._standing,
            f"the test seems to ignore our config: it gave {self._controls[0].said} with nothing "
            f"lowered, and {top.said} with everything. {self._voice.why_ignored} If it does load "
            "it, add --trust config",
        )

    def _surprise(self, readings: Iterable[_Seen]) -> LadderPoint | None:
        return self._plausible.most_surprising(seen.point for seen in readings)

    def _ending_is_suspect(self) -> bool:
        winner, readings = self.strategy.winner, self._lowered_readings
        if not readings:
            return False
        newest = readings[-1].figures
        alike = [self.strategy.ladder.share(s.point) for s in readings if s.figures == newest]
        # Off the ladder, configs that differ only in harmless groups do give the same figures.
        stuck = (
            max(alike) - min(alike) > _WIDE_SPAN and self.strategy.climbs and not self._all_alike
        )
        numbers = {seen.point.step: seen.number for seen in self._counted if not seen.point.extra}
        nothing = winner is None or not winner.rungs
        repeated = bool(self._repeats)  # by --confirm, or after a surprise
        return nothing or stuck or repeated or self._plausible.drifting(numbers)

    @property
    def _control(self) -> LadderPoint:
        """The baseline or, where that does not fit the card, the first config that passed."""
        firsts = _measured(trials[0] for trials in self._configs.values())
        passed = (seen.point for seen in firsts if self.strategy.goal.keeps(seen.reading, None))
        return next(passed, BASELINE) if self.strategy.too_large else BASELINE

    @property
    def _controls(self) -> list[_Seen]:
        """The control's trials, from its first reading on."""
        trials = self._configs.get(self._control.rungs, [])
        readings = _measured(trials)
        return trials[trials.index(readings[0]) :] if readings else []

    def _controlled_since(self, seen: _Seen) -> bool:
        if controls := self._controls:
            return controls[-1].number > seen.number
        return () in self._configs  # it does not fit, so there is no control to be had

    def _after(self, seen: _Seen) -> list[_Seen]:
        return self._seen[seen.number + 1 :]

    @property
    def _lowered_readings(self) -> list[_Seen]:
        return [seen for seen in _measured(self._counted) if seen.point.rungs]

    @property
    def _read_once(self) -> list[_Seen]:
        return [
            s for s in self._lowered_readings if not _measured(self._configs[s.point.rungs])[1:]
        ]

    @property
    def _repeats(self) -> list[_Seen]:
        """The readings that confirmed a lowered config's first."""
        lowered = (trials for rungs, trials in self._configs.items() if rungs)
        return [seen for trials in lowered for seen in _measured(trials)[1:]]

    @property
    def _all_alike(self) -> bool:
        figures = [seen.figures for seen in _measured(self._counted)]
        return all(each == figures[0] for each in figures)

    @property
    def _speed_changed(self) -> bool:
        """Between lowered configs: the baseline may have been slow only for being first."""
        for figure in self.strategy.goal.timed:
            values = [s.reading.figures.get(figure.name) for s in self._lowered_readings]
            known = [value for value in values if value is not None]
            if known and max(known) - min(known) > _WIDE_SPEEDS * abs(max(known)):
                return True
        return False

    def _beyond_one_cliff(self, one: _Seen, other: _Seen) -> bool:
        collapsed = all(self._plausible.collapsed(seen.accuracy) for seen in (one, other))
        return self._agree(one, other) or (collapsed and not self.strategy.climbs)

    def _agree(self, one: _Seen, other: _Seen) -> bool:
        return other.trial.measured and self._plausible.agree(one.accuracy, other.accuracy)

    @property
    def _resume(self) -> str:
        return f"`mpconsole resume {self._voice.run}`"

    def _disprove(self, trials: Iterable[_Seen], why: str) -> None:
        self._disproved += 1
        if self._disproved == _MOST_DISPROVED:
            raise self._error(
                self._standing, f"the device is too unsteady to search on: yet again, {why}"
            )
        self._voice.warn(why)
        self._make_void(trials)

    def _error(self, void: Iterable[_Seen], reason: str) -> RunError:
        self._make_void(void)
        return RunError(reason)

    def _make_void(self, trials: Iterable[_Seen]) -> None:
        self.void.update(seen.trial.at for seen in trials)
        self._take_stock()
