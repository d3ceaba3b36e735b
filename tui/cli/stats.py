"""`mpconsole stats`."""

import sys

import click

from mpconsole.core.files.text import user_path
from mpconsole.core.layers.stats_log import Series, StatsLog, read_stats
from mpconsole.tui.cli.output import json_option, print_json, print_table, say


@click.command()
@click.argument("log", type=click.Path())
@click.option("--plain", is_flag=True, help="Print the table, even on a terminal.")
@json_option
def stats(log: str, plain: bool, as_json: bool) -> None:
    """Show an nvdlfw_inspect stats log, the worst underflow first. A terminal follows it live."""
    if not (plain or as_json) and sys.stdin.isatty() and sys.stdout.isatty():
        from mpconsole.tui.console.launch import open_console
        from mpconsole.tui.console.stats.screen import StatsScreen

        StatsLog(user_path(log)).read_more()  # a bad path is refused here, with its exit code
        open_console(over=lambda: StatsScreen(user_path(log)))
        return
    found = read_stats(user_path(log))
    if as_json:
        rows = [
            {"layer": row.layer, "tensor": row.tensor}
            | {"statistics": {name: _summary(series) for name, series in row.series.items()}}
            for row in found.rows()
        ]
        print_json({"log": str(found.path), "iteration": found.iteration, "rows": rows})
        return
    names, prefix = found.statistics(), found.shared_prefix()
    say(f"{found.path}: iteration {found.iteration}, layers under {prefix or 'no prefix'}")
    print_table(
        ("layer", "tensor", *names),
        (
            (row.layer.removeprefix(prefix), row.tensor, *(_cell(row.series.get(n)) for n in names))
            for row in found.rows()
        ),
    )


def _summary(series: Series) -> dict[str, float]:
    ends = {"first": series.first, "latest": series.latest, "min": series.low, "max": series.high}
    return ends | {"count": series.count, "not_finite": series.not_finite}


def _cell(series: Series | None) -> str:
    if series is None:
        return ""
    first, latest = f"{series.first:g}", f"{series.latest:g}"
    return latest if first == latest else f"{first} -> {latest}"
