"""What the editor's tables show of a policy on a model: rules, modules, size and accuracy."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy, reach, rule_warnings
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs import control, results
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Rows


@dataclass(frozen=True)
class RuleRow:
    position: int  # the default's is one past the last rule's
    glob: str | None
    precision: Precision
    modules: int | None = None
    bytes: float | None = None
    idle: bool = False
    assumed: bool = False  # a default that the policy leaves to the target


@dataclass(frozen=True)
class ModuleRow:
    weight: Weight
    rule: int | None  # from 1
    asked: Precision
    precision: Precision  # what the device runs
    bytes: float
    other: Precision | None  # the compared policy's, where it differs


def rule_rows(policy: Policy, plan: Plan | None) -> list[RuleRow]:
    rules = [*((rule.glob, rule.precision) for rule in policy.rules), (None, policy.default)]
    rows = [
        RuleRow(at, glob, precision, assumed=glob is None and not policy.own_default)
        for at, (glob, precision) in enumerate(rules)
    ]
    if plan is None:
        return rows
    idle = rule_warnings(policy, plan.inventory)
    return [
        replace(row, modules=len(ws), bytes=sum(map(plan.bytes_of, ws)), idle=row.position in idle)
        for row, ws in zip(rows, reach(policy, plan.inventory), strict=True)
    ]


def module_rows(policy: Policy, plan: Plan, compared: Plan | None) -> list[ModuleRow]:
    rows = []
    for weight in plan.inventory.weights:
        position, runs = policy.first_match(policy.name_for(weight)), plan.precisions[weight.name]
        asked = policy.default if position is None else policy.rules[position].precision
        other = compared.precisions[weight.name] if compared else runs
        number = None if position is None else position + 1
        size = plan.bytes_of(weight)
        rows.append(ModuleRow(weight, number, asked, runs, size, None if other == runs else other))
    return rows


def difference(rows: list[ModuleRow]) -> str:
    dtypes = [row.other.dtypes != row.precision.dtypes for row in rows if row.other]
    return f"{len(dtypes)} differ, {sum(dtypes)} in dtype"


def _match(row: RuleRow) -> str:
    return row.glob or ("(target's default)" if row.assumed else "(default)")


def _rule_style(row: RuleRow) -> str:
    return look.WARNING if row.idle else ""


RULE_COLUMNS: list[Column[RuleRow]] = [
    Column("#", lambda r: r.glob and f"{r.position + 1}{'!' * r.idle}", style=_rule_style),
    Column("match", _match, style=_rule_style, flexible=True),
    Column("precision", lambda r: r.precision.short, flexible=True),
    Column("modules", lambda r: r.modules, right=True, style=_rule_style),
    Column("bytes", lambda r: r.bytes, byte_size, right=True, optional=True),
]


def _shortened(module: str) -> str:
    """Less a long root, such as model.language_model: a narrow pane cuts the end, which matters."""
    return re.sub(r"^(?:[^.\d]+\.){2,}(?=[^.]+\.\d+\.)", "….", module)


def module_columns(selected: int | None, compared: str) -> list[Column[ModuleRow]]:
    """The modules of rule number `selected` stand out."""

    def reached(row: ModuleRow) -> str:
        return look.ACCENT if selected is not None and row.rule == selected else ""

    def runs(row: ModuleRow) -> str:
        return row.precision.short + ("" if row.precision == row.asked else " (forced)")

    columns: list[Column[ModuleRow]] = [
        Column("module", lambda row: row.weight.module, _shortened, reached, flexible=True),
        Column("rule", lambda row: row.rule or "-", style=reached, right=True),
        Column("precision", runs, style=lambda r: "" if r.precision == r.asked else look.WARNING),
    ]
    if compared:
        columns.append(Column(compared[:20], lambda r: r.other.short if r.other else "(same)"))
    else:
        columns.append(Column("bytes", lambda r: r.bytes, byte_size, right=True, optional=True))
    return columns


@dataclass(frozen=True)
class PolicyRow:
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

    def outcome(self, name: str, policy: Policy, plan: Plan) -> PolicyRow:
        if (run := self.runs.get(policy)) is None:
            return PolicyRow(name, plan, "not measured", {})
        if run.status == "done":
            return PolicyRow(name, plan, f"run {run.id}", results.document(run))
        done = f" {progress.share:.0%}" if (progress := run.progress) else ""
        return PolicyRow(name, plan, f"{run.status}{done}", {})

    def failure(self, policy: Policy) -> str:
        run = self.runs.get(policy)
        return f"run {run.id} failed: {run.reason}" if run and run.status == "failed" else ""


_POLICY_COLUMNS: list[Column[PolicyRow]] = [
    Column("policy", lambda row: row.name, flexible=True),
    Column("bytes", lambda row: row.plan.bytes, byte_size, right=True),
    Column("saving", lambda row: row.plan.saving, "{:.1%}".format, right=True),
    Column("TOP1 p5", lambda row: row.figures.get("top1_p5"), "{:.2f}".format, right=True),
    Column("mean", lambda row: row.figures.get("top1_mean"), "{:.2f}".format, right=True),
    Column("KL", lambda row: row.figures.get("kl"), "{:.4f}".format, right=True),
    Column("", lambda row: row.progress),
]


class PolicyTable(Rows[PolicyRow], can_focus=False):
    def __init__(self) -> None:
        super().__init__("Size, emulated accuracy", _POLICY_COLUMNS, key=id, id="outcomes")

    @property
    def shows_cursor(self) -> bool:
        return False
