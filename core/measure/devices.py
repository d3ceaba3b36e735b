"""A config on its way to a device, and the emulator as a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import SPEED
from mpconsole.core.measure.protocol import Measurement, Rounding
from mpconsole.core.measure.reading import Reading, Windows
from mpconsole.core.measure.speed import estimated_speed
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run


@dataclass(frozen=True)
class Candidate:
    """A point, with the config that it stands for."""

    point: object
    label: str
    plan: Plan

    @property
    def digest(self) -> str:
        plan = self.plan
        return cache.digest(plan.labels, *([plan.target.kv_cache] if plan.chosen_levels else []))


def reused_trial(candidate: Candidate, reading: Reading) -> Trial:
    return Trial(
        label=candidate.label,
        point=candidate.point,
        outcome="measured",
        result=reading,
        reused=True,
    )


@dataclass(frozen=True)
class EmulatedDevice:
    run: Run
    emulator: EmulatorClient
    rounding: Rounding | None
    estimates_speed: bool

    @property
    def source(self) -> str:
        """As in Reading."""
        return self.emulator.key

    async def measure(self, candidate: Candidate, stops: Sequence[int]) -> Trial:
        """On the windows up to the last of `stops`. The ranges before it are most often cached."""
        *earlier, request = self.emulator.measure_requests(candidate.plan, self.rounding, stops)
        parts = await self.emulator.measure(candidate.label, *earlier)
        if known := self.emulator.recall(request, Measurement):
            reading = self._reading(candidate, [*parts, known])
            return self.run.add_trial(reused_trial(candidate, reading))

        def judge(report: Report) -> Reading | None:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            if not report.ok:
                return None
            measurement = msgspec.convert(report.exit.reply, Measurement)
            self.emulator.remember(request, measurement)
            return self._reading(candidate, [*parts, measurement])

        await self.emulator.ready()
        job = self.emulator.job(candidate.label, request)
        # The first trial shows its own progress. From then on, its pace times the whole search.
        watch = Watch(moves_bar=not self.run.state.trials)
        trial = await self.run.trial(job, candidate.point, judge, watch)
        if not trial.measured:
            raise RunError(
                f"the trial of {trial.label} gave no result ({trial.detail}); "
                f"`mpconsole resume {self.run.state.id}` tries it again"
            )
        return trial

    def _reading(self, candidate: Candidate, parts: Sequence[Measurement]) -> Reading:
        for note in parts[-1].notes:
            self.run.warn(note)
        windows = Windows.joined(parts, self.emulator.setup.scored_tokens)
        figures = windows.figures()
        if self.estimates_speed:
            figures[SPEED] = estimated_speed(candidate.plan)
        return Reading(
            figures=figures, windows=windows, config=candidate.digest, source=self.source
        )
