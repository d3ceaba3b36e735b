"""What the editor's tables show of a policy on a model."""

from dataclasses import dataclass

from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy, reach, rule_warnings
from mpconsole.core.quantities import byte_size
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column


@dataclass(frozen=True)
class RuleRow:
    position: int  # the default's is one past the last rule's
    glob: str | None
    precision: Precision
    modules: int | None = None
    bytes: float | None = None
    idle: bool = False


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
    if plan is None:
        return [RuleRow(position, *rule) for position, rule in enumerate(rules)]
    idle = rule_warnings(policy, plan.inventory)
    reached = reach(policy, plan.inventory)
    return [
        RuleRow(at, *rule, len(weights), sum(map(plan.bytes_of, weights)), at in idle)
        for at, (rule, weights) in enumerate(zip(rules, reached, strict=True))
    ]


def module_rows(policy: Policy, plan: Plan, compared: Plan | None) -> list[ModuleRow]:
    rows = []
    for weight in plan.inventory.weights:
        position, runs = policy.first_match(weight.module), plan.precisions[weight.name]
        asked = policy.default if position is None else policy.rules[position].precision
        other = compared.precisions[weight.name] if compared else runs
        number = None if position is None else position + 1
        size = plan.bytes_of(weight)
        rows.append(ModuleRow(weight, number, asked, runs, size, None if other == runs else other))
    return rows


def difference(rows: list[ModuleRow]) -> str:
    dtypes = [row.other.dtypes != row.precision.dtypes for row in rows if row.other]
    return f"{len(dtypes)} differ, {sum(dtypes)} in dtype"


def _rule_style(row: RuleRow) -> str:
    return look.WARNING if row.idle else ""


RULE_COLUMNS: list[Column[RuleRow]] = [
    Column("#", lambda r: r.glob and f"{r.position + 1}{'!' * r.idle}", style=_rule_style),
    Column("match", lambda r: r.glob or "(default)", style=_rule_style, flexible=True),
    Column("precision", lambda r: r.precision.short, flexible=True),
    Column("modules", lambda r: r.modules, right=True, style=_rule_style),
    Column("bytes", lambda r: r.bytes, byte_size, right=True, optional=True),
]


def module_columns(selected: int | None, compared: str) -> list[Column[ModuleRow]]:
    """The modules of rule number `selected` stand out."""

    def reached(row: ModuleRow) -> str:
        return look.ACCENT if selected is not None and row.rule == selected else ""

    def runs(row: ModuleRow) -> str:
        return row.precision.short + ("" if row.precision == row.asked else " (forced)")

    columns: list[Column[ModuleRow]] = [
        Column("module", lambda row: row.weight.module, style=reached, flexible=True),
        Column("rule", lambda row: row.rule or "-", style=reached, right=True),
        Column("precision", runs, style=lambda r: "" if r.precision == r.asked else look.WARNING),
    ]
    if compared:
        columns.append(Column(compared[:20], lambda r: r.other.short if r.other else "(same)"))
    else:
        columns.append(Column("bytes", lambda r: r.bytes, byte_size, right=True, optional=True))
    return columns
