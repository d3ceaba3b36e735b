"""Finding a `Kernel` in the user's file, or in one of our modules."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch
import triton
from triton.runtime import Autotuner, Heuristics

from mpconsole.backends.autotune.kernel import Case, Kernel
from mpconsole.backends.injected.autotuner import hook_name, is_old, one_line, tensors_in
from mpconsole.backends.injected.digests import (
    Reading,
    digest_of,
    file_digest,
    layers_of,
    python_function,
)
from mpconsole.core.autotune.plan import HOOK, Revision
from mpconsole.core.autotune.strategies import closest
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.points import Point

_PREFIX = "tuned_"  # of the name under which a file is loaded


class LoadedKernel:
    """Launches a config as `triton.autotune` would, with its hooks and the heuristics above it."""

    def __init__(self, declared: Kernel) -> None:
        self.declared, self.name = declared, str(python_function(declared.function).__name__)
        layers = layers_of(declared.function)
        self.module = _module_of(layers[-1])
        self._tuner = next((layer for layer in layers if isinstance(layer, Autotuner)), None)
        self._above = layers[: layers.index(self._tuner)] if self._tuner else []
        self._function = self._tuner.fn if self._tuner else declared.function
        self._derives = any(isinstance(layer, Heuristics) for layer in layers)
        self._parameters = inspect.signature(layers[-1]).parameters
        self._listed = declared.candidates or (self._tuner.configs if self._tuner else ())
        # Candidates that are dicts have no hooks, and take those of the kernel's own configs.
        own = self._tuner.configs if self._tuner else ()
        self._hooked = next((each for each in (self._listed, own) if any(map(_hook, each))), ())
        self.revision = self._revision()  # now, before its case has changed anything

    @property
    def opaque(self) -> tuple[str, ...]:
        """A table's reader finds only those hooks that are in the kernel's `triton.autotune`."""
        found = [_hook(config) for config in self._tuner.configs] if self._tuner else []
        needed = filter(None, map(_hook, self._hooked))
        return () if all(hook in found for hook in needed) else (HOOK,)

    def candidates(self) -> list[Point]:
        points = [self._point(config) for config in self._listed]
        if not self._hooked:
            return points
        configs = self._listed if self._hooked is self._listed else map(self._most_like, points)
        pairs = zip(points, configs, strict=True)
        return [point | {HOOK: _name_of_hook(config)} for point, config in pairs]

    def launcher(self, case: Case, config: Point, *, warmup: bool = False) -> Callable[[], Any]:
        """With `warmup`, it compiles and runs nothing."""
        hook, fields = _hook(self._most_like(config)), _without_hook(config)
        named, keywords = self._arguments(case)
        steps = [] if warmup else self._steps_before(case, named | keywords | fields)
        if hook and warmup:
            # It may set a descriptor's block, which is compiled in. It may also need real values.
            with suppress(Exception):
                hook(named | keywords | fields)
        elif hook:
            steps.append(partial(hook, named | keywords | fields))
        keywords |= {"grid": case.grid, "warmup": warmup}

        def launch() -> Any:
            for step in steps:
                step()
            return self._function.run(*case.args, **keywords, **fields)

        return launch

    def prunes(self, case: Case, config: Point) -> bool:
        """Whether the kernel's own `early_config_prune` rules the config out for this case."""
        if not (self._tuner and self._tuner.early_config_prune):
            return False
        fields = _without_hook(config)
        options = inspect.signature(triton.Config).parameters.keys() & fields.keys()
        ours = triton.Config(
            {name: value for name, value in fields.items() if name not in options},
            **{name: fields[name] for name in options},
        )
        offered = [ours, *self._tuner.configs]
        named, keywords = self._arguments(case)
        keywords |= {"grid": case.grid, "warmup": False}
        left = self._tuner.early_config_prune(offered, named, **keywords) or ()
        kept, known = ([each.all_kwargs() for each in configs] for configs in (left, offered))
        # One that rewrites its configs, and does not choose among them, rules nothing out.
        return ours.all_kwargs() not in kept and all(each in known for each in kept)

    def restored(self, case: Case) -> list[torch.Tensor]:
        """The tensors in `restore_value`, which the kernel reads and then writes over."""
        if self._tuner is None:
            return []
        if is_old(self._tuner):
            names = [self._tuner.arg_names[at] for at in self._tuner.restore_idx]
        else:
            names = self._tuner.restore_value
        named, keywords = self._arguments(case)
        given = named | keywords
        return [tensor for name in names for _, tensor in tensors_in(name, given.get(name))]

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

    def _arguments(self, case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those given by position, and the keywords, as the heuristics leave them."""
        named, keywords = dict(zip(self._parameters, case.args, strict=False)), dict(case.keywords)
        for layer in self._above:
            for name, rule in getattr(layer, "values", {}).items():
                keywords[name] = rule(named | keywords)
        return named, keywords

    def _steps_before(self, case: Case, named: dict[str, Any]) -> list[Callable[[], object]]:
        steps = [case.before] if case.before else []
        if self._tuner:  # for `reset_to_zero`
            arguments = case.args if is_old(self._tuner) else named
            steps.append(partial(self._tuner.pre_hook, arguments, reset_only=True))
        return steps

    def _most_like(self, config: Point) -> Any:
        """The config whose hook it takes, if there are hooks. --candidates may have varied it."""
        named = [each for each in self._hooked if _name_of_hook(each) == config.get(HOOK, ...)]
        alike = named or self._hooked
        if not alike:
            return None
        return alike[closest(_without_hook(config), list(map(self._point, alike)))]

    def _revision(self) -> Revision:
        hooks = filter(None, map(_hook, self._hooked))
        reading = Reading(self.declared.function, self.declared.case, *hooks)
        reading.add(torch.get_default_dtype())
        if self._tuner:
            lists = ("reset_to_zero", "restore_value", "reset_idx", "restore_idx")
            reading.add([getattr(self._tuner, name, None) for name in lists])
            reading.add(self._tuner.early_config_prune)
            if getattr(self._tuner, "user_defined_pre_hook", False):
                reading.add(self._tuner.pre_hook)
        for config in self._listed:
            if override := self._point(config).get("ir_override"):
                reading.add(file_digest(str(override)))
        return Revision(reading.digest, digest_of(sorted(map(file_digest, reading.files))))

    def _point(self, config: Any) -> Point:
        fields = config.all_kwargs() if hasattr(config, "all_kwargs") else config
        try:
            point: Point = msgspec.convert(fields, Point)
        except msgspec.ValidationError:
            raise InputError(f"{self.name}: {fields!r} is not a dict of plain values") from None
        return point


def _hook(config: Any) -> Any:
    return getattr(config, HOOK, None)


def _name_of_hook(config: Any) -> str | None:
    return hook_name(hook) if (hook := _hook(config)) else None


def _without_hook(config: Point) -> Point:
    return {name: value for name, value in config.items() if name != HOOK}


def _module_of(function: Any) -> str:
    stem = Path(function.__code__.co_filename).stem
    return stem if function.__module__ == _PREFIX + stem else str(function.__module__)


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
    spec = importlib.util.spec_from_file_location(_PREFIX + path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        traceback.print_exc()
        raise InputError(f"cannot load {path}: {one_line(error)}") from None
    return module
