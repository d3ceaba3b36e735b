"""How a run stands: progress, result, warnings, why it failed, and the command that repeats it."""

import re
from pathlib import Path

from rich.text import Text

from mpconsole.core.quantities import clock, plural
from mpconsole.core.runs import results
from mpconsole.core.runs.progress import Progress
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.pane import TextPane

_BAR_CELLS = 24
_LAST_LINES = 6
_RESUMABLE = "{run.resume} resumes it, repeating no finished trial"


class StatusPane(TextPane):
    def __init__(self) -> None:
        super().__init__("Run")
        self._details: list[Text] = []
        self._warnings: list[str] = []

    def show_run(self, state: RunState | None, next_step: str = "") -> None:
        """`next_step` may name keys, as in `{run.export}`."""
        if state is None:
            self.set_title("Run")
            self.show([])
            return
        self.set_title(printable(f"Run {state.id} · {state.folder.name or results.title(state)}"))
        summary, self._warnings = results.summary(state)
        step = [Text.assemble(("next: ", look.HEADING), self.app.with_keys(next_step))]
        self._details = _details(state, summary, self._warnings, step if next_step else [])
        self.show_time(state)

    def show_time(self, state: RunState) -> None:
        """Cheap enough to call whenever the clock may have moved."""
        glyph, style = look.STATUSES[state.status]
        line = Text.assemble((f"{glyph} {state.status}", f"bold {style}"))
        line.append(f" · {clock(state.seconds)}")
        if state.reason:
            line.append(f" · {printable(state.reason)}", style)
        elif progress := state.progress:
            line.append_text(_bar(progress, self.size.width - len(line)))
        elif job := next(iter(state.running.values()), None):
            line.append(f" · {printable(job.label)}")
        elif state.status in ("cancelled", "interrupted"):
            line.append(" · ").append_text(self.app.with_keys(_RESUMABLE))
        if count := not state.active and len(self._warnings):
            line.append(f" · {count} {plural('warning', count)}", look.WARNING)
        self.show([line, *self._details])


def shorter_paths(text: str) -> str:
    """With the paths below the working folder given from there."""
    return re.sub(rf"(?<!\S){re.escape(str(Path.cwd()))}/", "", text)


def _bar(progress: Progress, room: int) -> Text:
    share, label = progress.share, f" · {printable(progress.label)} "
    time_left = f" · {progress.time_left}" if progress.time_left else ""
    figures = f"{share:.0%}{time_left}"
    spare = room - len(label) - len(f" 100%{time_left}")
    cells = min(spare, _BAR_CELLS) if spare > 3 else 0
    filled = round(share * cells)
    bar = [("━" * filled, look.ACCENT), ("─" * (cells - filled), look.MUTED)]
    return Text.assemble(label, *bar, " " * bool(cells), figures)


def _details(state: RunState, result: list[str], told: list[str], step: list[Text]) -> list[Text]:
    ending = results.failure_lines(state, _LAST_LINES)
    lines = [Text.assemble(("│ ", look.BAD), line.expandtabs(4)) for line in ending]
    summary = [Text(shorter_paths(printable(line))) for line in result]
    warnings = [Text(f"! {shorter_paths(printable(warning))}", look.WARNING) for warning in told]
    script = f"$ {results.repeat_command(state)}".split("\n")
    command = [Text(printable(line), look.MUTED) for line in script]
    outlook = [Text(printable(state.outlook), look.MUTED)] if state.active and state.outlook else []
    return [*lines, *summary[:1], *step, *warnings, *summary[1:], *outlook, *command]
