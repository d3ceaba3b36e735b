"""The blame as a table, worst first: by part, or summed by layer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mpconsole.core.measure.blame import Part
from mpconsole.core.quantities import three_digits
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.eval.shares import (
    BROKEN,
    Shares,
    findings,
    percent,
    sharing,
    short_name,
)
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Explained, Table

_BEFORE_THE_LAYER = re.compile(r"^\D*\.(?=\d)")


@dataclass(frozen=True)
class BlameLine:
    rank: int
    name: str
    parts: Sequence[Part]  # worst first: one, or all of a layer's

    @property
    def kl(self) -> float:
        return sum(part.kl for part in self.parts)

    @property
    def worst(self) -> Part:
        """One that is broken, if any is."""
        return next((part for part in self.parts if part.broken), self.parts[0])

    @property
    def worst_weight(self) -> str:
        return next(iter(self.worst.members))


def _lines_by_part(shares: Shares) -> list[BlameLine]:
    return [BlameLine(rank, part.label, [part]) for rank, part in enumerate(shares.blame.parts, 1)]


def _lines_by_layer(shares: Shares) -> list[BlameLine]:
    return [
        BlameLine(
            rank,
            "outside" if layer is None else str(layer),
            [part for part in shares.blame.parts if part.layer == layer],
        )
        for rank, layer in enumerate(shares.blame.by_layer, 1)
    ]


def _style(line: BlameLine) -> str:
    return look.BAD if line.worst.broken else ""


def _brief_name(line: BlameLine) -> str:
    """From its layer's number on, with how many more its group has: `3.mlp.up_proj +2`."""
    name, others = short_name(line.worst_weight), len(line.worst.members) - 1
    name = _BEFORE_THE_LAYER.sub("", name)
    return f"{name} +{others}" if others else name


def _mark(line: BlameLine) -> str:
    return f"{BROKEN} broken" if line.worst.broken else ""


def _columns(shares: Shares, by_layer: bool) -> list[Column[BlameLine]]:
    rank = Column[BlameLine]("#", lambda line: line.rank, style=look.MUTED, right=True)
    figures: list[Column[BlameLine]] = [
        Column("share", lambda line: shares.of(line.kl), percent, right=True),
        Column("KL", lambda line: line.kl, three_digits, right=True, optional=True),
    ]
    marks: list[Column[BlameLine]] = []
    if shares.blame.broken:
        marks = [Column("", _mark, style=_style, brief=lambda line: _mark(line)[:1])]
    if by_layer:
        layer = Column[BlameLine](
            "layer",
            lambda line: "outside" if line.worst.layer is None else line.worst.layer,
            style=_style,
            right=True,
        )
        worst = Column[BlameLine](
            "its worst", lambda line: line.worst.label, flexible=True, optional=True
        )
        return [rank, layer, *figures, *marks, worst]
    name = Column[BlameLine]("part", lambda line: line.name, style=_style, brief=_brief_name)
    if any(part.restored is not None for part in shares.blame.parts):
        figures.append(
            Column(
                "restored",
                lambda line: line.worst.restored,
                three_digits,
                right=True,
                optional=True,
            )
        )
    format = Column[BlameLine]("format", lambda line: line.worst.format, optional=True)
    return [rank, name, *figures, *marks, format]


def _no_blame(table: "BlameTable") -> str:
    return "" if table.rows else "there is no blame to show"


class BlameTable(Explained[BlameLine], Table[BlameLine]):
    LINES_TO_EXPLAIN = 3

    def __init__(self) -> None:
        super().__init__("Blame", [], lambda line: line.rank, id="blame")
        self.by_layer = False
        self._shares: Shares | None = None

    def show(self, shares: Shares | None) -> None:
        self._shares = shares
        self.set_rows([])  # so that the cursor starts on the worst, and the columns fit anew
        if shares is None:
            self.set_title("Blame")
            return
        self.set_title(f"{shares.blame.title} by {'layer' if self.by_layer else 'part'} · emulated")
        lines = _lines_by_layer(shares) if self.by_layer else _lines_by_part(shares)
        self.set_rows(lines, _columns(shares, self.by_layer))

    @action(
        "blame.layers",
        "b",
        "sum by layer",
        "Sum the blame by layer, or list its parts again",
        footer=True,
        unless=_no_blame,
    )
    def toggle_layers(self) -> None:
        self.by_layer = not self.by_layer
        self.show(self._shares)

    def searched_text(self, row: BlameLine) -> str:
        return f"{super().searched_text(row)} {row.worst.name}"

    def explanation(self, row: BlameLine) -> str:
        part = row.worst
        shared = [f"it {sharing(part, row.worst_weight)}"] if len(part.members) > 1 else []
        return " · ".join([short_name(row.worst_weight), *findings(part), *shared])
