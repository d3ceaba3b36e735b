"""Checks and times one candidate a request, keeping the last shape's tensors."""

import faulthandler
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from mpconsole.backends.autotune.device import Gpu, Interpreter
from mpconsole.backends.autotune.kernel import Case, Tensors
from mpconsole.backends.autotune.loading import LoadedKernel, load_kernel
from mpconsole.backends.autotune.precompile import Compiled, Precompiler
from mpconsole.backends.injected.autotuner import one_line
from mpconsole.core.autotune.protocol import Describe, Description, KernelTiming, TimeKernel
from mpconsole.core.points import Point, label


class KernelTimer:
    def __init__(self, device: Gpu | Interpreter) -> None:
        self._device = device
        self._compiler = Precompiler()
        self._last: tuple[tuple[str, Point], Case] | None = None

    def handle(self, request: Describe | TimeKernel) -> Description | KernelTiming:
        return self.describe(request) if isinstance(request, Describe) else self.measure(request)

    def describe(self, request: Describe) -> Description:
        kernel = load_kernel(request.kernel)
        return Description(kernel.name, kernel.candidates(), self._device.origin, kernel.source)

    def measure(self, request: TimeKernel) -> KernelTiming:
        kernel = load_kernel(request.kernel)
        print(f"{kernel.name}, {self._device.origin.label}")
        print(f"shape:  {label(request.shape)}\nconfig: {label(request.config)}")
        try:
            case = self._case(kernel, request)
        except Exception as error:
            return self._failed(f"cannot make its inputs: {self._survive(error)}", whole_shape=True)
        compiled, objection = self._compiled(request, case)
        if objection:
            return self._failed(objection)
        try:
            with _watchdog(request.seconds):
                timing = self._run(kernel, case, request)
        except Exception as error:
            return self._failed(self._survive(error))
        return replace(timing, registers=compiled.registers, spills=compiled.spills)

    def _case(self, kernel: LoadedKernel, request: TimeKernel) -> Case:
        wanted = request.kernel, request.shape
        if self._last is None or self._last[0] != wanted:
            self._last = None  # frees the old tensors first
            torch.manual_seed(0)
            case = kernel.declared.case(dict(request.shape), self._device.name)
            if [t.shape for t in _listed(case.output)] != [t.shape for t in _listed(case.expected)]:
                raise ValueError("the Case's output and expected differ in shape")
            self._last = wanted, case
        return self._last[1]

    def _compiled(self, request: TimeKernel, case: Case) -> tuple[Compiled, str]:
        """Also why it is not worth launching, if it is not."""
        architecture = self._device.architecture or request.architecture
        if architecture is None:
            return Compiled(), ""
        compiled = self._compiler.compile(request, case, architecture)
        limit = architecture.shared_memory
        if compiled.shared > limit:
            needs = f"{compiled.shared:,} bytes of shared memory, of {limit:,}"
            return compiled, f"dropped: needs {needs}"
        # On a GPU the launch itself has the last word on an exception.
        return compiled, compiled.crash or ("" if self._device.architecture else compiled.error)

    def _run(self, kernel: LoadedKernel, case: Case, request: TimeKernel) -> KernelTiming:
        launch, outputs = kernel.launcher(case, request.config), _listed(case.output)
        for output in outputs:
            _poison(output)
        launch()
        self._device.wait()
        for number, pair in enumerate(zip(outputs, _listed(case.expected), strict=True), 1):
            if wrong := _mismatch(*pair, case.tolerance):
                self._last = None  # it may have written over its inputs too
                return self._failed(wrong + f" (output {number})" * (len(outputs) > 1))
        ms = self._device.time_ms(launch)
        print(f"matches PyTorch; {ms:.4g} ms")
        calls = case.baselines if request.baselines else {}
        baselines = {name: self._device.time_ms(call) for name, call in calls.items()}
        return KernelTiming(self._device.origin, ms, baselines)

    def _survive(self, error: Exception) -> str:
        """The cause in a line, unless the device is now unusable: then the worker must end."""
        traceback.print_exception(error)
        self._device.wait()
        return one_line(error)

    def _failed(self, cause: str, *, whole_shape: bool = False) -> KernelTiming:
        print(cause)
        return KernelTiming(self._device.origin, failure=cause, whole_shape=whole_shape)


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _poison(output: torch.Tensor) -> None:
    """Else a candidate that writes nothing would pass on the last candidate's result."""
    if output.dtype == torch.bool:
        output.logical_not_()
    else:
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)


def _mismatch(output: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str:
    got, expected = output.double(), expected.to(output.device).double()
    tolerance = tolerance if output.is_floating_point() else 0
    close = torch.isclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if close.all():
        return ""
    wrong, unwritten = int((~close).sum()), int((got.isnan() & ~close).sum())
    cause = f"wrong result: {wrong:,} of {got.numel():,} values differ from PyTorch's"
    return cause + (f", {unwritten:,} of them unwritten or NaN" if unwritten else "")


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """Ends the process from a thread of its own, which a hung kernel cannot block."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
