"""`mpconsole export`."""

import click

from mpconsole.core.runs import control, results
from mpconsole.tui.cli.launching import path_option
from mpconsole.tui.cli.output import json_option, print_json, print_lines, say
from mpconsole.tui.cli.runs import run_argument


@click.command()
@run_argument
@click.option("--format", metavar="FORMAT", help="What to write.  [default: the run's own]")
@path_option("--to", help="The file to write, or a folder for it.")
@click.option("--diff", is_flag=True, help="Show what would change, and write nothing.")
@click.option("--force", is_flag=True, help="Export timings that say nothing of a device.")
@json_option
def export(
    reference: str, format: str | None, to: str | None, diff: bool, force: bool, as_json: bool
) -> None:
    """Write a run's result in a format that its consumer loads."""
    state = control.open_run(reference)
    files = results.plan_export(state, format, to or "", force=force)
    paths = [str(file.path) for file in files]
    changes = "\n".join(file.difference() for file in files) if diff else None
    if not diff:
        results.write_export(state, files)
    for file in files:
        if file.warning:
            say(f"warning: {file.warning}")
    if as_json:
        print_json({"run": state.id, "files": paths, "diff": changes})
    else:
        print_lines(paths if changes is None else changes.splitlines())
