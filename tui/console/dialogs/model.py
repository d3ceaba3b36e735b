"""The choice of a model: one that we know of, one on disk, or any that is typed."""

from collections.abc import Callable

from mpconsole.core.measure.models import CatalogEntry, catalog
from mpconsole.core.quantities import byte_size
from mpconsole.tui.completion import paths
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.widgets.columns import Column

_COLUMNS: list[Column[CatalogEntry]] = [
    Column("", lambda entry: entry.model, flexible=True, narrowest=40),
    Column("", lambda entry: entry.bytes or None, byte_size, right=True),
    Column("", lambda entry: "on disk" if entry.cached else "", style=look.GOOD),
    Column("", lambda entry: entry.about, style=look.MUTED, optional=True),
]


def model_picker(
    now: str, choose: Callable[[CatalogEntry], object], hint: str
) -> Picker[CatalogEntry]:
    known = catalog()
    return Picker(
        "Model",
        _COLUMNS,
        known,
        choose,
        typed=_typed,
        placeholder=hint,
        current=next((entry for entry in known if entry.model == now), _typed(now)),
        complete=paths,
    )


def _typed(text: str) -> CatalogEntry:
    return CatalogEntry(text, 0, False, "as typed")
