"""Commands on runs of any kind."""

from datetime import datetime
from functools import partial
from typing import Any, get_args

import click

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.quantities import clock
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.journal import RunStatus
from mpconsole.core.runs.kind import KIND_NAMES, kind_named, read_spec
from mpconsole.core.runs.spec import revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.sampling import SampleSpec
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table, say
from mpconsole.tui.cli.start import (
    assignments,
    conclude,
    follow_options,
    launch,
    path_option,
    run_options,
)


def _complete_run(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    known = [word for folder in all_folders() for word in (folder.id, folder.name) if word]
    return [word for word in [*known, "last"] if word.startswith(typed)]


_one_of = partial(click.Choice, case_sensitive=False)

run_argument = click.argument("reference", metavar="ID", shell_complete=_complete_run)
_set_option = click.option(
    "--set", "changes", metavar="KEY=VALUE", multiple=True, help="Change a setting of the spec."
)


@click.command()
@click.option("--kind", type=_one_of(KIND_NAMES), help="Only runs of this kind.")
@click.option("--status", type=_one_of(get_args(RunStatus)), help="Only runs with this status.")
@json_option
def runs(kind: str | None, status: str | None, as_json: bool) -> None:
    """List runs, newest first."""
    states, problems = control.list_runs()
    states = [s for s in states if kind in (None, s.kind) and status in (None, s.status)]
    for problem in problems:
        say(f"warning: {problem}")
    if as_json:
        print_json([results.document(state) for state in states])
    elif states:
        header = ("run", "kind", "status", "started", "time", "what", "result")
        print_table(header, map(_row, states))
    elif kind or status:
        say("no run matches")
    else:
        say("no runs yet: `mpconsole` opens the console, and `mpconsole --help` lists commands")


@click.command()
@run_argument
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a run: its trials, its result and the command that repeats it."""
    _show(control.open_run(reference), as_json)


@click.command()
@run_argument
@json_option
def attach(reference: str, as_json: bool) -> None:
    """Follow a run to its end. Ctrl-C leaves it going."""
    conclude(control.open_run(reference), as_json=as_json, cancels=False)


@click.command()
@run_argument
@json_option
def cancel(reference: str, as_json: bool) -> None:
    """Stop a run and all that it started. It can be resumed."""
    state = control.open_run(reference)
    control.cancel(state)
    if as_json:
        print_json(results.document(state))
    else:
        print_lines([f"run {state.id} is {state.status}"])


@click.command()
@run_argument
@click.option("--force", is_flag=True, help="Take the run over from a host that is gone.")
@follow_options
def resume(reference: str, force: bool, as_json: bool, detach: bool) -> None:
    """Go on with a run that stopped, repeating no finished trial."""
    state = control.resume(control.open_run(reference), force=force)
    conclude(state, as_json=as_json, detach=detach)


@click.command()
@run_argument
@_set_option
@follow_options
def rerun(reference: str, changes: tuple[str, ...], as_json: bool, detach: bool) -> None:
    """Start a new run with the same spec, or a changed one."""
    state = control.rerun(control.open_run(reference), assignments(changes, "--set"))
    conclude(state, as_json=as_json, detach=detach)


@click.command()
@click.argument("spec_file", metavar="SPEC.yaml", type=click.Path())
@_set_option
@follow_options
def run(spec_file: str, changes: tuple[str, ...], as_json: bool, detach: bool) -> None:
    """Start the run that a spec file describes."""
    spec = revised(read_spec(user_path(spec_file)), assignments(changes, "--set"))
    conclude(control.start(spec), as_json=as_json, detach=detach)


@click.command()
@run_argument
@click.argument("text")
def name(reference: str, text: str) -> None:
    """Name a run. The name then works wherever its id does."""
    control.open_run(reference).folder.rename(text)


@click.command()
@run_argument
def delete(reference: str) -> None:
    """Delete a run, with its logs and its copies of the files that it replaced."""
    control.delete(control.open_run(reference))


def _row(state: RunState) -> tuple[str, ...]:
    started = datetime.fromtimestamp(state.created).strftime("%b %d %H:%M")
    result = next(iter(kind_named(state.kind).summary(state)), "")
    what = state.folder.name or results.title(state)
    return (state.id, state.kind, state.status, started, clock(state.seconds), what, result)


def _show(state: RunState, as_json: bool) -> None:
    if as_json:
        print_json(results.document(state))
        return
    reason = f": {state.reason}" if state.reason else ""
    print_lines([f"run {state.id}: {state.kind} {results.title(state)}", state.status + reason])
    print_lines(line for trial in state.trials for line in results.trial_lines(state, trial))
    summary, warnings = results.summary(state)
    print_lines([*summary, *(f"warning: {warning}" for warning in warnings)])
    print_lines([f"folder: {state.folder.path}", f"repeat: {results.repeat_command(state)}"])


@click.command()
@run_argument
@click.option("--format", metavar="FORMAT", help="What to write.  [default: the run's own]")
@path_option("--to", help="The file to write, or a folder for it.")
@click.option("--trial", type=int, metavar="N", help="That trial of a search, not its winner.")
@click.option("--diff", is_flag=True, help="Show what would change, and write nothing.")
@click.option("--force", is_flag=True, help="Export timings that say nothing of a device.")
@json_option
def export(
    reference: str,
    format: str | None,
    to: str | None,
    trial: int | None,
    diff: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Write a run's result in a format that its consumer loads."""
    state = control.open_run(reference)
    if spec := results.export_spec(state, format, to or "", trial):
        if diff:
            raise InputError(f"--diff compares text, and {format} is a checkpoint")
        conclude(control.start(spec), as_json=as_json)
    files = results.plan_export(state, format, to or "", force=force, trial=trial)
    paths = [str(file.path) for file in files]
    changes = "\n".join(file.difference() for file in files) if diff else None
    if not diff:
        results.write_export(state, files, trial)
    warnings = results.export_warnings(state, files)
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        about = {"run": state.id, "status": state.status, "warnings": warnings}
        print_json({**about, "files": paths, "diff": changes})
    else:
        print_lines(paths if changes is None else changes.splitlines())


@click.command()
@run_argument
@run_options(SampleSpec)
def sample(reference: str, **values: Any) -> None:
    """Show the original model's text beside that of a search's or an eval's config."""
    launch(SampleSpec, values | {"run": reference})
