"""Where a config gets its figures: the emulator, or the user's own test on a real device."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import Reading, figures_of
from mpconsole.core.measure.protocol import Measurement, Rounding
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.user_files import borrow_file
from mpconsole.core.streams.accuracy import Matched, Overrides, PatternRecogniser, Top1, Top5

CONFIG = "{config}"
CHECKPOINT = "{checkpoint}"

_PYTEST_FOUND_NOTHING = (4, 5)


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


class _EmulatedTrial(msgspec.Struct, frozen=True):
    figures: dict[str, float]
    kl: float


@dataclass(frozen=True)
class EmulatedDevice(Device):
    run: Run
    emulator: EmulatorClient
    metric: str
    rounding: Rounding | None

    @property
    def shared_file(self) -> None:
        return None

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


@dataclass(frozen=True)
class TrialCheckpoint:
    folder: Path
    write: Callable[[Plan, Path], Awaitable[None]]


@dataclass(frozen=True)
class UserTest:
    """The user's own trial, a pytest id or else a command, and how to read what it prints."""

    pytest_id: str | None
    command: str
    pattern: str | None
    metric: str
    linger: float


@dataclass(frozen=True)
class CommandDevice(Device):
    """With `{config}`, each trial gets a file of its own. Without, we borrow the user's."""

    run: Run
    spec: RunSpec
    test: UserTest
    config: Path
    render: Callable[[Plan, Path], list[ExportFile]]
    checkpoint: TrialCheckpoint | None

    @property
    def shared_file(self) -> str | None:
        if self.checkpoint:
            return "one checkpoint"
        return None if self._private else f"one config file; a --command with {CONFIG} would not"

    async def measure(self, candidate: Candidate) -> Trial:
        files = self.render(candidate.plan, self.config)
        if self.checkpoint:
            await self.checkpoint.write(candidate.plan, self.checkpoint.folder)
        for file in [] if self._private else files:
            borrow_file(self.run.folder, file.path, file.text)
        job = Job(
            label=candidate.label,
            argv=self._argv(),
            env=self._env(),
            inputs={file.path.name: file.text.encode() for file in files if self._private},
        )
        watch = self._watch()
        return await self.run.trial(
            job, candidate.point, lambda r: self._judge(r, candidate), watch
        )

    @property
    def _private(self) -> bool:
        return CONFIG in self.test.command

    def _argv(self) -> tuple[str, ...]:
        if self.test.pytest_id is not None:
            test = os.path.expanduser(self.test.pytest_id)  # noqa: PTH111
            return (self.spec.interpreter, "-m", "pytest", test, "--accuracy-testing", "-s")
        checkpoint = str(self.checkpoint.folder) if self.checkpoint else ""
        return tuple(
            word.replace(CONFIG, f"{SCRATCH}/{self.config.name}").replace(CHECKPOINT, checkpoint)
            for word in self.spec.words(self.test.command)
        )

    def _env(self) -> dict[str, str]:
        if self.test.pytest_id is None:
            return {}
        inherited = self.spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.spec.path("tests")), inherited]))
        }

    def _watch(self) -> Watch:
        pattern, linger = self.test.pattern, self.test.linger
        if pattern:
            # The user's line may be a running figure, so only the command's end settles it.
            return Watch(recognisers=lambda: [PatternRecogniser(pattern)])
        return Watch(settled_by=(Top5 if "top5" in self.test.metric else Top1,), linger=linger)

    def _judge(self, report: Report, candidate: Candidate) -> Reading | None:
        self._check_config_was_loaded(report)
        if self.test.pattern:
            matches = report.all(Matched) if report.ok else []
            figures = {self.test.metric: matches[-1].value} if matches else {}
        else:
            figures = printed_figures(report)
            if "min" in figures and "p5" not in figures:  # tt-xla's line, cut short or garbled
                return None
        if not figures:
            if self.test.pytest_id and report.exit.code in _PYTEST_FOUND_NOTHING:
                raise InputError(
                    f"pytest could not run {self.test.pytest_id}: {report.failure()[1]}"
                )
            return None
        if len(set(report.all(Top1))) > 1:
            self.run.warn("a trial printed several TOP1 lines, and the last one counts")
        if not report.ok:
            ending = "hung" if report.stopped else "failed"
            self.run.warn(f"a trial {ending} after printing its result, which still counts")
        return candidate.reading(figures, self.test.metric)

    def _check_config_was_loaded(self, report: Report) -> None:
        applied = report.all(Overrides)
        ours = report.scratch / self.config.name if self._private else self.config
        if applied and not any(self._names(line.source, ours) for line in applied):
            raise RunError(
                f"the test ignores our config, so every trial would measure the same: it applied "
                f"overrides from {applied[-1].source}, not from {ours}"
            )

    def _names(self, printed: str, ours: Path) -> bool:
        path = Path(printed.strip("'\"").removesuffix("."))
        if self.spec.remote:  # the scratch folder was another host's
            return path.name == ours.name
        # A test may change its folder before it prints a relative path.
        same_ending = not path.is_absolute() and ours.parts[-len(path.parts) :] == path.parts
        elsewhere = self.spec.path(path)
        return elsewhere.resolve() == ours.resolve() or (same_ending and not elsewhere.exists())
