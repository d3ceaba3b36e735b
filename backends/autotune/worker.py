"""Checks and times one candidate a request, keeping the last shape's tensors."""

import faulthandler
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from msgspec.structs import replace

from mpconsole.backends.autotune.checking import CheckedCase
from mpconsole.backends.autotune.device import Gpu, Interpreter, setup
from mpconsole.backends.autotune.kernel import Case
from mpconsole.backends.autotune.loading import LoadedKernel, load_kernel
from mpconsole.backends.autotune.precompile import Compiled, Precompiler
from mpconsole.backends.injected.autotuner import one_line
from mpconsole.backends.injected.digests import digest_of, file_digest
from mpconsole.backends.injected.own_files import FilesRead
from mpconsole.core.autotune.protocol import Describe, Description, KernelTiming, TimeKernel
from mpconsole.core.points import Point, label


class KernelTimer:
    def __init__(self, device: Gpu | Interpreter) -> None:
        self._device = device
        self._compiler = Precompiler()
        self._last: tuple[tuple[str, Point], CheckedCase] | None = None
        self._setup = setup()

    def handle(self, request: Describe | TimeKernel) -> Description | KernelTiming:
        if isinstance(request, Describe):
            return self.describe(request)
        revision = load_kernel(request.kernel).revision
        return replace(self.measure(request), revision=revision, setup=self._setup)

    def describe(self, request: Describe) -> Description:
        kernel = load_kernel(request.kernel)
        # A case that cannot be made is reported with its shape.
        with FilesRead() as files, suppress(Exception):
            if request.shape is not None:
                self._case(request.kernel, request.shape)
        digest = digest_of((kernel.revision.reading, sorted(map(file_digest, files))))
        return Description(
            kernel.name,
            kernel.candidates(),
            self._device.origin,
            kernel.module,
            digest,
            kernel.revision,
            self._setup,
            kernel.opaque,
        )

    def measure(self, request: TimeKernel) -> KernelTiming:
        kernel = load_kernel(request.kernel)
        print(f"{kernel.name}, {self._device.origin.label}")
        print(f"shape:  {label(request.shape)}\nconfig: {label(request.config)}")
        try:
            checked = self._case(request.kernel, request.shape)
        except Exception as error:
            return self._failed(f"cannot make its inputs: {self._survive(error)}", whole_shape=True)
        try:
            if kernel.prunes(checked.case, request.config):
                return self._dropped("the kernel's own pruning rules it out")
            compiled = self._compiled(request, checked.case)
            if objection := self._objection(request, compiled):
                return objection
            with _watchdog(request.seconds):
                timing = self._run(kernel, checked, request)
        except Exception as error:
            return self._failed(self._survive(error))
        return replace(timing, registers=compiled.registers, spills=compiled.spills)

    def _case(self, reference: str, shape: Point) -> CheckedCase:
        if self._last is None or self._last[0] != (reference, shape):
            self._last = None  # frees the old tensors first
            torch.manual_seed(0)
            kernel = load_kernel(reference)
            case = kernel.declared.case(dict(shape), self._device.name)
            self._last = (reference, shape), CheckedCase(case, kernel.restored(case))
        return self._last[1]

    def _compiled(self, request: TimeKernel, case: Case) -> Compiled:
        architecture = self._device.architecture or request.architecture
        return self._compiler.compile(request, case, architecture) if architecture else Compiled()

    def _objection(self, request: TimeKernel, compiled: Compiled) -> KernelTiming | None:
        """Why it is not worth launching, if it is not."""
        architecture = self._device.architecture or request.architecture
        if architecture and compiled.shared > (limit := architecture.shared_memory):
            return self._dropped(f"needs {compiled.shared:,} bytes of shared memory, of {limit:,}")
        # On a GPU the launch itself has the last word on an exception.
        cause = compiled.crash or ("" if self._device.architecture else compiled.error)
        return self._failed(cause) if cause else None

    def _run(self, kernel: LoadedKernel, checked: CheckedCase, request: TimeKernel) -> KernelTiming:
        launch = kernel.launcher(checked.case, request.config)
        checked.prepare()
        launch()
        self._device.wait()
        if wrong := checked.mismatch():
            self._last = None  # it may have written over its inputs too
            return self._failed(wrong)
        ms = self._device.time_ms(launch)
        print(f"matches PyTorch; {ms:.4g} ms")
        calls = checked.case.baselines if request.baselines else {}
        baselines = {name: self._device.time_ms(call) for name, call in calls.items()}
        return KernelTiming(self._device.origin, ms, baselines)

    def _dropped(self, cause: str) -> KernelTiming:
        return replace(self._failed(f"dropped: {cause}"), dropped=True)

    def _survive(self, error: Exception) -> str:
        """The cause in a line, unless the device is now unusable: then the worker must end."""
        traceback.print_exception(error)
        self._device.wait()
        return one_line(error)

    def _failed(self, cause: str, *, whole_shape: bool = False) -> KernelTiming:
        print(cause)
        return KernelTiming(self._device.origin, failure=cause, whole_shape=whole_shape)


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """Ends the process from a thread of its own, which a hung kernel cannot block."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
