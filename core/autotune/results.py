"""A tuning run's table, worked out from its journal: as data, in words and as JSON."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.pinned import retuning_keys
from mpconsole.core.autotune.plan import (
    HINDSIGHT,
    PLAN,
    CommandResult,
    ConfigTiming,
    Hindsight,
    KernelResult,
    KeyTuning,
    Origin,
    ReplayResult,
    Step,
    TableRow,
    TuningPlan,
    fastest_of,
    kernel_names,
)
from mpconsole.core.autotune.printed import opaque_fields
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.points import Point, PointKey, key_of, label, varying_names
from mpconsole.core.runs.comparison import Comparison, Line, Quantity, quantity_lines, time_curves
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.autotuning import Tuning


@dataclass
class RowHistory:
    """A row, with what led to it."""

    task: int
    row: TableRow
    tries: list[ConfigTiming] = field(default_factory=list)
    job: int | None = None  # whose log best explains the row
    baselines: dict[str, float] = field(default_factory=dict)
    _places: dict[PointKey, int] = field(default_factory=dict)  # in `tries`

    @property
    def measurements(self) -> int:
        """Configs that this run was first to try, failed ones too."""
        return sum(not tried.reused for tried in self.tries)

    @property
    def best(self) -> ConfigTiming | None:
        place = self._places.get(key_of(self.row.config or {}))
        return None if place is None else self.tries[place]

    def add(self, tried: ConfigTiming) -> None:
        place, rivals = self._places.setdefault(key_of(tried.config), len(self.tries)), self.tries
        if place < len(self.tries):
            self.tries[place] = self.tries[place].again(tried)
        else:
            self.tries.append(tried)
            rivals = [*filter(None, [self.best]), tried]
        row, best = self.row, fastest_of(rivals)
        row.config, row.ms = (best.config, best.ms) if best else (None, None)
        self.job = (best or tried).job
        row.speedups = {name: ms / row.ms for name, ms in self.baselines.items() if row.ms}


class TuningResults:
    def __init__(self, state: RunState) -> None:
        self.state = state
        self.plan = TuningPlan(Origin(), ())
        self.by_task: list[list[RowHistory]] = []
        self._trials: list[Trial] | None = None
        self._read = 0
        self._running: set[int] = set()
        self._changed: set[int] = set()
        self.update()

    @property
    def lines(self) -> list[RowHistory]:
        return [line for lines in self.by_task for line in lines]

    @property
    def rows(self) -> list[TableRow]:
        return [line.row for line in self.lines]

    @property
    def measurements(self) -> int:
        return sum(line.measurements for line in self.lines)

    @property
    def reused(self) -> int:
        return sum(len(line.tries) for line in self.lines) - self.measurements

    @property
    def retimings(self) -> int:
        """Further times of configs that were close to winning."""
        tries = (tried for line in self.lines for tried in line.tries if tried.times)
        return sum(len(tried.times) - (not tried.reused) for tried in tries)

    def counts(self) -> Counter[str]:
        return Counter(line.row.status for line in self.lines)

    def failed_tasks(self) -> list[int]:
        return list(dict.fromkeys(line.task for line in self.lines if line.row.status == "failed"))

    def update(self) -> None:
        """Take in what the state has gained."""
        # A resume that retries failures gives the state a new list of trials.
        if self._trials is not self.state.trials or not self.plan.tasks:
            self._start_again()
            self._changed = set(range(len(self.by_task)))
        for trial in self.state.trials[self._read :]:
            self._changed.add(self._take(trial))
        self._read = len(self.state.trials)
        self._changed |= self._mark_running()

    def take_changes(self) -> set[int]:
        """The tasks that changed since the last call, whoever called `update` meanwhile."""
        self.update()
        changed, self._changed = self._changed, set()
        return changed

    def _start_again(self) -> None:
        self.plan = self.state.fact(PLAN, TuningPlan) or self.plan
        self._trials, self._read, self._running = self.state.trials, 0, set()
        self.by_task = [_first_lines(self.plan, number) for number in range(len(self.plan.tasks))]

    def _mark_running(self) -> set[int]:
        jobs = {job.point["task"]: job.job for job in self.state.running.values() if job.point}
        changed, self._running = self._running ^ jobs.keys(), set(jobs)
        for task in changed | self._running:
            line = self.by_task[task][0]
            if line.row.status in ("waiting", "tuning"):
                line.row.status = "tuning" if task in jobs or line.measurements else "waiting"
                line.job = line.job if line.tries else jobs.get(task, line.job)
        return changed

    def _take(self, trial: Trial) -> int:
        step = msgspec.convert(trial.point, Step)
        line = self.by_task[step.task][0]
        if step.config is not None:
            self._take_timing(line, self.plan.configs[step.config], trial)
        elif trial.result and self.plan.origin.timing != "replayed":
            self._take_tunings(line, trial)
        else:
            for config, ms in msgspec.convert(trial.result or {}, ReplayResult).timings:
                failure = "" if ms else "recorded as failed"
                line.add(ConfigTiming(self.plan.configs[config], ms, failure))
            line.row.status = "done" if trial.measured else "failed"
            line.row.detail, line.job = trial.detail, trial.job or line.job
        return step.task

    def _take_timing(self, line: RowHistory, config: Point, trial: Trial) -> None:
        result = msgspec.convert(trial.result or {}, KernelResult)
        line.row.status = "tuning"
        line.baselines |= result.baselines
        if result.whole_shape:
            line.row.detail = trial.detail
        times = () if result.ms is None else (result.ms,)
        tried = ConfigTiming(config, result.ms, trial.detail, trial.job, times)
        line.add(replace(tried, registers=result.registers, spills=result.spills))

    def _take_tunings(self, line: RowHistory, trial: Trial) -> None:
        result, place = msgspec.convert(trial.result, CommandResult), (line.task, line.row.shape)
        if self._is_our_device(trial.hardware):
            self._adopt(result.origin)
            self.by_task[line.task] = [
                *(_steered_history(key, *place, trial.job) for key in result.keys),
                *(_history_of(tuning, *place, trial.job) for tuning in result.tunings),
            ]
            for row in (each.row for each in self.by_task[line.task]):
                row.inputs = result.inputs
                if result.inputs and not row.digest:  # only a steered kernel gives its own
                    row.digest = result.inputs.contents
        else:
            line.row.status, line.job = "failed", trial.job
            line.row.detail = f"ran on {trial.hardware}, and the rest on {self.plan.origin.device}"

    def _adopt(self, found: Origin | None) -> None:
        """A program may turn the interpreter on itself."""
        if found and self.plan.origin.timing == "measured":
            own = replace(self.plan.origin, triton=found.triton)
            self.plan = replace(self.plan, origin=found if found.timing == "interpreted" else own)

    def _is_our_device(self, hardware: str) -> bool:
        """A command's device is the first one named. A cluster, or a resume, may bring another."""
        origin = self.plan.origin
        if hardware and not origin.device:
            self.plan = replace(self.plan, origin=replace(origin, device=hardware))
        return origin.timing != "measured" or hardware in ("", self.plan.origin.device)


def tuning_results(state: RunState) -> TuningResults:
    """Up to date. A follower asks after each trial, and pays only for that one."""
    results = state.derived(TuningResults)
    results.update()
    return results


def _first_lines(plan: TuningPlan, number: int) -> list[RowHistory]:
    if (task := plan.tasks[number]).kept:
        return [RowHistory(number, row) for row in task.kept]
    row = replace(task.row, digest=plan.digest, opaque=plan.opaque)
    line = RowHistory(number, row, baselines=dict(task.baselines))
    for tried in task.reused:
        line.add(tried)
    return [line]


def _steered_history(key: KeyTuning, task: int, shape: Point, job: int | None) -> RowHistory:
    row = TableRow(
        kernel=key.kernel,
        module=key.module,
        shape=shape,
        key=key.printed_key,
        kernel_key=key.key,
        digest=key.source,
        opaque=key.opaque,
    )
    line = RowHistory(task, row)
    for tried in key.timings:
        line.add(replace(tried, job=job))
    row.status = "done" if row.config else "failed"
    row.detail = "" if row.config else key.dispute or every_candidate_failed(line.tries)
    return line


def _history_of(tuning: Tuning, task: int, shape: Point, job: int | None) -> RowHistory:
    tries = [
        ConfigTiming(tried.config, tried.ms, tried.failure, job) for tried in tuning.candidates
    ]
    row = TableRow(
        kernel=tuning.kernel, shape=shape, key=tuning.key, config=tuning.config, ms=tuning.ms
    )
    if tuning.config is None:
        row.status, row.detail = "failed", every_candidate_failed(tries)
    else:
        row.status, row.opaque = "done", opaque_fields(tuning)
        tries = tries or [ConfigTiming(tuning.config, tuning.ms, job=job)]
    return RowHistory(task, row, tries, job)


def every_candidate_failed(tries: list[ConfigTiming]) -> str:
    causes = Counter(tried.failure for tried in tries if tried.failure).most_common(1)
    return f"all {len(tries)} candidates failed" + "".join(f": {cause}" for cause, _ in causes)


def milliseconds(ms: float | None) -> str:
    return "" if ms is None else f"{ms:.4g}" if ms < 1000 else f"{ms:.0f}"


def document(results: TuningResults) -> dict[str, Any]:
    origin, hindsight = results.plan.origin, results.state.fact(HINDSIGHT, Hindsight)
    known = bool(results.plan.tasks)
    return {
        "timing": origin.timing if known else None,
        "device": origin.device or None,
        "measurements": results.measurements,
        "reused": results.reused,
        "retimings": results.retimings,
        "shapes": len(results.plan.tasks),
        "table": [_winner(line) for line in results.lines if line.row.has_winner],
        "failed": [
            {**_whose(row), "cause": row.detail} for row in results.rows if row.status == "failed"
        ],
        "retuning": retuning_keys(results.rows),
        "table_path": results.plan.table,
        "recorded": hindsight.recorded if hindsight else None,
        "over_best": hindsight.over_best if hindsight else None,
    }


def summary(results: TuningResults) -> list[str]:
    if not results.plan.tasks:
        return []
    counts, plan = results.counts(), results.plan
    parts = [f"{counts['done']} of {counts.total()} tuned"]
    parts += [f"{counts[status]} {status}" for status in ("kept", "failed") if counts[status]]
    lines = [f"{', '.join(parts)}; {results.measurements:,} measurements, {plan.origin.label}"]
    if results.reused:
        lines.append(f"{results.reused:,} timings reused from earlier runs; --fresh repeats them")
    if results.retimings:
        lines.append(f"close winners were timed {results.retimings:,} more times")
    if unchecked := sum(map(_is_unchecked, results.rows)):
        lines.append(f"the outputs of {unchecked} winners were not checked")
    if spilling := sum(bool(line.best and line.best.spills) for line in results.lines):
        lines.append(f"{spilling} of the winners spill registers")
    for kernel, names in retuning_keys(results.rows).items():
        lines += [
            f"{kernel} tunes again for every new {name} ({len(sizes)} seen, {sizes[0]} to "
            f"{sizes[-1]}): key it on a bucket, such as the next power of two, or pin it"
            for name, sizes in names.items()
        ]
    hindsight = results.state.fact(HINDSIGHT, Hindsight)
    if hindsight and hindsight.over_best:
        share = results.measurements / hindsight.recorded
        lines.append(
            f"{hindsight.over_best - 1:.2%} slower than the best recorded (geometric mean), "
            f"with {share:.2%} of the {hindsight.recorded:,} recorded measurements"
        )
    if speedups := _mean_speedups(results.rows):
        lines.append(f"speed-up (geometric mean, {plan.origin.timing}): {speedups}")
    return lines


def _is_unchecked(row: TableRow) -> bool:
    """A command's winner: one that was only observed, for example."""
    checked = row.kernel_key is not None and row.kernel_key.checked
    return row.status == "done" and row.inputs is not None and not checked


def comparison(runs: Sequence[TuningResults]) -> Comparison:
    """Of the shapes that have a winner in every run."""
    won = [_winners_by_name(run.rows) for run in runs]
    shared = {key: [each[key] for each in won] for key in won[0] if all(key in e for e in won)}
    timings = [run.plan.origin.timing for run in runs]
    kernels = len({kernel for kernel, _, _ in shared})
    changed = []
    for (kernel, shape, key), rows in shared.items():
        configs = [essentials(row.config or {}) for row in rows]
        if names := varying_names(configs):
            what = " ".join(filter(None, (kernel * (kernels > 1), shape, key)))
            texts = [label({name: config.get(name) for name in names}) for config in configs]
            times = [_with_unit(row.ms) if row.ms else "" for row in rows]
            changed.append(Line(what or kernel, texts, times, [row.config for row in rows]))
    timed = [[row.ms or 0 for row in rows] for rows in shared.values()]
    means = map(statistics.geometric_mean, zip(*filter(all, timed), strict=True))
    overall = [
        Line("timed", [run.plan.origin.label for run in runs]),
        *quantity_lines([[Quantity("geometric mean", mean, _with_unit)] for mean in means]),
    ]
    curves = time_curves("shape", timed, f"ms, {' or '.join(dict.fromkeys(timings))}")
    return Comparison({"times": overall, "winners": changed}, curves)


def _winners_by_name(rows: list[TableRow]) -> dict[tuple[str, str, str], TableRow]:
    names = kernel_names(rows)
    winners = (row for row in rows if row.has_winner)
    return {(names[row.module, row.kernel], label(row.shape), row.key): row for row in winners}


def _with_unit(ms: float) -> str:
    return f"{milliseconds(ms)} ms"


def winner_texts(rows: list[TableRow]) -> list[str]:
    names, texts = kernel_names(rows), []
    for row in rows:
        time = f"{milliseconds(row.ms)} ms with " if row.ms else ""
        winner = f"best is {time}{label(essentials(row.config))}" if row.config else row.detail
        texts.append(f"{names[row.module, row.kernel]} {row.key}".strip() + f": {winner}")
    return texts


def _whose(row: TableRow) -> dict[str, Any]:
    return {
        "kernel": row.kernel or None,
        "module": row.module or None,
        "shape": row.shape,
        "key": row.key or None,
    }


def _winner(line: RowHistory) -> dict[str, Any]:
    row, best = line.row, line.best
    usage = {"registers": best.registers, "spills": best.spills} if best and best.registers else {}
    ran = (tried for tried in line.tries if tried.ms and row.kernel_key)
    timings = [{"config": tried.config, "ms": tried.ms, "reused": tried.reused} for tried in ran]
    return {
        **_whose(row),
        "config": row.config,
        "ms": row.ms,
        "speedups": row.speedups,
        "status": row.status,
        "measurements": line.measurements,
        **usage,
        **({"timings": timings} if row.kernel_key else {}),
        "failures": [
            {"config": tried.config, "cause": tried.failure}
            for tried in line.tries
            if tried.failure
        ],
    }


def _mean_speedups(rows: list[TableRow]) -> str:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for name, ratio in row.speedups.items():
            ratios.setdefault(name, []).append(ratio)
    return ", ".join(
        f"{statistics.geometric_mean(values):.3g}x over {name}" for name, values in ratios.items()
    )
