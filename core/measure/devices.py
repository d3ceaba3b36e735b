"""A config on its way to a device, and the emulator as a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import SPEED, Reading, emulated_figures, percentages
from mpconsole.core.measure.protocol import Measurement, Rounding, runs_at
from mpconsole.core.precision.levels import at_math, seconds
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

    def reading(self, figures: dict[str, float], deciding: str) -> Reading:
        return Reading(
            accuracy=figures[deciding],
            figures=figures,
            lowered_weights=len(self.plan.lowered),
            lowered_share=self.plan.lowered_share,
            saving=self.plan.saving,
            config=self.digest,
            model_bytes=self.plan.model_bytes,
        )

    def emulated(self, measurement: Measurement, needed: Sequence[str]) -> Reading:
        """The first of the `needed` figures decides. A speed is estimated only if it is needed."""
        figures = emulated_figures(measurement)
        if SPEED in needed:
            figures[SPEED] = estimated_speed(self.plan)
        reading = self.reading(figures, needed[0])
        return replace(reading, kl=measurement.kl, unrounded=percentages(measurement))


def estimated_speed(plan: Plan) -> float:
    """Steps a second on a nominal card, counting nothing but the matmuls."""
    inventory, math = plan.inventory, runs_at(plan.target)
    matmuls = [(weight, plan.precisions[weight.name]) for weight in inventory.weights]
    matmuls += [(inventory.tied_head, plan.head)] if inventory.tied_head else []
    return 1 / sum(seconds(at_math(own, math), weight.elements) for weight, own in matmuls)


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
    needed: tuple[str, ...]
    rounding: Rounding | None

    async def measure(self, candidate: Candidate) -> Trial:
        request = self.emulator.measure_request(candidate.plan, self.rounding)
        if known := self.emulator.recall(request, Measurement):
            reading = candidate.emulated(known, self.needed)
            return self.run.add_trial(reused_trial(candidate, reading))

        def judge(report: Report) -> Reading | None:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            if not report.ok:
                return None
            measurement = msgspec.convert(report.exit.reply, Measurement)
            self.emulator.remember(request, measurement)
            return candidate.emulated(measurement, self.needed)

        await self.emulator.ready()
        job = self.emulator.job(candidate.label, request)
        # The first trial shows its own progress. From then on, its pace times the whole search.
        watch = Watch(moves_bar=not self.run.state.trials)
        return await self.run.trial(job, candidate.point, judge, watch)
