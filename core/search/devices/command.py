"""Trials on a real device, through the user's own pytest test or command."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.devices.job import SCRATCH, Job
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Trial
from mpconsole.core.runs.user_files import borrow_file
from mpconsole.core.search.devices.base import Candidate, Device, printed_figures
from mpconsole.core.search.reading import Reading
from mpconsole.core.search.space import config_files
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.streams.top1 import Matched, Overrides, PatternRecogniser, Top1, Top5
from mpconsole.core.targets.plan import Plan

CONFIG = "{config}"
CHECKPOINT = "{checkpoint}"

_PYTEST_FOUND_NOTHING = (4, 5)


@dataclass(frozen=True)
class TrialCheckpoint:
    folder: Path
    write: Callable[[Plan, Path], Awaitable[None]]


@dataclass(frozen=True)
class CommandDevice(Device):
    """With `{config}`, each trial gets a file of its own. Without, we borrow the user's."""

    run: Run
    spec: SearchSpec
    config: Path
    checkpoint: TrialCheckpoint | None

    @property
    def shared_file(self) -> str | None:
        if self.checkpoint:
            return "one checkpoint"
        return None if self._private else f"one config file; a --command with {CONFIG} would not"

    async def measure(self, candidate: Candidate) -> Trial:
        files = config_files(self.spec, candidate.plan, self.config)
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
        return CONFIG in (self.spec.command or "")

    def _argv(self) -> tuple[str, ...]:
        if self.spec.test is not None:
            test = os.path.expanduser(self.spec.test)  # noqa: PTH111
            return (self.spec.interpreter, "-m", "pytest", test, "--accuracy-testing", "-s")
        checkpoint = str(self.checkpoint.folder) if self.checkpoint else ""
        return tuple(
            word.replace(CONFIG, f"{SCRATCH}/{self.config.name}").replace(CHECKPOINT, checkpoint)
            for word in self.spec.words(self.spec.command or "")
        )

    def _env(self) -> dict[str, str]:
        if self.spec.test is None:
            return {}
        inherited = self.spec.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.spec.path("tests")), inherited]))
        }

    def _watch(self) -> Watch:
        pattern, linger = self.spec.pattern, self.spec.linger
        if pattern:
            # The user's line may be a running figure, so only the command's end settles it.
            return Watch(recognisers=lambda: [PatternRecogniser(pattern)])
        return Watch(settled_by=(Top5 if "top5" in self.spec.metric else Top1,), linger=linger)

    def _judge(self, report: Report, candidate: Candidate) -> Reading | None:
        self._check_config_was_loaded(report)
        if self.spec.pattern:
            matches = report.all(Matched) if report.ok else []
            figures = {self.spec.metric: matches[-1].value} if matches else {}
        else:
            figures = printed_figures(report)
            if "min" in figures and "p5" not in figures:  # tt-xla's line, cut short or garbled
                return None
        if not figures:
            if self.spec.test and report.exit.code in _PYTEST_FOUND_NOTHING:
                raise InputError(f"pytest could not run {self.spec.test}: {report.failure()[1]}")
            return None
        if len(set(report.all(Top1))) > 1:
            self.run.warn("a trial printed several TOP1 lines, and the last one counts")
        if not report.ok:
            ending = "hung" if report.stopped else "failed"
            self.run.warn(f"a trial {ending} after printing its result, which still counts")
        return candidate.reading(figures, self.spec.metric)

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
        if self.spec.ray is not None:  # the scratch folder was another host's
            return path.name == ours.name
        # A test may change its folder before it prints a relative path.
        same_ending = not path.is_absolute() and ours.parts[-len(path.parts) :] == path.parts
        elsewhere = self.spec.path(path)
        return elsewhere.resolve() == ours.resolve() or (same_ending and not elsewhere.exists())
