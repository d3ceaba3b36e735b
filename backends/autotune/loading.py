"""Finding a `Kernel` in the user's file, or in one of our modules."""

import importlib
import importlib.util
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
from triton.runtime import Autotuner

from mpconsole.backends.autotune.kernel import Case, Kernel
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.points import Point


@dataclass(frozen=True)
class LoadedKernel:
    name: str
    declared: Kernel
    function: Any  # without Triton's own autotuner around it

    def candidates(self) -> list[Point]:
        listed = self.declared.candidates or getattr(self.declared.function, "configs", ())
        return [self._point(config) for config in listed]

    def launch(self, case: Case, config: Point, *, warmup: bool = False) -> Any:
        """With `warmup`, compile it and run nothing."""
        return self.function.run(
            *case.args, grid=case.grid, warmup=warmup, **case.keywords, **config
        )

    def _point(self, config: Any) -> Point:
        if getattr(config, "pre_hook", None):
            raise InputError(f"{self.name}: a config has a pre_hook; use Case's `before` instead")
        fields = config.all_kwargs() if hasattr(config, "all_kwargs") else config
        try:
            point: Point = msgspec.convert(fields, Point)
        except msgspec.ValidationError:
            raise InputError(f"{self.name}: {fields!r} is not a dict of plain values") from None
        return point


@cache
def load_kernel(reference: str) -> LoadedKernel:
    """`FILE.py` or a module, then `:NAME` where it holds several kernels."""
    source, _, name = (reference + ":" if reference.endswith(".py") else reference).rpartition(":")
    module = _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    kernels: dict[str, Kernel] = {}
    for variable, value in vars(module).items():
        if isinstance(value, Kernel):
            kernels[variable] = kernels[_name_of(value, source)] = value
    if not kernels:
        raise InputError(f"{source} defines no mpconsole.backends.autotune.Kernel")
    if name and name not in kernels:
        raise unknown(f"kernel in {source}", name, kernels)
    if not name and len({id(kernel) for kernel in kernels.values()}) > 1:
        raise InputError(f"{source} has several kernels: add :NAME, one of {', '.join(kernels)}")
    kernel = kernels[name] if name else next(iter(kernels.values()))
    tuned = isinstance(kernel.function, Autotuner)
    return LoadedKernel(
        _name_of(kernel, source), kernel, kernel.function.fn if tuned else kernel.function
    )


def _name_of(kernel: Kernel, source: str) -> str:
    function = kernel.function
    if not hasattr(function, "run"):
        raise InputError(f"{source}: a Kernel's function must be decorated with @triton.jit")
    while hasattr(function, "fn"):
        function = function.fn
    return str(function.__name__)


def _run_file(path: Path) -> ModuleType:
    """As Python runs a script: its neighbours can be imported."""
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(f"tuned_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        traceback.print_exc()
        raise InputError(f"cannot load {path}: {one_line(error)}") from None
    return module


def one_line(error: BaseException) -> str:
    """Triton's compile errors quote the source first, and give the cause last."""
    lines = str(error).strip().splitlines() or [""]
    quotes_source = hasattr(error, "src")
    return f"{type(error).__name__}: {lines[-1 if quotes_source else 0].strip()}"[:300]
