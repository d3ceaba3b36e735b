"""A config on its way to a device, and the emulator as a device."""

from dataclasses import dataclass

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import Reading, figures_of
from mpconsole.core.measure.protocol import Measurement, Rounding
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.streams.accuracy import Top1, Top5


@dataclass(frozen=True)
class Candidate:
    """A point, with the config that it stands for."""

    point: object
    label: str
    plan: Plan

    @property
    def digest(self) -> str:
        return cache.digest(self.plan.labels)

    def reading(self, figures: dict[str, float], metric: str, kl: float | None = None) -> Reading:
        if metric not in figures:
            raise InputError(
                f"the device printed no {metric}, only {', '.join(figures)}: "
                f"use --metric {'mean' if 'mean' in figures else next(iter(figures))}"
            )
        return Reading(
            accuracy=figures[metric],
            figures=figures,
            kl=kl,
            lowered_weights=len(self.plan.lowered),
            lowered_share=self.plan.lowered_share,
            saving=self.plan.saving,
            config=self.digest,
        )


def printed_figures(report: Report) -> dict[str, float]:
    """The last TOP1 and TOP5 lines of a trial's log; nothing without a TOP1."""
    top1, top5 = report.all(Top1), report.all(Top5)
    return figures_of(top1[-1], top5[-1] if top5 else None) if top1 else {}


def reused_trial(candidate: Candidate, reading: Reading) -> Trial:
    return Trial(
        label=candidate.label,
        point=candidate.point,
        outcome="measured",
        result=reading,
        reused=True,
    )


class _EmulatedTrial(msgspec.Struct, frozen=True):
    figures: dict[str, float]
    kl: float


@dataclass(frozen=True)
class EmulatedDevice:
    run: Run
    emulator: EmulatorClient
    metric: str
    rounding: Rounding | None

    async def measure(self, candidate: Candidate) -> Trial:
        request = self.emulator.measure_request(candidate.plan, self.rounding)
        if known := self.emulator.recall(request, _EmulatedTrial):
            reading = candidate.reading(known.figures, self.metric, known.kl)
            return self.run.add_trial(reused_trial(candidate, reading))

        def judge(report: Report) -> Reading | None:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            if not (report.ok and (figures := printed_figures(report))):
                return None
            answer = _EmulatedTrial(figures, msgspec.convert(report.exit.reply, Measurement).kl)
            self.emulator.remember(request, answer)
            return candidate.reading(answer.figures, self.metric, answer.kl)

        job = self.emulator.job(candidate.label, request)
        # The first trial shows its own progress. From then on, its pace times the whole search.
        watch = Watch(moves_bar=not self.run.state.trials)
        return await self.run.trial(job, candidate.point, judge, watch)
