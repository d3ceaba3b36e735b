"""A line for one rule, checked and tried out at each key."""

from collections.abc import Callable

from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import Input

from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import FIDELITIES, FLAGS, PRESETS
from mpconsole.core.precision.policy import Policy
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.prompt import Prompt
from mpconsole.tui.console.widgets.scrolling import TextPane

_GRAMMAR = f"{'|'.join(FIDELITIES)} +{' +'.join(FLAGS)} :w=DTYPE :a=DTYPE, or {'|'.join(PRESETS)}"


class RulePrompt(Prompt):
    """`edited` gives the policy that a text would make. `preview` sees each, then None."""

    def __init__(
        self,
        heading: str,
        text: str,
        edited: Callable[[str], Policy],
        preview: Callable[[Policy | None], object],
        accept: Callable[[Policy], object],
    ) -> None:
        super().__init__(heading, text, lambda typed: accept(edited(typed)), "*.mlp.*=LoFi:w=bfp4")
        self._field.select_on_focus = False
        self._field.cursor_position = len(text)
        self._edited, self._preview = edited, preview
        self._verdict = TextPane(id="verdict")
        self._verdict.can_focus = False
        self._verdict.show([Text(_GRAMMAR, look.MUTED)])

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
            self._verdict.show([Text.assemble(("✓ ", look.GOOD), (_GRAMMAR, look.MUTED))])
            self._preview(policy)

    def close(self) -> None:
        self._preview(None)
        super().close()
