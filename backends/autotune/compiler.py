"""A helper process that compiles candidates in parallel, into Triton's cache on disk.

It never runs a kernel, so it can fork safely, and a compiler crash costs one candidate. Kernels
go through Triton's usual launch path, so the worker's own launch finds them in the cache.
"""

import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import triton
from triton.backends.compiler import GPUTarget

from mpconsole.backends.autotune.compiling import Batch, Compiled
from mpconsole.backends.autotune.kernel import Case
from mpconsole.backends.autotune.loading import LoadedKernel, load_kernel, one_line
from mpconsole.core.autotune.points import Point
from mpconsole.core.autotune.protocol import Architecture
from mpconsole.core.devices.processes import describe_exit

_COMPILE_SECONDS = 300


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


def compile_batch(batch: Batch) -> list[Compiled]:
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
        compiled = Compiled(shared=kernel.launch(case, config, warmup=True).metadata.shared)
    except Exception as error:
        compiled = Compiled(error=one_line(error))
    answer.send_bytes(msgspec.json.encode(compiled))


def _outcome(child: multiprocessing.process.BaseProcess, answers: Connection) -> Compiled:
    child.join()
    with answers:
        if child.exitcode == 0:
            return msgspec.json.decode(answers.recv_bytes(), type=Compiled)
    if child.exitcode == -signal.SIGALRM:
        return Compiled(crash=f"the compiler was still at it after {_COMPILE_SECONDS} s")
    return Compiled(crash=f"the compiler crashed: {describe_exit(child.exitcode or 0)}")


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0) as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what kernels print is no reply
        for line in sys.stdin.buffer:
            compiled = compile_batch(msgspec.json.decode(line, type=Batch))
            replies.write(msgspec.json.encode(compiled) + b"\n")


if __name__ == "__main__":
    main()
