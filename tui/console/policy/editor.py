"""The policy editor: rules on one side, and what they do to a model on the other."""

from collections.abc import Callable
from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.measure.preflight import inspect_model
from mpconsole.core.measure.protocol import emulation_notes
from mpconsole.core.precision.exports.convert import misfit, plan_from_policy
from mpconsole.core.precision.exports.policy_file import load_policy, policy_names
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.completion import paths
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.activity import ActiveRuns
from mpconsole.tui.console.dialogs.dialog import Confirm, Dialog, Picker
from mpconsole.tui.console.policy.rules import Draft, RuleList, destination, source_name
from mpconsole.tui.console.policy.tables import (
    Evaluations,
    ModuleRow,
    PolicyTable,
    difference,
    module_columns,
    module_rows,
    rule_rows,
)
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.table import Rows, Table

_POLL_SECONDS = 0.5
_AS_NOW = "as it is now"


def _nothing_to_measure(editor: "PolicyEditor") -> str:
    if editor.inventory is None:
        return "the model has not been read"
    return "" if editor.unmeasured() else "it is measured already, or being measured"


class PolicyEditor(Dialog[str]):
    """Answers with a policy's name, a path or rule text, or with None if nothing was chosen."""

    CSS_PATH = "editor.tcss"

    def __init__(self, spec: SearchSpec, active_runs: ActiveRuns) -> None:
        """The model, the target, the first policy and the emulator's settings are the search's."""
        super().__init__(classes="-full")
        self._spec, self._active_runs = spec, active_runs
        self.target = load_target(spec.target, spec.workdir)
        self.inventory: Inventory | None = None
        self._compared: tuple[str, Policy] | None = None
        self._evaluations = Evaluations(spec)
        self.rules = RuleList(
            Draft(spec.policy or "", self.target.high, spec.workdir), self.show, self.target
        )
        self.modules: Table[ModuleRow] = Table(
            "Modules", [], key=lambda row: row.weight.name, empty="Reading the model…", id="modules"
        )
        self.outcomes = PolicyTable()
        self.notes = TextPane("Notes", id="notes")

    @property
    def draft(self) -> Draft:
        return self.rules.draft

    def body(self) -> ComposeResult:
        with Container(id="editor"):
            with Vertical(id="policy"):
                yield from (self.rules, self.notes, self.outcomes)
            yield self.modules

    def on_mount(self) -> None:
        spec = self._spec

        def read() -> Inventory | str:
            try:
                if spec.gguf and self.target.writes_gguf:  # for that file's own names
                    return spec.emulable_inventory(self.target)
                return inspect_model(spec.model, spec.trust_remote_code, spec.workdir)
            except (InputError, RunError) as error:
                return str(error)

        def arrived(found: Inventory | str) -> None:
            if isinstance(found, str):
                self.modules.empty = found
            else:
                self.inventory = found
            self.show()

        self.show()
        self.app.in_background(read, arrived)
        self.set_interval(_POLL_SECONDS, self._follow_runs)

    def _follow_runs(self) -> None:
        if self._evaluations.refresh():
            self.show()

    def show(self, trying: Policy | None = None) -> None:
        """Draw the draft, or the policy that a half-typed rule would make of it."""
        policy = trying or self.draft.policy
        plan = self._plan(policy)
        self.rules.set_title(f"Policy: {self.draft.name} · first match wins")
        self.rules.set_rows(rule_rows(policy, plan))
        if plan is None:
            self.modules.redraw()
            return
        outcomes = [self._evaluations.outcome(self.draft.name, policy, plan)]
        other = self._compared and self._plan(self._compared[1])
        if self._compared and other:
            outcomes.append(self._evaluations.outcome(*self._compared, other))
        rows = module_rows(policy, plan, other)
        differing = f" · {difference(rows)}" if other else ""
        self.modules.set_title(f"{plan.inventory.name} on {self.target.name}{differing}")
        self.modules.set_rows(rows, self._module_columns())
        self.outcomes.set_rows(outcomes)
        self.notes.show(self._notes(policy, plan))
        self.app.refresh_keys()

    def on_rows_highlighted(self, event: Rows.Highlighted) -> None:
        if event.table is self.rules:
            self.modules.set_rows(self.modules.rows, self._module_columns())

    async def on_rows_selected(self, event: Rows.Selected) -> None:
        if event.table is self.modules:
            row: ModuleRow = event.row
            await self.rules.ask_new(0, f"{row.weight.module}={row.asked.short}")

    def unmeasured(self) -> list[Policy]:
        policies = [self.draft.policy, *([self._compared[1]] if self._compared else [])]
        return list(filter(self._evaluations.wanted, dict.fromkeys(policies)))

    @action("policy.use", "s", "use", "Use this policy for the search", footer=True)
    def use(self) -> None:
        self.dismiss(self.draft.text)

    @action(
        "policy.measure",
        "m",
        "measure",
        "Measure on the emulator, with the compared policy too",
        footer=True,
        unless=_nothing_to_measure,
    )
    def measure(self) -> None:
        def started(runs: list[RunState]) -> None:
            for run in runs:
                self._active_runs.expect(run)
            self.show()

        start = self._evaluations.starter(self.unmeasured())
        self.app.in_background(start, started, saying="Starting the measurement…")

    @action("policy.compare", "c", "compare", "Compare with another policy, or stop", footer=True)
    async def compare(self) -> None:
        def chosen(source: str) -> None:
            if source == _AS_NOW:
                self._compared = ("before", self.draft.policy)
            else:
                self._compared = (source_name(source), load_policy(source, self.target.high))
            self.show()

        if self._compared:
            self._compared = None
            self.show()
        else:
            await self._pick("compare with", chosen, {_AS_NOW: "To set your next edits against"})

    @action("policy.open", "p", "open", "Open another policy or a tt-xla config", footer=True)
    async def open_other(self) -> None:
        def chosen(source: str) -> None:
            self.rules.draft = Draft(source, self.target.high)
            self.show()

        await self._unless_edits_lost(partial(self._pick, "open a policy", chosen, {}))

    @action("policy.save", "w", "save", "Save under a name, or to a file", footer=True)
    async def save(self) -> None:
        def write(typed: str) -> None:
            saved = self.draft.save(typed, self._plan(self.draft.policy))
            self.notify(f"Saved {saved.path}")
            for note in saved.notes:
                self.notify(note, severity="warning")
            self.show()

        def accept(typed: str) -> None:
            if destination(typed).exists() and typed != self.draft.source:
                question = f"Replace {destination(typed)}?"
                confirm = Confirm("save", question, partial(write, typed))
                self.app.call_later(self.app.push_screen, confirm)
            else:
                write(typed)

        hint = "a name, or a path: .yaml, .json (tt-xla), .txt or .env"
        source = self.draft.source if self.draft.has_file else ""
        await self.app.ask_text("save as", source, accept, hint, complete=paths)

    @action("dialog.close", "escape q", "close", "Close this dialog", footer=True)
    async def leave(self) -> None:
        if not self.app.back_in_pane():
            await self._unless_edits_lost(self.dismiss)

    async def _unless_edits_lost(self, proceed: Callable[[], object]) -> None:
        if self.draft.edited:
            question = "These edits are neither saved nor in use. Drop them?"
            await self.app.push_screen(Confirm("policy", question, proceed))
        else:
            await self.app.attempt(proceed)

    async def _pick(
        self, heading: str, choose: Callable[[str], None], more: dict[str, str]
    ) -> None:
        about = more | {name: _about(name) for name in policy_names()}
        columns: list[Column[str]] = [Column("", str), Column("", about.get, flexible=True)]
        hint = "a name, a file or rule text"
        now = self.draft.source if self.draft.source in about and not more else None
        picker = Picker(
            heading,
            columns,
            list(about),
            choose,
            typed=str,
            placeholder=hint,
            current=now,
            complete=paths,
        )
        await self.app.push_screen(picker)

    def _plan(self, policy: Policy) -> Plan | None:
        return plan_from_policy(policy, self.inventory, self.target) if self.inventory else None

    def _module_columns(self) -> list[Column[ModuleRow]]:
        return module_columns(self.rules.cursor + 1, self._compared[0] if self._compared else "")

    def _notes(self, policy: Policy, plan: Plan) -> list[Text]:
        refusal = misfit(plan) or ""
        warnings = [warning for warning in plan.warnings if warning not in refusal]
        problems = [self._evaluations.failure(policy), *warnings, refusal]
        return [
            *(Text(f"! {problem}", look.WARNING) for problem in problems if problem),
            Text(plan.size_summary),
            *(Text(note, look.MUTED) for note in emulation_notes(plan.precisions.values())),
        ]


def _about(name: str) -> str:
    try:
        return load_policy(name).about
    except InputError as error:
        return str(error)
