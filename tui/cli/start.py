"""The commands that start a run: their options, following the run, and the exit code."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import click
from click import option

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import clock
from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import RunSpec, build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.evaluation import EvalSpec
from mpconsole.core.search.scores import ScoreSpec
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.streams.lines import last_lines
from mpconsole.tui.cli.output import json_option, print_json, print_lines, say

F = TypeVar("F", bound=Callable[..., Any])

_EXIT_CODES = {"done": 0, "queued": 0, "running": 0, "unmet": 3}
_STAGE_SECONDS = 10.0
_LAST_LINES = 8
_target = option("--target", metavar="NAME", help="One of `mpconsole targets`.  [default: tt-xla]")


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


_model = option(
    "--model",
    required=True,
    callback=not_blank,
    metavar="NAME",
    help="A Hugging Face name, or a folder.",
)
_emulator_options = options(
    path_option("--corpus", help="Your own text, JSONL or FASTA for the emulator."),
    option("--windows", metavar="N", help="Windows of text to measure.  [default: 32]"),
    option("--window-tokens", metavar="N", help="Tokens in a window.  [default: 128]"),
    option("--scored-tokens", metavar="N", help="Those of them that count.  [default: 64]"),
    option("--score-windows", metavar="N", help="Windows that scoring reads."),
    option("--seed", metavar="N", help="Chooses the windows.  [default: 0]"),
    option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model."),
)


@click.command()
@_model
@option("--threshold", metavar="P", help="Keep this accuracy, in percent.")
@option("--relative", metavar="R", help="Keep this share of the baseline.  [default: 0.9]")
@option("--share", metavar="S", help="Or lower at least this share, and lose least.")
@option("--metric", metavar="NAME", help="p5, mean, min, median, max or top5_p5...  [default: p5]")
@option("--strategy", metavar="guided|bisect", help="How to choose trials.  [default: guided]")
@option("--skip-baselines", is_flag=True, help="Measure only the baselines that the goal needs.")
@_target
@option("--policy", metavar="NAME|FILE|RULES", help="Start from a policy, and keep its rules.")
@option("--pin", metavar="GLOB", multiple=True, help="Never lower these weights.")
@option("--round", is_flag=True, help="Round with error compensation, and write a checkpoint.")
@path_option("--scores", help="A scores file.  [default: tt-xla's path, else computed]")
@option("--test", metavar="TEST", help="Your pytest test, for trials on a real device.")
@option("--command", metavar="COMMAND", help="Or any command; {config} stands for the file.")
@option("--pattern", metavar="REGEX", help="Your own result line, with a group for the figure.")
@option("--linger", metavar="SECONDS", help="Wait for teardown after a result.  [default: 30]")
@path_option("--output", help="The config to write.")
@path_option("--results", help="The Markdown report to write.")
@path_option("--checkpoint", help="The folder for --round.  [default: beside the config]")
@option("--save-logs", is_flag=True, help="Copy each trial's log into the working folder.")
@option("--env-prefix", metavar="PREFIX", help="For ttnn: the PREFIX of PREFIX_PRECISION.")
@option("--stats-prefix", metavar="PREFIX", help="For bionemo: the module that holds the layers.")
@path_option("--stats-config", help="For bionemo: your stats config, to start from.")
@_emulator_options
@run_options
def search(**values: Any) -> None:
    """Find the smallest mixed-precision config that keeps its accuracy."""
    launch(SearchSpec, values)


@click.command()
@_model
@_target
@path_option("--output", help="The scores file.  [default: where search looks]")
@_emulator_options
@run_options
def score(**values: Any) -> None:
    """Rate how much each weight minds being lowered."""
    launch(ScoreSpec, values)


@click.command("eval")
@_model
@path_option("--config", help="A tt-xla config, a policy file or any export of ours.")
@option("--rules", metavar="TEXT", help="Or a policy's rules or name.")
@option("--target", metavar="NAME", help="One of `mpconsole targets`.  [default: the config's]")
@_emulator_options
@run_options
def evaluate(**values: Any) -> None:
    """Measure a config or a policy on the emulator."""
    launch(EvalSpec, values)


@click.command()
@click.option("--in-features", metavar="N", help="Tune the built-in gather matmuls at this width.")
@click.option("--mode", metavar="row|col|auto", help="Which of them.  [default: auto, both]")
@click.option("--command", metavar="COMMAND", help="Or run a script per shape: 'prog --m {m}'.")
@click.option("--kernel", metavar="FILE.py[:NAME]", help="Or tune your kernel in a warm worker.")
@click.option("--replay", type=click.Path(), help="Or run the strategy on a CSV of timings.")
@click.option(
    "--grid",
    metavar="NAME=VALUES",
    multiple=True,
    help="An axis of shapes: m=1,2,4 or m=1..8 or m=16..64:16 or m=16..256*2; or a YAML file.",
)
@click.option(
    "--candidates", metavar="NAME=VALUES", multiple=True, help="An axis of configs, as for --grid."
)
@click.option(
    "--strategy", metavar="guided|exhaustive", help="[default: guided, but for a command]"
)
@click.option("--budget", metavar="SHARE", help="The share of all measurements that guided takes.")
@click.option("--table", type=click.Path(), help="A table to extend. Shapes in it are skipped.")
@click.option("--force", is_flag=True, help="Put interpreted or another device's timings in it.")
@click.option(
    "--only",
    metavar="SHAPE",
    multiple=True,
    help="Tune just these again, in the table or not: 'm=8 n=64', or in a rerun, failed.",
)
@click.option("--shape-columns", metavar="NAMES", help="Which columns of the CSV are the shape.")
@click.option("--arch", metavar="NAME", help="With no GPU, drop configs that sm80, sm90... would.")
@click.option("--candidate-timeout", metavar="SECONDS", help="Then it has hung.  [default: 60]")
@run_options
def tune(**values: Any) -> None:
    """Find the fastest config of a Triton kernel for each shape."""
    launch(TuneSpec, values)
