"""The emulator as a run uses it: each request a job, and each answer cached across runs."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import msgspec

from mpconsole.core.devices.jobs import Job, module_command
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure import protocol
from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.corpus import corpus_digest
from mpconsole.core.measure.models import has_weights
from mpconsole.core.measure.preflight import inspected, setup_key
from mpconsole.core.measure.protocol import (
    Checkpoint,
    Estimate,
    Measurement,
    Request,
    Rounding,
    Setup,
)
from mpconsole.core.precision.exports import vllm
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.levels import Levels, at_math
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.runs.intake import INTAKE, Intake
from mpconsole.core.runs.progress import UNKNOWN, Schedule
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.spec import REMOTE_SETTINGS
from mpconsole.core.runs.state import OUTLOOK

T = TypeVar("T")

_SECTION = "emulated"


class EmulatorClient:
    def __init__(
        self,
        run: Run,
        setup: Setup,
        schedule: Callable[[Estimate], Schedule] | None = None,
        *,
        rounds: bool = False,
        effort: protocol.Effort = "normal",
    ) -> None:
        """`schedule` gives the run's stages, once the worker has timed its device."""
        self._run, self._rounds, self._effort = run, rounds, effort
        self._schedule = schedule
        self.estimate: Estimate | None = None  # until a request needs the worker
        # A log may grow meanwhile, and all of a run's trials must have the same windows.
        self.setup = msgspec.structs.replace(setup, corpus_revision=corpus_digest(setup.corpus))
        self.wrote_a_copy = False  # of a checkpoint, on a host that does not share its folder
        self._further_files: list[str] = []  # that a worker on another host needs
        self._ready: asyncio.Future[None] | None = None
        self._has_noted_findings = False
        # A CPU and a GPU round their sums differently, so the place is part of the key.
        place = [socket.gethostname(), *map(run.state.values.get, ("devices", *REMOTE_SETTINGS))]
        self.key = cache.digest(setup_key(self.setup), place)

    def measure_request(self, plan: Plan, rounding: Rounding | None = None) -> protocol.Measure:
        """Of the split's first `Setup.windows`."""
        math = protocol.runs_at(plan.target) if self.setup.products == "device" else None

        def label(planned: str) -> str:
            return at_math(Precision.parse(planned), math).label

        return protocol.Measure(
            self.setup.for_target(plan.target),  # a plan may move the KV cache
            {name: label(planned) for name, planned in plan.labels.items()},
            rounded=rounding.folder if rounding else None,
            routers=label(plan.rest.label) if plan.target.casts_routers else None,
            stop=self.setup.windows,
        )

    def job(self, label: str, request: Request) -> Job:
        named = self.setup.corpus, self.setup.model, self.setup.gguf or "", *self._further_files
        return Job(
            label=label,
            argv=module_command(protocol.WORKER),
            request=request,
            attachments=tuple(filter(os.path.isabs, named)),
        )

    def on_text(self, text: Setup) -> Setup:
        """For `Measure.text`, as that corpus now stands."""
        self._further_files.append(text.corpus)
        return msgspec.structs.replace(text, corpus_revision=corpus_digest(text.corpus))

    async def describe(self, source: str) -> Described:
        """A checkpoint that trials are then to measure. Never recalled, as it may have changed."""
        self._further_files.append(source)
        await self.ready()
        job = self.job("opening the checkpoint", protocol.Describe(self.setup, source))
        return await self._run.call(job, Described)

    async def ask(
        self, label: str, request: Request, reply: type[T], lasts: Callable[[T], bool] = bool
    ) -> T:
        """An answer is cached if it `lasts`."""
        if (answer := self.recall(request, reply)) is None:
            await self.ready()
            answer = await self._run.call(self.job(label, request), reply)
            if lasts(answer):
                self.remember(request, answer)
        return answer

    def recall(self, request: Request, reply: type[T]) -> T | None:
        self._note_findings()
        return cache.load(_SECTION, self._entry(request, reply), reply)

    def remember(self, request: Request, reply: object) -> None:
        cache.store(_SECTION, self._entry(request, type(reply)), reply)

    async def ready(self) -> None:
        """Before the first request that is not cached."""
        self._note_findings()
        self._ready = self._ready or asyncio.ensure_future(self._prepare())
        await self._ready

    def _note_findings(self) -> None:
        """On first use: a search with scores of its own never reads the corpus."""
        if not self._has_noted_findings:
            self._has_noted_findings = True
            findings = inspected(self.setup.for_inspection())
            before, now = Intake.of(self._run.state), findings.intake
            if before and now and before.digest != now.digest and self._run.state.trials:
                raise InputError(f"{now.name} has changed since this run began: start a new run")
            if now != before:
                self._run.note(INTAKE, now)
            for note in findings.notes:
                self._run.warn(note)

    async def _prepare(self) -> None:
        job = self.job("estimating", protocol.Prepare(self.setup, self._rounds, self._effort))
        self.estimate = estimate = await self._run.call(job, Estimate)
        if self._schedule:
            schedule = self._schedule(estimate)
            self._run.note("estimate", estimate)
            # The schedule is for a run from its start. Midway, only the bar knows what is left.
            times = "" if self._run.state.trials else f", and {_times(schedule)}"
            self._run.note(OUTLOOK, _needs(estimate) + times)
            self._run.expect(schedule)
        for warning in estimate.warnings:
            self._run.warn(warning)
        if estimate.trial_seconds > (timeout := self._run.state.values["timeout"]):
            self._run.warn(f"a trial may take longer than the --timeout of {timeout:g} s")
        # Apart from the trials, so that a slow link does not time one out.
        if not has_weights(self.setup.model, self.setup.revision):
            await self._download()

    async def _download(self) -> None:
        """The run was planned from the model's config, which its tensors may now correct."""
        setup = self.setup.for_inspection()
        planned = inspected(setup).inventory
        job = self.job("download", protocol.Download(self.setup))
        await self._run.call(job, protocol.Downloaded)
        findings = await asyncio.to_thread(inspected, setup)
        if findings.inventory.weights != planned.weights:
            raise InputError(
                f"the tensors of {planned.name} are not as its config describes them, and this "
                "run was planned before they were downloaded: start it again, and it will use them"
            )
        for note in findings.notes:
            self._run.warn(note)

    async def measure(
        self, label: str, *requests: protocol.Measure, stage: str = "measuring"
    ) -> list[Measurement]:
        """Those that are not cached share one reading of the model."""
        known = [self.recall(request, Measurement) for request in requests]
        missing = {
            self._entry(r, Measurement): r
            for r, its in zip(requests, known, strict=True)
            if not its
        }
        fresh: dict[str, Measurement] = {}
        if missing:
            await self.ready()
            job = self.job(label, protocol.MeasureAll(tuple(missing.values()), stage))
            fresh = dict(zip(missing, await self._run.call(job, list[Measurement]), strict=True))
        for entry, measurement in fresh.items():
            cache.store(_SECTION, entry, measurement)
        answers = [
            its or fresh[self._entry(r, Measurement)]
            for r, its in zip(requests, known, strict=True)
        ]
        for note in (note for answer in answers for note in answer.notes):
            self._run.warn(note)
        return answers

    async def scores(self, levels: Levels, kv_caches: Iterable[str] = ()) -> protocol.Scores:
        high, *middle, low = (level.label for level in levels)
        request = protocol.Score(self.setup, high, low, None, tuple(middle), tuple(kv_caches))
        return await self.ask("scoring", request, protocol.Scores)

    async def round(self, plan: Plan) -> Rounding:
        """Never recalled: the worker keeps the rounded weights, and checks that they are whole."""
        high, *middle, low = (level.label for level in plan.levels)
        weights, reorders = tuple(w.name for w in plan.weights), plan.target.reorders_heads
        request = protocol.Round(
            self.setup, high, low, weights, reorders, tuple(middle), self._effort
        )
        return await self._round(request)

    async def round_levels(self, levels: dict[str, tuple[str, ...]]) -> Rounding:
        """Likewise, for llama.cpp."""
        return await self._round(protocol.RoundLevels(self.setup, levels, self._effort))

    async def _round(self, request: protocol.Round | protocol.RoundLevels) -> Rounding:
        await self.ready()
        rounding = await self._run.call(self.job("rounding", request), Rounding)
        self.key = cache.digest(self.key, rounding.digest)  # one made anew may differ
        return rounding

    async def write_checkpoint(
        self, plan: Plan, rounding: Rounding | None, folder: Path
    ) -> Checkpoint:
        """In the form that the plan's target loads."""
        if plan.target.writes_gguf:
            measure = self.measure_request(plan, rounding)
            return await self._write(protocol.WriteGguf(measure, str(folder)))
        if plan.target.packs_rounded(plan.levels[-1].weights):
            return await self.pack(plan, rounding, folder)
        assert rounding
        lowered = tuple(weight.name for weight in plan.at_last_level)
        return await self._write(
            protocol.WriteCheckpoint(self.setup, rounding.folder, lowered, str(folder))
        )

    async def write_decoy(self, folder: Path) -> Checkpoint:
        return await self._write(protocol.WriteDecoy(self.setup, str(folder)))

    async def pack(self, plan: Plan, rounding: Rounding | None, folder: Path) -> Checkpoint:
        by_dtypes, ignore = vllm.schemes(plan)
        schemes = {
            protocol.scheme_name(*dtypes): msgspec.to_builtins(scheme)
            for dtypes, scheme in by_dtypes.items()
        }
        measure = self.measure_request(plan, rounding)
        return await self._write(protocol.Pack(measure, str(folder), schemes, tuple(ignore)))

    async def sample(self, request: protocol.Sample) -> protocol.Samples:
        await self.ready()
        return await self._run.call(self.job("sampling", request), protocol.Samples)

    async def _write(
        self,
        request: protocol.WriteCheckpoint
        | protocol.WriteDecoy
        | protocol.Pack
        | protocol.WriteGguf,
    ) -> Checkpoint:
        await self.ready()
        job = replace(self.job("checkpoint", request), products=(request.folder,))
        written = await self._run.call(job, Checkpoint)
        for note in written.notes:
            self._run.warn(note)
        self.wrote_a_copy = written.folder != request.folder
        return msgspec.structs.replace(written, folder=request.folder)

    def _entry(self, request: Request, reply: type) -> str:
        # The key has the setup's content instead, but for what a plan can change.
        asked = msgspec.to_builtins(request) | {"setup": request.setup.kv_cache}
        return cache.digest(self.key, asked, reply.__name__)


def _needs(estimate: Estimate) -> str:
    held = "resident" if estimate.resident else "a block at a time"
    sizes = {
        "memory": estimate.memory,
        "download": estimate.download,
        "scratch disk": estimate.scratch,
    }
    needs = ", ".join(f"{what} {byte_size(size)}" for what, size in sizes.items() if size)
    return f"emulating on {estimate.device}, {held}; estimated {needs}"


def _times(schedule: Schedule) -> str:
    times = ", ".join(
        f"{stage} {'not known' if seconds == UNKNOWN else clock(seconds)}"
        for stage, seconds in schedule.items()
    )
    bound = "over" if UNKNOWN in schedule.values() else "about"
    return f"{bound} {clock(sum(schedule.values()))}: {times}"


def in_ranges(request: protocol.Measure, stops: Sequence[int]) -> list[protocol.Measure]:
    """Of consecutive ranges of windows, which end at these stops."""
    ranges = pairwise([0, *stops])
    return [msgspec.structs.replace(request, start=start, stop=stop) for start, stop in ranges]
