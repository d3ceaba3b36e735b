"""Gets a word in before Triton's autotuner tunes a key. It suits every Triton 3."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .bytecode import code_text
from .card import interpreting, synchronize
from .digests import (
    PLAIN,
    Reading,
    digest_of,
    layers_of,
    python_function,
    settings_read_by,
    without_addresses,
)

MODULE = "triton.runtime.autotuner"
INTERPRETER = "triton.runtime.interpreter"

Fields = dict[str, Any]  # of a config or a key, as JSON can hold them

HOOK = "pre_hook"
_NO_FIELDS = ("kwargs", HOOK)
_WARP_OPTIONS = (
    "num_buffers_warp_spec",
    "num_consumer_groups",
    "reg_dec_producer",
    "reg_inc_consumer",
)


@functools.cache
def say_once(text: str) -> None:
    print(f"mpconsole: {text}", file=sys.stderr)


def plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [str(item) if isinstance(item, list) else item for item in map(plain, value)]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)  # NumPy's too
    if type(value).__name__ == "InterpretedFunction":  # which prints only its address
        return f"JITFunction({module_name(value.fn)}:{value.fn.__qualname__})"
    return value if is_plain(value) else without_addresses(str(value))


def is_plain(value: Any) -> bool:
    """Whether a table can hold it. Of any other value, `plain` gives only a name."""
    if isinstance(value, (list, tuple)):
        return all(is_plain(item) and not isinstance(item, (list, tuple)) for item in value)
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in PLAIN or isinstance(value, numbers.Integral)


def values_of(config: Any) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if name not in _NO_FIELDS}
    return {**config.kwargs, **options}


def fields_of(config: Any) -> Fields:
    """With its hook's name, if it has one."""
    fields = {name: plain(value) for name, value in values_of(config).items()}
    return {**fields, HOOK: hook_name(config.pre_hook)} if config.pre_hook else fields


def hook_name(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__))


def widened(configs: list[Any], candidates: list[Fields]) -> list[Any]:
    """The configs, and then each with the values of each candidate, where it has those fields."""
    found = {repr(fields_of(config)): config for config in configs}
    added = []
    for candidate in candidates:
        for config in configs:
            variant = copy.copy(config)  # which keeps its pre_hook
            variant.kwargs = dict(config.kwargs)
            for name in candidate.keys() & values_of(config).keys():
                (variant.kwargs if name in config.kwargs else vars(variant))[name] = candidate[name]
            if found.setdefault(repr(fields_of(variant)), variant) is variant:
                added.append(variant)
    return [*configs, *added]


def module_name(function: Any) -> str:
    """A script is known by the name that would import it."""
    if function.__module__ not in ("__main__", "__mp_main__"):
        return str(function.__module__)
    spec = function.__globals__.get("__spec__")
    return str(spec.name) if spec else Path(function.__code__.co_filename).stem


class Source(NamedTuple):
    digest: str
    files: set[str]


def source_of(tuner: Any) -> Source:
    """Of the kernel as it was first launched, with the heuristics below its autotuner."""
    if "_mpconsole_source" not in vars(tuner):
        reading = Reading(tuner)
        tuner._mpconsole_source = Source(reading.digest, reading.files)
    source: Source = tuner._mpconsole_source
    return source


def tensors_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Also those in tuples, and behind tensor descriptors and `triton.reinterpret`."""
    if isinstance(value, (list, tuple)):
        for at, item in enumerate(value):
            yield from tensors_in(f"{name}[{at}]", item)
    elif hasattr(tensor := getattr(value, "base", value), "untyped_storage"):
        yield name, tensor


def _traits(value: Any) -> object:
    """All of an argument but the values in its memory."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, (list, tuple)):
        return [_traits(item) for item in value]
    if hasattr(value, "untyped_storage"):
        return str(value.dtype), tuple(value.shape), value.stride(), value.data_ptr() % 16
    if hasattr(getattr(value, "base", None), "untyped_storage"):
        # A descriptor's block is left out, since each config's hook sets it.
        parts = ("base", "dtype", "shape", "strides", "padding")
        return [_traits(getattr(value, name, None)) for name in parts]
    if inspect.isfunction(python_function(value)):
        return _function_digest(value)
    return without_addresses(str(value))


@functools.lru_cache(maxsize=256)
def _function_digest(function: Any) -> str:
    return Reading(function).digest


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
    def module(self) -> str:
        return module_name(python_function(self.tuner))

    @property
    def named_key(self) -> Fields:
        values = {name: plain(value) for name, value in self.values.items()}
        return {**values, "dtypes": " ".join(self.dtypes).replace("torch.", "")}

    @property
    def tensors(self) -> dict[str, Any]:
        return dict(pair for item in self.arguments.items() for pair in tensors_in(*item))

    @property
    def zeroed(self) -> list[str]:
        """The arguments in `reset_to_zero`."""
        if is_old(self.tuner):
            return [self.tuner.arg_names[at] for at in self.tuner.reset_idx]
        return list(self.tuner.reset_to_zero)

    @property
    def traits(self) -> list[object]:
        """Its arguments and its grid, without the values in memory."""
        given = {**self.kwargs, **self.arguments}
        if hasattr(grid := given.get("grid"), "__code__"):
            given["grid"] = [code_text(grid.__code__), *settings_read_by(grid)]  # type: ignore[union-attr]
        return [(name, _traits(given[name])) for name in sorted(given)]

    @functools.cached_property
    def signature(self) -> str:
        """Launches that share a key may differ in this."""
        return digest_of(self.traits)

    def allowed(self, candidates: list[Fields]) -> tuple[list[Any], list[Any]]:
        """The configs that the kernel's pruning leaves: its own, and those that we add."""
        own, wider = self.tuner.configs, widened(self.tuner.configs, candidates)
        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args))
        left = list(self.tuner.prune_configs(self.kwargs) if len(own) > 1 else own)
        if len(wider) == len(own):
            return left, []
        known = [fields_of(config) for config in (*own, *left)]
        with swapped(self.tuner, "configs", wider):
            wider = list(self.tuner.prune_configs(self.kwargs))
        return left, [config for config in wider if fields_of(config) not in known]

    def compile(self, config: Any) -> Fields:
        """Its registers and spills, or nothing if it does not load. Timing it will say why."""
        with suppress(Exception):
            if not interpreting():
                self._call_hook(config)  # it may set a descriptor's block, which is compiled in
                options = {**self.kwargs, **config.all_kwargs(), "warmup": True}
                kernel = self.tuner.fn.run(*self.args, **options)
                kernel._init_handles()
                return {"registers": kernel.n_regs, "spills": kernel.n_spills}
        return {}

    def time(self, config: Any) -> Any:
        """What the autotuner's own timer gives, with its hooks. Raises what stopped the config."""
        restore, errors = self.tuner.post_hook, []

        def post_hook(args: Any, exception: Exception | None) -> None:
            if exception:
                errors.append(exception)
            restore(args, exception=exception)

        with swapped(self.tuner, "post_hook", post_hook):
            timing = self.tuner._bench(*self.args, config=config, **self.kwargs)
        if not median_of(timing) < math.inf:
            raise errors[-1] if errors else RuntimeError("its timer gave no time")
        return timing

    def run_once(self, config: Any) -> None:
        """As Triton launches a winner, which needs no copy on the card for `restore_value`."""
        self.reset(config)
        self._call_hook(config)
        self.tuner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())
        synchronize()

    def reset(self, config: Any) -> None:
        """As Triton does after tuning."""
        self.tuner.pre_hook(
            self.args if is_old(self.tuner) else self._named(config), reset_only=True
        )

    def _call_hook(self, config: Any) -> None:
        if config.pre_hook:
            config.pre_hook(self._named(config))

    def _named(self, config: Any) -> dict[str, Any]:
        return {**dict(zip(self.tuner.arg_names, self.args)), **self.kwargs, **config.all_kwargs()}


class Choice(NamedTuple):
    """For one key."""

    own: Any  # the best of the program's own configs
    added: dict[str, Any]  # better ones of ours, each for the signature that it was checked on
    timings: dict[Any, Any]  # by config, as Triton's `configs_timings`
    resets: bool  # whether Triton would have timed anything, and so have reset the tensors


def as_timing(ms: float | None) -> list[float]:
    """As Triton's timer gives a median and two quantiles. Infinite if there is no time."""
    return [math.inf if ms is None else ms] * 3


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
    choose: Callable[[Launch], Choice | None],
    candidates_for: Callable[[str], list[Fields]],
) -> bool:
    """`choose` is asked about each key that is not yet tuned. None leaves that key to Triton."""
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
        self._mpconsole_widened = len(widened(self.configs[:1], candidates)) > 1

    @functools.wraps(usual_run)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) > 1:
            _settle(Launch(self, args, kwargs), choose)
        elif getattr(self, "_mpconsole_widened", False):
            _settle(launch := Launch(self, args, kwargs), choose)
            # With one config, Triton never looks at its winners.
            with swapped(self, "configs", [self.cache.setdefault(launch.key, self.configs[0])]):
                return usual_run(self, *args, **kwargs)
        return usual_run(self, *args, **kwargs)

    module.Autotuner.__init__, module.Autotuner.run = init, run
    module.autotune = _keeping_its_timer(module.autotune)
    return True


def _settle(launch: Launch, choose: Callable[[Launch], Choice | None]) -> None:
    """Puts this launch's config in the autotuner's cache."""
    tuner, key = launch.tuner, launch.key
    choices: dict[Any, Choice] = vars(tuner).setdefault("_mpconsole_choices", {})
    if key not in tuner.cache:
        choices.pop(key, None)
        started = time.time()
        if (choice := choose(launch)) is None:
            return
        if choice.added:
            choices[key] = choice
        tuner.cache[key] = _config_for(launch, choice)
        if choice.resets:
            launch.reset(tuner.cache[key])
        tuner.configs_timings, tuner.bench_time = choice.timings, time.time() - started
        _tell_listener(launch)
    elif key in choices:
        tuner.cache[key] = _config_for(launch, choices[key])


def _config_for(launch: Launch, choice: Choice) -> Any:
    return choice.added.get(launch.signature, choice.own) if choice.added else choice.own


def _tell_listener(launch: Launch) -> None:
    """Triton has one from 3.8."""
    tuner, knobs = launch.tuner, sys.modules.get("triton.knobs")
    if listener := getattr(getattr(knobs, "autotuning", None), "listener", None):
        listener(
            fn=layers_of(tuner)[-2],
            key=launch.key,
            best_config=tuner.cache[launch.key],
            configs_timings=tuner.configs_timings,
            duration=tuner.bench_time,
            cache_hit=False,
        )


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
