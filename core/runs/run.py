"""What a kind of run gets from the engine: slots, retries, logs and the journal."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from mpconsole.core.devices import locks
from mpconsole.core.devices.jobs import DEVICE, Executor, Job, Lease
from mpconsole.core.devices.processes import RUN_MARKER, ProcessId
from mpconsole.core.devices.vendors import device_config
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.runs.attempt import Report, Watch, attempt
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.journal import (
    Advanced,
    JournalWriter,
    Launched,
    Noted,
    Outcome,
    Queued,
    Record,
    Returned,
    Spawned,
    Trial,
    Warned,
)
from mpconsole.core.runs.progress import Schedule
from mpconsole.core.runs.recovery import evict_orphans, recover_all
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import SCHEDULE, RunState
from mpconsole.core.runs.user_files import remove_torn_writes
from mpconsole.core.streams.events import Event, KeptEvents, Progress
from mpconsole.core.streams.parser import parse_file

R = TypeVar("R", bound=Record)
T = TypeVar("T")

_PROGRESS_SECONDS = 0.5
_FREE_MOVES = 500  # of the bar by one job, beyond those that its time allows
_SALVAGE_BYTES = 1 << 26  # a longer log would hold the runner up: its trial is repeated
_MAX_LOST_HOSTS = 5
_MAX_RELAUNCHES = 32
_PROBE_BYTES = 1 << 14
_PLAIN_WATCH = Watch()


class RunWriter:
    """Appends to the journal, and keeps `state` in step with it."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.holder = locks.Holder.this_process(state.id, state.folder.mark)
        self._locked_files: set[str] = set()
        self._journal = JournalWriter(state.folder.journal)
        self._last_progress: dict[str, float] = {}

    @property
    def deleted(self) -> bool:
        return self._journal.deleted

    def write(self, record: R, *, durable: bool = False) -> R:
        written = self._journal.append(record)
        if durable:
            self._journal.sync()
        self.state.apply(written)
        return cast(R, written)

    def note(self, name: str, value: object) -> None:
        """Keep a fact with the run, for `RunState.fact`."""
        self.write(Noted(name=name, value=msgspec.Raw(msgspec.json.encode(value))))

    def warn(self, text: str) -> None:
        if self._journal.shown(text) not in self.state.warnings:
            self.write(Warned(text=text))

    def progress(self, label: str, done: float, total: float) -> None:
        """Move the progress bar. Call it as often as you like."""
        now, last = time.monotonic(), next(reversed(self.state.stages), None)
        due = now - self._last_progress.get(label, 0.0) >= _PROGRESS_SECONDS
        if due or done >= total or last != self._journal.shown(label):
            self._last_progress[label] = now
            self.write(Advanced(label=label, done=done, total=total))

    def expect(self, schedule: Schedule) -> None:
        """Name the run's stages, by the labels under which they will report their progress."""
        if (rounded := {k: round(v, 3) for k, v in schedule.items()}) != self.state.schedule:
            self.note(SCHEDULE, rounded)

    def spawned(self, child: ProcessId) -> None:
        self.write(Spawned(child=child))

    def waiting(self, reason: str) -> None:
        if self._journal.shown(reason) != self.state.reason:
            self.write(Queued(reason=reason))

    async def lock(self, names: Mapping[str, str]) -> dict[str, int]:
        async def meanwhile(name: str, holder: locks.Holder | None) -> None:
            self.waiting(locks.wait_reason(names[name], holder))
            if holder:
                await asyncio.to_thread(evict_orphans, holder)

        descriptors = await locks.acquire(names, self.holder, meanwhile)
        self.waiting("")
        return descriptors

    async def lock_file(self, path: Path) -> None:
        """Queue behind other runs that write this file. Call it before the first job."""
        if (name := f"file-{cache.digest(str(path.resolve()))}") not in self._locked_files:
            await self.lock({name: str(path)})
            self._locked_files.add(name)
            await asyncio.to_thread(recover_all)  # a killed run's trial may still be in it
            remove_torn_writes(path)


@dataclass(frozen=True)
class Failure:
    """A judge's own account of a trial without a result. No retry follows."""

    detail: str
    outcome: Outcome = "no_result"
    result: Any = None
    relaunch: bool = False  # it has learnt what to avoid, so the next launch will get further


# Gives a job's result as JSON-like data or a struct, a Failure, or None to leave the cause and
# the retry to the engine. It raises InputError or RunError to stop the whole run.
Judge = Callable[[Report], Any]
# Runs a job once more on a trial's slots, and records no trial. None if their host was lost.
Recheck = Callable[[Job, Judge], Awaitable[Trial | None]]
Afterwards = Callable[[Trial, Recheck], Awaitable[None]]


class Run:
    def __init__(self, spec: RunSpec, writer: RunWriter, executor: Executor) -> None:
        self.state = writer.state
        self.folder = writer.state.folder
        self.note = writer.note
        self.warn = writer.warn
        self.progress = writer.progress
        self.expect = writer.expect
        self.lock_file = writer.lock_file
        self._spec = spec
        self._mark = self.folder.mark
        self._writer = writer
        self._executor = executor
        self._last_job = max(self.state.jobs, default=0)
        # A job that was cut short by a cancel or a kill may have left its card hung too.
        self._suspect = {launch.device for launch in self.state.abandoned}

    @property
    def width(self) -> int:
        """How many one-slot jobs can run at once."""
        return self._executor.width

    @property
    def widest(self) -> int:
        """The most slots that one job can have: they are all on one host."""
        return self._executor.widest

    def parent(self) -> RunState | None:
        """The run that this one is a rerun of, unless that has been deleted."""
        try:
            return RunState.load(find_folder(self.state.parent or ""))
        except InputError:
            return None

    async def trial(
        self,
        job: Job,
        point: object,
        judge: Judge,
        watch: Watch = _PLAIN_WATCH,
        *,
        then: Afterwards | None = None,
    ) -> Trial:
        """Measure a point, with the run's timeout, retries and reset. It is on disk on return.

        `then` is called with the trial while its slots are still held.
        """
        job = self._timed(job)
        point = msgspec.json.decode(msgspec.json.encode(point))

        def conclude(trial: Trial) -> Trial:
            return self._writer.write(trial, durable=True)

        if salvaged := self._salvage(point, judge, watch):
            return conclude(salvaged)
        if detail := self._misfit(job):
            return conclude(Trial(label=job.label, point=point, outcome="no_result", detail=detail))
        return await self._with_retries(job, point, judge, watch, conclude, then)

    async def call(self, job: Job, reply: type[T], watch: Watch = _PLAIN_WATCH) -> T:
        """Have a worker prepare something. This is no trial, and the run stops if it fails."""

        def judge(report: Report) -> Any:
            if report.exit.bad_input:
                raise InputError(report.exit.error)
            return [report.exit.reply] if report.ok else None

        ended = await self._unrecorded(job, judge, watch)
        if not ended.measured:
            raise RunError(f"{job.label} failed: {ended.detail}")
        return msgspec.convert(ended.result[0], reply)

    async def check(self, job: Job, judge: Judge, watch: Watch = _PLAIN_WATCH) -> Trial:
        """Run a job as `trial` would, but record no trial."""
        return await self._unrecorded(self._timed(job), judge, watch)

    async def _unrecorded(self, job: Job, judge: Judge, watch: Watch) -> Trial:
        def conclude(trial: Trial) -> Trial:
            self._writer.write(Returned(job=trial.job or 0, failure=trial.detail))
            return trial

        if detail := self._misfit(job):
            raise InputError(f"{job.label}: {detail}")
        return await self._with_retries(job, None, judge, watch, conclude)

    def add_trial(self, trial: Trial) -> Trial:
        """Add a trial that needed no process: replayed, reused or skipped."""
        return self._writer.write(trial)

    def _timed(self, job: Job) -> Job:
        return replace(job, timeout=job.timeout or self._spec.timeout)

    def _misfit(self, job: Job) -> str:
        fits = job.slots <= self.widest
        return "" if fits else f"it needs {job.slots} devices on one host, and has {self.widest}"

    async def _with_retries(
        self,
        job: Job,
        point: object,
        judge: Judge,
        watch: Watch,
        conclude: Callable[[Trial], Trial],
        then: Afterwards | None = None,
    ) -> Trial:
        """Attempt a job until it gives a result, or may not be tried again."""
        retries = self._spec.retries if job.retries is None else job.retries
        attempts = losses = relaunches = 0
        while True:
            async with self._executor.lease(job.slots) as lease:
                if lease.name in self._suspect:
                    self._suspect.remove(lease.name)
                    await self._reset(lease)
                number, report = await self._attempt(lease, job, point, watch)
                if report.exit.lost and losses < _MAX_LOST_HOSTS:
                    losses += 1
                    self._suspect.add(lease.name)
                    self._writer.write(Returned(job=number, failure="its host was lost"))
                    continue
                attempts += 1
                verdict = self._judged(number, judge, report)
                trial = _trial(self.state.jobs[number], report, verdict, attempts)
                if not trial.measured:
                    self._check_room()
                final = verdict is not None or report.exit.bad_input
                final |= attempts - relaunches > retries
                if isinstance(verdict, Failure) and verdict.relaunch:
                    relaunches += 1
                    final = relaunches > _MAX_RELAUNCHES
                if final:
                    trial = conclude(trial)
                else:
                    self._writer.write(Returned(job=number, failure=trial.detail))
                if not (report.ok or report.exit.bad_input or report.exit.lost):
                    await self._reset(lease)
                if final:
                    if then:
                        await then(trial, partial(self._recheck, lease))
                    return trial

    async def _recheck(self, lease: Lease, job: Job, judge: Judge) -> Trial | None:
        number, report = await self._attempt(lease, self._timed(job), None, _PLAIN_WATCH)
        trial = _trial(self.state.jobs[number], report, self._judged(number, judge, report), 1)
        self._writer.write(Returned(job=number, failure=trial.detail))
        if report.exit.lost:
            return None
        if not trial.measured:
            await self._reset(lease)
        return trial

    async def _attempt(
        self, lease: Lease, job: Job, point: object, watch: Watch
    ) -> tuple[int, Report]:
        env = {**self._spec.env, **job.env, RUN_MARKER: self._mark}
        cwd, request = job.cwd or self._spec.workdir, msgspec.to_builtins(job.request)
        placed = await lease.stage(replace(job, env=env, cwd=cwd, request=request))
        number = self._last_job = self._last_job + 1
        self._writer.write(
            Launched(
                job=number, label=job.label, device=lease.name, hardware=lease.hardware, point=point
            )
        )

        started, moves = time.monotonic(), 0

        def on_event(event: Event) -> None:
            nonlocal moves
            if watch.moves_bar and isinstance(event, Progress):
                before = self.state.revision
                if moves < _FREE_MOVES + (time.monotonic() - started) / _PROGRESS_SECONDS:
                    self.progress(event.label, event.done, event.total)
                moves += self.state.revision - before
            watch.on_event(event)

        report = Report(self.folder.log(number), self.folder.scratch(number))
        await attempt(lease, placed, report, replace(watch, on_event=on_event))
        return number, report

    def _judged(self, number: int, judge: Judge, report: Report) -> Any:
        try:
            return judge(report)
        except (InputError, RunError) as error:
            self._writer.write(Returned(job=number, failure=str(error)))
            raise
        finally:
            shutil.rmtree(report.scratch, ignore_errors=True)

    async def _reset(self, lease: Lease) -> None:
        """A job that crashed or was killed may have left its card hung."""
        if self._spec.reset_command is None:
            return
        words = self._spec.words(self._spec.reset_command)
        argv = tuple(word.replace("{device}", DEVICE) for word in words)
        unset = device_config().renumbering if argv != tuple(words) else ()
        job = Job(label="reset", argv=argv, unset=unset, timeout=self._spec.reset_timeout)
        number, report = await self._attempt(lease, job, None, _PLAIN_WATCH)
        self._writer.write(Returned(job=number))
        if not report.ok:
            self.warn(f"the reset command failed: {report.failure()[1]}")

    def _check_room(self) -> None:
        """A job that could not write its log has not failed. Raises OSError on a full disk."""
        probe = self.folder.path / "probe"
        try:
            probe.write_bytes(bytes(_PROBE_BYTES))
        finally:
            probe.unlink(missing_ok=True)

    def _salvage(self, point: object, judge: Judge, watch: Watch) -> Trial | None:
        """The result that an attempt printed before its runner could record it."""
        for launch in self.state.abandoned if watch.settled_by else ():
            log = self.folder.log(launch.job)
            if launch.point != point or not log.exists() or log.stat().st_size > _SALVAGE_BYTES:
                continue
            kept = KeptEvents()
            for event in parse_file(log, watch.recognisers()):
                kept.add(event)
            seconds = max(0.0, min(log.stat().st_mtime, time.time()) - launch.at)
            report = Report(log, self.folder.scratch(launch.job), seconds=seconds)
            report.take(kept)
            if not any(isinstance(event, watch.settled_by) for event in report.events):
                continue
            with suppress(InputError, RunError):  # the user may have mended the cause since
                if (trial := _trial(launch, report, judge(report), 1)).measured:
                    return trial
        return None


def _trial(launch: Launched, report: Report, verdict: Any, attempts: int) -> Trial:
    if verdict is None:
        outcome, detail = report.failure()
        verdict = Failure(detail, outcome)
    failed = isinstance(verdict, Failure)
    return Trial(
        label=launch.label,
        point=launch.point,
        outcome=verdict.outcome if failed else "measured",
        result=verdict.result if failed else verdict,
        detail=verdict.detail if failed else "",
        seconds=round(report.seconds, 4),
        job=launch.job,
        device=launch.device,
        hardware=launch.hardware,
        attempts=attempts,
    )
