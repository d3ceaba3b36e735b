"""Runs a user's program with `backends.injected.steering` in it, and answers that over a socket.

    python -m mpconsole.core.autotune.steered_program FOLDER PROGRAM...

It runs on the program's host, so no link lies between the two. FOLDER holds the request, and gets
the outcome. One process is attended to at a time, so that ranks never time side by side.
"""

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from mpconsole.core.autotune.plan import ConfigTiming, KeyTuning, Origin
from mpconsole.core.autotune.steering import NewKey, ProgramLost, Steering, SteeringRequest
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.devices.injection import first_on_path, injected_files
from mpconsole.core.devices.jobs import Exit
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.points import label

REQUEST, OUTCOME = "steering-request.json", "steering-outcome.json"

_POLL_SECONDS = 0.02
_COMPILE_SECONDS = 600
_DYING_SECONDS = 2
_PATH = "PYTHONPATH"


class Steered(msgspec.Struct, frozen=True):
    exit: Exit
    keys: list[KeyTuning] = []
    origin: Origin | None = None
    relaunch: str = ""
    observed: list[str] = []  # autotuners that could not be steered


class _Answer(msgspec.Struct, frozen=True):
    """Twice for each config: when it has compiled, and when it has been timed."""

    ms: float | None = None
    failure: str = ""
    fatal: bool = False  # the process can no longer use its device
    registers: int | None = None
    spills: int | None = None


class _Conversation:
    def __init__(
        self, connection: socket.socket, program: subprocess.Popen[bytes], seconds: float
    ) -> None:
        self._connection, self._program, self._seconds = connection, program, seconds
        self._lines = connection.makefile("rb")

    def hold(self, steering: Steering) -> None:
        with self._connection, self._lines:
            key = msgspec.json.decode(self._hear(_COMPILE_SECONDS), type=NewKey)
            self._say(winner=steering.winner(key, partial(self._time, key)))

    def _time(self, key: NewKey, number: int, reference: int) -> ConfigTiming:
        config = key.configs[number]
        print(f"mpconsole: timing {key.kernel}{key.printed_key} with {label(essentials(config))}")
        self._say(time=number, reference=reference)
        built = msgspec.json.decode(self._hear(max(self._seconds, _COMPILE_SECONDS)), type=_Answer)
        timed = msgspec.json.decode(self._hear(self._seconds), type=_Answer)
        if timed.fatal:
            raise ProgramLost(timed.failure or "the device stopped working")
        print("mpconsole:", timed.failure or f"{timed.ms:.4g} ms, {key.origin.timing}")
        times = () if timed.ms is None else (timed.ms,)
        return ConfigTiming(
            config,
            timed.ms,
            timed.failure,
            times=times,
            registers=built.registers,
            spills=built.spills,
        )

    def _say(self, **message: int | None) -> None:
        with suppress(OSError):  # hearing nothing back tells the same
            self._connection.sendall(msgspec.json.encode(message) + b"\n")

    def _hear(self, seconds: float) -> bytes:
        self._connection.settimeout(seconds)
        try:
            line = self._lines.readline()
        except TimeoutError:
            raise ProgramLost(f"hung, and was stopped after {seconds:g} s") from None
        except OSError:
            line = b""
        if line.endswith(b"\n"):
            return line
        with suppress(subprocess.TimeoutExpired):
            self._program.wait(_DYING_SECONDS)
        code = self._program.returncode
        raise ProgramLost(describe_exit(code) if code else "its process was lost")


def steer(request: SteeringRequest, argv: Sequence[str], folder: Path) -> Steered:
    settings = msgspec.json.encode({"candidates": request.candidates, "check": request.check})
    for name, text in {
        **injected_files("steering", "autotuner"),
        "steering.json": settings,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text)
    with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as server:
        server.listen(socket.SOMAXCONN)
        server.settimeout(_POLL_SECONDS)
        try:
            program = _start(argv, os.environ | request.env, str(folder))
        except OSError as error:
            return Steered(Exit(error=f"cannot start {argv[0]}: {error.strerror}"))
        return _serve(server, program, request)


def _start(argv: Sequence[str], env: dict[str, str], folder: str) -> subprocess.Popen[bytes]:
    """A command may set the path itself, as in `PYTHONPATH=src python run.py`."""
    settings = len([*itertools.takewhile(lambda word: "=" in word, argv[1:])]) * (argv[0] == "env")
    words = [
        f"{_PATH}={first_on_path(folder, word.partition('=')[2])}"
        if at <= settings and word.startswith(f"{_PATH}=")
        else word
        for at, word in enumerate(argv)
    ]
    env = env | {_PATH: first_on_path(folder, env.get(_PATH))}
    return subprocess.Popen(words, env=env, close_fds=False)  # it holds the cards' locks too


def _serve(
    server: socket.socket, program: subprocess.Popen[bytes], request: SteeringRequest
) -> Steered:
    steering = Steering(request)
    while program.poll() is None:
        try:
            connection, _ = server.accept()
        except TimeoutError:
            continue
        try:
            _Conversation(connection, program, request.seconds).hold(steering)
        except ProgramLost as cause:
            # The engine ends what is left of the program.
            ended = Exit(error=f"a config that had run before ended the program: {cause}")
            break
    else:
        ended = Exit(code=program.returncode)
    return Steered(ended, steering.tunings, steering.origin, steering.relaunch, steering.observed)


def main(folder: Path, argv: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its timings are kept
    request = msgspec.json.decode((folder / REQUEST).read_bytes(), type=SteeringRequest)
    # Not in the run's folder, nor under TMPDIR: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="mpconsole-", dir="/tmp") as injected:
        outcome = steer(request, argv, Path(injected))
    (folder / OUTCOME).write_bytes(msgspec.json.encode(outcome))
    sys.exit(not outcome.exit.ok)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
