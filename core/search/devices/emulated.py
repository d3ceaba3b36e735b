"""Trials on the emulator."""

from dataclasses import dataclass

import msgspec

from mpconsole.core.emulation.client import Emulator
from mpconsole.core.emulation.protocol import Measurement, Rounding
from mpconsole.core.errors import InputError
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Trial
from mpconsole.core.search.devices.base import Candidate, Device, printed_figures, reused_trial
from mpconsole.core.search.reading import Reading


class _Answer(msgspec.Struct, frozen=True):
    figures: dict[str, float]
    kl: float


@dataclass(frozen=True)
class EmulatedDevice(Device):
    run: Run
    emulator: Emulator
    metric: str
    rounding: Rounding | None

    @property
    def shared_file(self) -> None:
        return None

    async def measure(self, candidate: Candidate) -> Trial:
        request = self.emulator.measure_request(candidate.plan, self.rounding)
        if known := self.emulator.recall(request, _Answer):
            reading = candidate.reading(known.figures, self.metric, known.kl)
            return self.run.record(reused_trial(candidate, reading))

        def judge(report: Report) -> Reading | None:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            if not (report.ok and (figures := printed_figures(report))):
                return None
            answer = _Answer(figures, msgspec.convert(report.exit.reply, Measurement).kl)
            self.emulator.remember(request, answer)
            return candidate.reading(answer.figures, self.metric, answer.kl)

        job = self.emulator.job(candidate.label, request)
        # The first trial shows its own progress. From then on, its pace times the whole search.
        watch = Watch(moves_bar=not self.run.state.trials)
        return await self.run.trial(job, candidate.point, judge, watch)
