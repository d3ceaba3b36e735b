"""The commands that read a log: `parse` and `stats`."""

import json
import sys

import click
import msgspec

from mpconsole.core.files.reading import user_path
from mpconsole.core.streams.figures import PatternRecogniser
from mpconsole.core.streams.parser import parse_file
from mpconsole.core.streams.stats_log import Statistic, StatsLog, read_stats
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table, say


@click.command()
@click.argument("file", type=click.Path())
@click.option("--pattern", metavar="REGEX", help="Also read the first group of matching lines.")
@json_option
def parse(file: str, pattern: str | None, as_json: bool) -> None:
    """List the results in a saved log: accuracy lines and autotuning winners."""
    count = 0
    # Event by event, so that a log of any size takes constant memory.
    for event in parse_file(user_path(file), [PatternRecogniser(pattern)] if pattern else []):
        fields = msgspec.json.decode(msgspec.json.encode(event))
        if as_json:
            click.echo(f"{',' if count else '['}\n  {json.dumps(fields)}", nl=False)
        else:
            kind = fields.pop("kind")
            told = (f"{name}={value}" for name, value in fields.items() if value is not None)
            print_lines([f"{kind}  {'  '.join(told)}"])
        count += 1
    if as_json:
        click.echo("\n]" if count else "[]")
    elif not count:
        say(f"no results in {file}")


@click.command()
@click.argument("log", type=click.Path())
@click.option("--plain", is_flag=True, help="Print the table, even on a terminal.")
@json_option
def stats(log: str, plain: bool, as_json: bool) -> None:
    """Show an nvdlfw_inspect stats log, the worst underflow first. A terminal follows it live."""
    if not (plain or as_json) and sys.stdin.isatty() and sys.stdout.isatty():
        from mpconsole.tui.console.launch import open_console
        from mpconsole.tui.console.stats import StatsScreen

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


def _summary(series: Statistic) -> dict[str, float]:
    ends = {"first": series.first, "latest": series.latest, "min": series.low, "max": series.high}
    return ends | {"count": series.count, "not_finite": series.not_finite}


def _cell(series: Statistic | None) -> str:
    if series is None:
        return ""
    first, latest = f"{series.first:g}", f"{series.latest:g}"
    return latest if first == latest else f"{first} -> {latest}"
