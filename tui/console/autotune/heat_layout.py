"""Where each shape goes on the heat map: one size runs across, and the others run down."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from mpconsole.core.points import Point, Value, sort_key, varying_names
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console.autotune.columns import Entry, short_kernels

Cell = tuple[int, int]  # row and column

_KERNEL = " kernel"  # no axis of a grid can have this name


@dataclass(frozen=True)
class Layout:
    cells: dict[Cell, list[int]] = field(default_factory=dict)  # positions among the entries
    places: dict[tuple[int, int], Cell] = field(default_factory=dict)  # by an entry's key
    down: Sequence[str] = ()
    across: Sequence[str] = ()
    axes: str = ""


def lay_out(entries: Sequence[Entry], turns: int) -> Layout:
    """Scattered shapes would leave most of a full map empty, so they share the cells of two."""
    kernels = short_kernels(entries)
    first = next(iter(kernels.values()), None)  # for a command that has named no kernel yet
    points: list[Point] = [
        {_KERNEL: kernels.get(entry.row.kernel, first), **entry.row.shape} for entry in entries
    ]
    values = {name: {point.get(name) for point in points} for name in varying_names(points)}
    widest = sorted(values, key=lambda name: (name == _KERNEL, -len(values[name])))
    x = widest[turns % len(widest)] if widest else ""
    ys = [name for name in values if name != x]
    if math.prod(map(len, values.values())) > 4 * len(points):
        ys = [name for name in widest if name != x][:1]
    positions = [(tuple(point.get(name) for name in ys), point.get(x)) for point in points]
    rows = sorted({row for row, _ in positions}, key=lambda row: list(map(sort_key, row)))
    columns = sorted({column for _, column in positions}, key=sort_key)
    row_of = {row: number for number, row in enumerate(rows)}
    column_of = {column: number for number, column in enumerate(columns)}
    layout = Layout(
        down=[_text(*row) for row in rows],
        across=[_text(column) for column in columns],
        axes=printable(" × ".join(filter(None, [", ".join(y.strip() for y in ys), x.strip()]))),
    )
    for number, (row, column) in enumerate(positions):
        cell = layout.places[entries[number].key] = row_of[row], column_of[column]
        layout.cells.setdefault(cell, []).append(number)
    return layout


def _text(*values: Value) -> str:
    return printable(" ".join(str(value) for value in values if value is not None))
