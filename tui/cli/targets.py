"""`mpconsole targets`."""

import click

from mpconsole.core.targets.target import load_target, target_names
from mpconsole.tui.cli.output import json_option, print_json, print_table


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the toolchains that a search can aim at."""
    rows = [
        {
            "name": target.name,
            "high": target.high.short,
            "low": target.low.short,
            "block_axis": target.block_axis,
            "groups": [grouping.name for grouping in target.groupings],
            "about": target.about,
        }
        for target in map(load_target, target_names())
    ]
    if as_json:
        print_json(rows)
    else:
        columns = ("name", "high", "low", "about")
        print_table(columns, ([row[column] for column in columns] for row in rows))
