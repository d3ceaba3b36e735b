"""Finding a `Kernel` in the user's file, or in one of our modules."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
from triton.runtime import Autotuner, Heuristics

from mpconsole.backends.autotune.kernel import Case, Kernel
from mpconsole.backends.injected.autotuner import is_old, one_line, python_function, source_digest
from mpconsole.core.autotune.strategies import closest
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.points import Point


class LoadedKernel:
    """Launches a config as `triton.autotune` would, with its hooks and the heuristics above it."""

    def __init__(self, declared: Kernel) -> None:
        self.declared, self.name = declared, str(python_function(declared.function).__name__)
        layers = [declared.function]
        while hasattr(layers[-1], "fn"):
            layers.append(layers[-1].fn)
        self._tuner = next((layer for layer in layers if isinstance(layer, Autotuner)), None)
        self._above = layers[: layers.index(self._tuner)] if self._tuner else []
        self._function = self._tuner.fn if self._tuner else declared.function
        self._derives = any(isinstance(layer, Heuristics) for layer in layers)
        self._parameters = inspect.signature(layers[-1]).parameters
        self._listed = declared.candidates or (self._tuner.configs if self._tuner else ())

    @property
    def source(self) -> str:
        return source_digest(self.declared.function, self.declared.case)

    def candidates(self) -> list[Point]:
        return [self._point(config) for config in self._listed]

    def launcher(self, case: Case, config: Point, *, warmup: bool = False) -> Callable[[], Any]:
        """With `warmup`, it compiles and runs nothing."""
        named, keywords = dict(zip(self._parameters, case.args, strict=False)), dict(case.keywords)
        for layer in self._above:
            for name, rule in layer.values.items():
                keywords[name] = rule(named | keywords)
        steps = [] if warmup else self._steps_before(case, config, named | keywords | config)
        keywords |= {"grid": case.grid, "warmup": warmup}

        def launch() -> Any:
            for step in steps:
                step()
            return self._function.run(*case.args, **keywords, **config)

        return launch

    def constants(self, case: Case) -> str:
        """The values that are compiled in, or that a heuristic may turn into such."""
        return repr(
            [
                value
                for parameter, value in zip(self._parameters.values(), case.args, strict=False)
                if "constexpr" in str(parameter.annotation)
                or (self._derives and type(value) is int)
            ]
        )

    def _steps_before(
        self, case: Case, config: Point, named: dict[str, Any]
    ) -> list[Callable[[], object]]:
        steps = [case.before] if case.before else []
        if self._tuner:  # for `reset_to_zero`
            arguments = case.args if is_old(self._tuner) else named
            steps.append(partial(self._tuner.pre_hook, arguments, reset_only=True))
        if any(getattr(listed, "pre_hook", None) for listed in self._listed):
            # A config that --candidates has varied keeps the hook of the one it is most like.
            hook = getattr(self._listed[closest(config, self.candidates())], "pre_hook", None)
            steps += [partial(hook, named)] if hook else []
        return steps

    def _point(self, config: Any) -> Point:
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
    return LoadedKernel(kernels[name] if name else next(iter(kernels.values())))


def _name_of(kernel: Kernel, source: str) -> str:
    if not hasattr(kernel.function, "run"):
        raise InputError(f"{source}: a Kernel's function must be decorated with @triton.jit")
    return str(python_function(kernel.function).__name__)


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
