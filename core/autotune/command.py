"""`tune --command`: any script, one process a shape, with Triton's own autotuner inside it."""

import asyncio
import itertools
import os
import re
import shutil
from functools import cached_property, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.driver import TableWriter, Tuner, grid_tasks
from mpconsole.core.autotune.grid import points_of, read_grids
from mpconsole.core.autotune.plan import (
    CommandResult,
    Origin,
    Step,
    TableRow,
    Task,
    TuningPlan,
    fastest_of,
)
from mpconsole.core.autotune.printed import forget_tunings, printed_tunings
from mpconsole.core.autotune.program_inputs import ProgramInputs
from mpconsole.core.autotune.protocol import INTERPRET, interprets
from mpconsole.core.autotune.steered_program import OUTCOME, Steered, steer
from mpconsole.core.autotune.steering import SteeringRequest
from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.devices.slots import slots_for
from mpconsole.core.errors import InputError
from mpconsole.core.points import Point, Value, names_of
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.health import HealthCheck, Probe, spread
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.runs.strategy import InOrder, explore
from mpconsole.core.streams.autotuning import NoWinner, Tuning, Winner
from mpconsole.core.streams.lines import last_lines

_CACHE = "TRITON_CACHE_DIR"
_KEEP_TIMES = "TRITON_CACHE_AUTOTUNING"  # in files, which give an observed program's times
_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{([A-Za-z_]\w*)\}")
_ENVIRONMENT = {
    "TRITON_PRINT_AUTOTUNING": "1",
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "1000",
    "TORCHINDUCTOR_CACHE_DIR": f"{SCRATCH}/inductor",  # it prints nothing for a graph it has seen
}
_SILENCE = (
    "it printed no autotuning result: Triton is silent on a cache hit, for a kernel with one "
    "config or none tuned, and before version 3.0; Inductor, unless max-autotune misses its cache"
)


class CommandTuner(Tuner):
    _keeps_times = True

    def draft(self) -> TuningPlan:
        spec, tasks = self.spec, grid_tasks(self.spec)
        texts = [*spec.words(self._command), *spec.env.values()]
        used = {name for text in texts for _, name in _PLACEHOLDER.findall(text)} - {""}
        for name in sorted(used - {"python"}):
            if not all(name in task.shape for task in tasks):
                raise InputError(
                    f"the command has {{{name}}}, which the grid lacks: add --grid {name}=1,2,4, "
                    f"or write {{{{{name}}}}} to keep the braces"
                )
        for name in names_of(task.shape for task in tasks):
            if name not in used and len({task.shape.get(name) for task in tasks}) > 1:
                raise InputError(f"the grid has {name}, but the command has no {{{name}}} for it")
        interpreted = interprets(os.environ | spec.env) or any(
            f"{INTERPRET}=1" in text for text in texts
        )
        origin = Origin("interpreted", "cpu") if interpreted else Origin(device=self._hardware())
        _ = self.candidates  # a bad grid is refused before the run exists
        return TuningPlan(origin, tuple(tasks), table=spec.table)

    @cached_property
    def candidates(self) -> list[Point]:
        grids = read_grids(self.spec.candidates, "--candidates", self.spec.path)
        return points_of(grids) if self.spec.candidates else []

    def is_current(self, row: TableRow, plan: TuningPlan) -> bool:
        """Only a launch can tell a kernel's digest, so one is made if any input has changed."""
        return row.inputs is not None and self._inputs.are_the_same(row.inputs)

    def was_edited(self, row: TableRow, plan: TuningPlan) -> bool:
        return row.inputs is not None and self._inputs.were_edited(row.inputs)

    async def tune(self, run: Run, writer: TableWriter) -> None:
        plan, unfinished = writer.results.plan, writer.unfinished()
        # Shapes that follow each other share compiled kernels. Those that run together must not
        # share a cache: one's result would silence the other.
        lanes = run.folder.path / "triton"
        fresh_caches = (lanes / str(lane) for lane in itertools.count())
        caches: list[Path] = []
        total, done = len(plan.to_tune), len(plan.to_tune) - len(unfinished)
        hints = self.hints(plan.tasks)

        def launch(step: Step, lane: Path) -> Probe:
            forget_tunings(lane)
            job = self._job(plan.tasks[step.task], lane, hints[step.task])
            return Probe(job, partial(self._judge, run=run, job=job, lane=lane))

        def probe(step: Step) -> Probe:
            return launch(step, next(fresh_caches))

        samples = list(map(Step, dict.fromkeys(spread(unfinished))))
        health = HealthCheck(run, self.spec.check_after, Step, probe, samples, _may_be_the_device)

        async def measure(step: Step) -> Trial:
            nonlocal done
            shape = launch(step, lane := caches.pop() if caches else next(fresh_caches))
            trial = await health.trial(shape.job, step, shape.judge)
            caches.append(lane)
            done += 1
            run.progress("shapes", done, total)
            writer.shape_finished()
            return trial

        run.progress("shapes", done, total)
        await explore(run, InOrder(map(Step, unfinished)), Step, measure)
        await asyncio.to_thread(shutil.rmtree, lanes, ignore_errors=True)

    def _hardware(self) -> str:
        """Another host's is known only once a trial has run."""
        if self.spec.remote:
            return ""
        slots = slots_for(self.spec.devices, os.environ | self.spec.env).slots
        if len(models := sorted({slot.hardware for slot in slots})) > 1:
            raise InputError(f"--devices must be of one kind, not {' and '.join(models)}")
        return "".join(models)

    @property
    def _command(self) -> str:
        return self.spec.command or ""

    @cached_property
    def _inputs(self) -> ProgramInputs:
        return ProgramInputs(self.spec, self.candidates)

    def _job(self, task: Task, lane: Path, hints: list[TableRow]) -> Job:
        spec = self.spec
        values = {"python": spec.interpreter} | {
            name: self._as_typed(name, value) for name, value in task.shape.items()
        }

        def filled(text: str) -> str:
            """After the split into words, so a value is never read as anything but text."""
            return _PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], text)

        env = {**_ENVIRONMENT, _CACHE: SCRATCH if spec.remote else str(lane)}
        if self._keeps_times:
            env[_KEEP_TIMES] = "1"
        env |= {name: filled(value) for name, value in spec.env.items()}
        job = Job(label=task.label, argv=tuple(map(filled, spec.words(self._command))), env=env)
        if spec.strategy == "observe":
            return job
        request = SteeringRequest(
            self.asker(task.label),
            spec.method,
            spec.candidate_timeout,
            self.candidates,
            spec.check_outputs,
            hints,
            spec.scratch,
        )
        return steer(job, request)

    def _as_typed(self, name: str, value: Value) -> str:
        """A script that takes `false` may not take `False`."""
        axis = rf"\b{name}\s*=[^=]*?\b((?i:{value}))\b"
        typed = isinstance(value, bool) and re.search(axis, " ".join(self.spec.grid))
        return typed[1] if typed else str(value)

    def _judge(
        self, report: Report, run: Run, job: Job, lane: Path
    ) -> CommandResult | Failure | None:
        steered = Steered(report.exit)
        if (outcome := report.scratch / OUTCOME).exists():
            steered = msgspec.json.decode(outcome.read_bytes(), type=Steered)
        report.exit = steered.exit  # the program's own
        folder = report.scratch if self.spec.remote else lane
        if _CACHE in self.spec.env:
            folder = self.spec.path(self.spec.env[_CACHE])
        known = {key.kernel for key in steered.keys}
        printed = [tuning for tuning in report.all(Tuning) if tuning.kernel not in known]
        tunings = printed_tunings(printed, folder)
        forget_tunings(lane)  # or a retry would find them, and print nothing
        if steered.relaunch:
            return Failure(steered.relaunch, "crashed", relaunch=True)
        if _KEEP_TIMES in job.env.keys() - self.spec.env.keys() and _could_not_keep_times(report):
            self._keeps_times = False
            del job.env[_KEEP_TIMES]
            run.warn("Triton cannot write these configs or keys down, so winners have no times")
            return Failure("Triton could not write its times down", "crashed", relaunch=True)
        if report.thinned & {Winner, NoWinner}:
            return Failure(f"it printed over {Tuning.most_kept:,} autotuning results")
        self._warn(run, steered, bool(tunings))
        lost = [tuning for tuning in tunings if isinstance(tuning, NoWinner)]
        lost_keys = [key for key in steered.keys if not fastest_of(key.timings)]
        inputs = self._inputs.of(steered.files)
        result = CommandResult(tuple(tunings), tuple(steered.keys), steered.origin, inputs)
        if failed := [each.kernel for each in lost] + [each.kernel for each in lost_keys]:
            result = replace(result, inputs=replace(inputs, settings=""))
            if not report.ok:  # Triton goes on to launch the failed config, so the script crashes
                result = replace(result, tunings=tuple(lost), keys=tuple(lost_keys))
            disputes = (f"{key.kernel}: {key.dispute}" for key in lost_keys if key.dispute)
            return Failure(next(disputes, f"every candidate of {failed[0]} failed"), result=result)
        if not report.ok:
            return None
        return result if tunings or steered.keys else Failure(_SILENCE)

    def _warn(self, run: Run, steered: Steered, printed: bool) -> None:
        spec = self.spec
        for name in steered.observed:
            run.warn(f"the autotuner {name} chooses in a way of its own, and was only observed")
        fields = names_of(tried.config for key in steered.keys for tried in key.timings)
        for name in names_of(self.candidates if fields else ()):
            if name not in fields:
                run.warn(f"--candidates has {name}, and the configs only {', '.join(fields)}")
        if printed and (spec.strategy == "guided" or spec.candidates or spec.scratch):
            run.warn(
                "some kernels were only observed, and tried all their own configs: they use an "
                "autotuner other than Triton's, or a Python that ignores or loses PYTHONPATH"
            )


def _could_not_keep_times(report: Report) -> bool:
    """Triton writes them as JSON, and so crashes on a config or a key that holds `tl.float32`."""
    if report.ok:
        return False
    ending = "\n".join(last_lines(report.log, 500))
    return "check_disk_cache" in ending and "is not JSON serializable" in ending


def _may_be_the_device(failed: Trial) -> bool:
    """Configs that disagree have run on it."""
    keys = msgspec.convert(failed.result, CommandResult).keys if failed.result else ()
    return not any(key.dispute for key in keys)
