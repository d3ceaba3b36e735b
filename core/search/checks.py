"""A real device may lie, hang or change, so its readings are checked before they decide.

A *repeat* measures a config again. A *control* measures a config that is known to be good, to see
that the device is as it was. A trial that a check disproves is *void*.

Each rule looks at the study alone, so a resume goes on where the run was. The first rule that has
something to say decides what happens next.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from mpconsole.core.search.conduct import MOST_CONTROLS, Conduct
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.options import Options
from mpconsole.core.search.plausibility import Plausibility
from mpconsole.core.search.study import Config, Row, Study

_EFFECT_OVER_SCATTER = 5.0  # the largest of several configs' effects is no noise beyond this


@dataclass(frozen=True)
class Measure:
    point: LadderPoint


@dataclass(frozen=True)
class Disprove:
    rows: Sequence[Row]
    why: str


@dataclass(frozen=True)
class Refuse:
    """Ends the run. A resume measures the `rows` again."""

    rows: Sequence[Row]
    why: str


Action = Measure | Disprove | Refuse
Rule = Callable[[], Action | None]


@dataclass(frozen=True)
class Advice:
    """What the checks' messages tell the user to do."""

    run: str
    why_ignored: str  # the likely cause, as a sentence, should the test ignore our config

    @property
    def resume(self) -> str:
        return f"`mpconsole resume {self.run}`"


class Checks:
    def __init__(self, study: Study, options: Options, advice: Advice) -> None:
        self._study, self._options, self._advice = study, options, advice
        self._plausible = Plausibility(study, options.scored_tokens)
        self._device = Conduct(study, self._plausible)

    def after_a_trial(self) -> Action | None:
        return _first_of(
            self._test_is_as_it_was,
            self._baseline_runs,
            self._baseline_is_plausible,
            self._device_is_as_it_was,
            self._failures_are_the_configs,
            self._repeats_agree,
            self._extremes_are_true,
        )

    def at_the_end(self, leader: Config | None, *, surprised: bool) -> Action | None:
        """Once `leader` has its verdict. `surprised` tells of a reading far below its forecast."""
        return _first_of(
            lambda: self._result_is_fresh(leader),
            lambda: self._result_is_confirmed(leader),
            self._config_is_loaded,
            lambda: self._ending_is_sound(leader, surprised=surprised),
            self._some_config_runs,
        )

    def warnings(self) -> Iterable[str]:
        """What a search that has ended should tell of its device."""
        study = self._study
        for config in study.configs:
            last = config.rows[-1]
            if config.point.rungs and not last.measured and config not in study.too_large:
                yield (
                    f"the trial of {config.rows[0].trial.label} gave {self._device.said(last)} "
                    "on a device that works, so that config counts as failed"
                )
        for row in study.standing:
            if row.reading.fault and not row.fault:
                ending = "hung" if row.reading.fault.cause == "hung" else "failed"
                yield f"the baseline {ending} after printing its result, so that is taken as usual"
        if self._doubts_loading and not study.baseline and not study.goal.objective.cost:
            yield "with no baseline, nothing shows that the test loaded the config"

    @property
    def _doubts_loading(self) -> bool:
        return "config" not in self._options.trust and self._device.may_ignore_configs

    # After each trial

    def _test_is_as_it_was(self) -> Action | None:
        """The user may have edited it before a resume or a rerun. It counts as it is now."""
        for config in self._study.configs:
            before = [row for row in config.measured if row.earlier]
            now = [row for row in config.rows if not row.earlier]
            if not (before and now and now[-1].measured):
                continue
            old, new = before[-1], now[-1]
            if self._device.are_identical(old, new):
                continue
            if self._plausible.agree(old, new) and old.rejected == new.rejected:
                return Disprove(before, "")  # it may be noise, so the others can still guide us
            return Disprove(
                [row for row in self._study.standing if row.earlier],
                f"{self._device.change(old, new)}, so the test or the device has changed: "
                "the earlier trials are void",
            )
        return None

    def _baseline_runs(self) -> Action | None:
        study, options = self._study, self._options
        tried = study.config(BASELINE)
        if tried is None or tried.measured or (study.too_large and study.lowered):
            return None
        if _tries(tried.rows) <= options.retries:
            return Measure(BASELINE)
        said, resume = f"the baseline gave {self._device.said(tried.rows[-1])}", self._advice.resume
        if tried not in study.too_large:
            return Refuse([], f"{said}; {resume} tries it again")
        if options.skip_baselines and study.goal.is_absolute:
            return Refuse([], f"{said}, and no other config has run either; {resume} tries again")
        way_on = "To try the configs that do, give --skip-baselines with --threshold or --share"
        if options.given:
            way_on = "Make every requirement absolute"
        return Refuse(
            [],
            f"{said}. With nothing lowered the model does not fit. {way_on}; "
            "or give a trial more cards",
        )

    def _baseline_is_plausible(self) -> Action | None:
        baseline, plausible = self._study.baseline, self._plausible
        if baseline is None or "baseline" in self._options.trust:
            return None
        first, *again = baseline.measured
        if not plausible.is_odd_baseline(first):
            return None
        if not again:
            return Measure(BASELINE) if baseline.rows[-1] is first else None
        said = f"the baseline gave {self._device.said(first)}, and"
        if not plausible.agree(first, again[0]):
            return Disprove([first], f"{said} then {self._device.said(again[0])}")
        if plausible.is_impossible_baseline(first):
            return Refuse(
                self._study.standing,
                f"{said} again {self._device.said(again[0])}, which no working model does: "
                f"check the card and the test, then {self._advice.resume}. If it is right, "
                "add --trust baseline",
            )
        return None

    def _device_is_as_it_was(self) -> Action | None:
        """A control that is off is measured again, since it may be the one that lies."""
        if not self._device.controls:
            return None
        first, plausible = self._device.controls[0], self._plausible
        latest_first = reversed(self._device.controls)
        off = list(takewhile(lambda row: not plausible.agree(first, row), latest_first))[::-1]
        if not off:
            return self._lapse_is_void()
        if _tries(off) < 2:
            return Measure(first.point)
        if not self._device.has_shifted(first, off):
            return Measure(first.point) if len(off) < MOST_CONTROLS else None
        last_good = self._device.controls[-len(off) - 1]
        return Refuse(
            self._device.after(last_good),
            f"the device has changed: {self._device.change(first, off[0])}. Reset it, and "
            f"{self._advice.resume}; or `mpconsole rerun {self._advice.run}` starts afresh",
        )

    def _lapse_is_void(self) -> Action | None:
        """The device is back. If it was truly off, all since the good control before is void."""
        first, *later = self._device.controls
        for row in later:
            if self._plausible.agree(first, row):
                continue
            repeats_itself = self._device.are_identical(first, later[-1])
            if not row.measured or self._plausible.is_broken(row) or repeats_itself:
                last_good = self._device.controls[self._device.controls.index(row) - 1]
                why = f"the device was off for a while: {self._device.change(first, row)}"
                return Disprove(self._device.after(last_good)[:-1], why)
        return None

    def _failures_are_the_configs(self) -> Action | None:
        """A config that gives no result has failed only if the device still works."""
        study = self._study
        for config in self._device.others:
            last = config.rows[-1]
            if last.fault and last.fault.cause == "signal" and not study.config(BASELINE):
                return Measure(BASELINE)  # which may end the same way
            if last.measured or config in study.too_large:
                continue
            failures = [row for row in config.rows if not row.measured]
            if not self._device.controlled_since(failures[0]):
                return Measure(self._device.control)
            # The control vouches only for the card that it ran on.
            cards = {row.trial.device for row in self._device.controls[-1:]}
            elsewhere = len(failures) == 1 and last.trial.device not in cards
            if _tries(failures) <= self._options.retries or elsewhere:
                return Measure(last.point)
        return None

    def _repeats_agree(self) -> Action | None:
        """Two that disagree bring a control and a third. One is void only if it is plainly false,
        for to drop a noisy card's low readings would flatter it."""
        plausible = self._plausible
        for config in self._device.others:
            rows = config.measured
            if not config.rows[-1].measured:
                continue
            apart = next((pair for pair in pairwise(rows) if not plausible.agree(*pair)), None)
            if apart is None:
                continue
            said = " and then ".join(map(self._device.said, apart))
            why = f"the trial of {rows[0].trial.label} gave {said}"
            if not self._device.controlled_since(apart[0]):
                return Measure(self._device.control)
            extreme = [row for row in apart if plausible.is_extreme(row)]
            if extreme == [apart[0]]:
                return Disprove(extreme, why)
            if not self._device.controlled_since(apart[1]) and not self._device.is_noisy_beside(
                config
            ):
                return Measure(self._device.control)
            if len(rows) < 3:
                return Measure(config.point)
            for odd in apart:
                first, *others = (row for row in rows if row is not odd)
                outvoted = all(self._device.are_identical(first, other) for other in others)
                if extreme == [odd] or (outvoted and not self._device.is_noisy_beside(config)):
                    return Disprove([odd], why)
        return None

    def _extremes_are_true(self) -> Action | None:
        """A reading that a broken device would give counts once it repeats, after a control."""
        plausible = self._plausible
        proven = [config.measured[-1] for config in self._device.others if config.measured[1:]]
        for config in self._device.others:
            last = config.rows[-1]
            if not last.measured or config.measured[1:] or not plausible.is_extreme(last):
                continue
            if not any(self._device.beyond_one_cliff(last, row) for row in proven):
                return Measure(
                    last.point if self._device.controlled_since(last) else self._device.control
                )
        return None

    # At the end

    def _result_is_fresh(self, leader: Config | None) -> Action | None:
        """No verdict rests on readings from before a resume or a rerun alone."""
        baseline = self._study.baseline
        deciding = [leader] if leader else []
        if baseline and not (leader and self._study.goal.is_absolute):
            # A leader that reads as it did shows that the test is the same.
            is_unchanged = leader and leader.rows[0].earlier and not leader.rows[-1].earlier
            deciding += [] if is_unchanged else [baseline]
        stale = (config for config in deciding if config.rows[-1].earlier)
        return next((Measure(config.point) for config in stale), None)

    def _result_is_confirmed(self, leader: Config | None) -> Action | None:
        """One repeat tells a card that repeats itself from one that does not."""
        if leader and self._options.confirm and len(leader.measured) == 1 and not leader.fault:
            return Measure(leader.point)
        return None

    def _config_is_loaded(self) -> Action | None:
        """If nothing has moved the figures yet, lowering everything must."""
        study, plausible = self._study, self._plausible
        if not self._doubts_loading:
            return None
        figures = [study.accuracies(config.figures) for config in study.measured]
        all_alike = all(each == figures[0] for each in figures)
        is_noisy = self._device.is_noisy_beside(None)
        if study.baseline is None:
            may_skip = not study.goal.objective.cost or not (all_alike or is_noisy)
            return None if may_skip else Measure(BASELINE)
        first = study.baseline.measured[0]
        if not all_alike and not all(plausible.agree(first, c.row) for c in study.lowered):
            return None
        if not all_alike and not is_noisy:  # a card that repeats itself has told configs apart
            return None
        if is_noisy:
            gaps = self._device.gaps(study.measured)
            if len(gaps) < MOST_CONTROLS:
                return Measure(BASELINE)
            moved = max(abs(plausible.value(c.row) - plausible.value(first)) for c in study.lowered)
            if moved > _EFFECT_OVER_SCATTER * max(gaps):
                return None
        everything = LadderPoint(len(study.ladder), role="all")
        if (top := study.config(everything)) is None:
            return Measure(everything)
        return Refuse(
            study.standing,
            f"the test seems to ignore our config: it gave {self._device.said(first)} with nothing "
            f"lowered, and {self._device.said(top.row)} with everything. "
            f"{self._advice.why_ignored} If it does load it, add --trust config",
        )

    def _ending_is_sound(self, leader: Config | None, *, surprised: bool) -> Action | None:
        """A control, where a device that has changed would explain how the search ended."""
        lowered = self._study.lowered
        if not lowered:
            return None
        slides = (
            leader and leader in self._device.others and self._device.is_sliding(leader.measured)
        )
        if leader and slides and not self._device.controlled_since(leader.measured[1]):
            return Measure(self._device.control)
        nothing_won = not self._options.given and not (leader and leader.point.rungs)
        suspect = nothing_won or surprised or self._device.is_stuck()
        if suspect and not self._device.controlled_since(lowered[-1].rows[0]):
            return Measure(self._device.control)
        return None

    def _some_config_runs(self) -> Action | None:
        tried = [config for config in self._study.configs if config.point.rungs]
        if not tried or self._study.lowered:
            return None
        last = tried[-1].rows[-1]
        if self._options.given:
            return Refuse([], f"the config gave {self._device.said(last)}")
        return Refuse(
            [], f"no lowered config runs: that of {last.trial.label} gave {self._device.said(last)}"
        )


def _first_of(*rules: Rule) -> Action | None:
    for rule in rules:
        if action := rule():
            return action
    return None


def _tries(rows: Iterable[Row]) -> int:
    return sum(1 if row.trial.measured else row.trial.attempts for row in rows)
