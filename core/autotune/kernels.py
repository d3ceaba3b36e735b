"""The built-in kernels, or the user's own, in a worker that stays up from shape to shape."""

import re

import msgspec

from mpconsole.core.autotune import gather
from mpconsole.core.autotune.driver import TableWriter, Tuner, grid_tasks, make_strategy
from mpconsole.core.autotune.gather import Gather
from mpconsole.core.autotune.grid import distinct, points_of, read_grids
from mpconsole.core.autotune.plan import Origin, Result, Step, Task, TuningPlan
from mpconsole.core.autotune.protocol import (
    WORKER,
    Architecture,
    Describe,
    Description,
    KernelTiming,
    TimeKernel,
)
from mpconsole.core.autotune.results import every_candidate_failed
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.autotune.strategies import TuningSpace
from mpconsole.core.devices.jobs import Job, module_command
from mpconsole.core.errors import InputError, RunError, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import read_text
from mpconsole.core.points import Point, label, varying_names
from mpconsole.core.runs.attempt import Report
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

    async def plan(self, run: Run) -> TuningPlan:
        request = Describe(self._reference(Gather(self.spec).kernels[0]))
        description = await run.call(self._job("loading the kernel", request), Description)
        if self.spec.kernel is not None:
            return self._own(description)
        plan = self._built_in(description.origin)
        if (used := plan.tasks[0].shape["in_features"]) != self.spec.in_features:
            run.warn(
                f"no GPU: the interpreter tunes in_features={used}, not {self.spec.in_features}"
            )
        return plan

    async def tune(self, run: Run, tally: TableWriter) -> None:
        plan, architecture = tally.sheet.plan, self._architecture()
        if not tally.unfinished():
            return
        steering = Steering(self.spec, run, tally)
        fields = varying_names(list(plan.configs))
        seconds = min(self.spec.timeout, self.spec.candidate_timeout)

        async def measure(step: Step) -> Trial:
            task, config = plan.tasks[step.task], plan.configs[step.config or 0]
            request = TimeKernel(
                self._reference(task.kernel),
                task.shape,
                config,
                seconds,
                tuple(plan.configs[number] for number in steering.likely_next(step)),
                not tally.sheet.by_task[step.task][0].baselines,
                architecture,
            )
            name = f"{task.label} with {label({f: config[f] for f in config if f in fields})}"
            job = self._job(name, request)
            job = msgspec.structs.replace(job, timeout=seconds + _OVERHEAD_SECONDS, retries=0)
            return await run.trial(job, step, lambda report: _judge(report, plan.origin, seconds))

        await explore(run, steering, Step, measure)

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
        tasks = grid_tasks(self.spec, description.name)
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
            argv=(self.python, *arguments),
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


def _judge(report: Report, origin: Origin, seconds: float) -> Result | Failure | None:
    if report.exit.bad_input:
        raise InputError(report.exit.error)
    if not report.ok:
        hung = any(map(_WATCHDOG.search, last_lines(report.log, 500)))
        return Failure(f"hung: stopped after {seconds:g} s", "timed_out") if hung else None
    measurement = msgspec.convert(report.exit.reply, KernelTiming)
    if measurement.origin.clashes_with(origin):
        raise RunError(
            f"this run's timings are {origin.label}, and the last was {measurement.origin.label}: "
            "give --devices cards of one kind"
        )
    if measurement.failure:
        return Failure(measurement.failure, result=Result(whole_shape=measurement.whole_shape))
    return Result(ms=measurement.ms, baselines=measurement.baselines)


class Steering:
    def __init__(self, spec: TuneSpec, run: Run, tally: TableWriter) -> None:
        self._run, self._tally = run, tally
        plan = tally.sheet.plan
        self._tasks = plan.to_tune
        self._shape_of = {task: shape for shape, task in enumerate(self._tasks)}
        # As one more trait of a shape, the kernel lets the row and col kernels teach each other.
        shapes = [{"": plan.tasks[n].kernel, **plan.tasks[n].shape} for n in self._tasks]
        space = TuningSpace(shapes, plan.configs, [range(len(plan.configs))] * len(shapes))
        self._strategy = make_strategy(spec.strategy, space, spec.budget)
        self._likely_next: dict[int, tuple[int, ...]] = {}
        self._hopeless: dict[int, str] = {}
        self._measurements = 0

    def ask(self) -> Step | None:
        proposal = self._strategy.ask()
        for shape in self._strategy.take_finished():
            self._record_end(self._tasks[shape])
        while self._hopeless:
            self._record_end(*self._hopeless.popitem())
        if proposal is None:
            return None
        self._tally.sheet.update()
        budget = max(self._strategy.budget, self._measurements + 1)
        self._run.progress("measurements", self._measurements, budget)
        task = self._tasks[proposal.shape]
        self._likely_next[task] = proposal.likely_next
        return Step(task, proposal.config)

    def tell(self, point: Step, trial: Trial) -> None:
        shape, result = self._shape_of[point.task], msgspec.convert(trial.result or {}, Result)
        if point.config is None:
            self._hopeless.pop(point.task, None)
            self._strategy.close(shape)
            return
        self._measurements += 1
        self._strategy.tell(shape, point.config, result.ms)
        if result.whole_shape:
            self._hopeless[point.task] = trial.detail
            self._strategy.close(shape)

    def likely_next(self, step: Step) -> tuple[int, ...]:
        return self._likely_next.pop(step.task)

    def _record_end(self, task: int, cause: str = "") -> None:
        sheet = self._tally.sheet
        sheet.update()
        (line,) = sheet.by_task[task]
        won = line.row.ms is not None
        self._run.record(
            Trial(
                label=sheet.plan.tasks[task].label,
                point=Step(task),
                outcome="measured" if won else "no_result",
                detail="" if won else cause or every_candidate_failed(line.tries),
            )
        )
        self._tally.shape_finished()
