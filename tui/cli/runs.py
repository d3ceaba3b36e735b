"""Commands on runs of any kind."""

from functools import partial
from typing import Any, get_args

import click

from mpconsole.core.errors import InputError
from mpconsole.core.quantities import clock, date_and_time
from mpconsole.core.runs import control, results
from mpconsole.core.runs.journal import RunStatus
from mpconsole.core.runs.kind import KIND_NAMES, kind_named
from mpconsole.core.runs.settings import assignments
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.sampling import SampleSpec
from mpconsole.tui.cli.compare import conclude_all
from mpconsole.tui.cli.output import (
    json_option,
    print_exhibits,
    print_json,
    print_lines,
    print_table,
    say,
)
from mpconsole.tui.cli.start import (
    GroupedCommand,
    complete_run,
    conclude,
    follow_options,
    launch,
    name_option,
    path_option,
    run_options,
)

_one_of = partial(click.Choice, case_sensitive=False)

run_argument = click.argument("reference", metavar="ID", shell_complete=complete_run)
set_option = click.option(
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
@click.argument("references", metavar="ID...", nargs=-1, required=True, shell_complete=complete_run)
@json_option
def attach(references: tuple[str, ...], as_json: bool) -> None:
    """Follow a run to its end, or several to one table. Ctrl-C leaves them going."""
    states = [control.open_run(reference) for reference in references]
    if states[1:]:
        conclude_all(states, as_json=as_json, cancels=False)
    conclude(states[0], as_json=as_json, cancels=False)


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
@set_option
@name_option
@follow_options
def rerun(
    reference: str, changes: tuple[str, ...], name: str | None, as_json: bool, detach: bool
) -> None:
    """Start a new run with the same spec, or a changed one."""
    settings = assignments(changes, "--set")
    name = settings.pop("name", name)
    state = control.rerun(control.open_run(reference), settings, name or "")
    conclude(state, as_json=as_json, detach=detach)


@click.command()
@run_argument
@click.argument("text")
def name(reference: str, text: str) -> None:
    """Name a run. The name then works wherever its id does."""
    control.open_run(reference).folder.rename(text)


@click.command()
@run_argument
def delete(reference: str) -> None:
    """Delete a run, with its logs. Its copies of the files of yours that it replaced are kept."""
    state = control.open_run(reference)
    named = f"{results.caption(state)}: {state.kind} {results.title(state)}"
    kept = control.delete(state)
    say(f"deleted {named}")
    for copy in kept:
        say(f"your old {copy.name}, which the run had replaced, is kept as {copy}")


def _row(state: RunState) -> tuple[str, ...]:
    started = date_and_time(state.created)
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
    print_lines(summary)
    print_exhibits(kind_named(state.kind).tables(state), whole=True)
    print_lines(f"warning: {warning}" for warning in warnings)
    print_lines(f"next: {step}" for step in [results.next_step(state)] if step)
    command = f"repeat: {results.repeat_command(state)}"  # a script in it may have many lines
    print_lines([f"folder: {state.folder.path}", *command.split("\n")])


@click.command()
@run_argument
@click.option(
    "--format",
    metavar="FORMAT",
    help="What to write. Any run has a report, and a checkpoint a card.  [default: the run's own]",
)
@path_option("--to", help="The file to write, or a folder for it. A report may be FILE.html.")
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
    """Write a run's result in a format that its consumer loads, or as a report for people."""
    state = control.open_run(reference)
    if spec := results.export_spec(state, format, to or "", trial):
        if diff:
            raise InputError(f"--diff compares text, and {format or to} is a checkpoint")
        conclude(control.start(spec), as_json=as_json)
    files = results.plan_export(state, format, to or "", force=force, trial=trial)
    paths = [str(file.path) for file in files]
    changes = "\n".join(file.difference() for file in files) if diff else None
    checkpoints = [str(file.checkpoint.path) for file in files if file.checkpoint]
    notices = [] if diff else results.write_export(state, files, trial)
    warnings = [*results.export_warnings(state, files), *notices]
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        about = {"run": state.id, "status": state.status, "warnings": warnings}
        checkpoint = next(iter(checkpoints), None)
        print_json({**about, "files": paths, "checkpoint": checkpoint, "diff": changes})
    else:
        print_lines([*paths, *checkpoints] if changes is None else changes.splitlines())


@click.command(cls=GroupedCommand)
@run_argument
@run_options(SampleSpec)
def sample(reference: str, **values: Any) -> None:
    """Show the original model's text beside that of a search's or an eval's config."""
    launch(SampleSpec, values | {"run": reference})
