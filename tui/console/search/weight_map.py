"""The level of each weight in a config: a row for each projection, a column for each layer."""

import re
from collections.abc import Callable, Iterable

from textual import events

from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Group
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.layer_map import WIDEST_LABEL, LayerMap

_HIGH, _MIDDLE, _LOW = ("■", "blue"), ("◧", "cyan"), ("□", look.GOOD)
_MIXED, _PINNED = ("▣", look.GOOD), ("×", "magenta")
_IN_LAYER = re.compile(r"^.*?\d[._/]|\.weight$")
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
    return _IN_LAYER.sub("", group.name)[-WIDEST_LABEL:] if by_name else group.label


def _no_map(pane: "WeightMap") -> str:
    return "" if pane.plan else "the map comes with the first run"


class WeightMap(LayerMap[Group]):
    def __init__(self, toggle_pins: Callable[[set[str]], object]) -> None:
        super().__init__("Weights", empty="The weights show here, layer by projection.")
        self.plan: Plan | None = None
        self._toggle_pins = toggle_pins
        self._config: Plan | None = None
        self._pinned: set[str] = set()

    def show_model(self, plan: Plan | None) -> None:
        self.plan = plan
        self.lay_out([((_label(g, plan), g.layer), g) for g in plan.groups] if plan else [])

    def show_config(self, what: str, config: Plan | None, pinned: set[str]) -> None:
        """`pinned` names groups."""
        self.set_title(f"Weights · {what}" if what else "Weights")
        self._config, self._pinned = config, pinned
        self.redraw()

    def note(self) -> str:
        if not self.plan:
            return ""
        config = self._config or self.plan
        if self.has_focus and (groups := self.under_cursor):
            more = f" and {len(groups) - 1} more" if groups[1:] else ""
            if config.target.writes_gguf:
                more += f": {config.precisions[groups[0].names[0]].short}"
            return groups[0].name.removeprefix("model.").removesuffix(".weight") + more
        keys = list(zip(_looks(len(config.levels)), level_names(config.levels), strict=True))
        if config.target.writes_gguf:  # all ten would not fit
            keys = [(_GGUF[dtype], number_format(dtype).short) for dtype in config.by_dtype()]
        pinned = [f"{_PINNED[0]} pinned"] if self._pinned else []
        return "  ".join([*(f"{glyph} {name}" for (glyph, _), name in keys), *pinned])

    def look_of(self, groups: list[Group]) -> tuple[str, str]:
        if all(group.name in self._pinned for group in groups):
            return _PINNED
        config = self._config or self.plan
        assert config
        if config.target.writes_gguf:
            return _GGUF[config.precisions[groups[0].names[0]].weights]
        level, *others = {config.level_of(group.weights[0]) for group in groups}
        return _MIXED if others else _looks(len(config.levels))[level]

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
        if names := {g.name for row in rows for column in columns for g in self.at(row, column)}:
            self._toggle_pins(names)
