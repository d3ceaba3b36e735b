"""A user's program as a job, with `backends.injected.steering` in it, and our answers to that.

The choices are made in the run, so the program's host needs nothing but a Python. One of the
program's processes is attended to at a time, so that ranks never time side by side.
"""

import json
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from mpconsole.core.autotune.agreement import Output
from mpconsole.core.autotune.plan import ConfigTiming, KeyTuning, Origin
from mpconsole.core.autotune.steering import NewKey, ProgramLost, Steering, SteeringRequest
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.devices.injection import AUTOTUNER_HELPERS, SOURCES, injected_files
from mpconsole.core.devices.jobs import SCRATCH, Exit, Job
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.points import label

OUTCOME = "steering-outcome.json"

_COMPILE_SECONDS = 600
_CHECKED_A_SECOND = 20e6  # values, at the least: each goes to the host and is compared there
_HELPERS = (*AUTOTUNER_HELPERS, "outputs", "pointers", "tolerances")


class Steered(msgspec.Struct, frozen=True):
    exit: Exit
    keys: list[KeyTuning] = []
    origin: Origin | None = None
    relaunch: str = ""
    observed: list[str] = []  # autotuners that could not be steered
    files: list[str] = []  # of the user's own code


class _Answer(Output, frozen=True):
    """Twice for each config: when it has compiled, and when it has run."""

    ms: float | None = None
    fatal: bool = False  # the process can no longer use its device
    registers: int | None = None
    spills: int | None = None


class _Stopped(Exception):
    """The job was ended or its host lost, which says nothing of a config."""


def steer(job: Job, request: SteeringRequest) -> Job:
    settings = {name: getattr(request, name) for name in ("candidates", "check", "scratch")}
    files = injected_files("steering", *_HELPERS) | {"steering.json": msgspec.json.encode(settings)}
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
        self._key: NewKey  # that is being tuned

    def hold(self) -> None:
        steering = self._steering
        with self._wire, self._answers, suppress(_Stopped):
            ended = self._steer()
            outcome = Steered(
                ended,
                steering.tunings,
                steering.origin,
                steering.relaunch,
                steering.observed,
                sorted(steering.files),
            )
            self._order("finish", OUTCOME, msgspec.json.encode(outcome).decode(), ended.ok)

    def _steer(self) -> Exit:
        if error := self._ask("start"):
            return Exit(error=error)
        try:
            while not (ended := self._ask("accept")):
                self._key = msgspec.json.decode(self._hear(_COMPILE_SECONDS), type=NewKey)
                self._order("say", msgspec.to_builtins(self._steering.verdict(self._key, self)))
                self._order("hang_up")
        except ProgramLost as cause:
            return Exit(error=f"a config that had run before ended the program: {cause}")
        except (OSError, msgspec.DecodeError) as problem:
            return Exit(error=f"cannot steer the program: {problem}")
        return Exit(**ended)

    def time(self, config: int) -> ConfigTiming:
        built, timed = self._carry_out("time", config, "timing", self._seconds)
        self._order("log", timed.failure or f"{timed.ms:.4g} ms, {self._key.origin.timing}")
        return ConfigTiming(
            self._key.configs[config],
            timed.ms,
            timed.failure,
            times=() if timed.ms is None else (timed.ms,),
            registers=built.registers,
            spills=built.spills,
        )

    def adopt(self, config: int) -> Output:
        return self._check("adopt", config)

    def compare(self, config: int) -> Output:
        return self._check("compare", config)

    def _check(self, action: str, config: int) -> Output:
        seconds = self._seconds + self._key.elements // _CHECKED_A_SECOND
        _, output = self._carry_out(action, config, "checking", seconds)
        if output.failure or output.differences:
            self._order("log", output.failure or f"it differs in {', '.join(output.differences)}")
        return output

    def _carry_out(
        self, action: str, config: int, verb: str, seconds: float
    ) -> tuple[_Answer, _Answer]:
        key = self._key
        fields = label(essentials(key.configs[config]))
        self._order("log", f"{verb} {key.kernel}{key.printed_key} with {fields}")
        self._order("say", {"action": action, "config": config})
        try:
            built = msgspec.json.decode(self._hear(max(seconds, _COMPILE_SECONDS)), type=_Answer)
            ran = msgspec.json.decode(self._hear(seconds), type=_Answer)
            if ran.fatal:
                raise ProgramLost(ran.failure or "the device stopped working")
        except ProgramLost as lost:
            lost.config = config
            raise
        return built, ran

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
