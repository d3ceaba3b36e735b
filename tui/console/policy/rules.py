"""Editing a policy's rules: the draft with its undo, the prompt for one rule, and their list."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import Input

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import user_folder
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.models import is_folder
from mpconsole.core.precision.exports.convert import noted, render
from mpconsole.core.precision.exports.policy_file import default_notes, load_policy, policy_text
from mpconsole.core.precision.formats import FIDELITIES, FLAGS, PRESETS, Precision
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy, Rule
from mpconsole.core.precision.targets import Target
from mpconsole.core.runs import inputs
from mpconsole.core.runs.user_files import write_files
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Prompt
from mpconsole.tui.console.policy.tables import RULE_COLUMNS, RuleRow
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.table import Rows

_DEFAULT_HEADING = "default: PRECISION, or nothing for the target's"
_GRAMMAR = f"{'|'.join(FIDELITIES)} +{' +'.join(FLAGS)} :w=DTYPE :a=DTYPE, or {'|'.join(PRESETS)}"


class Draft:
    """The methods that take a position give a new policy; `change` makes it the current one."""

    def __init__(self, source: str, default: Precision, base: str = "") -> None:
        self.source = source
        self.policy = self._stored = load_policy(source, base=base).assuming(default)
        self.history: list[Policy] = []

    @property
    def edited(self) -> bool:
        return self.policy.own_text != self._stored.own_text

    @property
    def has_file(self) -> bool:
        return not _is_rule_text(self.source)

    @property
    def name(self) -> str:
        name = source_name(self.source)
        return f"{name} (edited)" if self.edited and self.has_file else name

    @property
    def text(self) -> str:
        """What a search form holds: the source while that is still true, or else the rules."""
        return self.policy.own_text if self.edited else self.source

    def change(self, policy: Policy) -> None:
        if policy.own_text != self.policy.own_text:
            self.history.append(self.policy)
            self.policy = policy

    def undo(self) -> None:
        self.policy = self.history.pop()

    def save(self, typed: str, plan: Plan | None) -> ExportFile:
        """A tt-xla config is made from `plan`, and is only an export unless it is the source."""
        path = destination(typed)
        is_config = path.suffix.lower() == ".json"
        if is_config and plan:  # so that no glob reaches a router or a norm
            file = render(plan, "tt-xla", path)[0]
        else:
            file = ExportFile(path, policy_text(self.policy, path.suffix))
        model = plan.inventory.model if plan else ""
        read = [inputs.Input(Path(model), "the model")] if is_folder(model) else []
        notices = write_files([file], read)
        if not is_config or typed == self.source:
            self.source, self._stored = typed, self.policy
        return noted([file], [*notices, *(default_notes(self.policy) if is_config else ())])[0]

    def text_at(self, position: int) -> str:
        rules = self.policy.rules
        return rules[position].text if position < len(rules) else self.policy.default.short

    def inserting(self, position: int, text: str) -> Policy:
        return self._splicing(position, position, Rule.parse(text))

    def rewriting(self, position: int, text: str) -> Policy:
        if position < len(self.policy.rules):
            return self._splicing(position, position + 1, Rule.parse(text))
        return self.policy.with_default(Precision.parse(text) if text.strip() else None)

    def deleting(self, position: int) -> Policy:
        return self._splicing(position, position + 1)

    def swapping(self, position: int) -> Policy:
        """With the rule at `position` and the next one exchanged."""
        rules = self.policy.rules
        return self._splicing(position, position + 2, rules[position + 1], rules[position])

    def _splicing(self, start: int, end: int, *new: Rule) -> Policy:
        rules = self.policy.rules
        return self.policy.with_rules((*rules[:start], *new, *rules[end:]))


def source_name(source: str) -> str:
    return "unsaved" if _is_rule_text(source) else Path(source).name


def _is_rule_text(source: str) -> bool:
    return not source or bool(set(source) & set("=*;"))


def destination(typed: str) -> Path:
    """A bare name goes to the user's own policies."""
    if not typed:
        raise InputError("give a name, or a path that ends in .yaml, .json, .txt or .env")
    return user_path(typed) if set(typed) & set("./") else user_folder("policies") / f"{typed}.yaml"


class RulePrompt(Prompt):
    """`edited` gives the policy that a text would make. `preview` sees each, then None."""

    def __init__(
        self,
        heading: str,
        text: str,
        edited: Callable[[str], Policy],
        preview: Callable[[Policy | None], object],
        accept: Callable[[Policy], object],
        target: Target,
    ) -> None:
        example, self._grammar = "*.mlp.*=LoFi:w=bfp4", _GRAMMAR
        if target.writes_gguf:
            example = "blk.*.attn_v=q6_k"
            self._grammar = " ".join(level.short for level in target.levels)
        super().__init__(heading, text, lambda typed: accept(edited(typed)), example)
        self._field.select_on_focus = False
        self._field.cursor_position = len(text)
        self._edited, self._preview = edited, preview
        self._verdict = TextPane(id="verdict")
        self._verdict.can_focus = False
        self._verdict.show([Text(self._grammar, look.MUTED)])

    def body(self) -> ComposeResult:
        yield from super().body()
        yield self._verdict

    def on_input_changed(self, event: Input.Changed) -> None:
        if not self.is_active:
            return
        try:
            policy = self._edited(event.value)
        except InputError as error:
            self._verdict.show([Text(f"✗ {error}", look.BAD)])
            self._preview(None)
        else:
            self._verdict.show([Text.assemble(("✓ ", look.GOOD), (self._grammar, look.MUTED))])
            self._preview(policy)

    def close(self) -> None:
        self._preview(None)
        super().close()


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

    def __init__(self, draft: Draft, show: Callable[[Policy | None], None], target: Target) -> None:
        super().__init__("Policy", RULE_COLUMNS, key=lambda row: row.position, id="rules")
        self.draft, self._show, self._target = draft, show, target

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
        heading = _DEFAULT_HEADING if at == self.count else f"rule {at + 1}: GLOB=PRECISION"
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
        await self.app.push_screen(
            RulePrompt(heading, text, edited, self._show, accept, self._target)
        )

    def _change(self, policy: Policy, cursor: int) -> None:
        self.draft.change(policy)
        self._show(None)
        self.go_to(cursor)
