"""Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Iterable, Sequence

import click
import msgspec

from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.streams.lines import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def say(line: str) -> None:
    click.echo(BY_FORM.mask(printable(line)), err=True)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def print_json(document: object) -> None:
    """Strict JSON in ASCII: NaN and infinities become null, and any locale can carry it."""
    click.echo(json.dumps(msgspec.json.decode(msgspec.json.encode(document)), indent=2))


def print_exhibits(tables: Iterable[Table], *, whole: bool = False) -> None:
    """Each with an empty line around it."""
    shown = [table for table in tables if whole or table.brief != 0]
    for table in shown:
        rows = table.rows if whole else table.rows[: table.brief]
        part = " (`mpconsole show` has more)" if len(rows) < len(table.rows) else ""
        print_lines(["", f"{table.title}{part}"])
        print_table(table.headings, rows)
    if shown:
        print_lines([""])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
