"""The built-in kernels, or the user's own, in a worker that stays up from shape to shape."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune import gather
from mpconsole.core.autotune.driver import TableWriter, Tuner, grid_tasks, table_of
from mpconsole.core.autotune.gather import Gather
from mpconsole.core.autotune.grid import distinct, points_of, read_grids
from mpconsole.core.autotune.plan import KernelResult, Origin, Step, Task, TuningPlan, fastest_of
from mpconsole.core.autotune.protocol import (
    WORKER,
    Architecture,
    Describe,
    Description,
    KernelTiming,
    TimeKernel,
    interprets,
)
from mpconsole.core.autotune.results import RowHistory, every_candidate_failed
from mpconsole.core.autotune.strategies import TuningSpace
from mpconsole.core.autotune.timing_cache import TimingCache, offer_name
from mpconsole.core.devices import locks
from mpconsole.core.devices.host import torch_gpus
from mpconsole.core.devices.jobs import Job, module_command
from mpconsole.core.devices.slots import CPU
from mpconsole.core.errors import InputError, RunError, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import read_text
from mpconsole.core.points import Point, key_of, label, varying_names
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.health import HealthCheck, Probe, spread
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.runs.strategy import explore
from mpconsole.core.streams.lines import last_lines

_ARCHITECTURES = CONFIGS / "kernels" / "architectures.yaml"
# The worker times a candidate out itself. This much more covers a restart and a compile, and
# ends a worker that cannot.
_OVERHEAD_SECONDS = 900.0
_MAX_PAIRS = 5_000_000
_WATCHDOG = re.compile(r"Timeout \(\d+:\d\d:\d\d")


class KernelTuner(Tuner):
    def draft(self) -> TuningPlan:
        self._architecture()
        if self.spec.kernel is None:
            return self._built_in(Origin())
        read_text(self.spec.path(self._file_and_name()[0]))
        return self._own(Description("", [{}], Origin()))

    def devices(self) -> str | None:
        """A worker uses one card, so the others stay free for other runs."""
        env = os.environ | self.spec.env
        if self.spec.devices or self.spec.remote:
            return self.spec.devices
        if interprets(env):
            return CPU
        cards = torch_gpus(env)
        free = [card for card in cards if not locks.holder_of(card.lock)]
        return (free or cards)[0].name if cards else None

    async def plan(self, run: Run) -> TuningPlan:
        shape = grid_tasks(self.spec)[0].shape if self.spec.kernel else None
        request = Describe(self._reference(Gather(self.spec).kernels[0]), shape)
        description = await run.call(self._job("loading the kernel", request), Description)
        if self.spec.kernel is not None:
            plan = self._own(description)
        else:
            plan = self._built_in(description.origin)
            if (used := plan.tasks[0].shape["in_features"]) != self.spec.in_features:
                run.warn(
                    f"no GPU: the interpreter tunes in_features={used}, not {self.spec.in_features}"
                )
        plan = replace(
            plan,
            digest=description.digest,
            revision=description.revision,
            setup=description.setup,
            opaque=description.opaque,
        )
        return self._with_cached(self.with_hints(plan))

    def reopens(self, task: Task) -> bool:
        """An entry that our timings did not choose is someone else's, and stays."""
        best, held = fastest_of(task.reused), task.kept[0].config or {}
        ours = best and all(best.config.get(name, value) == value for name, value in held.items())
        return bool(held and ours and task.added)

    async def tune(self, run: Run, writer: TableWriter) -> None:
        plan, architecture = writer.results.plan, self._architecture()
        if not writer.unfinished():
            return
        strategy = self.spec.method.strategy(_space(plan))
        cached, offered = self._cache(plan), offer_name(plan.configs)
        fields = varying_names(list(plan.configs))
        seconds = min(self.spec.timeout, self.spec.candidate_timeout)
        judge = _Judge(plan, seconds)
        finished: list[int] = []  # shapes that the strategy is done with, and the journal is not

        def job_for(step: Step, following: Sequence[int] = (), baselines: bool = False) -> Job:
            task, config = plan.tasks[step.task], plan.configs[step.config or 0]
            request = TimeKernel(
                self._reference(task.kernel),
                task.shape,
                config,
                seconds,
                tuple(plan.configs[number] for number in following),
                baselines,
                architecture,
            )
            name = f"{task.label} with {label({f: config[f] for f in config if f in fields})}"
            job = self._job(name, request)
            return dataclasses.replace(job, timeout=seconds + _OVERHEAD_SECONDS, retries=0)

        health = HealthCheck(
            run,
            self.spec.check_after,
            Step,
            lambda step: Probe(job_for(step), judge),
            _samples(plan),
            lambda trial: not msgspec.convert(trial.result or {}, KernelResult).dropped,
        )

        def conclude(in_doubt: Collection[int] = ()) -> None:
            """A shape waits while its best config may have been lost to a hung device."""
            writer.results.update()
            for task in [task for task in finished if task not in in_doubt]:
                finished.remove(task)
                (line,) = writer.results.by_task[task]
                run.add_trial(_last_trial(line, plan.tasks[task].label))
                if line.row.config and plan.tasks[task].added != () and judge.same_setup:
                    cached.keep(
                        line.row.shape, line.row.kernel, line.tries, offered, line.baselines
                    )
                writer.shape_finished()

        async def measure(step: Step) -> Trial:
            writer.results.update()
            (line,) = writer.results.by_task[step.task]
            if step.config is None:
                finished.append(step.task)
                trial = _last_trial(line, plan.tasks[step.task].label)
            else:
                done = strategy.measurements
                run.progress("measurements", done, max(strategy.expected, done + 1))
                job = job_for(step, strategy.likely_next(step), not line.baselines)
                trial = await health.trial(job, step, judge)
            conclude({doubted.task for doubted in health.in_doubt()})
            return trial

        await explore(run, strategy, Step, measure)
        await health.finish()
        conclude()

    def _cache(self, plan: TuningPlan) -> TimingCache:
        return TimingCache(self.asker(), plan.origin, plan.digest, plan.setup, self._architecture())

    def _with_cached(self, plan: TuningPlan) -> TuningPlan:
        cached, tasks = self._cache(plan), []
        held = table.held_rows() if (table := table_of(self.spec, plan)) else {}
        for number, task in enumerate(plan.tasks):
            known = cached.recall(task.shape, task.kernel, plan.configs)
            # Another method may want configs that the last passed over, unless the table has won.
            added = known.added if known.same_method or number in held else None
            timings = tuple(known.timings.values())
            tasks.append(replace(task, reused=timings, baselines=known.baselines, added=added))
        return replace(plan, tasks=tuple(tasks))

    def _built_in(self, origin: Origin) -> TuningPlan:
        interpreted = origin.timing == "interpreted"
        built_in = Gather(self.spec, interpreted=interpreted)
        table = self.spec.table or (None if interpreted else built_in.default_table)
        return _plan(origin, built_in.tasks(), built_in.candidates(), table)

    def _own(self, description: Description) -> TuningPlan:
        """Axes given with --candidates replace the kernel's own values of those fields."""
        asked = points_of(read_grids(self.spec.candidates, "--candidates", self.spec.path))
        own = description.candidates or ([{}] if self.spec.candidates else [])
        if not own:
            raise InputError(f"{description.name} lists no candidates: give them with --candidates")
        configs = distinct([config | fields for fields in asked for config in own])
        tasks = grid_tasks(self.spec, description.name, description.module)
        return _plan(description.origin, tasks, configs, self.spec.table)

    def _file_and_name(self) -> tuple[str, str]:
        found = re.fullmatch(r"(.+\.py)(:\w+)?", self.spec.kernel or "")
        if found is None:
            raise InputError(f"--kernel takes FILE.py or FILE.py:NAME, not {self.spec.kernel!r}")
        return str(self.spec.path(found[1])), found[2] or ""

    def _reference(self, kernel: str) -> str:
        return "".join(self._file_and_name()) if self.spec.kernel else f"{gather.MODULE}:{kernel}"

    def _job(self, name: str, request: Describe | TimeKernel) -> Job:
        _, *arguments = module_command(WORKER)
        return Job(
            label=name,
            argv=(self.spec.interpreter, *arguments),
            request=request,
            attachments=self._file_and_name()[:1] if self.spec.kernel else (),
        )

    def _architecture(self) -> Architecture | None:
        if self.spec.arch is None:
            return None
        known = convert(read_yaml(_ARCHITECTURES), dict[str, Architecture], _ARCHITECTURES)
        if (name := self.spec.arch.lower().replace("_", "")) not in known:
            raise unknown("architecture", self.spec.arch, known)
        return known[name]


def _plan(origin: Origin, tasks: list[Task], configs: list[Point], table: str | None) -> TuningPlan:
    if len(tasks) * len(configs) > _MAX_PAIRS:
        raise InputError(
            f"{len(tasks):,} shapes by {len(configs):,} candidates is over the limit of "
            f"{_MAX_PAIRS:,} pairs: narrow --grid or --candidates"
        )
    return TuningPlan(origin, tuple(tasks), tuple(configs), table)


@dataclasses.dataclass
class _Judge:
    plan: TuningPlan
    seconds: float
    same_setup: bool = True  # or the timings are of two drivers or power limits, and are not kept

    def __call__(self, report: Report) -> KernelResult | Failure | None:
        if report.exit.bad_input:
            raise InputError(report.exit.error)
        if not report.ok:
            hung = any(map(_WATCHDOG.search, last_lines(report.log, 500)))
            return Failure(f"hung: stopped after {self.seconds:g} s", "timed_out") if hung else None
        timing = msgspec.convert(report.exit.reply, KernelTiming)
        self._check_comparable(timing)
        if timing.failure:
            result = KernelResult(whole_shape=timing.whole_shape, dropped=timing.dropped)
            return Failure(timing.failure, result=result)
        return KernelResult(
            timing.ms, timing.baselines, registers=timing.registers, spills=timing.spills
        )

    def _check_comparable(self, timing: KernelTiming) -> None:
        origin, revision = self.plan.origin, self.plan.revision
        if timing.origin.clashes_with(origin):
            raise RunError(
                f"this run's timings are {origin.label}, and the last was {timing.origin.label}: "
                "give --devices cards of one kind"
            )
        if revision and timing.revision and revision.was_edited(timing.revision):
            raise InputError("the kernel has changed since this run began: rerun it")
        self.same_setup &= timing.setup == self.plan.setup


def _space(plan: TuningPlan) -> TuningSpace:
    tasks = [plan.tasks[number] for number in plan.to_tune]
    numbers = {key_of(config): number for number, config in enumerate(plan.configs)}
    reused = {
        shape: {numbers[key_of(tried.config)]: tried.ms for tried in task.reused}
        for shape, task in enumerate(tasks)
    }
    return TuningSpace(
        # As one more trait of a shape, the kernel lets the row and col kernels teach each other.
        [{"": task.kernel, **task.shape} for task in tasks],
        plan.configs,
        [
            [*reused[shape], *task.added] if task.added is not None else range(len(plan.configs))
            for shape, task in enumerate(tasks)
        ],
        plan.to_tune,
        reused,
        {shape: task.hints for shape, task in enumerate(tasks)},
        noisy=True,
    )


def _samples(plan: TuningPlan) -> list[Step]:
    """The last shape goes with the first config, since the last of both may be too large."""
    tasks, configs = spread(plan.to_tune), spread(range(len(plan.configs)))
    return list(dict.fromkeys(map(Step, tasks, reversed(configs))))


def _last_trial(line: RowHistory, label: str) -> Trial:
    """Says that a shape is finished, and whether it has a winner."""
    if line.row.ms is not None:
        return Trial(label=label, point=Step(line.task), outcome="measured")
    cause = line.row.detail or every_candidate_failed(line.tries)
    return Trial(label=label, point=Step(line.task), outcome="no_result", detail=cause)
