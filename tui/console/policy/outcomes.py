"""A policy's size and, once measured, its emulated accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs import control, results
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.evaluation import EvalSpec
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Rows


@dataclass(frozen=True)
class Outcome:
    name: str
    plan: Plan
    progress: str
    figures: dict[str, Any]


class Evaluations:
    """The eval runs that the editor has started, one a policy. They outlive it."""

    def __init__(self, search: SearchSpec) -> None:
        shared = {name: getattr(search, name) for name in ModelSpec.__struct_fields__}
        self._spec = EvalSpec(**shared, target=search.target)
        self._starting: set[Policy] = set()
        self.runs: dict[Policy, RunState] = {}

    def wanted(self, policy: Policy) -> bool:
        run = self.runs.get(policy)
        under_way = policy in self._starting or (run and (run.active or run.status == "done"))
        return not under_way

    def starter(self, policies: list[Policy]) -> Callable[[], list[RunState]]:
        """Blocking work that starts their runs. From now on they are no longer wanted."""
        self._starting.update(policies)

        def start() -> list[RunState]:
            try:
                for policy in policies:
                    run = control.start(msgspec.structs.replace(self._spec, rules=policy.text))
                    self.runs = self.runs | {policy: run}  # the console may be reading the old one
            finally:
                self._starting.difference_update(policies)
            return [self.runs[policy] for policy in policies]

        return start

    def refresh(self) -> bool:
        changed = [control.refresh(run) for run in self.runs.values() if run.active]
        return any(changed)

    def outcome(self, name: str, policy: Policy, plan: Plan) -> Outcome:
        if (run := self.runs.get(policy)) is None:
            return Outcome(name, plan, "not measured", {})
        if run.status == "done":
            return Outcome(name, plan, f"run {run.id}", results.document(run))
        stage = run.stage
        done = f" {stage.done / stage.total:.0%}" if stage and stage.total else ""
        return Outcome(name, plan, f"{run.status}{done}", {})

    def failure(self, policy: Policy) -> str:
        run = self.runs.get(policy)
        return f"run {run.id} failed: {run.reason}" if run and run.status == "failed" else ""


_COLUMNS: list[Column[Outcome]] = [
    Column("policy", lambda row: row.name, flexible=True),
    Column("bytes", lambda row: row.plan.bytes, byte_size, right=True),
    Column("saving", lambda row: row.plan.saving, "{:.1%}".format, right=True),
    Column("TOP1 p5", lambda row: row.figures.get("top1_p5"), "{:.2f}".format, right=True),
    Column("mean", lambda row: row.figures.get("top1_mean"), "{:.2f}".format, right=True),
    Column("KL", lambda row: row.figures.get("kl"), "{:.4f}".format, right=True),
    Column("", lambda row: row.progress),
]


class OutcomeTable(Rows[Outcome], can_focus=False):
    def __init__(self) -> None:
        super().__init__("Size, emulated accuracy", _COLUMNS, key=id, id="outcomes")

    @property
    def shows_cursor(self) -> bool:
        return False
