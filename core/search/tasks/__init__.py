"""`eval --tasks`: the user's lm-eval on the original and on the checkpoint, judged in pairs."""

from typing import TYPE_CHECKING

from mpconsole.core.errors import InputError
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks.installation import Installation
from mpconsole.core.search.tasks.options import read_options
from mpconsole.core.search.tasks.results import TASKS, task_document, task_misses, task_tables
from mpconsole.core.search.tasks.selection import read_selection

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

__all__ = ["check_tasks", "run_tasks", "task_document", "task_misses", "task_tables"]


def check_tasks(spec: EvalSpec) -> None:
    """Before a run exists."""
    if not spec.tasks:
        if spec.task_options:
            raise InputError("--task-options is for lm-eval's --tasks: give those too")
        return
    if not spec.checkpoint:
        raise InputError(
            "--tasks needs a --checkpoint for lm-eval to load: "
            "`mpconsole export RUN --format compressed-tensors --to FOLDER` writes one"
        )
    if spec.remote:
        raise InputError("--tasks runs on this host only: leave out --hosts, --launcher and --ray")
    selection = read_selection(spec, read_options(spec).include_path)
    Installation.find(spec).check_names(selection, spec.workdir)


async def run_tasks(spec: EvalSpec, run: "Run") -> None:
    """After the trials and the evidence."""
    if not spec.tasks:
        return
    from mpconsole.core.search.tasks.sides import compare_sides  # only the runner pays for NumPy

    results = TASKS.of(run.state) or await compare_sides(spec, run)
    TASKS.note(run, results)
    for caution in results.cautions():
        run.warn(caution)
