"""What all ways of tuning share: which shapes to tune, the table on disk, and how a run ends."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from mpconsole.core.autotune.grid import points_of, read_grids
from mpconsole.core.autotune.plan import PLAN, TableRow, Task, TuningPlan
from mpconsole.core.autotune.results import TuningResults
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.autotune.strategies import closest
from mpconsole.core.autotune.table import TunedTable, format_of, nearest_winners
from mpconsole.core.autotune.timing_cache import Asker
from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.points import key_of, label, typed_value
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.user_files import replace_file

FAILED = "failed"

_WRITING_SHARE = 0.1  # of the run's time, at most: a large table is rewritten less often


class Tuner(ABC):
    def __init__(self, spec: TuneSpec) -> None:
        self.spec = spec

    @abstractmethod
    def draft(self) -> TuningPlan:
        """The plan as far as it can be known with no device. Raises InputError for a bad spec."""

    async def plan(self, run: Run) -> TuningPlan:
        return self.draft()

    def is_current(self, row: TableRow, plan: TuningPlan) -> bool:
        """Whether a table's entry that has a digest was tuned for the kernel as it is now."""
        return row.digest == plan.digest

    def was_edited(self, row: TableRow, plan: TuningPlan) -> bool:
        """Whether the code is known to have changed since an earlier run tuned this row."""
        return row.digest not in ("", plan.digest)

    def reopens(self, task: Task) -> bool:
        """Whether a shape that the table holds has gained candidates since it was tuned."""
        return False

    def asker(self, task: str = "") -> Asker:
        spec = self.spec
        method = cache.digest(spec.method, spec.candidate_timeout)
        return Asker(cache.digest(ProcessId.own()), method, spec.fresh or bool(spec.only), task)

    def hints(self, tasks: Sequence[Task]) -> list[list[TableRow]]:
        """For each task, what won on it or near it in the table to start from."""
        if self.spec.start_from is None:
            return [[] for _ in tasks]
        return nearest_winners(self.spec.path(self.spec.start_from), tasks)

    def with_hints(self, plan: TuningPlan) -> TuningPlan:
        winners = self.hints(plan.tasks)
        configs = {key_of(row.config): row.config for rows in winners for row in rows if row.config}
        numbers = {key: closest(config, plan.configs) for key, config in configs.items()}
        tasks = (
            replace(task, hints=tuple(numbers[key_of(row.config)] for row in rows if row.config))
            for task, rows in zip(plan.tasks, winners, strict=True)
        )
        return replace(plan, tasks=tuple(tasks))

    @abstractmethod
    async def tune(self, run: Run, writer: "TableWriter") -> None:
        """Finish the tasks that are unfinished."""


def grid_tasks(spec: TuneSpec, kernel: str = "", module: str = "") -> list[Task]:
    shapes = points_of(read_grids(spec.grid, "--grid", spec.path))
    return [Task(kernel, shape, module=module) for shape in shapes]


def selector(task: Task) -> str:
    """The value of `only` that picks this task."""
    return label({"kernel": task.kernel, **task.shape} if task.kernel else task.shape)


def table_of(spec: TuneSpec, plan: TuningPlan) -> TunedTable | None:
    if plan.table is None:
        return None
    path = spec.path(plan.table)
    format = format_of(path, [task.shape for task in plan.tasks])
    # Interpreted times that are not written cannot be mixed with anything.
    return TunedTable(
        format, path, plan.tasks, plan.origin, force=spec.force or not writes(spec, plan)
    )


def writes(spec: TuneSpec, plan: TuningPlan) -> bool:
    return plan.origin.timing != "interpreted" or spec.force


def retunes(spec: TuneSpec, plan: TuningPlan) -> bool:
    """Whether its winners replace those that a table has."""
    return bool(spec.only) or plan.reopened


async def settle_plan(tuner: Tuner, run: Run) -> TuningPlan:
    """Decide what to skip, and put the plan in the journal."""
    spec, plan = tuner.spec, await tuner.plan(run)
    table = table_of(spec, plan)
    if table and writes(spec, plan):
        table.check_configs(plan.configs, plan.opaque)
    held = table.held_rows() if table else {}
    tasks = [
        replace(task, kept=_kept(tuner, plan, held.get(number, [])))
        for number, task in enumerate(plan.tasks)
    ]
    reopened = {n for n in held if not tasks[n].kept or tuner.reopens(tasks[n])}
    tasks = [replace(task, kept=()) if n in reopened else task for n, task in enumerate(tasks)]
    if spec.only:
        before = _inherited_rows(run, plan)
        edited = [
            selector(task)
            for task in tasks
            if any(tuner.was_edited(row, plan) for row in before.get(selector(task), ()))
        ]
        if edited:
            run.warn(
                f"the code has changed since the last run, so {len(edited)} shapes are retuned"
            )
        tasks = _only_chosen([*spec.only, *edited], tasks, before)
    if table and not writes(spec, plan):
        run.warn(f"{plan.table} is left as it is: interpreted times go in only with --force")
    plan = replace(plan, tasks=tuple(tasks), reopened=bool(reopened))
    run.note(PLAN, plan)
    return plan


def _kept(tuner: Tuner, plan: TuningPlan, held: list[TableRow]) -> tuple[TableRow, ...]:
    """A shape's entries that stand. Those with no digest are someone else's, and do too."""
    current = [row for row in held if row.digest and tuner.is_current(row, plan)]
    if not current and any(row.digest for row in held):
        return ()
    return tuple(
        replace(row, status="kept", detail="already in the table", inputs=None)
        for row in held
        if row in current or not row.digest
    )


def chosen_tasks(only: Sequence[str], tasks: Sequence[Task]) -> set[int]:
    """The tasks that have all the values of any one selector, such as `m=8 n=64`."""
    exact = {selector(task): number for number, task in enumerate(tasks)}
    chosen = set()
    for text in only:
        if text in exact:
            chosen.add(exact[text])
        elif text != FAILED:
            pairs = (pair.partition("=") for pair in text.replace(",", " ").split())
            wanted = {(name, typed_value(value)) for name, _, value in pairs}
            described = ({"kernel": task.kernel, **task.shape} for task in tasks)
            matches = {n for n, point in enumerate(described) if wanted <= key_of(point)}
            if not matches:
                raise InputError(f"--only {text} picks no shape: they are like {tasks[0].label}")
            chosen |= matches
    return chosen


def _only_chosen(
    only: Sequence[str], tasks: list[Task], before: dict[str, list[TableRow]]
) -> list[Task]:
    """The others are carried over from the parent run, so that the table stays whole."""
    chosen = chosen_tasks(only, tasks)
    narrowed = []
    for number, task in enumerate(tasks):
        rows = before.get(selector(task), [])
        if number in chosen or (FAILED in only and any(row.status == FAILED for row in rows)):
            narrowed.append(replace(task, kept=()))
        elif kept := tuple(rows) or task.kept:
            narrowed.append(replace(task, kept=kept))
    if all(task.kept for task in narrowed):
        raise InputError("--only failed is for a rerun of a run in which some shape failed")
    return narrowed


def _inherited_rows(run: Run, plan: TuningPlan) -> dict[str, list[TableRow]]:
    if (parent := run.parent()) is None:
        return {}
    results = TuningResults(parent)
    same_device = not results.plan.origin.clashes_with(plan.origin)
    if not same_device:
        run.warn(f"run {parent.id} was {results.plan.origin.label}: its winners are left out")
    kept = f"from run {parent.id}"
    return {
        selector(task): [
            replace(line.row, status="kept", detail=kept) if line.row.status == "done" else line.row
            for line in lines
            if line.row.status == FAILED or (line.row.has_winner and same_device)
        ]
        for task, lines in zip(results.plan.tasks, results.by_task, strict=True)
    }


class TableWriter:
    """Follows the run's results, and extends the table on disk as shapes finish."""

    def __init__(self, spec: TuneSpec, run: Run) -> None:
        self.results = TuningResults(run.state)
        self._spec, self._run = spec, run
        self._next_write = 0.0
        self._pending: asyncio.TimerHandle | None = None
        self._write_error = ""

    def unfinished(self) -> list[int]:
        self.results.update()
        lines = self.results.by_task
        return [
            n for n in self.results.plan.to_tune if lines[n][0].row.status in ("waiting", "tuning")
        ]

    def shape_finished(self) -> None:
        if self._pending is None:
            delay = max(0.0, self._next_write - time.monotonic())
            self._pending = asyncio.get_running_loop().call_later(delay, self._write_pending)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """However the work ends, the table gets every finished shape."""
        try:
            yield
        finally:
            if self._pending:
                self._pending.cancel()
            self._write_table()

    def ending(self) -> Ended:
        if self._write_error:
            raise RunError(f"{self._write_error}. The results are in the run: export them")
        plan = self.results.plan
        failed = [task for task in self.results.failed_tasks() if not plan.tasks[task].kept]
        if not failed:
            return Ended(status="done")
        rows = (line.row for line in self.results.by_task[failed[0]])
        first = next(row for row in rows if row.status == FAILED)
        count = f"{len(failed)} of {len(plan.to_tune)} shapes failed"
        return Ended(
            status="failed", reason=f"{count}; {plan.tasks[failed[0]].label}: {first.detail}"
        )

    def _write_pending(self) -> None:
        self._pending, started = None, time.monotonic()
        self._write_table()
        self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def _write_table(self) -> None:
        """Trouble with the file stops no tuning: it is tried again after the next shape."""
        self.results.update()
        spec, plan = self._spec, self.results.plan
        rows = [row for row in self.results.rows if row.status == "done"]
        try:
            table = table_of(spec, plan) if writes(spec, plan) else None
            retuned = retunes(spec, plan)
            files = table.extended(rows, self._run.state.id, retuned=retuned) if table else []
            for file in files:
                replace_file(self._run.folder, file.path, file.text)
                for note in file.notes:
                    self._run.warn(note)
            self._write_error = ""
        except (InputError, OSError) as error:
            self._write_error = f"the table could not be extended: {error}"
            self._run.warn(self._write_error)
