"""What all commands that start a run share: options, following, and the exit code."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import click

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import RunSpec, build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import last_lines
from mpconsole.core.units import clock
from mpconsole.tui.cli.output import json_option, print_json, print_lines, say

F = TypeVar("F", bound=Callable[..., Any])

_EXIT_CODES = {"done": 0, "queued": 0, "running": 0, "unmet": 3}
_STAGE_SECONDS = 10.0
_LAST_LINES = 8


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order given."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def not_blank(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """A script's unset variable must not stand for a default path, which we may write over."""
    if value is not None and not value.strip():
        raise InputError(f"{parameter.opts[0]} is empty: give it a value")
    return value


path_option = partial(click.option, type=click.Path(), callback=not_blank)

follow_options = options(
    json_option, click.option("--detach", is_flag=True, help="Return at once; the run goes on.")
)

# Values stay text here: `build_spec` reads them, the same way as it reads a spec file's.
run_options = options(
    click.option("--python", metavar="PATH", help="Interpreter for your code.  [default: ours]"),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="A variable for children."),
    click.option("--timeout", metavar="SECONDS", help="Limit for one trial.  [default: 3600]"),
    click.option("--retries", metavar="N", help="Further tries of a failed trial.  [default: 1]"),
    click.option("--reset-command", metavar="COMMAND", help="Run after a crash or a hang."),
    click.option("--reset-timeout", metavar="SECONDS", help="Limit for that.  [default: 120]"),
    click.option("--devices", metavar="LIST", help="Devices to spread over: 0,1 or all."),
    click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster."),
    click.option("--name", metavar="TEXT", help="A name for the run, good wherever its id is."),
    follow_options,
)


def launch(spec_type: type[RunSpec], values: dict[str, Any]) -> NoReturn:
    """Start a run from a command's options, which include `run_options`."""
    as_json, detach, name = values.pop("as_json"), values.pop("detach"), values.pop("name")
    values["env"] = assignments(values["env"], "--env")
    state = control.start(build_spec(spec_type, values), name=name or "")
    conclude(state, as_json=as_json, detach=detach)


def assignments(pairs: tuple[str, ...], flag: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {pair!r}")
        if name in parsed:
            raise InputError(f"{flag} sets {name} twice; keep one")
        parsed[name] = value
    return parsed


def conclude(
    state: RunState, *, as_json: bool, detach: bool = False, cancels: bool = True
) -> NoReturn:
    """Follow a run to its end, print its result and exit. Ctrl-C cancels it, or just leaves."""
    if not detach:
        try:
            _narrate(state)
        except KeyboardInterrupt:
            if not cancels:
                say(f"run {state.id} goes on: `mpconsole attach {state.id}` follows it")
                raise click.Abort from None
            say(f"cancelling run {state.id}; `mpconsole resume {state.id}` goes on from here")
            control.cancel(state)
    if state.status == "failed" and not state.bad_input and state.failure_log:
        say(f"the last lines of {state.failure_log}:")
        for line in last_lines(state.failure_log, _LAST_LINES):
            say(f"  {line}")
    if as_json:
        print_json(results.document(state))
    elif state.active:
        print_lines([f"run {state.id} is {state.status}: `mpconsole attach {state.id}` follows it"])
    elif not state.bad_input:
        print_lines(kind_named(state.kind).summary(state))
    if not state.active and state.status != "done":
        say(f"mpconsole: {state.reason or f'run {state.id} was {state.status}'}")
    sys.exit(2 if state.bad_input else _EXIT_CODES.get(state.status, 1))


def _narrate(state: RunState) -> None:
    trials = warnings = 0
    waiting, stage_label, stage_time = "", "", 0.0
    say(f"run {state.id}: {state.kind} {results.title(state)}")
    for _ in control.follow(state):
        for trial in state.trials[trials:]:
            say(f"  {results.trial_line(state, trial)}")
        for warning in state.warnings[warnings:]:
            say(f"warning: {warning}")
        trials, warnings = len(state.trials), len(state.warnings)
        if state.status == "queued" and state.reason not in ("", waiting):
            say(waiting := state.reason)
        stage = state.stage
        if stage and stage.done < stage.total and stage.label != stage_label:
            stage_label, stage_time = stage.label, time.monotonic()
        elif stage and time.monotonic() - stage_time > _STAGE_SECONDS:
            stage_time, left = time.monotonic(), stage.seconds_left()
            if left:
                say(f"  {stage.label}: {stage.done / stage.total:.0%}, about {clock(left)} left")
