"""`tune --replay`: a strategy on a CSV of timings, which it gets one at a time, as it asks."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from mpconsole.core.autotune.driver import TableWriter, Tuner, make_strategy
from mpconsole.core.autotune.plan import (
    HINDSIGHT,
    Hindsight,
    KernelResult,
    Origin,
    ReplayResult,
    Step,
    Task,
    Timings,
    TuningPlan,
)
from mpconsole.core.autotune.strategies import TuningSpace, TuningStrategy
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.tables import is_time, timing_rows
from mpconsole.core.points import Point, Value, is_number, key_of, value_of
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.strategy import run_trials

_FAILURES = ("", "inf", "+inf", "infinity", "nan", "failed")
_SHAPE_NAME = re.compile(
    r"[bmnk]|dtype|layout|batch(_size)?|(num_)?(tokens|heads|experts)|seq_?len|head_dim"
    r"|hidden(_size)?|in_features|index_size|kernel",
    re.IGNORECASE,
)
_CONFIG_NAME = re.compile(
    r"(block|tile|group|split|unroll).*|b[mnk]|(num_)?(warps|stages|ctas)|maxnreg|waves_per_eu"
    r"|matrix_instr_nonkdim|kpack",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TimingsFile:
    shapes: list[Point]
    configs: list[Point]
    timings: list[dict[int, float | None]]  # for each shape, ms by config; None if it failed

    def space(self, tasks: Sequence[int] | None = None) -> TuningSpace:
        offered = [list(row) for row in self.timings]
        return TuningSpace(self.shapes, self.configs, offered, tasks or range(len(offered)))

    def best_ms(self, shape: int) -> float | None:
        return min(filter(None, self.timings[shape].values()), default=None)


def read_timings(path: Path, shape_columns: Sequence[str] = ()) -> TimingsFile:
    """Repeats of one shape and config count as their median."""
    rows = timing_rows(path)
    _, header = next(rows)
    if repeated := next((name for name in header if header.count(name) > 1), None):
        raise InputError(f"{path}: the column {repeated!r} appears twice; keep one")
    time = next(place for place, name in enumerate(header) if is_time(name))
    names = [name for name in header if name and name != header[time]]
    of_shape = _shape_names(names, shape_columns, path)
    sides = [of_shape, [name for name in names if name not in of_shape]]
    places = [[header.index(name) for name in side] for side in sides]

    read = cache(_cell_value)
    shapes: dict[tuple[Value, ...], int] = {}
    configs: dict[tuple[Value, ...], int] = {}
    repeats: dict[tuple[int, int], list[float]] = {}
    for line, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(header)} columns")
        shape, config = (tuple([read(cells[place]) for place in side]) for side in places)
        pair = shapes.setdefault(shape, len(shapes)), configs.setdefault(config, len(configs))
        repeats.setdefault(pair, []).append(_ms(cells[time], path, line))
    if not repeats:
        raise InputError(f"{path} has a header and no timings")
    for side, points in zip(sides, (shapes, configs), strict=True):
        for name, values in zip(side, zip(*points, strict=True), strict=True):
            _check_column(name, values, path, of_shape=name in of_shape)

    timings: list[dict[int, float | None]] = [{} for _ in shapes]
    for (shape_number, config_number), times in repeats.items():
        ms = statistics.median([time for time in times if time < math.inf] or [math.inf])
        timings[shape_number][config_number] = ms if ms < math.inf else None
    return TimingsFile(
        [dict(zip(sides[0], shape, strict=True)) for shape in shapes],
        [dict(zip(sides[1], config, strict=True)) for config in configs],
        timings,
    )


def _shape_names(names: list[str], asked: Sequence[str], path: Path) -> list[str]:
    """Usual names of sizes, and any others that stand before the first usual name of a config."""
    if asked:
        by_lower = {name.lower(): name for name in names}
        if missing := [name for name in asked if name.lower() not in by_lower]:
            raise unknown(f"column of {path.name}", missing[0], names)
        chosen = [by_lower[name.lower()] for name in asked]
    else:
        first = next((place for place, name in enumerate(names) if _CONFIG_NAME.fullmatch(name)), 0)
        chosen = names[:first] + list(filter(_SHAPE_NAME.fullmatch, names))
    if not chosen or set(chosen) == set(names):
        raise InputError(
            f"{path}: cannot tell the shape's columns from the config's among "
            f"{', '.join(names)}: name the shape's with --shape-columns"
        )
    return [name for name in names if name in chosen]


def _cell_value(cell: str) -> Value:
    """pandas writes 16 as 16.0, and None as a blank, in a column that has both."""
    value = value_of(cell) if cell else None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_column(name: str, values: Sequence[Value], path: Path, *, of_shape: bool) -> None:
    """A config's numbers may mix with a word such as `auto`, but not with a misspelt number."""
    for value in values if any(map(is_number, values)) else ():
        if isinstance(value, str) and (of_shape or re.search(r"\d", value)):
            raise InputError(f"{path}: {name} holds numbers, and {value!r}: write a plain number")


def _ms(cell: str, path: Path, line: int) -> float:
    if cell.lower() in _FAILURES:
        return math.inf
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{path}, line {line}: is the comma in {cell} a decimal point? Use a dot")
    try:
        ms = float(cell.replace(",", "."))
    except ValueError:
        ms = math.nan
    if not ms > 0:
        raise InputError(f"{path}, line {line}: ms must be above 0, or inf if failed, not {cell!r}")
    return ms


async def replay(
    strategy: TuningStrategy,
    file: TimingsFile,
    finished: Callable[[int, Timings], object] = lambda task, timings: None,
    advanced: Callable[[], object] = lambda: None,
) -> dict[int, Timings]:
    """Answer the strategy from the file. Gives what it tried for each task, as does `finished`."""
    recorded = dict(zip(strategy.space.tasks, file.timings, strict=True))
    tried: dict[int, Timings] = {task: [] for task in recorded}

    async def look_up(step: Step) -> Trial:
        ms = None
        if step.config is None:
            finished(step.task, tried[step.task])
        else:
            ms = recorded[step.task][step.config]
            tried[step.task].append((step.config, ms))
            advanced()
        return Trial(label="", point=step, outcome="measured", result=KernelResult(ms))

    await run_trials(strategy, look_up, lambda: 1)
    return tried


def fastest(timings: Timings) -> float | None:
    return min((ms for _, ms in timings if ms), default=None)


def over_best(found: Sequence[float | None], file: TimingsFile) -> float | None:
    """The geometric mean of each shape's time over the best recorded, where one was found."""
    ratios = [ms / (file.best_ms(shape) or ms) for shape, ms in enumerate(found) if ms]
    return statistics.geometric_mean(ratios) if ratios else None


class ReplayTuner(Tuner):
    @cached_property
    def _file(self) -> TimingsFile:
        columns = (self.spec.shape_columns or "").replace(",", " ").split()
        return read_timings(self.spec.path(self.spec.replay or ""), columns)

    def draft(self) -> TuningPlan:
        name, file = self.spec.path(self.spec.replay or "").name, self._file
        return TuningPlan(
            Origin("replayed", name),
            tuple(Task(name.partition(".")[0], shape) for shape in file.shapes),
            tuple(file.configs),
            self.spec.table,
        )

    async def tune(self, run: Run, writer: TableWriter) -> None:
        """The journal gets a trial a shape. A replay is deterministic, so a resume starts over."""
        plan, unfinished = writer.results.plan, set(writer.unfinished())
        if not plan.to_tune:
            return
        file = self._part_for(plan)
        strategy = make_strategy(self.spec.strategy, file.space(plan.to_tune), self.spec.budget)

        def finished(task: int, timings: Timings) -> None:
            if task in unfinished:
                run.add_trial(_trial(plan, task, timings))
                writer.shape_finished()

        def advanced() -> None:
            budget = strategy.budget
            run.progress("replaying", min(strategy.measurements, budget - 1), budget)

        tried = await replay(strategy, file, finished, advanced)
        ratio = over_best([fastest(timings) for timings in tried.values()], file)
        run.note(HINDSIGHT, Hindsight(sum(map(len, file.timings)), ratio))

    def _part_for(self, plan: TuningPlan) -> TimingsFile:
        whole = self._file
        by_shape = dict(zip(map(key_of, whole.shapes), whole.timings, strict=True))
        shapes = [plan.tasks[number].shape for number in plan.to_tune]
        if whole.configs != list(plan.configs) or not by_shape.keys() >= set(map(key_of, shapes)):
            raise InputError(f"{self.spec.replay} has changed since this run began: rerun it")
        return TimingsFile(shapes, whole.configs, [by_shape[key_of(shape)] for shape in shapes])


def _trial(plan: TuningPlan, task: int, timings: Timings) -> Trial:
    ran = fastest(timings) is not None
    return Trial(
        label=plan.tasks[task].label,
        point=Step(task),
        outcome="measured" if ran else "no_result",
        result=ReplayResult(timings),
        detail="" if ran else f"all {len(timings)} configs tried are recorded as failed",
    )
