"""The list of rules, with the keys that change it."""

from collections.abc import Callable
from functools import partial

from mpconsole.core.precision.policy import Policy
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.policy.draft import Draft
from mpconsole.tui.console.policy.rows import RULE_COLUMNS, RuleRow
from mpconsole.tui.console.policy.rule_prompt import RulePrompt
from mpconsole.tui.console.widgets.table import Rows


def _on_default(rules: "RuleList") -> str:
    return "the default always stays, last" if rules.cursor >= rules.count else ""


def _at_top(rules: "RuleList") -> str:
    return _on_default(rules) or ("" if rules.cursor else "this rule is the first")


def _at_bottom(rules: "RuleList") -> str:
    return _on_default(rules) or (
        "this rule is the last" if rules.cursor + 1 == rules.count else ""
    )


def _unchanged(rules: "RuleList") -> str:
    return "" if rules.draft.history else "nothing has changed"


class RuleList(Rows[RuleRow]):
    """Calls `show` with None after a change, and with the would-be policy while one is typed."""

    def __init__(self, draft: Draft, show: Callable[[Policy | None], None]) -> None:
        super().__init__("Policy", RULE_COLUMNS, key=lambda row: row.position, id="rules")
        self.draft, self._show = draft, show

    @property
    def count(self) -> int:
        return len(self.draft.policy.rules)

    @action("rules.add", "a", "add", "Add a rule above this line", footer=True)
    async def add(self) -> None:
        await self.ask_new(self.cursor, "")

    async def on_rows_selected(self) -> None:
        await self.edit()

    @action("rules.edit", "e", "edit", "Edit this rule, or the default", footer=True)
    async def edit(self) -> None:
        at = self.cursor
        heading = "default: PRECISION" if at == self.count else f"rule {at + 1}: GLOB=PRECISION"
        await self._ask(heading, self.draft.text_at(at), partial(self.draft.rewriting, at), at)

    @action(
        "rules.delete", "d delete", "delete", "Delete this rule", footer=True, unless=_on_default
    )
    def delete(self) -> None:
        self._change(self.draft.deleting(self.cursor), self.cursor)

    @action("rules.raise", "K shift+up", "raise", "Move this rule up", footer=True, unless=_at_top)
    def raise_rule(self) -> None:
        self._change(self.draft.swapping(self.cursor - 1), self.cursor - 1)

    @action("rules.lower", "J shift+down", "lower", "Move this rule down", unless=_at_bottom)
    def lower_rule(self) -> None:
        self._change(self.draft.swapping(self.cursor), self.cursor + 1)

    @action("rules.undo", "u", "undo", "Undo the last change", unless=_unchanged)
    def undo(self) -> None:
        self.draft.undo()
        self._show(None)

    async def ask_new(self, at: int, text: str) -> None:
        heading = f"new rule {at + 1}: GLOB=PRECISION"
        await self._ask(heading, text, partial(self.draft.inserting, at), at)

    async def _ask(self, heading: str, text: str, edited: Callable[[str], Policy], at: int) -> None:
        accept = partial(self._change, cursor=at)
        await self.app.push_screen(RulePrompt(heading, text, edited, self._show, accept))

    def _change(self, policy: Policy, cursor: int) -> None:
        self.draft.change(policy)
        self._show(None)
        self.go_to(cursor)
