"""`mpconsole run`, which takes a command and its options from a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.runs import control
from mpconsole.core.runs.inputs import Input
from mpconsole.core.runs.kind import kind_named, option_words, spec_document
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.settings import assignments, settings_of
from mpconsole.core.runs.spec import field_name
from mpconsole.core.runs.spec_lists import SpecList, read_spec_list, split_options
from mpconsole.core.runs.state import RunState
from mpconsole.tui.cli.compare import Refusal, conclude_all
from mpconsole.tui.cli.output import say
from mpconsole.tui.cli.runs import set_option
from mpconsole.tui.cli.start import conclude, follow_options, name_option


@click.command()
@click.argument("spec_file", metavar="SPEC.yaml", type=click.Path())
@set_option
@name_option
@follow_options
def run(
    spec_file: str, changes: tuple[str, ...], name: str | None, as_json: bool, detach: bool
) -> None:
    """Start the run that a spec file describes, or one for each model and goal that it lists."""
    path = user_path(spec_file)
    options = {"name": name, "json": as_json, "detach": detach}
    given = assignments(changes, "--set") | {key: value for key, value in options.items() if value}
    _defer_to_its_command(path, given)
    listing, source = read_spec_list(path, given), Input(path, "the spec file")
    as_json, detach = listing.options.json, listing.options.detach
    if listing.listed:
        conclude_all(*_start_all(listing, source), as_json=as_json, detach=detach)
    state = control.start(listing.specs[0], name=listing.names[0], also_reads=[source])
    conclude(state, as_json=as_json, detach=detach)


def _start_all(listing: SpecList, source: Input) -> tuple[list[RunState], list[Refusal]]:
    """They queue for their devices. One that is refused does not stop the rest."""
    states, refused = [], []
    try:
        for spec, name in zip(listing.specs, listing.names, strict=True):
            try:
                states.append(control.start(spec, name=name, also_reads=[source]))
            except InputError as error:
                title = BY_FORM.mask(kind_named(spec.kind).title(spec))
                refused.append((title, BY_FORM.mask(str(error))))
                say(f"mpconsole: {title}: {error}")
    except KeyboardInterrupt:
        for state in reversed(states):
            control.cancel(state)
        raise
    return states, refused


def _defer_to_its_command(path: Path, changes: Mapping[str, Any]) -> None:
    """Exits, if the file has an option that only its command knows, such as `bench --plan`."""
    kind, written = spec_document(path)
    values = {field_name(key): value for key, value in (*written.items(), *changes.items())}
    spec_type: type = kind.spec_type
    root, name = click.get_current_context().find_root(), kind.spec_type.__struct_config__.tag
    assert isinstance(root.command, click.Group)
    command = root.command.get_command(root, name)
    options = {field_name(each.opts[0]): each for each in (command.params if command else ())}
    others = split_options(values)[1].keys() - settings_of(spec_type).keys()
    if command is None or others.isdisjoint(options):
        return
    words = []
    for key, value in values.items():
        option = options.get(key)
        if option is None:
            own = ", ".join(sorted(others & options.keys()))
            raise InputError(f"{path}: {key} is no option of {name}, so it cannot go with {own}")
        if value is not None and (value is not False or option.secondary_opts):
            words += _words(option, value)
    with command.make_context(name, words, root) as context:
        context.exit(command.invoke(context) or 0)


def _words(option: click.Parameter, value: object) -> list[str]:
    flag = option.opts[0]
    if not isinstance(value, list) or option.multiple:
        return list(option_words(flag, value))
    items = list(map(str, value))
    return [flag, *items] if option.nargs > 1 else [flag, ",".join(items)]
