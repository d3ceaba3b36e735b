"""The user's own test as a device: how it gets each config, and whether it has loaded it."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from mpconsole.core.devices.injection import first_on_path
from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.errors import RunError
from mpconsole.core.files.reading import read_bytes
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.devices import Candidate
from mpconsole.core.measure.reading import Reading
from mpconsole.core.measure.spec import CHECKPOINT, CONFIG, KV_CACHE, TrialSpec
from mpconsole.core.measure.trial_checkpoint import Load, Loading, TrialCheckpoint
from mpconsole.core.measure.trial_output import TrialOutput
from mpconsole.core.precision.exports.policy_file import as_policy
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.policy import environment_variable
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target, kv_cache_option
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.runs.user_files import borrow_file
from mpconsole.core.streams.overrides import Fused, NoConfig, Overrides, Unmatched

_ACCURACY_OPTION = "--accuracy-testing"
_LOG_LEVEL = "TTXLA_LOGGER_LEVEL"


@dataclass(frozen=True)
class CommandDevice:
    run: Run
    spec: TrialSpec
    target: Target
    output: TrialOutput
    config: Path
    render: Callable[[Plan, Path], list[ExportFile]]
    checkpoint: TrialCheckpoint | None = None

    @property
    def private(self) -> bool:
        """Whether each trial gets a config file of its own. If not, we borrow the user's."""
        return self.spec.has_private_config(self.target)

    @property
    def source(self) -> str:
        """As in Reading. The text and the arithmetic are the user's, and unknown to us."""
        rounding = self.checkpoint.rounding if self.checkpoint else None
        return rounding.digest if rounding else ""

    @property
    def shared_file(self) -> str | None:
        """What all trials load, if anything, so that only one can run at a time."""
        if self.checkpoint:
            return "one checkpoint"
        if self.private:
            return None
        return f"one config file; a --command with {CONFIG} would not"

    @property
    def why_ignored(self) -> str:
        """The likely cause, should every config measure the same."""
        if self.target.writes_gguf:
            return f"It may not read the file that {CHECKPOINT} names."
        if prefix := self.spec.env_prefix:
            return f"It may not read {environment_variable(prefix)}, or {self.config}."
        if variable := self.target.config_variable:
            return f"It may not read {variable}."
        if self.private:
            return f"It may not read the file that {CONFIG} names, or may cache its weights."
        return (
            f"It may not read {self.config}: name the file that it reads with --output. "
            "A ttnn port needs --env-prefix, and tt-xla's vLLM path --target tt-xla-vllm."
        )

    async def measure(self, candidate: Candidate) -> Trial:
        files, checkpoint = self.render(candidate.plan, self.config), self.checkpoint
        loading = await checkpoint.write(candidate.plan) if checkpoint else Loading()

        def judge(report: Report) -> Reading | Failure | None:
            applied = self._check_config_was_loaded(report, files[0].text)
            result = self.output.result(report)
            if not isinstance(result, Reading):
                return result
            loading.check(loading.loads(report))
            return replace(result, config=candidate.digest, source=self.source, applied=applied)

        job = self._job(candidate.label, candidate.plan, files, loading)
        return await self.run.trial(job, candidate.point, judge, self.output.watch())

    async def figure(
        self, label: str, plan: Plan, loading: Loading, name: str
    ) -> tuple[float | None, list[Load], str]:
        """From a run that is no trial: that figure, its loads, and why it printed no figure."""

        def judge(report: Report) -> tuple[float | None, list[Load], str] | None:
            value, loads = self.output.printed(report).get(name), loading.loads(report)
            if value is None and not loads:
                return None
            return value, loads, "" if value is not None else report.failure()[1]

        job = self._job(label, plan, self.render(plan, self.config), loading)
        ended = await self.run.check(job, judge, self.output.watch())
        return ended.result if ended.measured else (None, [], ended.detail)

    def _job(self, label: str, plan: Plan, files: list[ExportFile], loading: Loading) -> Job:
        for file in [] if self.private else files:
            borrow_file(self.run.folder, file.path, file.text)
        configs = {file.path.name: file.text.encode() for file in files if self.private}
        env = self._env(plan) | loading.env
        if loading.by_name:
            inherited = {**os.environ, **self.spec.env, **env}.get("PYTHONPATH")
            env["PYTHONPATH"] = first_on_path(SCRATCH, inherited)
        return Job(
            label=label,
            argv=self._argv(plan),
            env=env,
            slots=self.spec.devices_per_trial,
            inputs=configs | loading.inputs,
        )

    @property
    def _private_config(self) -> str:
        return f"{SCRATCH}/{self.config.name}"

    def _argv(self, plan: Plan) -> tuple[str, ...]:
        if self.spec.test is not None:
            test = os.path.expanduser(self.spec.test)  # noqa: PTH111
            asks = self.output.wants_top1 and self._knows_accuracy_option(self.spec.test)
            return (self.spec.interpreter, "-m", "pytest", test, *[_ACCURACY_OPTION] * asks, "-s")
        checkpoint = str(self.checkpoint.path) if self.checkpoint else ""
        cache = kv_cache_option(plan.target.kv_cache or "bf16")
        return tuple(
            word.replace(CONFIG, self._private_config)
            .replace(CHECKPOINT, checkpoint)
            .replace(KV_CACHE, cache)
            for word in self.spec.words(self.spec.command or "")
        )

    def _knows_accuracy_option(self, test: str) -> bool:
        """It is tt-xla's, and any other pytest refuses it. Asking pytest might open the device."""
        path = self.spec.path(test.partition("::")[0])
        files = [path, *path.parent.glob("*.py"), self.spec.path("tests/conftest.py")]
        files += [folder / "conftest.py" for folder in (path, *path.parents)]
        named = re.compile(rf"[\"']{_ACCURACY_OPTION}[\"']".encode())
        return any(named.search(read_bytes(file)) for file in files if file.is_file())

    def _env(self, plan: Plan) -> dict[str, str]:
        inherited = {**os.environ, **self.spec.env}
        # pytest gives the reason for a skip, and tt-xla the name of its config, only when asked.
        # With -v it marks a failed test at once, which a hang or an abort in teardown cannot hide.
        env = {"PYTEST_ADDOPTS": f"-v -rfEsx {inherited.get('PYTEST_ADDOPTS', '')}".strip()}
        chosen = _LOG_LEVEL in self.spec.env or inherited.get(_LOG_LEVEL) in ("DEBUG", "VERBOSE")
        if plan.target.export == DEFAULT_TARGET and not chosen:
            env[_LOG_LEVEL] = "INFO"
        if self.spec.test is not None:
            folders = [str(self.spec.path("tests")), inherited.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if self.target.config_variable:
            env[self.target.config_variable] = self._private_config
        if self.spec.env_prefix:
            variable, ours = environment_variable(self.spec.env_prefix), as_policy(plan, globs=True)
            # The user's own rules still hold for the modules that are not on the list.
            theirs = inherited.get(variable, "") if self.spec.modules else ""
            env[variable] = ";".join(filter(None, (ours.text, theirs)))
        return env

    def _check_config_was_loaded(self, report: Report, config: str) -> bool:
        """Whether the log proves it. Raises if the log proves that it was not."""
        ours = report.scratch / self.config.name if self.private else self.config
        applied, missing = report.all(Overrides), report.all(NoConfig)
        sources = [line.source for line in applied if line.source]
        ignored = "the test ignores our config, so every trial would measure the same"
        if sources and not any(self._names(source, ours) for source in sources):
            raise RunError(f"{ignored}: it applied overrides from {sources[-1]}, not from {ours}")
        if missing and not (applied or self.private):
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
        told = any(line.count and (line.source or self.private) for line in applied)
        return told and not report.stopped

    def _names(self, printed: str, ours: Path) -> bool:
        path = Path(printed.strip("'\"").removesuffix("."))
        if self.spec.remote:  # the scratch folder was another host's
            return path.name == ours.name
        # A test may change its folder before it prints a relative path.
        same_ending = not path.is_absolute() and ours.parts[-len(path.parts) :] == path.parts
        elsewhere = self.spec.path(path)
        return elsewhere.resolve() == ours.resolve() or (same_ending and not elsewhere.exists())
