"""Gets a word in before Triton's autotuner tunes a key. It suits every Triton 3."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import math
import numbers
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

MODULE = "triton.runtime.autotuner"
INTERPRETER = "triton.runtime.interpreter"

Fields = dict[str, Any]  # of a config or a key, as JSON can hold them

_NO_FIELDS = ("kwargs", "pre_hook")
_WARP_OPTIONS = (
    "num_buffers_warp_spec",
    "num_consumer_groups",
    "reg_dec_producer",
    "reg_inc_consumer",
)
_PLAIN = (bool, int, float, str, type(None))


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def device_name() -> str:
    torch = sys.modules.get("torch")
    if interpreting():
        return "cpu"
    return str(torch.cuda.get_device_name()) if torch and torch.cuda.is_available() else ""


def synchronize() -> None:
    """Raises for as long as the process lives, once a kernel has faulted."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@functools.cache
def say_once(text: str) -> None:
    print(f"mpconsole: {text}", file=sys.stderr)


def plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [str(item) if isinstance(item, list) else item for item in map(plain, value)]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)  # NumPy's too
    if type(value) in _PLAIN and (type(value) is not float or math.isfinite(value)):
        return value
    return re.sub(r" at 0x\w+", "", str(value))


def fields_of(config: Any) -> Fields:
    options = {name: value for name, value in vars(config).items() if name not in _NO_FIELDS}
    return {name: plain(value) for name, value in {**config.kwargs, **options}.items()}


def widened(configs: list[Any], candidates: list[Fields]) -> list[Any]:
    """The configs, and then each with the values of each candidate, where it has those fields."""
    found = {repr(fields_of(config)): config for config in configs}
    added = []
    for candidate in candidates:
        for config in configs:
            variant = copy.copy(config)  # which keeps its pre_hook
            variant.kwargs = dict(config.kwargs)
            for name in candidate.keys() & fields_of(config).keys():
                (variant.kwargs if name in config.kwargs else vars(variant))[name] = candidate[name]
            if found.setdefault(repr(fields_of(variant)), variant) is variant:
                added.append(variant)
    return [*configs, *added]


def python_function(kernel: Any) -> Any:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def source_digest(*functions: Any) -> str:
    """Of their code, and the functions and constants that it names. A list of configs is no part.

    Triton's own key would change with every line added above a kernel.
    """
    parts, pending = {}, list(map(python_function, functions))
    while pending:
        function = pending.pop()
        if function in parts or not inspect.isfunction(function):
            continue
        text = inspect.getsource(function)
        parts[function] = re.sub(r"(?ms)\A.*?^\s*(?=def )", "", text, count=1)
        for name, value in _named_by(function):
            inner, constant = python_function(value), getattr(value, "value", value)
            if type(constant) in _PLAIN:
                parts[function] += f"{name}={constant!r}"
            elif inspect.isfunction(inner) and not str(inner.__module__).startswith("triton."):
                pending += [inner] if inner is not value or _same_file(inner, function) else []
    return hashlib.sha256(repr(sorted(parts.values())).encode()).hexdigest()[:16]


def _named_by(function: Any) -> list[tuple[str, Any]]:
    names, found = function.__code__.co_names, inspect.getclosurevars(function).nonlocals
    scope = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for module in filter(inspect.ismodule, list(scope.values())):
        scope.update({f".{name}": vars(module)[name] for name in names if name in vars(module)})
    return sorted({**scope, **found}.items())


def _same_file(one: Any, other: Any) -> bool:
    return bool(one.__code__.co_filename == other.__code__.co_filename)


def one_line(error: BaseException) -> str:
    """Triton's compile errors quote the source first, and give the cause last."""
    lines = str(error).strip().splitlines() or [""]
    quotes_source = hasattr(error, "src")
    return f"{type(error).__name__}: {lines[-1 if quotes_source else 0].strip()}"[:300]


def is_old(tuner: Any) -> bool:
    """Before Triton 3.2, an autotuner knew arguments by position, and had no timer of its own."""
    return hasattr(tuner, "key_idx")


class Launch:
    """One call of an autotuned kernel."""

    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        names, old = tuner.arg_names, is_old(tuner)
        given = {**dict(zip(names, args)), **kwargs}
        order = names if old else [name for name in given if name in names]
        self.arguments = {name: given[name] for name in order if name in given}
        keys = [names[at] for at in tuner.key_idx] if old else tuner.keys
        self.values = {name: given[name] for name in keys if name in self.arguments}
        self.dtypes = [str(a.dtype) for a in self.arguments.values() if hasattr(a, "dtype")]
        self.key = (*self.values.values(), *self.dtypes)  # as Triton makes it

    @property
    def kernel(self) -> str:
        return str(python_function(self.tuner).__name__)

    @property
    def named_key(self) -> Fields:
        values = {name: plain(value) for name, value in self.values.items()}
        return {**values, "dtypes": " ".join(self.dtypes).replace("torch.", "")}

    def allowed(self, candidates: list[Fields]) -> list[Any]:
        """The configs that the kernel's own pruning leaves."""
        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args))
        with swapped(self.tuner, "configs", widened(self.tuner.configs, candidates)):
            return list(self.tuner.prune_configs(self.kwargs))

    def compile(self, config: Any) -> Fields:
        """Its registers and spills, or nothing if it does not load. Timing it will say why."""
        with suppress(Exception):
            options = {**self.kwargs, **config.all_kwargs(), "warmup": True}
            if not interpreting():
                kernel = self.tuner.fn.run(*self.args, **options)
                kernel._init_handles()
                return {"registers": kernel.n_regs, "spills": kernel.n_spills}
        return {}

    def time_ms(self, config: Any, after: Callable[[], object] = lambda: None) -> float:
        """By the autotuner's own timer, with its hooks. Raises whatever stopped the config."""
        restore, errors = self.tuner.post_hook, []

        def post_hook(args: Any, exception: Exception | None) -> None:
            errors.append(exception) if exception else after()
            restore(args, exception=exception)

        with swapped(self.tuner, "post_hook", post_hook):
            ms = median_of(self.tuner._bench(*self.args, config=config, **self.kwargs))
        if not ms < math.inf:
            raise errors[-1] if errors else RuntimeError("its timer gave no time")
        return ms

    def run_once(self, config: Any, after: Callable[[], object] = lambda: None) -> None:
        """`after` sees what the kernel wrote, before any of it is restored."""
        owner = sys.modules[MODULE] if is_old(self.tuner) else self.tuner
        with swapped(owner, "do_bench", _wall_time), swapped(self.tuner, "use_cuda_graph", False):
            self.time_ms(config, after)

    def reset(self, config: Any) -> None:
        """As Triton does after tuning."""
        named = {**self.tuner.nargs, **self.kwargs, **config.all_kwargs()}
        self.tuner.pre_hook(self.args if is_old(self.tuner) else named, reset_only=True)


def median_of(timing: Any) -> float:
    return float(timing[0] if isinstance(timing, (list, tuple)) else timing)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def install(
    module: Any,
    choose: Callable[[Launch], Any],
    candidates_for: Callable[[str], list[Fields]],
) -> bool:
    """`choose` gives the config for a key that is not yet tuned, or None to leave it to Triton."""
    usual = getattr(module, "Autotuner", None)
    if not all(hasattr(usual, name) for name in ("run", "_bench", "prune_configs")):
        say_once("this Triton's autotuner is unknown, so it tunes as it always does")
        return False
    usual_init, usual_run = module.Autotuner.__init__, module.Autotuner.run

    @functools.wraps(usual_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(usual_init).bind(self, *args, **kwargs)
        if interpreting():
            _time_without_a_driver(module, given)
        usual_init(*given.args, **given.kwargs)
        candidates = candidates_for(python_function(self).__name__)
        if len(self.configs) == 1 and len(widened(self.configs, candidates)) > 1:
            self.configs = [*self.configs] * 2  # with one, Triton never looks at its winners

    @functools.wraps(usual_run)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) > 1:
            launch = Launch(self, args, kwargs)
            if launch.key not in self.cache and (config := choose(launch)) is not None:
                launch.reset(config)
                self.cache[launch.key] = config
        return usual_run(self, *args, **kwargs)

    module.Autotuner.__init__, module.Autotuner.run = init, run
    module.autotune = _keeping_its_timer(module.autotune)
    return True


def mend_interpreter(module: Any) -> None:
    """Triton 3.2's refuses its own configs' options.

    Up to 3.6, it reads a loop's bound by `int()` of a vector, which NumPy refuses from 2.4.
    """
    getattr(module, "RESERVED_KWS", []).extend(_WARP_OPTIONS)
    patch: Any = getattr(module, "_patch_lang_tensor", None)

    def patch_and_mend(tensor: Any, *others: object) -> None:
        patch(tensor, *others)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    if patch:
        module._patch_lang_tensor = patch_and_mend


def _wall_time(launch: Callable[[], object], **_options: Any) -> list[float]:
    started = time.perf_counter()
    launch()
    return [(time.perf_counter() - started) * 1000] * 3


def _time_without_a_driver(module: Any, given: inspect.BoundArguments) -> None:
    """Triton's own timers need a GPU."""
    for name in ("warmup", "rep", "use_cuda_graph"):
        given.arguments.pop(name, None)
    if "do_bench" in given.signature.parameters:
        given.arguments["do_bench"] = given.arguments.get("do_bench") or _wall_time
    else:
        module.do_bench = _wall_time


def _keeping_its_timer(autotune: Callable[..., Any]) -> Callable[..., Any]:
    """Triton 3.2 drops `do_bench`. On a GPU it is left so, since the program is used to that."""

    @functools.wraps(autotune)
    def with_timer(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        def decorate(kernel: Any) -> Any:
            tuner = autotune(*args, **kwargs)(kernel)
            if interpreting() and kwargs.get("do_bench"):
                tuner.do_bench = kwargs["do_bench"]
            return tuner

        return decorate

    return with_timer
