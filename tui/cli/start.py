"""The commands that start a run: their options, following the run, and the exit code."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import click
import msgspec

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.settings import Setting, assignments, grouped_settings, typed
from mpconsole.core.runs.spec import RunSpec, build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.scores import ScoreSpec
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from mpconsole.tui.cli.output import json_option, print_exhibits, print_json, print_lines, say
from mpconsole.tui.completion import pytest_ids

F = TypeVar("F", bound=Callable[..., Any])

_EXIT_CODES = {"done": 0, "queued": 0, "running": 0, "unmet": 3}
_PROGRESS_SECONDS = 10.0
_LAST_LINES = 8


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order given."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def not_blank(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """A script's unset variable must not stand for a default path, which we may write over."""
    values = value if isinstance(value, tuple) else [value]
    if any(each is not None and not each.strip() for each in values):
        raise InputError(f"{parameter.opts[0]} is empty: give it a value")
    return value


path_option = partial(click.option, type=click.Path(), callback=not_blank)

name_option = click.option(
    "--name", metavar="TEXT", help="A name for the run, good wherever its id is."
)
follow_options = options(
    json_option, click.option("--detach", is_flag=True, help="Return at once; the run goes on.")
)


def complete_run(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    known = [word for folder in all_folders() for word in (folder.id, folder.name) if word]
    return [word for word in [*known, "last"] if word.startswith(typed)]


class _SettingOption(click.Option):
    def __init__(self, *args: Any, group: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.group = group


class GroupedCommand(click.Command):
    """Its help lists settings by their groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = parameter.group if isinstance(parameter, _SettingOption) else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def run_options(spec_type: type[RunSpec], *, requires: bool = True) -> Callable[[F], F]:
    """An option for each setting."""
    groups = grouped_settings(spec_type).items()
    return options(
        *(_option(s, title, requires) for title, own in groups for s in own if s.about.option),
        name_option,
        follow_options,
    )


def _option(setting: Setting, group: str, requires: bool) -> Callable[[Any], Any]:
    """Its value stays text: `build_spec` reads it, the same way as it reads a spec file's."""
    about, default = setting.about, setting.default
    option = partial(click.option, setting.flag, cls=_SettingOption, group=group)
    if default is False:
        return option(is_flag=True, help=about.help)
    if default is True:
        both = f"{setting.flag}/--no-{setting.flag.removeprefix('--')}"
        text = f"{about.help}  [default: on]"
        return click.option(both, cls=_SettingOption, group=group, default=True, help=text)
    required = requires and default is msgspec.NODEFAULT
    shown = typed(default) if isinstance(default, str | int | float) else about.unset
    return option(
        type=click.Path() if about.metavar in ("PATH", "FILE", "FOLDER") else None,
        shell_complete=_complete_test if about.metavar == "TEST" else None,
        metavar=about.metavar or "|".join(setting.choices),
        required=required,
        multiple=about.repeats or isinstance(default, tuple | dict),
        callback=not_blank if required or about.never_blank or about.metavar == "PATH" else None,
        help=about.help + (f"  [default: {shown}]" if shown else ""),
    )


def _complete_test(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return pytest_ids(typed)


def launch(spec_type: type[RunSpec], values: dict[str, Any]) -> NoReturn:
    """Start a run from a command's options, which include `run_options`."""
    as_json, detach, name = values.pop("as_json"), values.pop("detach"), values.pop("name")
    values["env"] = assignments(values["env"], "--env")
    state = control.start(build_spec(spec_type, values), name=name or "")
    conclude(state, as_json=as_json, detach=detach)


def conclude(
    state: RunState, *, as_json: bool, detach: bool = False, cancels: bool = True
) -> NoReturn:
    """Follow a run to its end, print its result and exit. Ctrl-C cancels it, or just leaves."""
    if not detach:
        follow([state], cancels=cancels)
    if ending := results.failure_lines(state, _LAST_LINES):
        say(f"the last lines of {state.failure_log}:")
        for line in ending:
            say(f"  {line}")
    if as_json:
        print_json(results.document(state))
    elif state.active:
        print_lines([f"run {state.id} is {state.status}: `mpconsole attach {state.id}` follows it"])
    elif not state.bad_input:
        summary, warnings = results.summary(state)
        print_lines(summary)
        print_exhibits(kind_named(state.kind).tables(state))
        for warning in warnings[len(state.warnings) :]:  # the others were told as they came
            say(f"warning: {warning}")
        if step := results.next_step(state):
            say(f"next: {step}")
    if not state.active and state.status != "done":
        say(f"mpconsole: {state.reason or f'run {state.id} was {state.status}'}")
    sys.exit(exit_code(state))


def exit_code(state: RunState) -> int:
    return 2 if state.bad_input else _EXIT_CODES.get(state.status, 1)


def follow(states: Sequence[RunState], *, cancels: bool) -> None:
    """Tell of each in turn, to its end. Ctrl-C cancels those that are left, or just leaves."""
    try:
        for state in states:
            _narrate(state)
    except KeyboardInterrupt:
        left = [state for state in states if state.active]
        if not cancels:
            for state in left:
                say(f"run {state.id} goes on: `mpconsole attach {state.id}` follows it")
            raise click.Abort from None
        for state in reversed(left):  # or one that waits would get the device
            say(f"cancelling run {state.id}; `mpconsole resume {state.id}` goes on from here")
            control.cancel(state)


def _narrate(state: RunState) -> None:
    trials = warnings = 0
    waiting, outlook, last_told = "", "", time.monotonic()
    say(f"run {state.id}: {state.kind} {results.title(state)}")
    for _ in control.follow(state):
        if state.outlook != outlook:
            say(outlook := state.outlook)
        for trial in state.trials[trials:]:
            for line in results.trial_lines(state, trial):
                say(line)
        for warning in state.warnings[warnings:]:
            say(f"warning: {warning}")
        trials, warnings = len(state.trials), len(state.warnings)
        if state.status == "queued" and state.reason not in ("", waiting):
            say(waiting := state.reason)
        is_due = time.monotonic() - last_told > _PROGRESS_SECONDS
        if is_due and (progress := state.progress) and progress.time_left:
            say(f"  {progress.share:.0%}, {progress.time_left}: {progress.label}")
            last_told = time.monotonic()


@click.command(cls=GroupedCommand)
@run_options(SearchSpec)
def search(**values: Any) -> None:
    """Find the smallest or fastest mixed-precision config that keeps its accuracy."""
    launch(SearchSpec, values)


@click.command(cls=GroupedCommand)
@run_options(ScoreSpec)
def score(**values: Any) -> None:
    """Score each weight's sensitivity to lower precision."""
    launch(ScoreSpec, values)


@click.command("eval", cls=GroupedCommand)
@run_options(EvalSpec)
def evaluate(**values: Any) -> None:
    """Measure a config or a policy, and check it against --require."""
    launch(EvalSpec, values)


@click.command(cls=GroupedCommand)
@run_options(TuneSpec)
def tune(**values: Any) -> None:
    """Find the fastest config of a Triton kernel for each shape."""
    launch(TuneSpec, values)
