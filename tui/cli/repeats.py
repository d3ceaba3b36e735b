"""Click lets the last of a repeated option win in silence. We refuse the command."""

import copy

import click

from mpconsole.core.errors import InputError


def refuse_repeats(command: click.Command, words: list[str], parent: click.Context) -> None:
    """Raise InputError if an option that holds one value gets two, here or in a subcommand."""
    single = [p for p in command.params if isinstance(p, click.Option) and not p.multiple]
    collecting = copy.copy(command)
    collecting.params = [_collecting(p) if p in single else p for p in command.params]
    # Any other mistake is left for the real parse to name.
    context = click.Context(collecting, parent, resilient_parsing=True)
    given, rest, _ = collecting.make_parser(context).parse_args(list(words))
    for option in single:
        values = given.get(option.name or "")
        if isinstance(values, list) and len(set(values)) > 1:
            raise InputError(f"{option.opts[0]} is given twice, with different values: keep one")
    if isinstance(command, click.Group) and rest and (inner := command.commands.get(rest[0])):
        refuse_repeats(inner, rest[1:], context)


def _collecting(option: click.Parameter) -> click.Parameter:
    twin = copy.copy(option)
    twin.multiple = True
    return twin
