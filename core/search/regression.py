"""`eval --against`: whether this run is worse than an earlier one, beyond noise."""

from typing import TYPE_CHECKING, Any

from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import EvalSpec

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run


def check_against(spec: EvalSpec) -> None:
    """Before a run exists."""


async def judge_against(spec: EvalSpec, run: "Run") -> None:
    """Last of all."""


def regressions(state: RunState) -> list[str]:
    return []


def regression_tables(state: RunState) -> list[Table]:
    return []


def regression_document(state: RunState) -> dict[str, Any]:
    return {}
