"""Commands that look after mpconsole itself."""

import click
from click.shell_completion import get_completion_class

from mpconsole.core import cache
from mpconsole.core.runs import control
from mpconsole.core.units import byte_size
from mpconsole.tui.cli.output import json_option, print_json, print_lines


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete it all. Runs and exports stay.")
@json_option
def cache_command(clear: bool, as_json: bool) -> None:
    """Show the size of the cache of references, scores, roundings and trials."""
    size = cache.size()
    if clear:
        control.clear_cache()
    if as_json:
        print_json({"bytes": size, "cleared": clear})
    else:
        print_lines([f"{'freed' if clear else 'the cache holds'} {byte_size(size)}"])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that lets a shell complete commands, options and runs."""
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(
        completer(context.find_root().command, {}, "mpconsole", "_MPCONSOLE_COMPLETE").source()
    )
