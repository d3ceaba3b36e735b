"""Each weight's part of the KL on the map of the model, with the cursor's cell in words below."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text
from textual import events

from mpconsole.core.measure.blame import Part
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.eval.shares import (
    BROKEN,
    Shares,
    findings,
    sharing,
    short_name,
    style_of,
)
from mpconsole.tui.console.widgets.columns import cut
from mpconsole.tui.console.widgets.layer_map import WIDEST_LABEL, LayerMap, Place

# The least share of the KL for each shade. Parts differ by orders of magnitude, so each step is
# about a factor of three. They are fixed, so that two runs' maps can be compared.
_SHADES = (
    (0.1, "█", look.WARNING),
    (0.03, "▓", look.WARNING),
    (0.01, "▒", look.ACCENT),
    (0.003, "░", look.ACCENT),
)
_FAINT = ("·", look.MUTED)
_CURSOR = "◆"  # a shade in reverse would read as another shade
_FEWEST_LINES, _MOST_LINES = 3, 5  # of words below the grid, as it leaves room for them
_UP_TO_THE_LAYER = re.compile(r"^(.*?\.)?\d+[. ]")


@dataclass(frozen=True)
class _Member:
    name: str
    kl: float = 0.0
    part: Part | None = None  # None for a weight that has no part in the KL


def _place_of_weight(weight: Weight) -> Place:
    if weight.role == "other":
        return _label_by_name(weight.name), weight.layer
    return f"experts {weight.role}"[:WIDEST_LABEL] if weight.expert else weight.role, weight.layer


def _label_by_name(name: str) -> str:
    """Of a norm, a bias or a KV cache: the same in every layer."""
    *_, module, last = ["", *_UP_TO_THE_LAYER.sub("", name).removesuffix(".weight").split(".")]
    return cut(printable(f"{module}.bias" if last == "bias" else last), WIDEST_LABEL)


def _placed(shares: Shares) -> Iterator[tuple[Place, _Member]]:
    """Every matrix in the model's order, and then all else that is blamed."""
    blamed = {
        name: _Member(name, kl, part)
        for part in shares.blame.parts
        for name, kl in part.members.items()
    }
    if inventory := shares.inventory:
        for weight in inventory.weights:
            yield _place_of_weight(weight), blamed.pop(weight.name, _Member(weight.name))
        for shared in filter(None, (inventory.embedding, inventory.tied_head)):
            if shared.name in blamed:
                yield _place_of_weight(shared), blamed.pop(shared.name)
    for name, member in sorted(blamed.items()):
        yield (_label_by_name(name), member.part.layer if member.part else None), member


def _no_blame(pane: "BlameMap") -> str:
    return "" if pane.ranked else "there is no blame to show"


class BlameMap(LayerMap[_Member]):
    TALLEST_CELL = 2

    def __init__(self) -> None:
        super().__init__("Blame", empty="")
        self.ranked: list[Place] = []  # the cells that are blamed, worst first
        self._shares: Shares | None = None
        self._places: dict[str, Place] = {}

    def show(self, shares: Shares | None) -> None:
        self._shares = shares
        placed = list(_placed(shares)) if shares else []
        self._places = {member.name: place for place, member in placed}
        worst_first = sorted(placed, key=lambda each: -each[1].kl)
        self.ranked = list(dict.fromkeys(place for place, member in worst_first if member.part))
        self.set_title(f"{shares.blame.title} · emulated" if shares else "Blame")
        self.lay_out(placed)
        if self.ranked:
            self.go_to(self.ranked[0])

    def go_to_weight(self, name: str) -> None:
        if name in self._places:
            self.go_to(self._places[name])

    def look_of(self, items: list[_Member]) -> tuple[str, str]:
        assert self._shares
        if broken := next((each.part for each in items if each.part and each.part.broken), None):
            return BROKEN, style_of(broken)
        share = self._shares.of(sum(each.kl for each in items))
        return next(((glyph, style) for least, glyph, style in _SHADES if share >= least), _FAINT)

    def cursor_look(self, glyph: str, style: str) -> tuple[str, str]:
        return BROKEN if glyph == BROKEN else _CURSOR, f"{look.HEADING} {look.CURSOR}"

    def draw(self, width: int, height: int) -> list[Text]:
        if not self._shares:
            return []
        below_ruler = height - self.extent[0] - 1
        room = max(_FEWEST_LINES, min(_MOST_LINES, below_ruler))
        grid = super().draw(width, max(1, height - room))
        words = (part for line in self._words() for part in line.wrap(self.app.console, width))
        spare = [Text()] if len(grid) < height - room else []
        return [*grid, *spare, *words]

    def note(self) -> str:
        if not self._shares:
            return ""
        shades = [f"{glyph} {100 * least:g}" for least, glyph, _ in reversed(_SHADES)]
        legend = f"from {'  '.join(shades)} % of the KL"
        return f"{legend}  {BROKEN} broken" if self._shares.blame.broken else legend

    def _words(self) -> Iterator[Text]:
        """Of the cell under the cursor. It holds several matrices where a layer has experts."""
        assert self._shares
        members = self.under_cursor
        if not members:
            return
        worst = max(members, key=lambda each: (bool(each.part and each.part.broken), each.kl))
        line = Text(printable(short_name(worst.name)), look.HEADING)
        if (part := worst.part) is None:
            yield line.append(" has no part in the KL", "not bold")
            return
        told = filter(None, (self._shares.figure(worst.kl), printable(part.format)))
        yield line.append(f" · {' · '.join(told)}", "not bold")
        for finding in findings(part):
            yield Text(printable(finding), style_of(part) if finding.startswith(BROKEN) else "")
        if len(part.members) > 1:
            together = f"together they have {self._shares.figure(part.kl)}"
            yield Text(printable(f"it {sharing(part, worst.name)}; {together}"))
        if members[1:]:
            whole = self._shares.figure(sum(each.kl for each in members))
            yield Text(f"the worst of {len(members)} in this cell, which have {whole}")

    def on_click(self, event: events.Click) -> None:
        self.move_to_click(event)

    @action(
        "blame.next",
        "n",
        "next worst",
        "Go to the next worst weight",
        footer=True,
        unless=_no_blame,
    )
    def next_worst(self) -> None:
        self._step(1)

    @action("blame.previous", "N", "go back", "Go to the worse weight before", unless=_no_blame)
    def previous_worst(self) -> None:
        self._step(-1)

    def _step(self, step: int) -> None:
        here = self.cursor_place
        rank = self.ranked.index(here) + step if here and here in self.ranked else 0
        self.go_to(self.ranked[max(0, min(rank, len(self.ranked) - 1))])
