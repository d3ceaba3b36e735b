"""What a search needs of a device."""

from dataclasses import dataclass
from typing import Protocol

from mpconsole.core import cache
from mpconsole.core.errors import InputError
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.records import Trial
from mpconsole.core.search.ladder import Point
from mpconsole.core.search.reading import Reading, figures_of
from mpconsole.core.streams.top1 import Top1, Top5
from mpconsole.core.targets.plan import Plan


@dataclass(frozen=True)
class Candidate:
    """A point, with the config that it stands for."""

    point: Point
    plan: Plan

    @property
    def label(self) -> str:
        named = {"baseline": "baseline", "mlp": "every mlp", "all": "everything"}
        return named.get(self.point.role, f"{len(self.plan.lowered)} weights")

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


class Device(Protocol):
    @property
    def shared_file(self) -> str | None:
        """What all trials load, if anything, so that only one can run at a time."""

    async def measure(self, candidate: Candidate) -> Trial: ...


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
