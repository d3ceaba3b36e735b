"""A user's program as a job, with `backends.injected.steering` in it, and our answers to that.

The choices are made in the run, so the program's host needs nothing but a Python. One of the
program's processes is attended to at a time, so that ranks never time side by side.
"""

import json
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from mpconsole.core.autotune.plan import ConfigTiming, KeyTuning, Origin
from mpconsole.core.autotune.steering import NewKey, ProgramLost, Steering, SteeringRequest
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.devices.injection import SOURCES, injected_files
from mpconsole.core.devices.jobs import SCRATCH, Exit, Job
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.points import label

OUTCOME = "steering-outcome.json"

_COMPILE_SECONDS = 600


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


class _Stopped(Exception):
    """The job was ended or its host lost, which says nothing of a config."""


def steer(job: Job, request: SteeringRequest) -> Job:
    settings = msgspec.json.encode({"candidates": request.candidates, "check": request.check})
    files = injected_files("steering", "autotuner") | {"steering.json": settings}
    # Isolated, since the job's PYTHONPATH and PYTHONHOME may be meant for another Python.
    wrapper = (sys.executable, "-I", "-S", str(SOURCES / "steered_program.py"), SCRATCH)
    return replace(
        job,
        argv=(*wrapper, *job.argv),
        inputs={f"injected/{name}": text for name, text in files.items()},
        talk=lambda wire: _Talk(wire, request).hold(),
    )


class _Talk:
    """Gives orders to `backends.injected.steered_program`."""

    def __init__(self, wire: socket.socket, request: SteeringRequest) -> None:
        self._wire, self._answers = wire, wire.makefile("rb")
        self._steering, self._seconds = Steering(request), request.seconds

    def hold(self) -> None:
        steering = self._steering
        with self._wire, self._answers, suppress(_Stopped):
            ended = self._steer()
            outcome = Steered(
                ended, steering.tunings, steering.origin, steering.relaunch, steering.observed
            )
            self._order("finish", OUTCOME, msgspec.json.encode(outcome).decode(), ended.ok)

    def _steer(self) -> Exit:
        if error := self._ask("start"):
            return Exit(error=error)
        try:
            while not (ended := self._ask("accept")):
                key = msgspec.json.decode(self._hear(_COMPILE_SECONDS), type=NewKey)
                self._order("say", {"winner": self._steering.winner(key, partial(self._time, key))})
                self._order("hang_up")
        except ProgramLost as cause:
            return Exit(error=f"a config that had run before ended the program: {cause}")
        except (OSError, msgspec.DecodeError) as problem:
            return Exit(error=f"cannot steer the program: {problem}")
        return Exit(**ended)

    def _time(self, key: NewKey, number: int, reference: int) -> ConfigTiming:
        config = key.configs[number]
        self._order("log", f"timing {key.kernel}{key.printed_key} with {label(essentials(config))}")
        self._order("say", {"time": number, "reference": reference})
        built = msgspec.json.decode(self._hear(max(self._seconds, _COMPILE_SECONDS)), type=_Answer)
        timed = msgspec.json.decode(self._hear(self._seconds), type=_Answer)
        if timed.fatal:
            raise ProgramLost(timed.failure or "the device stopped working")
        self._order("log", timed.failure or f"{timed.ms:.4g} ms, {key.origin.timing}")
        times = () if timed.ms is None else (timed.ms,)
        return ConfigTiming(
            config,
            timed.ms,
            timed.failure,
            times=times,
            registers=built.registers,
            spills=built.spills,
        )

    def _hear(self, seconds: float) -> str:
        heard = self._ask("hear", seconds)
        if "line" in heard:
            return str(heard["line"])
        if "hung" in heard:
            raise ProgramLost(f"hung, and was stopped after {seconds:g} s")
        raise ProgramLost(describe_exit(heard["code"]) if heard["code"] else "its process was lost")

    def _order(self, *words: object) -> None:
        with suppress(OSError):  # the next answer's absence tells the same
            self._wire.sendall(json.dumps(words).encode() + b"\n")

    def _ask(self, *words: object) -> Any:
        self._order(*words)
        with suppress(OSError):
            if (line := self._answers.readline()).endswith(b"\n"):
                return json.loads(line)
        raise _Stopped
