"""A model as a grid: a row for each projection, and a column for each layer."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from rich.text import Text

from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.pane import GridPane

Item = TypeVar("Item")
Place = tuple[str, int | None]  # a row's label, and a layer; None is outside the layers

WIDEST_LABEL = 14  # a longer one would take too much of 80 columns from the layers


class LayerMap(GridPane, Generic[Item]):
    """Subclasses put their items in cells with `lay_out`, and give `look_of`."""

    WIDEST_CELL, TALLEST_CELL = 6, 4

    def __init__(self, title: str, *, empty: str) -> None:
        super().__init__(title, empty=empty)
        self._cells: dict[Place, list[Item]] = {}
        self._labels: list[str] = []
        self._layers: list[int | None] = []

    def look_of(self, items: list[Item], /) -> tuple[str, str]:
        """The glyph and the style of a cell that holds something."""
        raise NotImplementedError

    def lay_out(self, items: Iterable[tuple[Place, Item]]) -> None:
        """The rows stand in the order in which their labels first come."""
        self._cells = {}
        for place, item in items:
            self._cells.setdefault(place, []).append(item)
        self._labels = list(dict.fromkeys(label for label, _ in self._cells))
        layers = {layer for _, layer in self._cells}
        self._layers = sorted(layers, key=lambda layer: (layer is None, layer))
        self.move(0, 0)

    @property
    def extent(self) -> tuple[int, int]:
        return len(self._labels), len(self._layers)

    @property
    def cursor_place(self) -> Place | None:
        return (self._labels[self._row], self._layers[self._column]) if self._cells else None

    @property
    def under_cursor(self) -> list[Item]:
        return self.at(self._row, self._column) if self._cells else []

    def at(self, row: int, column: int) -> list[Item]:
        return self._cells.get((self._labels[row], self._layers[column]), [])

    def go_to(self, place: Place) -> None:
        label, layer = place
        self.move(self._labels.index(label) - self._row, self._layers.index(layer) - self._column)

    def draw(self, width: int, height: int) -> list[Text]:
        if not self._cells:
            return []
        depth = height - (height > len(self._labels))  # the ruler makes way for a row
        rows, columns = self.in_view(width, depth, max(map(len, self._labels)) + 1)
        lines = []
        for row in rows:
            cells = self._cells_of(row, columns)
            labels = [self._labels[row], *[""] * (self._cell_height - 1)]
            lines += [
                Text.assemble((label.ljust(self._margin), look.MUTED), cells) for label in labels
            ]
        return [*lines, self._ruler(columns)][:height]

    def _cells_of(self, row: int, columns: range) -> Text:
        line, filled = Text(), max(1, self._cell_width - 1)
        for column in columns:
            items = self.at(row, column)
            glyph, style = self.look_of(items) if items else (" ", "")
            if self.has_focus and (row, column) == (self._row, self._column):
                glyph, style = self.cursor_look(glyph, style)
            line.append(glyph * filled, style).append(" " * (self._cell_width - filled))
        return line

    def cursor_look(self, glyph: str, style: str) -> tuple[str, str]:
        return glyph, f"{style} {look.CURSOR}"

    def _ruler(self, columns: range) -> Text:
        text, every = "", 1 if self._cell_width > 2 else 5
        for place, column in enumerate(columns):
            if (layer := self._layers[column]) is not None and layer % every == 0:
                text = text.ljust(self._margin + place * self._cell_width) + str(layer)
        return Text(text, look.MUTED)

    @action("map.next", "right", "next layer")
    def next_layer(self) -> None:
        self.move(0, 1)

    @action("map.previous", "left", "previous layer")
    def previous_layer(self) -> None:
        self.move(0, -1)
