"""Opens the console, where there is a terminal for it."""

import gc
import os
import sys
from collections.abc import Callable

from mpconsole.core.errors import InputError


def open_console(over: Callable[[], object] | None = None) -> None:
    """`over` makes a dialog to show first."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    if not all(stream and stream.isatty() for stream in streams) or os.getenv("TERM") == "dumb":
        raise InputError(
            "the console needs a terminal (over SSH, use ssh -t); without one, use the commands "
            "search, tune, bench and runs: see mpconsole --help"
        )
    gc.disable()  # until the console is open: importing makes many objects and no garbage
    from mpconsole.tui.console.app import ConsoleApp
    from mpconsole.tui.console.keymap import read_keymap
    from mpconsole.tui.console.terminal import exit_on_hangup

    sys.setswitchinterval(0.001)  # so that a busy thread holds up no key
    app = ConsoleApp(read_keymap(), over=over)
    exit_on_hangup()

    async def collect_again(_: object) -> None:
        await app.main.ready.wait()
        gc.freeze()
        gc.enable()

    app.run(auto_pilot=collect_again)
    if app.return_code:
        sys.exit(app.return_code)
