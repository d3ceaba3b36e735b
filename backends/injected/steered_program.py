"""Runs a user's program with `steering` in it, and carries out the orders of its run.

    python steered_program.py FOLDER PROGRAM...

The orders come on standard input, from `core.autotune.steered_program`. Time limits are kept here,
so a slow link is not held against a config. FOLDER has the files to inject, and gets the outcome.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_POLL_SECONDS = 0.02
_DYING_SECONDS = 2
_PATH = "PYTHONPATH"


class Program:
    """Each public method is an order. What one returns, unless None, is its answer."""

    _process: subprocess.Popen[bytes]
    _connection: socket.socket
    _lines: IO[bytes]

    def __init__(self, argv: Sequence[str], folder: Path, injected: Path) -> None:
        self._argv, self._folder, self._injected = argv, folder, injected
        self._server = socket.create_server(
            str(injected / "socket"), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        self._server.settimeout(_POLL_SECONDS)

    def start(self) -> str:
        """Why it cannot, if it cannot."""
        argv = self._argv  # it may set the path itself, as in `PYTHONPATH=src python run.py`
        settings = itertools.takewhile(lambda word: "=" in word, argv[1:])
        last_setting = len([*settings]) if argv[0] == "env" else 0
        words = [
            f"{_PATH}={self._path(word.partition('=')[2])}"
            if at <= last_setting and word.startswith(f"{_PATH}=")
            else word
            for at, word in enumerate(argv)
        ]
        env = {**os.environ, _PATH: self._path(os.environ.get(_PATH))}
        try:  # it holds the cards' locks too
            self._process = subprocess.Popen(words, env=env, close_fds=False)
        except OSError as error:
            return f"cannot start {argv[0]}: {error.strerror}"
        return ""

    def accept(self) -> dict[str, int]:
        """Wait for one of its processes to speak, or for its exit code."""
        while self._process.poll() is None:
            with suppress(socket.timeout):
                self._connection, _ = self._server.accept()
                self._lines = self._connection.makefile("rb")
                return {}
        return {"code": self._process.returncode}

    def hear(self, seconds: float) -> dict[str, Any]:
        """That process's next line; or else that it hung, or the program's exit code."""
        self._connection.settimeout(seconds)
        try:
            line = self._lines.readline()
        except socket.timeout:
            return {"hung": True}
        except OSError:
            line = b""
        if line.endswith(b"\n"):
            return {"line": line.decode()}
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
        return {"code": self._process.returncode}

    def say(self, message: object) -> None:
        with suppress(OSError):  # hearing nothing back tells the same
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def hang_up(self) -> None:
        self._lines.close()
        self._connection.close()

    def log(self, text: str) -> None:
        print("mpconsole:", text, flush=True)

    def finish(self, name: str, outcome: str, ok: bool) -> None:
        """The engine ends what is left of the program."""
        (self._folder / name).write_bytes(outcome.encode())
        sys.exit(not ok)

    def _path(self, inherited: str | None) -> str:
        return os.pathsep.join(filter(None, [str(self._injected), inherited]))


def main(folder: Path, argv: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that our folder is removed
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Not in the run's folder, nor under TMPDIR: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="mpconsole-", dir="/tmp") as injected:
        shutil.copytree(folder / "injected", injected, dirs_exist_ok=True)
        shutil.rmtree(folder / "injected")
        program = Program(argv, folder, Path(injected))
        for order, *arguments in map(json.loads, orders):
            if (answer := getattr(program, order)(*arguments)) is not None:
                answers.write(json.dumps(answer).encode() + b"\n")
                answers.flush()
    sys.exit("error: the run has stopped steering this program")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
