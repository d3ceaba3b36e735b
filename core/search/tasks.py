"""`eval --tasks`: the user's lm-eval on the original and on the checkpoint, judged in pairs."""

from typing import TYPE_CHECKING, Any

from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import EvalSpec

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run


def check_tasks(spec: EvalSpec) -> None:
    """Before a run exists."""


async def run_tasks(spec: EvalSpec, run: "Run") -> None:
    """After the trials and the evidence."""


def task_misses(state: RunState) -> list[str]:
    return []


def task_tables(state: RunState) -> list[Table]:
    return []


def task_document(state: RunState) -> dict[str, Any]:
    return {}
