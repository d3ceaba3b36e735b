"""`tune --command`: any script, one process a shape, with Triton's own autotuner inside it."""

import asyncio
import itertools
import math
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.driver import TableWriter, Tuner, grid_tasks
from mpconsole.core.autotune.plan import CommandResult, Origin, Step, TuningPlan
from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.devices.slots import slots_for
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.points import Point, Value, names_of, value_of
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.health import HealthCheck, Probe, spread
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.runs.strategy import InOrder, explore
from mpconsole.core.streams.autotuning import NoWinner, TriedConfig, Tuning, Winner, concluded

_CACHE = "TRITON_CACHE_DIR"
_INTERPRET = "TRITON_INTERPRET"
_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{([A-Za-z_]\w*)\}")
_ENVIRONMENT = {
    "TRITON_PRINT_AUTOTUNING": "1",
    "TRITON_CACHE_AUTOTUNING": "1",
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "1000",
    "TORCHINDUCTOR_CACHE_DIR": f"{SCRATCH}/inductor",  # it prints nothing for a graph it has seen
}
_SILENCE = (
    "it printed no autotuning result: Triton is silent on a cache hit, for a kernel with one "
    "config or none tuned, and before version 3.0; Inductor, unless max-autotune misses its cache"
)

_SUFFIX = ".autotune.json"
_NAME_LENGTH = 150  # Triton cuts a kernel's name to this


class CommandTuner(Tuner):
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
        interpreted = (os.environ | spec.env).get(_INTERPRET) == "1" or any(
            f"{_INTERPRET}=1" in text for text in texts
        )
        origin = Origin("interpreted", "cpu") if interpreted else Origin(device=self._hardware())
        return TuningPlan(origin, tuple(tasks), table=spec.table)

    async def tune(self, run: Run, writer: TableWriter) -> None:
        plan, unfinished = writer.results.plan, writer.unfinished()
        # Shapes that follow each other share compiled kernels. Those that run together must not
        # share a cache: one's result would silence the other.
        lanes = run.folder.path / "triton"
        fresh_caches = (lanes / str(lane) for lane in itertools.count())
        caches: list[Path] = []
        total, done = len(plan.to_tune), len(plan.to_tune) - len(unfinished)

        def probe(step: Step) -> Probe:
            task, cache = plan.tasks[step.task], next(fresh_caches)
            _forget_tunings(cache)
            return Probe(
                self._job(task.label, task.shape, cache), partial(self._judge, cache=cache)
            )

        samples = list(map(Step, dict.fromkeys(spread(unfinished))))
        health = HealthCheck(run, self.spec.check_after, Step, probe, samples)

        async def measure(step: Step) -> Trial:
            nonlocal done
            task, cache = plan.tasks[step.task], caches.pop() if caches else next(fresh_caches)
            _forget_tunings(cache)
            job = self._job(task.label, task.shape, cache)
            trial = await health.trial(job, step, partial(self._judge, cache=cache))
            caches.append(cache)
            done += 1
            run.progress("shapes", done, total)
            writer.shape_finished()
            return trial

        run.progress("shapes", done, total)
        await explore(run, InOrder(map(Step, unfinished)), Step, measure)
        await asyncio.to_thread(shutil.rmtree, lanes, ignore_errors=True)

    def _hardware(self) -> str:
        """A cluster's is known only once a trial has run."""
        if self.spec.remote:
            return ""
        slots = slots_for(self.spec.devices, os.environ | self.spec.env).slots
        if len(models := sorted({slot.hardware for slot in slots})) > 1:
            raise InputError(f"--devices must be of one kind, not {' and '.join(models)}")
        return "".join(models)

    @property
    def _command(self) -> str:
        return re.sub(
            r"^\s*\{python\}", lambda _: shlex.quote(self.spec.interpreter), self.spec.command or ""
        )

    def _job(self, label: str, shape: Point, cache: Path) -> Job:
        values = {"python": self.spec.interpreter} | {
            name: self._as_typed(name, value) for name, value in shape.items()
        }

        def filled(text: str) -> str:
            """After the split into words, so a value is never read as anything but text."""
            return _PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], text)

        env = {**_ENVIRONMENT, _CACHE: SCRATCH if self.spec.remote else str(cache)}
        env |= {name: filled(value) for name, value in self.spec.env.items()}
        return Job(label=label, argv=tuple(map(filled, self.spec.words(self._command))), env=env)

    def _as_typed(self, name: str, value: Value) -> str:
        """A script that takes `false` may not take `False`."""
        axis = rf"\b{name}\s*=[^=]*?\b((?i:{value}))\b"
        typed = isinstance(value, bool) and re.search(axis, " ".join(self.spec.grid))
        return typed[1] if typed else str(value)

    def _judge(self, report: Report, cache: Path) -> CommandResult | Failure | None:
        folder = report.scratch if self.spec.remote else cache
        if _CACHE in self.spec.env:
            folder = self.spec.path(self.spec.env[_CACHE])
        tunings = with_cached_timings(_one_per_key(report.all(Tuning)), folder)
        _forget_tunings(cache)  # or a retry would find them, and print nothing
        if report.thinned & {Winner, NoWinner}:
            return Failure(f"it printed over {Tuning.most_kept:,} autotuning results")
        failed = [tuning for tuning in tunings if isinstance(tuning, NoWinner)]
        if failed:  # Triton goes on to launch the failed config, so the script crashes too
            shown = tunings if report.ok else failed
            detail = f"every candidate of {failed[0].kernel} failed"
            return Failure(detail, result=CommandResult(tunings=tuple(shown)))
        if not report.ok:
            return None
        return CommandResult(tunings=tuple(tunings)) if tunings else Failure(_SILENCE)


def _one_per_key(tunings: list[Tuning]) -> list[Tuning]:
    """Each rank tunes for itself: keep one. Before 3.4 no key is printed, so they are numbered."""
    seen: dict[tuple[str, str], Tuning] = {}
    counts: Counter[tuple[str, str, str | None]] = Counter()
    for tuning in tunings:
        counts[own := (tuning.kernel, tuning.key, tuning.rank)] += 1
        repeat = counts[own] > 1 and (not tuning.key or tuning.ms is not None)
        key = f"{tuning.key} #{counts[own]}".strip() if repeat else tuning.key
        seen.setdefault((tuning.kernel, key), replace(tuning, key=key))
    return list(seen.values())


def _forget_tunings(cache: Path) -> None:
    for file in cache_files(cache):
        file.unlink(missing_ok=True)


class _Cached(msgspec.Struct, frozen=True):
    key: list[Any]
    configs_timings: list[tuple[dict[str, Any], list[float] | float]]


def cache_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob(f"*{_SUFFIX}"))


def with_cached_timings(tunings: Sequence[Tuning], folder: Path) -> list[Winner | NoWinner]:
    cached: list[tuple[str, _Cached]] = []
    for file in cache_files(folder) if tunings else ():
        with suppress(InputError):  # a torn file costs the timings, and not the winner
            cached.append(
                (file.name.removesuffix(_SUFFIX), convert(read_json(file), _Cached, file))
            )
    timed = []
    for tuning in tunings:
        own = [entry for kernel, entry in cached if kernel == tuning.kernel[:_NAME_LENGTH]]
        for entry in own:
            if _words(entry.key) == _words(tuning.key) or (not tuning.key and len(own) == 1):
                tuning = _timed(tuning, entry)
        timed.append(concluded(tuning, tuning.config or {}))
    return timed


def _timed(tuning: Tuning, cached: _Cached) -> Tuning:
    """The stream knows why a candidate failed, and how this version spells a config."""
    printed = [*tuning.candidates, *([TriedConfig(tuning.config)] if tuning.config else [])]
    candidates = []
    for fields, times in cached.configs_timings:
        config = _config(fields)
        same = next((c for c in printed if _agree(c.config, config)), TriedConfig(config))
        median = times if isinstance(times, float) else next(iter(times), math.inf)
        if 0 < median < math.inf:
            candidates.append(TriedConfig(same.config, median))
        else:
            candidates.append(TriedConfig(same.config, failure=same.failure or "failed"))
    return msgspec.structs.replace(tuning, candidates=tuple(candidates))


def _config(fields: dict[str, Any]) -> Point:
    tuned = fields.get("kwargs")
    flat = (tuned if isinstance(tuned, dict) else {}) | fields
    return {name: value_of(str(flat[name])) for name in flat if name not in ("kwargs", "pre_hook")}


def _agree(printed: Point, cached: Point) -> bool:
    return all(printed.get(name) == cached.get(name) for name in printed.keys() | cached.keys())


def _words(key: object) -> list[str]:
    """A key is printed as a tuple, and stored as a list."""
    return re.findall(r"[\w.+-]+", str(key))
