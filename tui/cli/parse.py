"""`mpconsole parse`."""

import json

import click
import msgspec

from mpconsole.core.files.text import user_path
from mpconsole.core.streams.parser import parse_file
from mpconsole.core.streams.top1 import PatternRecogniser
from mpconsole.tui.cli.output import json_option, print_lines, say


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
