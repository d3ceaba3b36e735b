"""The emulator as a run uses it: each request a job, and each answer cached across runs."""

import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from mpconsole.core.devices.jobs import Job, module_command
from mpconsole.core.files import cache
from mpconsole.core.measure import protocol
from mpconsole.core.measure.models import local_folder, weight_bytes
from mpconsole.core.measure.preflight import setup_key
from mpconsole.core.measure.protocol import Measurement, Request, Rounding, Setup, Split
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.levels import Levels, at_math
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.run import Run

T = TypeVar("T")

_SECTION = "emulated"


class EmulatorClient:
    def __init__(self, run: Run, setup: Setup) -> None:
        self._run = run
        self._setup = setup
        # A CPU and a GPU round their sums differently, so the place is part of the key.
        place = [socket.gethostname(), run.state.values["devices"], run.state.values["ray"]]
        self._key = cache.digest(setup_key(setup), place)

    def measure_request(
        self, plan: Plan, rounding: Rounding | None = None, split: Split = "search"
    ) -> protocol.Measure:
        math = protocol.runs_at(plan.target) if self._setup.products == "device" else None
        return self._request(plan, rounding, split, math)

    def job(self, label: str, request: Request) -> Job:
        return Job(
            label=label,
            argv=module_command(protocol.WORKER),
            request=msgspec.to_builtins(request),
            attachments=tuple(filter(os.path.isabs, (self._setup.corpus, self._setup.model))),
        )

    def recall(self, request: Request, reply: type[T]) -> T | None:
        return cache.load(_SECTION, self._entry(request, reply), reply)

    def remember(self, request: Request, reply: object) -> None:
        cache.store(_SECTION, self._entry(request, type(reply)), reply)

    async def download(self) -> None:
        """Apart from the trials, so that a slow link does not time one out."""
        folder = local_folder(self._setup.model, self._setup.revision)
        if folder is None or weight_bytes(folder) is None:
            job = self.job("download", protocol.Download(self._setup))
            await self._run.call(job, protocol.Downloaded)

    async def measure(self, plan: Plan, rounding: Rounding | None, split: Split) -> Measurement:
        return await self._measure(split, self.measure_request(plan, rounding, split))

    async def measure_as_device(
        self, plan: Plan, rounding: Rounding | None, split: Split
    ) -> Measurement | None:
        """With the products that the toolchain really runs. None if `measure` uses them anyway."""
        request = self._request(plan, rounding, split, protocol.runs_at(plan.target))
        if request == self.measure_request(plan, rounding, split):
            return None
        return await self._measure(f"{split}, as the device", request)

    async def scores(self, levels: Levels, kv_caches: Iterable[str] = ()) -> protocol.Scores:
        high, *middle, low = (level.label for level in levels)
        request = protocol.Score(self._setup, high, low, None, tuple(middle), tuple(kv_caches))
        return await self._ask("scoring", request, protocol.Scores)

    async def round(self, plan: Plan) -> Rounding:
        """Never recalled: the worker keeps the rounded weights, and checks that they are whole."""
        high, *middle, low = (level.label for level in plan.levels)
        weights, reorders = tuple(w.name for w in plan.weights), plan.target.reorders_heads
        request = protocol.Round(self._setup, high, low, weights, reorders, tuple(middle))
        return await self._run.call(self.job("rounding", request), Rounding)

    async def write_checkpoint(self, plan: Plan, rounding: Rounding, folder: Path) -> None:
        low = plan.levels[-1].weights
        lowered = tuple(w.name for w in plan.lowered if plan.precisions[w.name].weights == low)
        request = protocol.WriteCheckpoint(self._setup, rounding.folder, lowered, str(folder))
        await self._run.call(self.job("checkpoint", request), protocol.Checkpoint)

    def _request(
        self, plan: Plan, rounding: Rounding | None, split: Split, math: Precision | None
    ) -> protocol.Measure:
        """With `math`, every matmul has its fidelity and flags."""

        def label(planned: str) -> str:
            return at_math(Precision.parse(planned), math).label

        return protocol.Measure(
            self._setup.for_target(plan.target),  # a plan may move the KV cache
            {name: label(planned) for name, planned in plan.labels.items()},
            split,
            rounded=rounding.folder if rounding else None,
            routers=label(plan.rest.label) if plan.target.casts_routers else None,
        )

    async def _measure(self, label: str, request: protocol.Measure) -> Measurement:
        measurement = await self._ask(label, request, Measurement)
        for note in measurement.notes:
            self._run.warn(note)
        return measurement

    async def _ask(self, label: str, request: Request, reply: type[T]) -> T:
        answer = self.recall(request, reply)
        if answer is None:
            answer = await self._run.call(self.job(label, request), reply)
            self.remember(request, answer)
        return answer

    def _entry(self, request: Request, reply: type) -> str:
        # The key has the setup's content instead, but for what a plan can change.
        asked = msgspec.to_builtins(request) | {"setup": request.setup.kv_cache}
        return cache.digest(self._key, asked, reply.__name__)
