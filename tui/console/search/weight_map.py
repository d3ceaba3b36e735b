"""The level of each weight in a config: a row for each projection, a column for each layer."""

import re
from collections.abc import Callable, Iterable

from rich.text import Text
from textual import events

from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Group
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.pane import GridPane

_HIGH, _MIDDLE, _LOW = ("■", "blue"), ("◧", "cyan"), ("□", look.GOOD)
_MIXED, _PINNED = ("▣", look.GOOD), ("×", "magenta")
_IN_LAYER = re.compile(r"^.*?\d[._/]|\.weight$")
_WIDEST_LABEL = 14
# llama.cpp's K types show their bits, and the others of that size a letter.
_GGUF = {
    "bfloat16": _HIGH,
    "q8_0": ("8", "blue"),
    "q6_k": ("6", "blue"),
    "q5_k": ("5", "cyan"),
    "q5_0": ("v", "cyan"),
    "q4_k": ("4", look.GOOD),
    "iq4_nl": ("n", look.GOOD),
    "q4_0": ("o", look.GOOD),
    "iq4_xs": ("x", look.GOOD),
    "q3_k": ("3", look.WARNING),
    "q2_k": ("2", look.WARNING),
}


def _looks(levels: int) -> list[tuple[str, str]]:
    """Where several levels lie between the ends, each shows its place."""
    numbered = [(str(place), _MIDDLE[1]) for place in range(2, levels)]
    return [_HIGH, *([_MIDDLE] if levels == 3 else numbered), _LOW]


def _label(group: Group, plan: Plan) -> str:
    """A listed module, or one with no known role, goes by its name."""
    by_name = group.label == "other" or not plan.inventory.sized
    return _IN_LAYER.sub("", group.name)[-_WIDEST_LABEL:] if by_name else group.label


def _no_map(pane: "WeightMap") -> str:
    return "" if pane.plan else "the map comes with the first run"


class WeightMap(GridPane):
    WIDEST_CELL, TALLEST_CELL = 6, 4

    def __init__(self, toggle_pins: Callable[[set[str]], object]) -> None:
        super().__init__("Weights", empty="The weights show here, layer by projection.")
        self.plan: Plan | None = None
        self._toggle_pins = toggle_pins
        self._cells: dict[tuple[str, int | None], list[Group]] = {}
        self._labels: list[str] = []
        self._layers: list[int | None] = []
        self._config: Plan | None = None
        self._pinned: set[str] = set()

    def show_model(self, plan: Plan | None) -> None:
        self.plan, self._cells = plan, {}
        if plan:
            for group in plan.groups:
                self._cells.setdefault((_label(group, plan), group.layer), []).append(group)
        self._labels = list(dict.fromkeys(label for label, _ in self._cells))
        layers = {layer for _, layer in self._cells}
        self._layers = sorted(layers, key=lambda layer: (layer is None, layer))
        self.move(0, 0)

    def show_config(self, what: str, config: Plan | None, pinned: set[str]) -> None:
        """`pinned` names groups."""
        self.set_title(f"Weights · {what}" if what else "Weights")
        self._config, self._pinned = config, pinned
        self.redraw()

    @property
    def extent(self) -> tuple[int, int]:
        return len(self._labels), len(self._layers)

    def draw(self, width: int, height: int) -> list[Text]:
        if not self._cells:
            return []
        depth = height - (height > len(self._labels))  # the ruler makes way for a row
        rows, columns = self.in_view(width, depth, max(map(len, self._labels)) + 1)
        lines = []
        for row in rows:
            cells, labels = (
                self._cells_of(row, columns),
                [self._labels[row], *[""] * self._cell_height],
            )
            lines += [
                Text.assemble((label.ljust(self._margin), look.MUTED), cells)
                for label in labels[: self._cell_height]
            ]
        return [*lines, self._ruler(columns)]

    def note(self) -> str:
        if not self.plan:
            return ""
        config = self._config or self.plan
        if self.has_focus and (groups := self._at(self._row, self._column)):
            more = f" and {len(groups) - 1} more" if groups[1:] else ""
            if config.target.writes_gguf:
                more += f": {config.precisions[groups[0].names[0]].short}"
            return groups[0].name.removeprefix("model.").removesuffix(".weight") + more
        keys = list(zip(_looks(len(config.levels)), level_names(config.levels), strict=True))
        if config.target.writes_gguf:  # all ten would not fit
            keys = [(_GGUF[dtype], number_format(dtype).short) for dtype in config.by_dtype()]
        pinned = [f"{_PINNED[0]} pinned"] if self._pinned else []
        return "  ".join([*(f"{glyph} {name}" for (glyph, _), name in keys), *pinned])

    def _at(self, row: int, column: int) -> list[Group]:
        return self._cells.get((self._labels[row], self._layers[column]), [])

    def _cells_of(self, row: int, columns: range) -> Text:
        line, filled = Text(), max(1, self._cell_width - 1)
        for column in columns:
            glyph, style = self._look(self._at(row, column))
            if self.has_focus and (row, column) == (self._row, self._column):
                style = f"{style} {look.CURSOR}"
            line.append(glyph * filled, style).append(" " * (self._cell_width - filled))
        return line

    def _look(self, groups: list[Group]) -> tuple[str, str]:
        if not groups:
            return " ", ""
        if all(group.name in self._pinned for group in groups):
            return _PINNED
        config = self._config or self.plan
        assert config
        if config.target.writes_gguf:
            return _GGUF[config.precisions[groups[0].names[0]].weights]
        level, *others = {config.level_of(group.weights[0]) for group in groups}
        return _MIXED if others else _looks(len(config.levels))[level]

    def _ruler(self, columns: range) -> Text:
        text, every = "", 1 if self._cell_width > 2 else 5
        for place, column in enumerate(columns):
            if (layer := self._layers[column]) is not None and layer % every == 0:
                text = text.ljust(self._margin + place * self._cell_width) + str(layer)
        return Text(text, look.MUTED)

    def on_click(self, event: events.Click) -> None:
        if self.move_to_click(event) and event.chain == 2:
            self.pin_cell()

    @action("map.pin", "space enter", "pin", "Pin or free this weight", footer=True, unless=_no_map)
    def pin_cell(self) -> None:
        self._pin([self._row], [self._column])

    @action("map.pin_row", "a", "pin row", "Pin it in every layer", footer=True, unless=_no_map)
    def pin_row(self) -> None:
        self._pin([self._row], range(len(self._layers)))

    @action("map.pin_layer", "A", "pin layer", "Pin this whole layer", footer=True, unless=_no_map)
    def pin_layer(self) -> None:
        self._pin(range(len(self._labels)), [self._column])

    def _pin(self, rows: Iterable[int], columns: Iterable[int]) -> None:
        if names := {g.name for row in rows for column in columns for g in self._at(row, column)}:
            self._toggle_pins(names)

    @action("map.next", "right", "next layer")
    def next_layer(self) -> None:
        self.move(0, 1)

    @action("map.previous", "left", "previous layer")
    def previous_layer(self) -> None:
        self.move(0, -1)
