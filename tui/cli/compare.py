"""Several runs at once: `mpconsole compare`, and the summary table of a spec that lists them."""

import re
import shutil
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import click

from mpconsole.core.bench.comparison import side_by_side
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.comparison import Comparison
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import printable
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table
from mpconsole.tui.cli.start import complete_run, exit_code, follow

Refusal = tuple[str, str]  # the title of a run that never started, and why

_PLOT_COLUMNS, _PLOT_ROWS = 100, 14
_NARROWEST_LABELS, _NARROWEST_RUN = 25, 16  # `  greedy tokens, emulated`; `100.00 % ±10.00`
# After a space, a comma or a slash, and between the parts of a name; but not within a change,
# such as (+1.5 points).
_BREAKS = re.compile(r"(?:(?<=[ ,/])(?! )|(?<=[.-])(?=[A-Za-z]))(?![^()]{0,14}\))")
_GAP = 2  # between columns, as `print_table` leaves it


@click.command()
@click.argument("references", metavar="A B...", nargs=-1, shell_complete=complete_run)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="Which of your own benchmark's times to compare.",
)
@json_option
def compare(references: tuple[str, ...], metrics: tuple[str, ...], as_json: bool) -> None:
    """Show runs of one kind side by side: their results, and what differs."""
    if len(references) < 2:
        raise InputError("compare takes two runs or more: `mpconsole runs` lists them")
    states = [control.open_run(reference) for reference in references]
    comparison = results.compare(states, side_by_side(states, metrics) if metrics else None)
    if as_json:
        print_json(_document(states, comparison))
    else:
        print_comparison(comparison, [results.caption(state) for state in states])


def print_comparison(comparison: Comparison, names: Sequence[str]) -> None:
    columns = shutil.get_terminal_size().columns
    _print_side_by_side(comparison, names, columns)
    if curves := comparison.curves:
        from mpconsole.tui.console.widgets.plot import Canvas, chart_of_curves

        width = min(_PLOT_COLUMNS, columns)
        drawn = Canvas(chart_of_curves(curves, names), width, _PLOT_ROWS).lines(None)
        print_lines(["", *(line.plain.rstrip() for line in drawn), curves.x.rjust(width)])


def _print_side_by_side(comparison: Comparison, names: Sequence[str], columns: int) -> None:
    """Cells wrap to fit the terminal. Runs for which it has no room go in a table below."""
    most = max(1, (columns - _NARROWEST_LABELS) // (_NARROWEST_RUN + _GAP))
    for start in range(0, len(names), most):
        runs = range(len(names))[start : start + most]
        rows = [["", *(names[run] for run in runs)]]
        for heading, lines in comparison.parts.items():
            rows.append([heading, *[""] * len(runs)])
            rows += ([f"  {line.label}", *map(line.cell, runs)] for line in lines)
        rows = [list(map(printable, row)) for row in rows]
        widths = _widths(rows, columns)
        header, *body = (line for row in rows for line in _wrapped(row, widths))
        print_lines([""] if start else [])
        print_table(header, body)


def _widths(rows: Sequence[Sequence[str]], columns: int) -> list[int]:
    """Whichever column is furthest above its least width gives way first."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    least = [_NARROWEST_LABELS, *[_NARROWEST_RUN] * (len(widths) - 1)]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - columns):
        widest = max(range(len(widths)), key=lambda place: widths[place] - least[place])
        if widths[widest] > least[widest]:
            widths[widest] -= 1
    return widths


def _wrapped(row: Sequence[str], widths: Sequence[int]) -> list[Sequence[str]]:
    label, *cells = row
    columns = [_lines(label, widths[0], indent="    "), *map(_lines, cells, widths[1:])]
    return list(zip_longest(*columns, fillvalue=""))


def _lines(text: str, width: int, indent: str = "") -> list[str]:
    """A word that is longer than a line is cut."""
    lines = [""]
    for word in _BREAKS.split(text):
        if lines[-1].strip() and len(lines[-1] + word.rstrip()) > width:
            lines.append(indent)
        lines[-1] += word
        while len(lines[-1].rstrip()) > width:
            lines[-1:] = lines[-1][:width], indent + lines[-1][width:]
    return [line.rstrip() for line in lines]


def _document(states: Sequence[RunState], comparison: Comparison) -> dict[str, Any]:
    parts = {
        heading: [
            {"name": line.label, "values": line.values or line.texts, "texts": line.texts}
            for line in lines
        ]
        for heading, lines in comparison.parts.items()
    }
    runs = [state.id for state in states]
    return {"kind": states[0].kind, "runs": runs, **parts, "curves": comparison.curves}


def conclude_all(
    states: Sequence[RunState],
    refused: Sequence[Refusal] = (),
    *,
    as_json: bool,
    detach: bool = False,
    cancels: bool = True,
) -> NoReturn:
    """Follow runs to their ends, and print one table. The exit code is the gravest one's."""
    if not detach:
        follow(states, cancels=cancels)
    if as_json:
        refusals = [{"title": title, "reason": reason} for title, reason in refused]
        print_json({"runs": [results.document(state) for state in states], "refused": refusals})
    elif detach and states:
        ids = " ".join(state.id for state in states)
        print_lines([f"started: `mpconsole attach {ids}` follows them, and prints their table"])
    else:
        _print_summary(states, refused)
    codes = {*map(exit_code, states), *(2 for _ in refused)}
    sys.exit(next((code for code in (2, 1, 3) if code in codes), 0))


def _print_summary(states: Sequence[RunState], refused: Sequence[Refusal]) -> None:
    cells = [{q.heading: q.text for q in results.outcome(state) if q.heading} for state in states]
    headings = sorted(dict.fromkeys(h for own in cells for h in own), key=lambda h: h == "time")
    rows = [
        [state.id, results.title(state), state.status, *(own.get(h, "-") for h in headings)]
        for state, own in zip(states, cells, strict=True)
    ]
    rows += (["-", title, "refused", *["-"] * len(headings)] for title, _ in refused)
    print_table(("run", "what", "status", *headings), rows)
    for state in states:
        notes = [state.reason, *(f"warning: {text}" for text in results.summary(state)[1])]
        print_lines(f"run {state.id}: {note}" for note in notes if note)
    print_lines(f"{title}: {reason}" for title, reason in refused)
