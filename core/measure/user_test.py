"""The user's own test as a device: how it gets each config, and what its output proves."""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.devices import Candidate, printed_figures
from mpconsole.core.measure.figures import Reading
from mpconsole.core.precision.exports.policy_file import as_policy
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.policy import environment_variable
from mpconsole.core.precision.targets import DEFAULT_TARGET
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.user_files import borrow_file
from mpconsole.core.streams.accuracy import Matched, PatternRecogniser, Top1, Top5, Unusable
from mpconsole.core.streams.failures import FailureRecogniser, NotRun, OutOfMemory
from mpconsole.core.streams.overrides import (
    Fused,
    NoConfig,
    Overrides,
    Unmatched,
)

CONFIG = "{config}"
CHECKPOINT = "{checkpoint}"

_PYTEST_FOUND_NOTHING = (4, 5)
_OUT_OF_MEMORY = "it ran out of memory"
_LOG_LEVEL = "TTXLA_LOGGER_LEVEL"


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
    slots: int
    private: bool  # each trial gets a config file of its own; if not, we borrow the user's
    config_variable: str  # gets the path of the trial's config
    env_prefix: str | None  # PREFIX_PRECISION gets the config itself


def ran_out_of_memory(trial: Trial) -> bool:
    return trial.detail.startswith(_OUT_OF_MEMORY)


@dataclass(frozen=True)
class CommandDevice:
    run: Run
    spec: RunSpec
    test: UserTest
    config: Path
    render: Callable[[Plan, Path], list[ExportFile]]
    checkpoint: TrialCheckpoint | None

    @property
    def shared_file(self) -> str | None:
        """What all trials load, if anything, so that only one can run at a time."""
        if self.checkpoint:
            return "one checkpoint"
        if self.test.private:
            return None
        return f"one config file; a --command with {CONFIG} would not"

    @property
    def why_ignored(self) -> str:
        """The likely cause, should every config measure the same."""
        test = self.test
        if test.env_prefix:
            return f"It may not read {environment_variable(test.env_prefix)}, or {self.config}."
        if test.config_variable:
            return f"It may not read {test.config_variable}."
        if test.private:
            return f"It may not read the file that {CONFIG} names, or may cache its weights."
        return (
            f"It may not read {self.config}: name the file that it reads with --output. "
            "A ttnn port needs --env-prefix, and tt-xla's vLLM path --target tt-xla-vllm."
        )

    async def measure(self, candidate: Candidate) -> Trial:
        files = self.render(candidate.plan, self.config)
        if self.checkpoint:
            await self.checkpoint.write(candidate.plan, self.checkpoint.folder)
        for file in [] if self.test.private else files:
            borrow_file(self.run.folder, file.path, file.text)
        job = Job(
            label=candidate.label,
            argv=self._argv(),
            env=self._env(candidate.plan),
            slots=self.test.slots,
            inputs={file.path.name: file.text.encode() for file in files if self.test.private},
        )

        def judge(report: Report) -> Reading | Failure | None:
            applied = self._check_config_was_loaded(report, files[0].text)
            if not (figures := self._figures(report)):
                return self._failure(report)
            reading = candidate.reading(figures, self.test.metric)
            return msgspec.structs.replace(reading, applied=applied)

        return await self.run.trial(job, candidate.point, judge, self._watch())

    @property
    def _private_config(self) -> str:
        return f"{SCRATCH}/{self.config.name}"

    def _argv(self) -> tuple[str, ...]:
        if self.test.pytest_id is not None:
            test = os.path.expanduser(self.test.pytest_id)  # noqa: PTH111
            return (self.spec.interpreter, "-m", "pytest", test, "--accuracy-testing", "-s")
        checkpoint = str(self.checkpoint.folder) if self.checkpoint else ""
        return tuple(
            word.replace(CONFIG, self._private_config).replace(CHECKPOINT, checkpoint)
            for word in self.spec.words(self.test.command)
        )

    def _env(self, plan: Plan) -> dict[str, str]:
        inherited = {**os.environ, **self.spec.env}
        # pytest gives the reason for a skip, and tt-xla the name of its config, only when asked.
        env = {"PYTEST_ADDOPTS": f"-rfEsx {inherited.get('PYTEST_ADDOPTS', '')}".strip()}
        chosen = _LOG_LEVEL in self.spec.env or inherited.get(_LOG_LEVEL) in ("DEBUG", "VERBOSE")
        if plan.target.export == DEFAULT_TARGET and not chosen:
            env[_LOG_LEVEL] = "INFO"
        if self.test.pytest_id is not None:
            folders = [str(self.spec.path("tests")), inherited.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if self.test.config_variable:
            env[self.test.config_variable] = self._private_config
        if self.test.env_prefix:
            env[environment_variable(self.test.env_prefix)] = as_policy(plan, globs=True).text
        return env

    def _watch(self) -> Watch:
        if pattern := self.test.pattern:
            # The user's line may be a running figure, so only the command's end settles it.
            return Watch(recognisers=lambda: [FailureRecogniser(), PatternRecogniser(pattern)])
        return Watch(
            recognisers=lambda: [FailureRecogniser()],
            settled_by=(Top5 if "top5" in self.test.metric else Top1,),
            linger=self.test.linger,
        )

    def _last_result(self, report: Report) -> Matched | Top1 | Unusable | None:
        kind = Matched if self.test.pattern else Top1
        return next((e for e in reversed(report.events) if isinstance(e, (kind, Unusable))), None)

    def _figures(self, report: Report) -> dict[str, float]:
        last = self._last_result(report)
        if isinstance(last, Matched):
            return {self.test.metric: last.value} if report.ok else {}
        if not isinstance(last, Top1) or (last.min is not None and last.p5 is None):
            return {}  # with a minimum alone, tt-xla's line was cut short or garbled
        if len(set(report.all(Top1))) > 1:
            self.run.warn("a trial printed several TOP1 lines, and the last one counts")
        if not report.ok:
            ending = "hung" if report.stopped else "failed"
            self.run.warn(f"a trial {ending} after printing its result, which still counts")
        return printed_figures(report)

    def _failure(self, report: Report) -> Failure | None:
        """None leaves the cause to the engine, which knows crashes and timeouts."""
        if isinstance(last := self._last_result(report), Unusable):
            return Failure(f"it printed {last.figure} for its figure")
        if report.ok and (not_run := report.all(NotRun)):
            how, reason = not_run[-1].how, not_run[-1].reason or "it gives no reason"
            return Failure(f"the test {'was ' if how == 'skipped' else ''}{how}: {reason}")
        if not report.ok and (lines := report.all(OutOfMemory)):
            return Failure(f"{_OUT_OF_MEMORY}: {lines[-1].line}", "crashed")
        if self.test.pytest_id and report.exit.code in _PYTEST_FOUND_NOTHING:
            causes = [f"it was skipped: {event.reason}" for event in report.all(NotRun)]
            cause = causes[-1] if causes else report.failure()[1]
            raise InputError(f"pytest could not run {self.test.pytest_id}: {cause}")
        return None

    def _check_config_was_loaded(self, report: Report, config: str) -> bool:
        """Whether the log proves it. Raises if the log proves that it was not."""
        ours = report.scratch / self.config.name if self.test.private else self.config
        applied, missing = report.all(Overrides), report.all(NoConfig)
        sources = [line.source for line in applied if line.source]
        ignored = "the test ignores our config, so every trial would measure the same"
        if sources and not any(self._names(source, ours) for source in sources):
            raise RunError(f"{ignored}: it applied overrides from {sources[-1]}, not from {ours}")
        if missing and not (applied or self.test.private):
            raise RunError(f"{ignored}: it looks for {missing[-1].path}, so give that as --output")
        if keys := [line.key for line in report.all(Unmatched) if json.dumps(line.key) in config]:
            raise RunError(
                f"the test's model has no parameter {some_of(list(dict.fromkeys(keys)))}, so "
                "the config does not lower what it names: check --model, and --target, "
                "since vLLM has other names"
            )
        if fused := report.all(Fused):
            self.run.warn(
                f"the compiler fused matmuls of differing dtypes, and ran them at {fused[-1].dtype}"
                ": less is lowered than the result says, since the target's groups are too small"
            )
        # pytest holds warnings back until its end, so a test that hung may have had more to say.
        told = any(line.count and (line.source or self.test.private) for line in applied)
        return told and not report.stopped

    def _names(self, printed: str, ours: Path) -> bool:
        path = Path(printed.strip("'\"").removesuffix("."))
        if self.spec.remote:  # the scratch folder was another host's
            return path.name == ours.name
        # A test may change its folder before it prints a relative path.
        same_ending = not path.is_absolute() and ours.parts[-len(path.parts) :] == path.parts
        elsewhere = self.spec.path(path)
        return elsewhere.resolve() == ours.resolve() or (same_ending and not elsewhere.exists())
