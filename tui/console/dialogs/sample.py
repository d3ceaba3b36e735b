"""The original model's text beside the lowered one's."""

from rich.text import Text
from textual.app import ComposeResult

from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Samples
from mpconsole.core.runs import control
from mpconsole.core.runs.spec import revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.sampling import MARK, SampleSpec, sample_lines
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.pane import TextPane
from mpconsole.tui.console.widgets.status import StatusPane

_POLL_SECONDS = 0.25


def _is_writing(dialog: "SampleDialog") -> str:
    return "the models are still writing" if dialog.is_writing else ""


class SampleDialog(Dialog[None]):
    """Shows a sample run. Of a search or an eval, it starts one."""

    def __init__(self, state: RunState, trial: int | None = None) -> None:
        super().__init__(classes="-full")
        self._state = state if state.kind == "sample" else None
        self._spec = (
            state.spec(SampleSpec) if self._state else SampleSpec(run=state.id, trial=trial)
        )
        self._is_starting = False
        self._status = StatusPane()
        self._status.can_focus = False
        self._text = TextPane(f"Text of run {self._spec.run}" + f", trial {trial}" * bool(trial))

    @property
    def is_writing(self) -> bool:
        return self._is_starting or bool(self._state and self._state.active)

    def body(self) -> ComposeResult:
        yield self._status
        yield self._text

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._follow)
        if self._state is None:
            self._start(self._spec)

    def on_resize(self) -> None:
        self.call_after_refresh(self._show)

    def _start(self, spec: SampleSpec) -> None:
        def work() -> RunState | InputError:
            try:
                return control.start(spec)
            except InputError as error:
                return error
            finally:
                self._is_starting = False

        def started(outcome: RunState | InputError) -> None:
            if isinstance(outcome, RunState):
                self._state = outcome
            elif self.is_attached:
                self._text.show([Text(f"✗ {outcome}", look.BAD)])
            self._show()

        self._is_starting = True
        self.app.in_background(work, started, saying="Checking the settings…")

    def _follow(self) -> None:
        if self._state and self._state.active:
            self._state.refresh()
            self._show()
            self.app.refresh_keys()

    def _show(self) -> None:
        if not self.is_attached:
            return
        state = self._state
        samples = state.fact("samples", Samples) if state else None
        self._status.display = bool(state and not samples)
        if state and samples:
            lines = [f"! {warning}" for warning in state.warnings]
            lines += sample_lines(samples, self._text.size.width)
            self._text.show([_styled(printable(line)) for line in lines])
        elif state:
            self._status.show_run(state)

    @action(
        "sample.prompt", "p", "prompt", "Ask both something else", footer=True, unless=_is_writing
    )
    async def ask_prompt(self) -> None:
        def ask(prompt: str) -> None:
            self._start(revised(self._spec, {"prompt": [prompt], "passages": 0}))

        await self.app.ask_text("prompt", "", ask)


def _styled(line: str) -> Text:
    text = Text(line, {">": look.HEADING, "!": look.WARNING}.get(line[:1], ""))
    text.highlight_words([MARK], look.KEY)
    return text
