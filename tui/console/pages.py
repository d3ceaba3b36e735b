"""A small screen shows a tab's panes a page at a time. On a large one, a page's key is a jump."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from textual import events, getters
from textual.widget import Widget

from mpconsole.tui.console.actions import ActionApp, action
from mpconsole.tui.console.widgets.bars import Tabs
from mpconsole.tui.console.widgets.pane import Pane
from mpconsole.tui.console.widgets.status import StatusPane


@dataclass(frozen=True)
class Page:
    title: str
    panes: tuple[Pane, ...]  # the first takes the focus


def _no_settings(view: "PagedView") -> str:
    return "" if "settings" in view.pages else "this tab has none"


class PagedView(Widget):
    """Subclasses give `pages`, by the names of the actions below, and compose `page_bar` first."""

    if TYPE_CHECKING:
        app = getters.app(ActionApp)

    pages: dict[str, Page]
    page = ""

    def page_bar(self) -> Tabs:
        titles = {name: page.title for name, page in self.pages.items()}
        self._page_bar = Tabs("page", titles, self.go_to_page)
        return self._page_bar

    @property
    def is_paged(self) -> bool:
        return not self.screen.has_class("-wide", "-tall")

    def first_focus(self) -> Widget:
        return self.pages[self.page].panes[0]

    def turn_to(self, name: str) -> None:
        """The focus stays where it is, unless that is now out of sight."""
        self._lay_out(name)
        focused = self.screen.focused
        if self.is_paged and focused in self._panes() and focused not in self.pages[name].panes:
            self.screen.minimize()
            self.screen.set_focus(self.first_focus())

    def go_to_page(self, name: str) -> None:
        self.screen.minimize()
        self._lay_out(name)
        self.screen.set_focus(self.first_focus())

    def focus_next_pane(self, step: int) -> Widget:
        """Those out of sight count too."""
        panes, focused = self._panes(), self.screen.focused
        pane = panes[(panes.index(focused) + step) % len(panes) if focused in panes else 0]
        self._reveal(pane)
        self.screen.set_focus(pane)
        return pane

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is self.screen.focused:
            self._reveal(event.widget)

    def _panes(self) -> list[Widget]:
        return [pane for pane in self.walk_children(Pane) if pane.can_focus]

    def _reveal(self, pane: Widget) -> None:
        if pane not in self.pages[self.page].panes:
            holding = {
                name: p.panes.index(pane) for name, p in self.pages.items() if pane in p.panes
            }
            self._lay_out(min(holding, key=holding.__getitem__, default=self.page))

    def _lay_out(self, name: str) -> None:
        """The style sheet acts on these classes only where the screen is small."""
        if name == self.page:
            return
        self.page, shown = name, self.pages[name].panes
        self._page_bar.show(name)
        for node in self.walk_children(Widget):
            held = [pane for pane in shown if node in pane.ancestors_with_self]
            beside_others = shown[0] not in held and [type(pane) for pane in held] == [StatusPane]
            # Restyling is slow, and a large screen needs none until it shrinks.
            node.set_class(not held and node is not self._page_bar, "-away", update=False)
            node.set_class(beside_others, "-brief", update=False)
            node.set_class(len(held) == len(shown), "-alone", update=False)
        self.set_class(name == "settings", "-setting-up", update=False)
        if self.is_paged:
            self.app.stylesheet.update(self)

    @action("page.settings", "5", "settings", "Go to the settings", unless=_no_settings)
    def show_settings(self) -> None:
        self.go_to_page("settings")

    @action("page.table", "6", "table", "Go to the main table")
    def show_table(self) -> None:
        self.go_to_page("table")

    @action("page.result", "7", "result", "Go to the result, in words")
    def show_result(self) -> None:
        self.go_to_page("result")

    @action("page.detail", "8", "detail", "Go to the chart, the candidates or the devices")
    def show_detail(self) -> None:
        self.go_to_page("detail")

    @action("page.log", "9", "log pane", "Go to the log pane")
    def show_log(self) -> None:
        self.go_to_page("log")
