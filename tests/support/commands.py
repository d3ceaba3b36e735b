"""Running the real `mpconsole` command from a test."""

import json
import subprocess
import sys
import time
from pathlib import Path

MPCONSOLE = str(Path(sys.executable).with_name("mpconsole"))


def mpconsole(*arguments, code=0, inside=(), **options):
    """The finished process, whose exit code must be `code`. `inside` is put before the command."""
    done = subprocess.run(
        [*inside, MPCONSOLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def document(*arguments, **options):
    return json.loads(mpconsole(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    """The one line of a command that takes its input for bad."""
    (line,) = mpconsole(*arguments, code=2, **options).stderr.splitlines()
    return line


def wait_for(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.05)
    return value
