"""The app: it turns keys into actions, and shows messages above the footer."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from textual import events
from textual.app import App
from textual.filter import LineFilter
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.theme import Theme
from textual.timer import Timer
from textual.widget import AwaitMount, Widget

from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.streams.lines import printable
from mpconsole.tui.completion import Completer
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import (
    ActionApp,
    Keymap,
    Offer,
    action,
    offers,
)
from mpconsole.tui.console.dialogs.dialog import LineInput, LivePrompt, Picker, Prompt
from mpconsole.tui.console.keymap import check_ids
from mpconsole.tui.console.main_screen import MainScreen
from mpconsole.tui.console.terminal import NoControls, TerminalDriver
from mpconsole.tui.console.widgets.bars import Footer
from mpconsole.tui.console.widgets.columns import Column

_MESSAGE_SECONDS = 6
_SETTLE_SECONDS = 1
_NO_CONTROLS = NoControls()


class ConsoleApp(ActionApp, inherit_bindings=False):
    CSS_PATH = [  # noqa: RUF012
        "console.tcss",
        *(f"{tab}/view.tcss" for tab in ("search", "autotune", "bench", "runs", "eval")),
    ]
    ENABLE_COMMAND_PALETTE = False
    ALLOW_IN_MAXIMIZED_VIEW = "Header, Footer"
    ESCAPE_TO_MINIMIZE = False
    AUTO_FOCUS = None
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012

    def __init__(
        self, keymap: Keymap | None = None, tab: str = "", over: Callable[[], Any] | None = None
    ) -> None:
        """Opens on `tab`, or else on the newest running run. `over` makes a first dialog."""
        super().__init__(driver_class=TerminalDriver, ansi_color=True)
        self.keymap = keymap or {}
        self.main = MainScreen(self, tab, self._finish_opening)
        self._first_dialog = over
        self.animation_level = "none"
        self._message_timer: Timer | None = None
        self.register_theme(look.THEME)
        self.set_reactive(App.theme, look.THEME.name)
        self.stylesheet.set_variables(self.get_css_variables())  # without a second pass over it

    def get_default_screen(self) -> MainScreen:
        return self.main

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), _NO_CONTROLS]

    def get_theme(self, theme_name: str) -> Theme:
        """Textual asks for every line that it draws, and would list all its themes each time."""
        return look.THEME

    @property
    def _background_screens(self) -> list[Screen[Any]]:
        """Textual counts the screen under an opaque one, and repaints all when that changes."""
        covered = self.screen_stack and self.screen.has_class("-full")
        return [] if covered else super()._background_screens

    def offers(self) -> list[Offer]:
        start = self.focused or (self.main.view if self.screen is self.main else None)
        return offers((start or self.screen).ancestors_with_self, self.keymap, self._is_typed)

    def refresh_keys(self) -> None:
        if self.screen_stack and (footer := self._footer()):
            in_dialog = self.screen is not self.main
            footer.offer(
                [o for o in self.offers() if not (in_dialog and o.action.id == "app.quit")]
            )

    def ask_text(
        self,
        heading: str,
        text: str,
        accept: Callable[[str], object],
        placeholder: str = "",
        *,
        live: bool = False,
        complete: Completer | None = None,
    ) -> AwaitMount:
        prompt = LivePrompt if live else Prompt
        return self.push_screen(prompt(heading, text, accept, placeholder, complete))

    def ask_choice(
        self, heading: str, choices: Sequence[str], choose: Callable[[str], object], current: str
    ) -> AwaitMount:
        now = current if current in choices else None
        columns: list[Column[str]] = [Column("", str)]
        return self.push_screen(Picker(heading, columns, choices, choose, current=now))

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Say something above the footer, as plain text. An error stays until the next key."""
        self.call_later(self._say, BY_FORM.mask(printable(message)), severity, timeout)

    def _say(self, message: str, severity: SeverityLevel, timeout: float | None) -> None:
        if self._message_timer:
            self._message_timer.stop()
        for screen in self.screen_stack:
            for footer in screen.query_children(Footer):
                footer.say(message if screen is self.screen else "", severity)
        if message and severity != "error" and timeout != 0:
            self._message_timer = self.set_timer(timeout or _MESSAGE_SECONDS, self._hush)

    def _hush(self) -> None:
        self._say("", "information", None)

    def _footer(self) -> Footer | None:
        return next((child for child in self.screen.children if isinstance(child, Footer)), None)

    async def on_event(self, event: events.Event) -> None:
        # Keys are taken here, one at a time and in order. Left to bubble up from the focus, the
        # letters after a `/` would reach the pane before the prompt that it opens.
        if isinstance(event, events.Key) and not event.is_forwarded:
            await self.main.ready.wait()
            self.app_focus = True
            self._hush()
            printed = event.is_printable and event.key != "space"
            key = event.character or "" if printed else event.key
            if not (event.is_printable and self._is_typed("a")):
                await self._settle()
            if offer := next((offer for offer in self.offers() if key in offer.keys), None):
                await self.perform(offer)
                return
        await super().on_event(event)

    def _is_typed(self, key: str) -> bool:
        """Whether the focus is a text field that takes this key for itself."""
        return isinstance(self.focused, LineInput) and self.focused.takes(key)

    async def _settle(self) -> None:
        """Let earlier keys take full effect: `x` after `j` must not act on the row left behind."""
        for node in self.focused.ancestors_with_self[:-1] if self.focused else ():
            caught_up = asyncio.Event()
            if node.call_later(caught_up.set):
                with suppress(TimeoutError):  # as when the widget is removed meanwhile
                    await asyncio.wait_for(caught_up.wait(), _SETTLE_SECONDS)

    def on_descendant_focus(self) -> None:
        self.refresh_keys()

    def on_mount(self) -> None:
        self.screen_change_signal.subscribe(self, lambda _: self.refresh_keys())

    async def _finish_opening(self) -> None:
        if make_dialog := self._first_dialog:
            await self.attempt(lambda: self.push_screen(make_dialog()))
        if self.keymap:
            self.in_background(lambda: check_ids(self.keymap), lambda _: None)

    @action("app.next_pane", "tab", "next pane", "Focus the next pane")
    def next_pane(self) -> None:
        self._move_focus(1)

    @action("app.previous_pane", "shift+tab", "previous pane", "Focus the previous pane")
    def previous_pane(self) -> None:
        self._move_focus(-1)

    def _move_focus(self, step: int) -> None:
        zoomed = self.screen.maximized is not None
        self.screen.minimize()
        pane: Widget | None
        if self.screen is self.main and self.main.view:
            pane = self.main.view.focus_next_pane(step)
        else:
            pane = self.screen.focus_next() if step > 0 else self.screen.focus_previous()
        if pane and zoomed:
            self.screen.maximize(pane, container=False)

    @action("app.zoom", "z", "zoom", "Give the focused pane the whole screen, or undo that")
    def zoom(self) -> None:
        if self.screen.maximized:
            self.screen.minimize()
        elif self.focused:
            self.screen.maximize(self.focused, container=False)

    @action("app.back", "escape", "back", "Drop the filter, the search or the zoom")
    def go_back(self) -> None:
        self.back_in_pane()

    @action("app.palette", ": ctrl+p", "actions", "Find an action by name")
    async def open_palette(self) -> None:
        from mpconsole.tui.console.dialogs.help import palette

        await self.push_screen(palette(self.offers(), self.perform))

    @action("app.help", "? f1", "help", "List the keys of the focused pane", footer=True)
    async def open_help(self) -> None:
        from mpconsole.tui.console.dialogs.help import Help

        if isinstance(self.screen, Help):
            self.screen.dismiss(None)
        else:
            await self.push_screen(Help(self.offers(), self.perform))

    @action("app.quit", "q ctrl+c", "quit", "Quit; runs keep going", footer=True)
    def leave(self) -> None:
        waits = "Waiting for the run to start; `mpconsole runs` lists it if its checks pass."
        self.exit(message=waits if self.main.is_starting else None)
