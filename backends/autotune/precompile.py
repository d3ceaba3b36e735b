"""Compiling candidates ahead, in parallel, to learn which are not worth launching.

A helper process does it, into Triton's cache on disk. It never runs a kernel, so it can fork
safely, and a compiler crash costs one candidate. Kernels go through Triton's usual launch path, so
the worker's own launch finds them in the cache.
"""

import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from mpconsole.backends.autotune.kernel import Case
from mpconsole.backends.autotune.loading import LoadedKernel, load_kernel
from mpconsole.backends.injected.autotuner import one_line
from mpconsole.backends.serving import own_log, serve_typed
from mpconsole.core.autotune.protocol import INTERPRET, Architecture, TimeKernel
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.devices.workers import Worker
from mpconsole.core.points import Point, key_of

_COMPILE_SECONDS = 300
_CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


class CompileRequest(msgspec.Struct, frozen=True):
    kernel: str
    shape: Point
    configs: Sequence[Point]
    architecture: Architecture


class Compiled(msgspec.Struct, frozen=True):
    shared: int = 0  # bytes
    error: str = ""  # an exception, which a launch would raise too
    crash: str = ""
    registers: int | None = None
    spills: int | None = None


class Precompiler:
    def __init__(self) -> None:
        self._helper: Worker | None = None
        self._known: dict[Hashable, Compiled] = {}

    def compile(self, request: TimeKernel, case: Case, architecture: Architecture) -> Compiled:
        """The request's config. If that takes compiling, idle cores take the likely next ones."""
        constants = load_kernel(request.kernel).constants(case)
        variant = request.kernel, architecture, constants, _specialisation(case)

        def known(config: Point) -> Compiled | None:
            return self._known.get((variant, key_of(config)))

        if compiled := known(request.config):
            return compiled
        wanted = [config for config in (request.config, *request.likely_next) if not known(config)]
        configs = wanted[: len(os.sched_getaffinity(0))]
        outcomes = self._ask(CompileRequest(request.kernel, request.shape, configs, architecture))
        for config, outcome in zip(configs, outcomes, strict=False):
            self._known[variant, key_of(config)] = outcome
        return (
            outcomes[0] if outcomes else Compiled(error="the compiling helper failed: see the log")
        )

    def _ask(self, batch: CompileRequest) -> list[Compiled]:
        if self._helper is None:
            env = {name: value for name, value in os.environ.items() if name != INTERPRET}
            self._helper = Worker("mpconsole.backends.autotune.precompile", env)
        answer = self._helper.ask(msgspec.to_builtins(batch), own_log()).result()
        return msgspec.convert(answer.reply, list[Compiled]) if answer.ok else []


def _specialisation(case: Case) -> Hashable:
    """Triton compiles anew when a dtype changes, or whether an integer is 1 or a multiple of 16."""

    def traits(value: object) -> Hashable:
        if isinstance(value, torch.Tensor):
            return value.dtype
        if isinstance(base := getattr(value, "base", None), torch.Tensor):  # a descriptor
            return base.dtype, base.ndim, repr(getattr(value, "block_shape", None))
        return (value == 1, value % 16 == 0) if type(value) is int else repr(value)

    return tuple(map(traits, case.args)), repr(case.keywords)


@dataclass(frozen=True)
class _AbsentDriver:
    """All that Triton asks of a driver in order to compile."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_batch(batch: CompileRequest) -> list[Compiled]:
    torch.set_num_threads(1)  # a hook runs in a forked child, which has no pool of threads
    kernel = load_kernel(batch.kernel)
    try:
        case = kernel.declared.case(dict(batch.shape), "meta")  # sizes and strides, no memory
    except Exception:
        case = kernel.declared.case(dict(batch.shape), "cpu")
    context = multiprocessing.get_context("fork")
    triton.runtime.driver.set_active(_AbsentDriver(_target(batch.architecture)))
    children = []
    for config in batch.configs:
        answers, answer = context.Pipe(duplex=False)
        child = context.Process(target=_compile, args=(kernel, case, config, answer))
        child.start()
        answer.close()
        children.append((child, answers))
    return [_outcome(child, answers) for child, answers in children]


def _target(architecture: Architecture) -> Any:
    return GPUTarget(architecture.backend, architecture.arch, architecture.warp_size)


def _compile(kernel: LoadedKernel, case: Case, config: Point, answer: Connection) -> None:
    signal.alarm(_COMPILE_SECONDS)
    try:
        built = kernel.launcher(case, config, warmup=True)()
        compiled = Compiled(built.metadata.shared, "", "", *_registers_and_spills(built.asm))
    except Exception as error:
        compiled = Compiled(error=one_line(error))
    answer.send_bytes(msgspec.json.encode(compiled))


def _registers_and_spills(code: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """As Triton's `n_regs` and `n_spills`, which it knows only with a driver."""
    if "amdgcn" in code:
        counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", code["amdgcn"]))
        return int(counts["vgpr_count"]), int(counts["vgpr_spill_count"])
    with tempfile.NamedTemporaryFile() as cubin, suppress(OSError, KeyError):
        Path(cubin.name).write_bytes(code["cubin"])
        usage = subprocess.run(
            [_CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True
        )
        counts = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", usage.stdout))
        return int(counts["REG"]), (int(counts["STACK"]) + int(counts["LOCAL"])) // 4
    return None, None


def _outcome(child: multiprocessing.process.BaseProcess, answers: Connection) -> Compiled:
    child.join()
    with answers:
        if child.exitcode == 0:
            return msgspec.json.decode(answers.recv_bytes(), type=Compiled)
    if child.exitcode == -signal.SIGALRM:
        return Compiled(crash=f"the compiler was still at it after {_COMPILE_SECONDS} s")
    return Compiled(crash=f"the compiler crashed: {describe_exit(child.exitcode or 0)}")


if __name__ == "__main__":
    serve_typed(compile_batch, CompileRequest)
