"""A config on its way to a device, and the emulator as a device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.emulator import EmulatorClient, in_ranges
from mpconsole.core.measure.figures import GREEDY, SPEED
from mpconsole.core.measure.protocol import Given, Measure, Measurement, Rounding
from mpconsole.core.measure.reading import Fault, Reading, Windows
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
    checkpoint: Given | None = None  # which is then measured in place of the plan's precisions

    @property
    def digest(self) -> str:
        plan = self.plan
        if self.checkpoint:
            return cache.digest(self.checkpoint.digest, plan.target.kv_cache)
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
    needed: Collection[str] = ()  # the figures that the goal names

    @property
    def source(self) -> str:
        """As in Reading."""
        return self.emulator.key

    def request(self, candidate: Candidate) -> Measure:
        request = self.emulator.measure_request(candidate.plan, self.rounding)
        return request.of_checkpoint(candidate.checkpoint) if candidate.checkpoint else request

    async def measured(self, label: str, ranges: Sequence[Measure]) -> Measurement:
        """Of them all, with what the goal needs. This is no trial."""
        parts = await self.emulator.measure(label, *ranges)
        return replace(Measurement.joined(parts), greedy=await self._greedy(ranges))

    async def measure(self, candidate: Candidate, stops: Sequence[int]) -> Trial:
        """On the windows up to the last of `stops`. The ranges before it are most often cached."""
        *earlier, request = ranges = in_ranges(self.request(candidate), stops)
        parts = await self.emulator.measure(candidate.label, *earlier)
        greedy = await self._greedy(ranges)
        if known := self.emulator.recall(request, Measurement):
            reading = self._reading(candidate, [*parts, known], greedy)
            return self.run.add_trial(reused_trial(candidate, reading))

        def judge(report: Report) -> Reading | None:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            if not report.ok:
                return None
            measurement = msgspec.convert(report.exit.reply, Measurement)
            self.emulator.remember(request, measurement)
            return self._reading(candidate, [*parts, measurement], greedy)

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

    async def _greedy(self, ranges: Sequence[Measure]) -> tuple[float, ...]:
        if GREEDY not in self.needed:
            return ()
        asked = (replace(each, answers=True) for each in ranges)
        return Measurement.joined(await self.emulator.measure("greedy answers", *asked)).greedy

    def _reading(
        self, candidate: Candidate, parts: Sequence[Measurement], greedy: tuple[float, ...]
    ) -> Reading:
        whole = replace(Measurement.joined(parts), greedy=greedy)
        for note in whole.notes:
            self.run.warn(note)
        windows = Windows.joined([whole], self.emulator.setup.scored_tokens)
        figures, fault = windows.figures(), None
        if SPEED in self.needed:
            figures[SPEED] = estimated_speed(candidate.plan)
        if whole.lost_tokens:
            detail = f"its logits are not finite at {whole.lost_tokens:,} tokens"
            fault = Fault("not_finite", f"{detail}, which count as blind guesses")
        return Reading(
            figures=figures,
            windows=windows,
            config=candidate.digest,
            source=self.source,
            fault=fault,
        )
