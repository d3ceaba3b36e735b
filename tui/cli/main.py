"""The `mpconsole` command."""

import importlib
import os
import sys

import click

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.runs.recovery import recover_all
from mpconsole.tui.cli.output import say
from mpconsole.tui.cli.repeats import refuse_repeats

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130

# Command names by the module of this package that defines them, imported on first use.
_COMMANDS = {
    "start": ("search", "score", "eval", "tune"),
    "bench": ("bench",),
    "compare": ("compare",),
    "policy": ("policy", "targets"),
    "layers": ("layers",),
    "logs": ("stats", "parse"),
    "runs": (
        "runs",
        "show",
        "attach",
        "cancel",
        "resume",
        "rerun",
        "name",
        "delete",
        "export",
        "sample",
    ),
    "spec_file": ("run",),
    "doctor": ("doctor", "cache", "completion"),
}


class _LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _COMMANDS.items():
            if cmd_name in names:
                defined = vars(importlib.import_module(f"mpconsole.tui.cli.{module}")).values()
                commands = (value for value in defined if isinstance(value, click.Command))
                return next(command for command in commands if command.name == cmd_name)
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:  # that is a shell's completion
            refuse_repeats(command, words, ctx)
        return name, command, words


@click.group(
    cls=_LazyCommands,
    invoke_without_command=True,
    context_settings={
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
    },
)
@click.version_option(package_name="mpconsole")
@click.pass_context
def mpconsole(context: click.Context) -> None:
    """Mixed-precision search, Triton autotuning and benchmarks. With no command, the console."""
    recover_all()
    if context.invoked_subcommand is None:
        from mpconsole.tui.console.launch import open_console

        open_console()


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # an ASCII locale must not crash a report
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    try:
        sys.exit(mpconsole.main(prog_name="mpconsole", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except InputError as error:
        _fail(str(error), EXIT_BAD_INPUT)
    except RunError as error:
        _fail(str(error), EXIT_FAILED)
    except click.Abort:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os._exit(EXIT_FAILED)
    except OSError as error:
        _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error), EXIT_FAILED)


def _fail(cause: str, code: int) -> None:
    say(f"mpconsole: {' '.join(cause.splitlines())}")
    sys.exit(code)
