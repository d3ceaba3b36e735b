"""Stops a sweep whose device has stopped working, and no sweep whose points merely fail.

After a row of failures, a point that passed before is run again on the same slot. If none has
passed yet, points from other parts of the sweep are.
"""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic, TypeVar

import msgspec

from mpconsole.core.devices.jobs import Job
from mpconsole.core.errors import RunError
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Judge, Recheck, Run

P = TypeVar("P")

_SAMPLES = 4
_MOST_DOUBLINGS = 3
# No reset mends these.
_OWN_REASON = re.compile(
    r"out ?of ?(resource|memory)|resource.exhausted|compil|unsupported|not (supported|implemented)"
    r"|NotImplemented|wrong result",
    re.I,
)


@dataclass(frozen=True)
class Probe:
    """A point's job, which must leave nothing of the run's results changed."""

    job: Job
    judge: Judge


@dataclass
class HealthCheck(Generic[P]):
    run: Run
    patience: int  # identical failures in a row that bring a check; 0 for none ever
    point_type: type[P]
    probe: Callable[[P], Probe | None]
    samples: Sequence[P]  # far apart in the sweep
    counts: Callable[[Trial], bool] = lambda _: True  # False if it never reached the device
    _failures: defaultdict[str, list[Trial]] = field(default_factory=lambda: defaultdict(list))
    _false_alarms: Counter[str] = field(default_factory=Counter)

    async def trial(self, job: Job, point: P, judge: Judge) -> Trial:
        """As `Run.trial`. Raises RunError if the device no longer works."""

        async def then(trial: Trial, recheck: Recheck) -> None:
            row = self._failures[trial.device]
            if trial.measured:
                row.clear()
            elif self.patience and self.counts(trial):
                row.append(trial)
                if self._is_long(row):
                    await self._check(row, job, recheck)
                    row.clear()

        return await self.run.trial(job, point, judge, then=then)

    async def finish(self) -> None:
        """Check the slots whose last trials failed, too few of them to have brought a check.

        Raises RunError if one of them no longer works.
        """
        suspects = {
            device: row
            for device, row in self._failures.items()
            if any(not _OWN_REASON.search(trial.detail) for trial in row)
        }
        probe = next(filter(None, map(self.probe, self._passed())), None)
        if not suspects or probe is None:
            return
        job = replace(probe.job, label=f"device check: {probe.job.label}", retries=1)
        # One for each slot at once, since a job cannot choose its slot.
        checks = (self.run.check(job, probe.judge) for _ in range(self.run.width // job.slots))
        for trial in await asyncio.gather(*checks):
            if not trial.measured and trial.device in suspects:
                proof = f"so does {probe.job.label}, which passed before"
                raise self._stop(suspects[trial.device], proof)

    def in_doubt(self) -> list[P]:
        """The points that have failed on a device on which nothing has passed since."""
        return [self._point(trial) for row in self._failures.values() for trial in row]

    def _is_long(self, row: list[Trial]) -> bool:
        """Each false alarm doubles the row that the same cause needs, so checks stay rare."""
        cause = _cause(row[-1])
        needed = self.patience << min(self._false_alarms[cause], _MOST_DOUBLINGS)
        alike = len(row) >= needed and {_cause(trial) for trial in row[-needed:]} == {cause}
        return alike or len(row) >= self.patience << _MOST_DOUBLINGS

    async def _check(self, row: list[Trial], job: Job, recheck: Recheck) -> None:
        last, trials = row[-1], self.run.state.trials
        if known := list(islice(self._probes(self._passed(), job), 2)):
            # Two tries, so that one point that fails now and then stops nothing.
            if await self._all_fail((known[0], known[-1]), recheck):
                raise self._stop(row, f"so does {known[0].job.label}, which passed before")
        elif not _OWN_REASON.search(last.detail):
            tried = [self._point(trial) for trial in trials]
            untried = (point for point in self.samples if point not in tried)
            others = list(islice(self._probes(untried, job), _SAMPLES))
            if others and await self._all_fail(others, recheck, _cause(last)):
                raise self._stop(row, "so do points from other parts of the sweep")
        self._false_alarms[_cause(last)] += 1

    async def _all_fail(self, probes: Iterable[Probe], recheck: Recheck, cause: str = "") -> bool:
        failed = False
        for probe in probes:
            job = replace(probe.job, label=f"device check: {probe.job.label}")
            trial = await recheck(job, probe.judge)
            if trial is None or trial.measured:
                if trial and failed and not cause:
                    self.run.warn(
                        f"{trial.device} failed a point that had passed, and then worked again: "
                        "some failures may be its own"
                    )
                return False
            if self.counts(trial):
                if cause and cause != _cause(trial):
                    return False
                failed = True
        return failed

    def _passed(self) -> Iterator[P]:
        """The points that have passed on a device, the latest first."""
        trials = reversed(self.run.state.trials)
        return (self._point(trial) for trial in trials if trial.measured and trial.job)

    def _probes(self, points: Iterable[P], like: Job) -> Iterator[Probe]:
        probes = filter(None, map(self.probe, points))
        return (probe for probe in probes if probe.job.slots == like.slots)

    def _point(self, trial: Trial) -> P:
        return msgspec.convert(trial.point, self.point_type)

    def _stop(self, row: list[Trial], proof: str) -> RunError:
        state = self.run.state
        remedy = (
            "--reset-command has not mended it"
            if state.values.get("reset_command")
            else "--reset-command resets it after each crash"
        )
        failing = f"{len(row)} trials in a row fail" if len(row) > 1 else "the last trial fails"
        return RunError(
            f"stopped: {failing} on {row[-1].device} ({row[-1].detail}), and "
            f"{proof}. If the device has hung, reset it, and `mpconsole resume {state.id}` tries "
            f"them again; {remedy}"
        )


def spread(items: Sequence[P]) -> list[P]:
    """Five of them: the last, the middle, the quarters and the first. Some may be the same."""
    return [items[(len(items) - 1) * quarter // 4] for quarter in (4, 2, 3, 1, 0) if items]


def _cause(trial: Trial) -> str:
    """Without the numbers that differ from one launch to the next, such as pids and addresses."""
    return re.sub(r"0x[0-9a-fA-F]+|\d+", "0", trial.detail)
