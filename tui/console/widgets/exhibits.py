"""The tables that any kind of run gives as its evidence, laid out for the width that there is."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from textwrap import wrap

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from mpconsole.core.runs.exhibits import Table
from mpconsole.core.streams.lines import printable
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import GAP

_NARROWEST_WORDS = 16  # a column of words that is folded any narrower is hard to read

Cells = Sequence[str]


def table_lines(table: Table, width: int) -> list[Text]:
    """Nothing is cut. Columns that do not fit follow below, beside the rows' names again."""
    cells = [[printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    lines = [Text(printable(table.title), look.KEY)]
    for number, widths in enumerate(_bands(cells, width)):
        if number:
            lines.append(Text())
        lines += [Text(line, look.HEADING) for line in _row_lines(cells[0], widths)]
        lines += [Text(line) for row in cells[1:] for line in _row_lines(row, widths)]
    if table.note:
        lines += [Text(line, look.MUTED) for line in wrap(printable(table.note), width)]
    return lines


def _bands(cells: Sequence[Cells], room: int) -> Iterator[dict[int, int]]:
    """Sets of columns that fit side by side, each with its columns' widths by their places."""
    wanted = [max(1, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    if fitted := _in_one_band(cells, wanted, room):
        yield dict(enumerate(fitted))
        return
    naming = _naming_columns(cells[1:], wanted)
    # The names take half of the room at most, and longer ones go on in the next line.
    names = {place: min(wanted[place], max(1, room // 2 // len(naming))) for place in naming}
    widest = max(1, room - _total(list(names.values())) - GAP)
    band = dict(names)
    for place in (place for place in range(len(wanted)) if place not in names):
        width = min(wanted[place], widest)
        if band != names and _total([*band.values(), width]) > room:
            yield band
            band = dict(names)
        band[place] = width
    yield band


def _in_one_band(cells: Sequence[Cells], wanted: list[int], room: int) -> list[int] | None:
    """The widths with which all columns fit, if need be with the widest folded between words."""
    excess = _total(wanted) - room
    if excess <= 0:
        return wanted
    widest = wanted.index(max(wanted))
    left = wanted[widest] - excess
    words = [cell_len(word) for row in cells for word in row[widest].split()]
    if left < max([_NARROWEST_WORDS, *words]):
        return None
    return [left if place == widest else width for place, width in enumerate(wanted)]


def _naming_columns(rows: Sequence[Cells], wanted: list[int]) -> list[int]:
    """The first, and the widest of those that tell the rows apart in words, if any does."""
    places = [
        place
        for place, column in enumerate(zip(*rows, strict=True))
        if len(set(column)) == len(column) and all(cell[:1].isalpha() for cell in column)
    ]
    return sorted({0, max(places, key=wanted.__getitem__, default=0)})


def _row_lines(row: Cells, widths: dict[int, int]) -> Iterator[str]:
    folded = (_folded(row[place], width) for place, width in widths.items())
    for texts in zip_longest(*folded, fillvalue=""):
        yield (" " * GAP).join(map(set_cell_size, texts, widths.values())).rstrip()


def _folded(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    # `wrap` counts characters, and a wide one takes two cells.
    return wrap(text, width if cell_len(text) == len(text) else max(1, width // 2))


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)
