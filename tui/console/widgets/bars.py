"""The top and bottom lines of a screen."""

import socket
from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events
from textual.notifications import SeverityLevel

from mpconsole.tui.console import look
from mpconsole.tui.console.actions import Offer, key_name
from mpconsole.tui.console.widgets.pane import Pane

_TONES = {
    "information": ("›", look.ACCENT),
    "warning": ("!", look.WARNING),
    "error": ("✗", look.BAD),
}
_ALWAYS_SHOWN = ("app.help", "app.quit", "dialog.close")
_SHOWN_LONGEST = ("run.start", "run.cancel", "run.resume", "run.export", "run.rerun")
_SHOWN_SHORTEST = ("table.sort", "table.filter")
_MESSAGE_ROWS = 5


class Tabs(Pane, can_focus=False):
    """A line of titles, each with the key of the action `group.name` that shows it."""

    def __init__(self, group: str, titles: dict[str, str], choose: Callable[[str], object]) -> None:
        super().__init__()
        self._group, self._titles, self._choose = group, titles, choose
        self._shown = self._remark = ""
        self._places: dict[str, range] = {}

    def show(self, name: str, remark: str = "") -> None:
        if (name, remark) != (self._shown, self._remark):
            self._shown, self._remark = name, remark
            self.redraw()

    def lead(self, room: int) -> Text:
        """What stands before the titles."""
        return Text()

    def draw(self, width: int, height: int) -> list[Text]:
        labels = {
            name: Text.assemble(" ", self.app.with_keys(f"{{{self._group}.{name}}}"), f" {title} ")
            for name, title in self._titles.items()
        }
        line = self.lead(max(0, width - sum(map(len, labels.values()))))
        for name, label in labels.items():
            self._places[name] = range(len(line), len(line) + len(label))
            shown = name == self._shown
            line.append_text(Text(label.plain, f"{look.KEY} {look.CURSOR}") if shown else label)
        return [line]

    def on_click(self, event: events.Click) -> None:
        for name, place in self._places.items():
            if event.x in place:
                self.app.call_later(self._choose, name)


class Header(Tabs, can_focus=False):
    """This host, how busy it is, and the tabs."""

    def lead(self, room: int) -> Text:
        host = f" {socket.gethostname().partition('.')[0]}"
        activity = f" · {self._remark}" if self._remark else ""
        host = host if len(f" mpconsole{host}{activity}") < room else ""
        line = Text.assemble((" mpconsole", look.KEY), (host, look.MUTED), activity)
        if self._remark and len(line) >= room:  # what goes on matters more than our name
            line = Text(f" {self._remark}")
        line.truncate(room, overflow="ellipsis", pad=True)
        return line


class Footer(Pane, can_focus=False):
    """The keys on offer, and above them the latest message."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: list[tuple[Offer, bool]] = []  # and whether each is enabled
        self._message = Text()
        self._places: list[tuple[range, Offer]] = []

    def offer(self, offers: Sequence[Offer]) -> None:
        shown = [offer for offer in offers if offer.action.footer and offer.keys]
        shown.sort(key=lambda offer: offer.action.id != "run.start")
        keys = [(offer, not offer.obstacle) for offer in shown]
        if keys != self._keys:
            self._keys = keys
            self.redraw()

    def say(self, message: str, severity: SeverityLevel = "information") -> None:
        sign, style = _TONES[severity]
        text = Text(f" {sign} {message}", f"bold {style}") if message else Text()
        if text != self._message:
            self._message = text
            self.styles.height = 1 + len(self._message_lines(self.app.size.width))
            self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        line, self._places = Text(), []
        for offer, enabled in self._fitting(width):
            start = len(line)
            line.append(f" {key_name(offer.keys[0])}", look.KEY if enabled else look.MUTED)
            line.append(f" {offer.action.label} ", "" if enabled else look.MUTED)
            self._places.append((range(start, len(line)), offer))
        above = self._message_lines(width) + [Text()] * height
        return [*above[: height - 1], line]

    def on_click(self, event: events.Click) -> None:
        for place, offer in self._places:
            if event.x in place and event.y == self.size.height - 1:
                self.app.call_later(self.app.perform, offer)

    def _message_lines(self, width: int) -> list[Text]:
        if not self._message:
            return []
        return list(self._message.wrap(self.app.console, width))[:_MESSAGE_ROWS]

    def _fitting(self, width: int) -> list[tuple[Offer, bool]]:
        """Disabled keys make way first, then those furthest from the focus, a run's own last."""
        keys = list(self._keys)
        spare = [key for key in reversed(keys) if key[0].action.id not in _ALWAYS_SHOWN]

        def worth(key: tuple[Offer, bool]) -> tuple[bool, bool, bool]:
            id = key[0].action.id
            return key[1], id in _SHOWN_LONGEST, id not in _SHOWN_SHORTEST

        for key in sorted(spare, key=worth):
            if sum(len(key_name(o.keys[0]) + o.action.label) + 3 for o, _ in keys) > width:
                keys.remove(key)
        return keys
