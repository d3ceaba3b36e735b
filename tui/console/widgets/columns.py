"""A table's columns: what each shows, how wide it gets, and how a cell is cut to fit."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar

from rich.cells import cell_len, set_cell_size

from mpconsole.tui.completion import shared_start

Row = TypeVar("Row")

GAP = 2
_WIDEST = 120
_WORD = re.compile(r"[\w.]+")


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
    brief: Callable[[Row], str] | None = None  # stands in where the text does not fit

    def text(self, row: Row) -> str:
        value = self.value(row)
        return "" if value is None else self.format(value)

    def style_of(self, row: Row) -> str:
        return self.style if isinstance(self.style, str) else self.style(row)

    def fitted(self, text: str, width: int) -> str:
        spare = " " * (width - cell_len(text))
        return spare + text if self.right else text + spare


def cut_apart(texts: Sequence[str], width: int) -> list[str]:
    """Cut at the end or, where that would lose the word that tells two apart, before it."""
    if all(cell_len(text) <= width for text in texts):
        return list(texts)
    alike = dict.fromkeys(texts, 0)
    for pair in pairwise(sorted(alike)):
        for text in pair:
            alike[text] = max(alike[text], len(shared_start(pair)))
    return [cut(text, width, alike[text]) for text in texts]


def cut(text: str, width: int, differs_at: int = 0) -> str:
    if cell_len(text) <= width:
        return text
    word = next((word for word in _WORD.finditer(text) if word.end() > differs_at), None)
    if word is None or word.end() < width or not differs_at:
        return set_cell_size(text, max(0, width - 1)) + "…"
    start = word.start() if len(word[0]) < width - 2 else differs_at
    tail = cut(text[start:], max(width // 2, word.end() - start + 1))
    head = set_cell_size(text, max(0, width - cell_len(tail) - 1))
    return cut(f"{head}…{tail}", width)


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
    columns: Sequence[Column[Row]], wanted: Mapping[int, tuple[int, int]], room: int
) -> tuple[dict[int, int], int]:
    """The width of each column that is drawn, by its position, and the gap between them.

    `wanted` has the most and the least for each. One that does not fit is left out whole, since
    part of a number reads as another number.
    """
    widths = {index: min(most, _WIDEST) for index, (most, _) in wanted.items()}
    least = {index: min(widths[index], fewest) for index, (_, fewest) in wanted.items()}
    needed = {index: width for index, width in least.items() if not columns[index].optional}
    gap = GAP if _total(needed, GAP) <= room else 1
    for index in sorted(widths, key=lambda index: (not columns[index].optional, -index)):
        if _total(least, gap) > room and len(least) > 1:
            del widths[index], least[index]
    # A column that gives up its full text for the brief one needs no more than that.
    for index in (
        index for index in widths if columns[index].brief and not columns[index].flexible
    ):
        if _total(least | {index: widths[index]}, gap) > room:
            widths[index] = least[index]
        least[index] = widths[index]
    while _total(widths, gap) > room and (loose := [i for i in widths if widths[i] > least[i]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return {index: min(width, max(1, room)) for index, width in widths.items()}, gap


def _total(widths: Mapping[int, int], gap: int) -> int:
    return sum(widths.values()) + gap * (len(widths) - 1)
