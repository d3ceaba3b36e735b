"""The top line: this host, how busy it is, and the tabs."""

import socket

from rich.text import Text
from textual import events

from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.pane import Pane


class Header(Pane, can_focus=False):
    def __init__(self, tabs: dict[str, str]) -> None:
        """`tabs` gives each tab's title by its name."""
        super().__init__()
        self._tabs = tabs
        self._shown = self._activity = ""
        self._places: dict[str, range] = {}

    def show(self, tab: str, activity: str) -> None:
        if (tab, activity) != (self._shown, self._activity):
            self._shown, self._activity = tab, activity
            self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        labels = {
            name: Text.assemble(" ", self.app.with_keys(f"{{tab.{name}}}"), f" {title} ")
            for name, title in self._tabs.items()
        }
        room = max(0, width - sum(map(len, labels.values())))
        host = f" {socket.gethostname().partition('.')[0]}"
        activity = f" · {self._activity}" if self._activity else ""
        host = host if len(f" mpconsole{host}{activity}") < room else ""
        line = Text.assemble((" mpconsole", look.KEY), (host, look.MUTED), activity)
        line.truncate(room, overflow="ellipsis", pad=True)
        for name, label in labels.items():
            self._places[name] = range(len(line), len(line) + len(label))
            shown = name == self._shown
            line.append_text(Text(label.plain, f"{look.KEY} {look.CURSOR}") if shown else label)
        return [line]

    def on_click(self, event: events.Click) -> None:
        for name, place in self._places.items():
            if event.x in place:
                self.app.call_later(self.app.main.show_tab, name)
