"""Which shapes a run tunes: those asked for, less those that its table or its parent holds."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from mpconsole.core.autotune.grid import points_of, read_grids
from mpconsole.core.autotune.plan import PLAN, Plan, Row, Task
from mpconsole.core.autotune.points import key_of, label, value_of
from mpconsole.core.autotune.sheet import Sheet
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.autotune.tables.table import Table, format_of
from mpconsole.core.errors import InputError
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.state import RunState

FAILED = "failed"


def grid_tasks(spec: TuneSpec, kernel: str = "") -> list[Task]:
    return [Task(kernel, shape) for shape in points_of(read_grids(spec.grid, "--grid", spec.path))]


def selector(task: Task) -> str:
    """The value of `only` that picks this task."""
    return label({"kernel": task.kernel, **task.shape} if task.kernel else task.shape)


def table_of(spec: TuneSpec, plan: Plan) -> Table | None:
    if plan.table is None:
        return None
    path = spec.path(plan.table)
    format = format_of(path, [task.shape for task in plan.tasks])
    # Interpreted times that are not written cannot be mixed with anything.
    return Table(format, path, plan.tasks, plan.origin, force=spec.force or not writes(spec, plan))


def writes(spec: TuneSpec, plan: Plan) -> bool:
    return plan.origin.timing != "interpreted" or spec.force


def settle_plan(spec: TuneSpec, run: Run, plan: Plan) -> Plan:
    """Decide what to skip, and put the plan in the journal."""
    table = table_of(spec, plan)
    held = {
        number: [replace(row, status="kept", detail="already in the table") for row in rows]
        for number, rows in (table.held_rows() if table else {}).items()
    }
    tasks = [replace(task, kept=tuple(held.get(n, ()))) for n, task in enumerate(plan.tasks)]
    if spec.only:
        tasks = _only_chosen(spec.only, tasks, _parent_rows(run, plan))
    if table and not writes(spec, plan):
        run.warn(f"{plan.table} is left as it is: interpreted times go in only with --force")
    plan = replace(plan, tasks=tuple(tasks))
    run.note(PLAN, plan)
    return plan


def chosen_tasks(only: Sequence[str], tasks: Sequence[Task]) -> set[int]:
    """The tasks that have all the values of any one selector, such as `m=8 n=64`."""
    exact = {selector(task): number for number, task in enumerate(tasks)}
    chosen = set()
    for text in only:
        if text in exact:
            chosen.add(exact[text])
        elif text != FAILED:
            pairs = (pair.partition("=") for pair in text.replace(",", " ").split())
            wanted = {(name, value_of(value)) for name, _, value in pairs}
            described = ({"kernel": task.kernel, **task.shape} for task in tasks)
            matches = {n for n, point in enumerate(described) if wanted <= key_of(point)}
            if not matches:
                raise InputError(f"--only {text} picks no shape: they are like {tasks[0].label}")
            chosen |= matches
    return chosen


def _only_chosen(
    only: Sequence[str], tasks: list[Task], before: dict[str, list[Row]]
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


def _parent_rows(run: Run, plan: Plan) -> dict[str, list[Row]]:
    sheet = None
    with suppress(InputError):  # it may have been deleted
        sheet = Sheet(RunState.load(find_folder(run.state.parent or "")))
    if sheet is None:
        return {}
    same_device = not sheet.plan.origin.clashes_with(plan.origin)
    if not same_device:
        run.warn(f"run {sheet.state.id} was {sheet.plan.origin.label}: its winners are left out")
    kept = f"from run {sheet.state.id}"
    return {
        selector(task): [
            replace(line.row, status="kept", detail=kept) if line.row.status == "done" else line.row
            for line in lines
            if line.row.status == FAILED or (line.row.has_winner and same_device)
        ]
        for task, lines in zip(sheet.plan.tasks, sheet.by_task, strict=True)
    }
