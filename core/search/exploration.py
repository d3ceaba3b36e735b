"""The trials of a search or an eval: its strategy on a device, and what the journal is told."""

import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.measure.blame import Blame
from mpconsole.core.measure.devices import Candidate, EmulatedDevice, reused_trial
from mpconsole.core.measure.protocol import WINDOWS_FACTOR, FindBlame, math_label, runs_at
from mpconsole.core.measure.reading import Fault, Reading
from mpconsole.core.measure.resampling import validation
from mpconsole.core.measure.runtime import RuntimeDevice
from mpconsole.core.measure.slices import Slicer
from mpconsole.core.measure.user_test import CommandDevice
from mpconsole.core.measure.validation import AsDevice
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.strategy import explore
from mpconsole.core.search import facts
from mpconsole.core.search.checks import Advice
from mpconsole.core.search.elsewhere import Elsewhere
from mpconsole.core.search.facts import Confidence, Predicted
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.ladder import BASELINE, Ladder, LadderPoint
from mpconsole.core.search.options import Options
from mpconsole.core.search.schedule import (
    LAST_CHECKS,
    TRIALS,
    trials_seconds,
    windows_done,
    windows_left,
)
from mpconsole.core.search.strategy import SearchStrategy
from mpconsole.core.search.study import Config, Study
from mpconsole.core.search.verdicts import Verdict

_CURVE_POINTS = 400  # more than a terminal can draw

Device = EmulatedDevice | RuntimeDevice | CommandDevice


@dataclass(frozen=True)
class Exploration:
    run: Run
    goal: Goal
    options: Options
    ladder: Ladder
    candidate: Callable[[LadderPoint], Candidate]
    device: Device
    # Called before each trial of the user's test, with that trial's plan.
    before_trial: Callable[[Plan], Awaitable[None]] | None = None
    elsewhere: Elsewhere | None = None  # on the emulator

    def inherit(self, parent: Study) -> None:
        """Take the trials of an earlier run whose configs and figures this one has too."""
        run, needed = self.run, set(self.goal.needed)
        for row in parent.standing:
            reading = row.reading
            on_ladder = all(index < len(self.ladder) for index in row.point.rungs)
            is_of_its_goal = row.fault and row.fault.cause == "missed_elsewhere"
            if is_of_its_goal or not (on_ladder and needed <= reading.figures.keys()):
                continue
            candidate = replace(self.candidate(row.point), label=row.trial.label)
            if (reading.config, reading.source) == (candidate.digest, self.device.source):
                run.add_trial(reused_trial(candidate, reading))
                facts.INHERITED.note(run, len(run.state.trials))

    async def explore(self) -> SearchStrategy:
        """Until the strategy asks for no more, and its winner holds elsewhere too."""
        while True:
            strategy = await self._explore()
            if not isinstance(self.device, CommandDevice):
                self.run.progress(LAST_CHECKS, 0, 1)
            if not (strategy.winner and await self._misses_elsewhere(strategy.winner)):
                return strategy

    async def _misses_elsewhere(self, config: Config) -> bool:
        """A miss is one more trial of that config, which fails whatever its figures."""
        if not (self.elsewhere and isinstance(self.device, EmulatedDevice) and config.windows):
            return False
        candidate = self.candidate(config.point)
        own, baseline = map(self.device.request, (candidate, self.candidate(BASELINE)))
        started = time.monotonic()
        if miss := await self.elsewhere.miss(own, baseline, config.windows.available):
            reading = msgspec.structs.replace(
                config.row.reading, fault=Fault("missed_elsewhere", miss)
            )
            seconds = round(time.monotonic() - started, 4)
            self.run.add_trial(
                Trial(
                    label=candidate.label,
                    point=config.point,
                    outcome="measured",
                    result=reading,
                    seconds=seconds,
                )
            )
        return bool(miss)

    async def _explore(self) -> SearchStrategy:
        run, device = self.run, self.device
        strategy = SearchStrategy(
            self.ladder,
            self.goal,
            self.options,
            Advice(run.state.id, device.why_ignored) if isinstance(device, CommandDevice) else None,
            run.warn,
            void=(facts.VOID.of(run.state) or set()) | self._from_other_sources(),
            earlier_jobs=max(run.state.jobs, default=0),
            inherited=facts.INHERITED.of(run.state) or 0,
        )

        async def measure(point: LadderPoint) -> Trial:
            self._publish(strategy)
            return await self._measure(strategy, point)

        try:
            await explore(run, strategy, LadderPoint, measure, self._width())
        finally:
            self._note_void(strategy)
        self._publish(strategy)
        self._note_confidence(strategy)
        return strategy

    async def validate(self, strategy: SearchStrategy, *, on_general_text: bool = False) -> None:
        """Note an emulated result's figures as `--json` names them."""
        device, config, figure = self.device, strategy.leader, self.goal.figure
        if not (isinstance(device, EmulatedDevice) and config and config.windows):
            return
        plan, emulator, general_kl = self.candidate(config.point).plan, device.emulator, None
        if on_general_text:
            request = emulator.measure_request(plan, device.rounding)
            request = msgspec.structs.replace(request, text=request.setup.on_default_text())
            (general,) = await emulator.measure("general text", request)
            general_kl = statistics.fmean(general.kl)
        summary = validation(config.windows, figure, general_kl)
        facts.VALIDATION.note(self.run, summary)
        if (math := runs_at(plan.target)) and emulator.setup.products == "device":
            baseline = strategy.study.baseline_values
            start = figure.printed(baseline[figure.name]) if baseline else None
            figures = summary.accuracy, summary.top1_p5.value, summary.top1_mean.value, summary.kl
            facts.AS_DEVICE.note(self.run, AsDevice(math_label(math), *figures, start))

    async def break_down(self, strategy: SearchStrategy) -> None:
        """Note an emulated result's figures by text and by position."""
        device, config, elsewhere = self.device, strategy.leader, self.elsewhere
        if not (isinstance(device, EmulatedDevice) and config and config.windows and elsewhere):
            return
        if device.emulator.setup.protocol != "windows":  # one window has nothing to break down
            return
        candidate, texts = self.candidate(config.point), elsewhere.texts
        looks = strategy.verdicts.evidence.looks(config)
        stops = {texts.name: [look for look in looks if look <= len(config.windows)]}
        writes = candidate.plan.inventory.task == "causal"
        slicer = Slicer(device.emulator, device.request(candidate), writes=writes)
        facts.BREAKDOWN.note(self.run, await slicer.slices(texts, elsewhere.stops | stops))

    async def find_blame(self, strategy: SearchStrategy, windows: int) -> None:
        """Of an emulated result, on the first of its windows."""
        device, config = self.device, strategy.leader
        if not (isinstance(device, EmulatedDevice) and config and config.windows):
            return
        kls = config.windows.kl[: min(windows, self.options.windows)]
        measure = device.request(self.candidate(config.point))
        request = FindBlame(msgspec.structs.replace(measure, stop=len(kls)), statistics.fmean(kls))
        blame = await device.emulator.ask("blame", request, Blame)
        facts.BLAME.note(self.run, blame.for_all_windows(config.figures["kl"]))
        for note in blame.notes:
            self.run.warn(note)

    def _from_other_sources(self) -> set[float]:
        """The trials that a resume cannot go on from, by their times."""
        measured = (trial for trial in self.run.state.trials if trial.measured)
        stale = {trial.at for trial in measured if Reading.of(trial).source != self.device.source}
        if stale:
            self.run.warn(
                "the text, the rounded weights or the emulator have changed since the earlier "
                "trials, so those are void"
            )
        return stale

    async def _measure(self, strategy: SearchStrategy, point: LadderPoint) -> Trial:
        candidate, known = self.candidate(point), strategy.study.config(point)
        if isinstance(self.device, EmulatedDevice):
            return await self.device.measure(candidate, self._next_stops(strategy, known))
        if isinstance(self.device, RuntimeDevice):
            stop, earlier = self._next_stops(strategy, known)[-1], known.windows if known else None
            return await self.device.measure(candidate, stop, earlier)
        if self.before_trial:
            await self.before_trial(candidate.plan)
        if any(row.point.rungs == point.rungs for row in strategy.study.rows):
            candidate = replace(candidate, label=f"{candidate.label} again")
        return await self.device.measure(candidate)

    def _next_stops(self, strategy: SearchStrategy, known: Config | None) -> list[int]:
        """The looks that a config has had, and its next."""
        if known is None or known.windows is None:
            return [self.options.windows]
        looks = strategy.verdicts.evidence.looks(known)
        return looks[: sum(look <= len(known.windows) for look in looks) + 1]

    def _width(self) -> int | None:
        """How many trials may run at once. None is as many as there are slots."""
        run, device = self.run, self.device
        if not isinstance(device, CommandDevice):
            return None
        cards = device.spec.devices_per_trial
        if cards > run.widest:
            raise InputError(f"a trial needs {cards} devices on one host, and has {run.widest}")
        if not device.shared_file:
            return run.width // cards if cards > 1 else None
        if run.width // cards > 1 and not self.options.given:
            run.warn(f"trials run one at a time, since they share {device.shared_file}")
        return 1

    def _publish(self, strategy: SearchStrategy) -> None:
        """Put the best config so far and the forecast in the journal, for the console."""
        run, study, posterior = self.run, strategy.study, strategy.posterior
        self._note_void(strategy)
        self._show_progress(strategy)
        if posterior is None:
            return
        in_doubt = strategy.repeating and isinstance(self.device, CommandDevice)
        if not in_doubt and (leader := strategy.leader):
            facts.BEST.note(run, leader.point)
        if self.ladder.has_two_levels and study.measured and not in_doubt:
            values, spreads = posterior.curve()
            curve = zip(self.ladder.shares(), values.tolist(), spreads.tolist(), strict=True)
            points = [Predicted(at, _short(value), _short(spread)) for at, value, spread in curve]
            facts.CURVE.note(run, points[:: -(-len(points) // _CURVE_POINTS)])

    def _show_progress(self, strategy: SearchStrategy) -> None:
        """The user's test counts in trials. Ours differ in their length, and count in windows."""
        run, study, left = self.run, strategy.study, strategy.trials_left()
        if isinstance(self.device, CommandDevice):
            done = sum(row.trial.measured for row in study.rows)
        else:
            first, done = self.options.windows, windows_done(study)
            if left:
                left = max(first, windows_left(self.goal, first, left, study, strategy.leader))
            if estimate := self.device.emulator.estimate:
                trials = (done + left) / first
                seconds = trials_seconds(trials, estimate, in_runtime=self.options.in_runtime)
                run.expect({**run.state.schedule, TRIALS: seconds})
        run.progress(TRIALS, done, done + left)

    def _note_void(self, strategy: SearchStrategy) -> None:
        if strategy.void:
            facts.VOID.note(self.run, strategy.void)

    def _note_confidence(self, strategy: SearchStrategy) -> None:
        study, verdicts, leader = strategy.study, strategy.verdicts, strategy.leader
        evidence, intervals = verdicts.evidence, {}
        for figure in [study.figure, *self.goal.figures] if leader else ():
            assert leader
            if figure.name in leader.figures and (found := evidence.interval(leader, figure)):
                intervals[figure.name] = found
        unproven = [
            (config.point, place)
            for config in study.measured
            for place, requirement in enumerate(self.goal.requirements)
            if not study.misses(config) and verdicts.on(config, requirement) is not Verdict.PASS
        ]
        facts.CONFIDENCE.note(self.run, Confidence(intervals, unproven))
        wanted = WINDOWS_FACTOR * self.options.windows
        for windows in (config.windows for config in study.measured):
            if windows and 1 < len(windows) == windows.available < wanted:
                self.run.warn(
                    f"the corpus leaves only {windows.text} to measure, of the "
                    f"{wanted} that a close decision can use, so the bound is wider: "
                    "a longer corpus would let more pass"
                )


def _short(value: float) -> float:
    return float(f"{value:.6g}")
