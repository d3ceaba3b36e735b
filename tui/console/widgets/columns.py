"""A table's columns: how a cell reads, sorts, and shares a narrow pane."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rich.cells import cell_len, set_cell_size

Row = TypeVar("Row")

GAP = 2
_WIDEST = 120


@dataclass(frozen=True)
class Column(Generic[Row]):
    """`value` is what sorts, and `format` turns it into text. None is blank and sorts last."""

    title: str
    value: Callable[[Row], Any]
    format: Callable[[Any], str] = str
    style: Callable[[Row], str] | str = ""
    right: bool = False
    flexible: bool = False  # is cut short before any column is left out
    optional: bool = False  # is left out, last first, where the pane is too narrow
    narrowest: int = 12  # if flexible

    def text(self, row: Row) -> str:
        value = self.value(row)
        return "" if value is None else self.format(value)

    def style_of(self, row: Row) -> str:
        return self.style if isinstance(self.style, str) else self.style(row)

    def fitted(self, text: str, width: int) -> str:
        if (spare := width - cell_len(text)) < 0:
            return set_cell_size(text, width - 1) + "…"
        return " " * spare + text if self.right else text + " " * spare


def sorted_rows(rows: Sequence[Row], column: Column[Row], descending: bool) -> list[Row]:
    """Numbers by value, then other values by their text, then blanks whichever way it runs."""
    numbers: list[tuple[Any, Row]] = []
    others: list[tuple[Any, Row]] = []
    blanks = []
    for row in rows:
        value = column.value(row)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            blanks.append(row)
        else:
            (numbers if isinstance(value, int | float) else others).append((value, row))
    numbers.sort(key=lambda pair: pair[0], reverse=descending)
    try:
        others.sort(key=lambda pair: pair[0], reverse=descending)
    except TypeError:
        others.sort(key=lambda pair: str(pair[0]), reverse=descending)
    return [row for _, row in numbers + others] + blanks


def share_width(
    columns: Sequence[Column[Row]], wanted: Mapping[int, int], room: int
) -> dict[int, int]:
    """The width of each column that is drawn, by its position. They may still exceed `room`."""
    widths = {index: min(width, _WIDEST) for index, width in wanted.items()}
    least = {
        index: min(width, columns[index].narrowest) if columns[index].flexible else width
        for index, width in widths.items()
    }
    for index in reversed(list(widths)):
        if columns[index].optional and _total(least) > room:
            del widths[index], least[index]
    while _total(widths) > room and (loose := [i for i in widths if widths[i] > least[i]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def _total(widths: Mapping[int, int]) -> int:
    return sum(widths.values()) + GAP * (len(widths) - 1)
