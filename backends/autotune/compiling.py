"""The worker's side of compiling ahead: which candidates are not worth launching."""

import os
import subprocess
from collections.abc import Hashable, Sequence
from contextlib import suppress

import msgspec
import torch

from mpconsole.backends.autotune.device import INTERPRET
from mpconsole.backends.autotune.kernel import Case
from mpconsole.core.autotune.points import Point, key_of
from mpconsole.core.autotune.protocol import Architecture, Measure
from mpconsole.core.devices.job import module_command


class Batch(msgspec.Struct, frozen=True):
    kernel: str
    shape: Point
    configs: Sequence[Point]
    architecture: Architecture


class Compiled(msgspec.Struct, frozen=True):
    shared: int = 0  # bytes
    error: str = ""  # an exception, which a launch would raise too
    crash: str = ""


class Compiler:
    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None
        self._known: dict[Hashable, tuple[Point, Compiled]] = {}

    def compile(self, request: Measure, case: Case, architecture: Architecture) -> Compiled:
        """The request's config. If that takes compiling, idle cores take the likely next ones."""
        variant = request.kernel, architecture, _specialisation(case)

        def known(config: Point) -> Compiled | None:
            shape, compiled = self._known.get((variant, key_of(config)), (None, None))
            # A shape may set constants too, so only this shape's own build may rule a config out.
            fits = compiled and compiled.shared <= architecture.shared_memory and not compiled.error
            return compiled if fits or shape == request.shape else None

        if compiled := known(request.config):
            return compiled
        wanted = [config for config in (request.config, *request.likely_next) if not known(config)]
        configs = wanted[: len(os.sched_getaffinity(0))]
        outcomes = self._ask(Batch(request.kernel, request.shape, configs, architecture))
        for config, outcome in zip(configs, outcomes, strict=True):
            self._known[variant, key_of(config)] = request.shape, outcome
        return outcomes[0]

    def _ask(self, batch: Batch) -> list[Compiled]:
        if self._helper is None:
            self._helper = subprocess.Popen(
                module_command("mpconsole.backends.autotune.compiler"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name != INTERPRET},
            )
        assert self._helper.stdin is not None and self._helper.stdout is not None
        with suppress(OSError, msgspec.DecodeError):
            self._helper.stdin.write(msgspec.json.encode(batch) + b"\n")
            self._helper.stdin.flush()
            return msgspec.json.decode(self._helper.stdout.readline(), type=list[Compiled])
        return [Compiled(error="the compiling helper has stopped")] * len(batch.configs)


def _specialisation(case: Case) -> Hashable:
    """Triton compiles anew when a dtype changes, or whether an integer is 1 or a multiple of 16."""

    def traits(value: object) -> Hashable:
        if isinstance(value, torch.Tensor):
            return value.dtype
        return (value == 1, value % 16 == 0) if type(value) is int else repr(value)

    return tuple(map(traits, case.args)), repr(case.keywords)
