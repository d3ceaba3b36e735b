"""The help and the palette: two ways to read the actions on offer."""

from collections.abc import Callable, Sequence

from textual.app import ComposeResult

from mpconsole.tui.console import look
from mpconsole.tui.console.actions import Offer, key_name
from mpconsole.tui.console.dialogs.dialog import Dialog, Picker
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Table


def _description(offer: Offer) -> str:
    return f"{offer.action.help} ({offer.obstacle})" if offer.obstacle else offer.action.help


def _columns(titled: bool) -> list[Column[Offer]]:
    key, does, name = ("key", "does", "name in keys.yaml") if titled else ("", "", "")
    return [
        Column(key, lambda offer: " ".join(map(key_name, offer.keys)), style=look.KEY),
        Column(does, _description, style=lambda o: look.MUTED if o.obstacle else "", flexible=True),
        Column(name, lambda offer: offer.action.id, style=look.MUTED),
    ]


def _moves_last(offers: Sequence[Offer]) -> list[Offer]:
    return sorted(offers, key=lambda offer: offer.action.id.startswith("move."))


def palette(offers: Sequence[Offer], perform: Callable[[Offer], object]) -> Picker[Offer]:
    ready_first = sorted(_moves_last(offers), key=lambda offer: bool(offer.obstacle))
    return Picker("Actions", _columns(titled=False), ready_first, perform)


class Help(Dialog[None]):
    """The keys for the focused pane, nearest first. Enter runs the one under the cursor."""

    def __init__(self, offers: Sequence[Offer], perform: Callable[[Offer], object]) -> None:
        super().__init__(classes="-full")
        self._perform = perform
        self._table = Table("Keys", _columns(titled=True), key=lambda offer: offer.action.id)
        self._table.set_rows(_moves_last(offers))

    def body(self) -> ComposeResult:
        yield self._table

    def on_rows_selected(self, event: Table.Selected) -> None:
        self.dismiss(None)
        self.app.call_later(self._perform, event.row)
