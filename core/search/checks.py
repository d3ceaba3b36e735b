"""A real device may lie, hang or change, so its readings are checked before they decide.

A *repeat* measures a config again. A *control* measures a config that is known to be good, to see
that the device is as it was. A trial that a check disproves is *void*.

Each rule looks at the study alone, so a resume goes on where the run was. The first rule that has
something to say decides what happens next.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from mpconsole.core.search.conduct import MOST_CONTROLS, WIDE_TIMES, Conduct
from mpconsole.core.search.evidence import Evidence
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.options import Options
from mpconsole.core.search.plausibility import Plausibility
from mpconsole.core.search.study import Config, Row, Study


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
    def __init__(self, study: Study, evidence: Evidence, options: Options, advice: Advice) -> None:
        self._study, self._options, self._advice = study, options, advice
        self._plausible = Plausibility(study, options.scored_tokens)
        self._conduct = Conduct(study, self._plausible, evidence)

    def after_a_trial(self) -> Action | None:
        return _first_of(
            self._test_is_as_it_was,
            self._baseline_runs,
            self._baseline_ends_as_usual,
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
                    f"the trial of {config.rows[0].trial.label} gave {self._conduct.said(last)} "
                    "on a device that works, so that config counts as failed"
                )
        for row in study.standing:
            if row.reading.fault and not row.fault and row.point.rungs:
                ending = "hung" if row.reading.fault.cause == "hung" else "failed"
                yield f"a trial {ending} after printing its result, but so does the baseline"
        if self._doubts_loading:
            yield f"nothing shows that the test loaded the config. {self._advice.why_ignored}"

    @property
    def _doubts_loading(self) -> bool:
        """A test that prints only times gives us nothing to hold it to."""
        study = self._study
        can_tell = study.lowered and not study.figure.cost and "config" not in self._options.trust
        return bool(can_tell) and not self._conduct.has_felt_a_config()

    # After each trial

    def _test_is_as_it_was(self) -> Action | None:
        """The user may have edited it before a resume or a rerun. It counts as it is now."""
        study, conduct = self._study, self._conduct
        required = [each.figure for each in study.goal.costs if each.figure in study.goal.timed]
        for config in study.configs:
            before = [row for row in config.measured if row.earlier]
            now = [row for row in config.rows if not row.earlier]
            if not (before and now and now[-1].measured):
                continue
            old, new = before[-1], now[-1]
            is_as_fast = conduct.time_changes(old, new, study.goal.timed) <= WIDE_TIMES
            if not (
                self._plausible.agree(old, new) and is_as_fast and old.rejected == new.rejected
            ):
                return Disprove(
                    [row for row in study.standing if row.earlier],
                    f"trial {new.number} does not read as trial {old.number} did, so the test or "
                    "the device has changed: the earlier trials are void",
                )
            if not conduct.are_identical(old, new) or conduct.time_changes(old, new, required):
                return Disprove(before, "")  # it may be noise, so the others can still guide us
        return None

    def _baseline_runs(self) -> Action | None:
        study, options = self._study, self._options
        tried = study.config(BASELINE)
        if tried is None or tried.measured or (study.too_large and study.lowered):
            return None
        if _tries(tried.rows) <= options.retries:
            return Measure(BASELINE)
        said, resume = (
            f"the baseline gave {self._conduct.said(tried.rows[-1])}",
            self._advice.resume,
        )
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

    def _baseline_ends_as_usual(self) -> Action | None:
        """A crash after the baseline's result excuses the same in every config, so it must be the
        rule, and not an accident."""
        baseline = self._study.baseline
        if baseline and len(baseline.rows) == 1 and baseline.row.reading.fault:
            return None if baseline.row.rejected else Measure(BASELINE)
        return None

    def _baseline_is_plausible(self) -> Action | None:
        baseline, plausible = self._study.baseline, self._plausible
        if baseline is None or "baseline" in self._options.trust:
            return None
        first, *again = baseline.measured
        if not plausible.is_odd_baseline(first):
            return None
        if not again:
            return Measure(BASELINE) if baseline.rows[-1] is first else None
        said = f"the baseline gave {self._conduct.said(first)}, and"
        if not plausible.agree(first, again[0]):
            return Disprove([first], f"{said} then {self._conduct.said(again[0])}")
        if plausible.is_impossible_baseline(first):
            return Refuse(
                self._study.standing,
                f"{said} again {self._conduct.said(again[0])}, which no working model does: "
                f"check the card and the test, then {self._advice.resume}. If it is right, "
                "add --trust baseline",
            )
        return None

    def _device_is_as_it_was(self) -> Action | None:
        """A control that is off is measured again, since it may be the one that lies."""
        if not self._conduct.controls:
            return None
        first, plausible = self._conduct.controls[0], self._plausible
        latest_first = reversed(self._conduct.controls)
        off = list(takewhile(lambda row: not plausible.agree(first, row), latest_first))[::-1]
        if not off:
            return self._lapse_is_void()
        if _tries(off) < 2:
            return Measure(first.point)
        if not self._conduct.has_shifted(first, off):
            return Measure(first.point) if len(off) < MOST_CONTROLS else None
        last_good = self._conduct.controls[-len(off) - 1]
        return Refuse(
            self._conduct.after(last_good),
            f"the device has changed: {self._conduct.change(first, off[0])}. Reset it, and "
            f"{self._advice.resume}; or `mpconsole rerun {self._advice.run}` starts afresh",
        )

    def _lapse_is_void(self) -> Action | None:
        """The device is back. If it was truly off, all since the good control before is void."""
        first, *later = self._conduct.controls
        for row in later:
            if self._plausible.agree(first, row):
                continue
            repeats_itself = self._conduct.are_identical(first, later[-1])
            if not row.measured or self._plausible.is_broken(row) or repeats_itself:
                last_good = self._conduct.controls[self._conduct.controls.index(row) - 1]
                why = f"the device was off for a while: {self._conduct.change(first, row)}"
                return Disprove(self._conduct.after(last_good)[:-1], why)
        return None

    def _failures_are_the_configs(self) -> Action | None:
        """A config that gives no result has failed only if the device still works."""
        study = self._study
        for config in self._conduct.others:
            last = config.rows[-1]
            if last.fault and last.fault.cause == "signal" and not study.config(BASELINE):
                return Measure(BASELINE)  # which may end the same way
            if last.measured or config in study.too_large:
                continue
            failures = [row for row in config.rows if not row.measured]
            if not self._conduct.controlled_since(failures[0]):
                return Measure(self._conduct.control)
            # The control vouches only for the card that it ran on.
            cards = {row.trial.device for row in self._conduct.controls[-1:]}
            elsewhere = len(failures) == 1 and last.trial.device not in cards
            if _tries(failures) <= self._options.retries or elsewhere:
                return Measure(last.point)
        return None

    def _repeats_agree(self) -> Action | None:
        """Two that disagree bring a control and a third. One is void only if it is plainly false,
        for to drop a noisy card's low readings would flatter it."""
        plausible = self._plausible
        for config in self._conduct.others:
            rows = config.measured
            if not config.rows[-1].measured:
                continue
            apart = next((pair for pair in pairwise(rows) if not plausible.agree(*pair)), None)
            if apart is None:
                continue
            said = " and then ".join(map(self._conduct.said, apart))
            why = f"the trial of {rows[0].trial.label} gave {said}"
            if not self._conduct.controlled_since(apart[0]):
                return Measure(self._conduct.control)
            extreme = [row for row in apart if plausible.is_extreme(row)]
            if extreme == [apart[0]]:
                return Disprove(extreme, why)
            if not self._conduct.controlled_since(apart[1]) and not self._conduct.is_noisy_beside(
                config
            ):
                return Measure(self._conduct.control)
            if len(rows) < 3:
                return Measure(config.point)
            for odd in apart:
                first, *others = (row for row in rows if row is not odd)
                outvoted = all(self._conduct.are_identical(first, other) for other in others)
                if extreme == [odd] or (outvoted and not self._conduct.is_noisy_beside(config)):
                    return Disprove([odd], why)
        return None

    def _extremes_are_true(self) -> Action | None:
        """A reading that a broken device would give counts once it repeats, after a control."""
        plausible = self._plausible
        proven = [config.measured[-1] for config in self._conduct.others if config.measured[1:]]
        for config in self._conduct.others:
            last = config.rows[-1]
            if not last.measured or config.measured[1:] or not plausible.is_extreme(last):
                continue
            if not any(self._conduct.beyond_one_cliff(last, row) for row in proven):
                return Measure(
                    last.point if self._conduct.controlled_since(last) else self._conduct.control
                )
        return None

    # At the end

    def _result_is_fresh(self, leader: Config | None) -> Action | None:
        """No verdict rests on readings from before a resume or a rerun alone."""
        study, goal = self._study, self._study.goal
        deciding = [leader] if leader else []
        # A leader that reads as it did shows the test's accuracy to be the same, but not its pace.
        is_unchanged = leader and leader.rows[0].earlier and not leader.rows[-1].earlier
        relative = [each.figure for each in goal.requirements if each.relative]
        needs_baseline = any(figure in goal.timed or not is_unchanged for figure in relative)
        if study.baseline and (needs_baseline or leader is None):
            deciding.append(study.baseline)
        # The mildest failure may have been mended, which no config that passes would show.
        failed = (c for c in study.configs if c.point.rungs and not study.looks_accurate(c))
        mildest = min(failed, key=lambda config: study.ladder.share(config.point), default=None)
        if mildest and (mildest.fault or not (leader and leader.point.rungs)):
            deciding.append(mildest)
        stale = (config for config in deciding if config.rows[-1].earlier)
        return next((Measure(config.point) for config in stale), None)

    def _result_is_confirmed(self, leader: Config | None) -> Action | None:
        """One repeat tells a card that repeats itself from one that does not."""
        if leader and self._options.confirm and len(leader.measured) == 1 and not leader.fault:
            return Measure(leader.point)
        return None

    def _config_is_loaded(self) -> Action | None:
        """If nothing has moved the figures yet, lowering everything must."""
        study, conduct = self._study, self._conduct
        if not self._doubts_loading:
            return None
        if study.baseline is None:
            is_waived = self._options.skip_baselines and not study.goal.objective.cost
            return None if is_waived or study.config(BASELINE) else Measure(BASELINE)
        everything = LadderPoint(len(study.ladder), role="all")
        if (top := study.config(everything)) is None:
            return Measure(everything)
        if not top.measured:  # it has failed for good, on a device that works
            return None
        is_silent = conduct.are_identical(study.baseline.row, top.row)
        fewer = min(study.baseline, top, key=lambda config: len(config.rows))
        if (conduct.is_noisy_beside(None) or not is_silent) and len(fewer.rows) < MOST_CONTROLS:
            return Measure(fewer.point)
        if not study.goal.requirements:  # an eval that gates nothing is only warned
            return None
        figure = study.figure
        gave = [figure.text(config.figures[figure.name]) for config in (study.baseline, top)]
        return Refuse(
            study.standing,
            f"the test seems to ignore our config: it gave {gave[0]} with nothing lowered, and "
            f"{gave[1]} with everything. {self._advice.why_ignored} If it does load it, "
            "add --trust config",
        )

    def _ending_is_sound(self, leader: Config | None, *, surprised: bool) -> Action | None:
        """A control, where a device that has changed would explain how the search ended."""
        lowered = self._study.lowered
        if not lowered:
            return None
        slides = (
            leader and leader in self._conduct.others and self._conduct.is_sliding(leader.measured)
        )
        if leader and slides and not self._conduct.controlled_since(leader.measured[1]):
            return Measure(self._conduct.control)
        nothing_won = not self._options.given and not (leader and leader.point.rungs)
        suspect = nothing_won or surprised or self._conduct.is_stuck()
        if suspect and not self._conduct.controlled_since(lowered[-1].rows[0]):
            return Measure(self._conduct.control)
        return None

    def _some_config_runs(self) -> Action | None:
        tried = [config for config in self._study.configs if config.point.rungs]
        if not tried or self._study.lowered:
            return None
        last = tried[-1].rows[-1]
        if self._options.given:
            return Refuse([], f"the config gave {self._conduct.said(last)}")
        return Refuse(
            [],
            f"no lowered config runs: that of {last.trial.label} gave {self._conduct.said(last)}",
        )


def _first_of(*rules: Rule) -> Action | None:
    for rule in rules:
        if action := rule():
            return action
    return None


def _tries(rows: Iterable[Row]) -> int:
    return sum(1 if row.trial.measured else row.trial.attempts for row in rows)
