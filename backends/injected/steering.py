"""Lets mpconsole choose which configs the program's autotuner times.

Each new key is a conversation, in lines of JSON, over the socket beside this package. The other
end is `core.autotune.steered_program`, which attends to one process at a time.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import autotuner, card
from .autotuner import Choice, Fields, Launch, as_timing, fields_of, median_of, one_line
from .digests import (
    Reading,
    digest_of,
    file_digest,
    python_function,
    settings_read_by,
)
from .outputs import Outputs
from .own_files import FilesRead, own_files

_FOLDER = Path(__file__).parent.parent

_SETTINGS_FILES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")

_thread = threading.local()
_read = FilesRead()  # from the start, as a program may read its settings before it imports Triton


@functools.cache
def _settings() -> Any:
    return json.loads((_FOLDER / "steering.json").read_text())


@contextmanager
def _conversation() -> Iterator[Callable[..., Any]]:
    """Gives a function that sends a message and waits for the answer."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # other ranks may be ahead in the queue
        connection.connect(str(_FOLDER / "socket"))
        with connection.makefile("rw") as lines:

            def ask(message: Fields, answered: bool = True) -> Any:
                print(json.dumps(message), file=lines, flush=True)
                return answered and json.loads(lines.readline())

            yield ask


def _steer(launch: Launch) -> Choice | None:
    _thread.reached = True
    # A hook may launch another kernel, which must not queue behind its caller.
    if getattr(_thread, "steering", False) or not (_FOLDER / "socket").exists():
        return None
    own, added = launch.allowed(_settings()["candidates"])
    card.synchronize()  # now, and not while the ranks that it waits for are in the queue
    description = {**_describe(launch, [*own, *added]), "own": len(own)}
    trials = _Trials(launch, own, added)
    with _conversation() as ask, autotuner.swapped(_thread, "steering", True):
        order = ask(description)
        while "action" in order:
            ask(launch.compile(trials.configs[order["config"]]), answered=False)
            order = ask(trials.carry_out(order["action"], order["config"]))
    return trials.conclude(order)


class _Trials:
    """Runs the configs of one key, which are known by their positions."""

    def __init__(self, launch: Launch, own: list[Any], added: list[Any]) -> None:
        self.configs = [*own, *added]
        self._launch, self._own = launch, len(own)
        self._outputs = Outputs(launch, _settings()["scratch"]) if _settings()["check"] else None
        self._timings: dict[int, Any] = {}
        self._errors: list[Exception] = []

    def carry_out(self, action: str, number: int) -> Fields:
        try:
            outcome = self._outcome(action, number)
        except Exception as error:
            self._errors.append(error)
            outcome = {"failure": one_line(error)}
        return {**outcome, "fatal": not _device_works()}

    def conclude(self, verdict: Fields) -> Choice:
        """`verdict` is a `core.autotune.steering.Verdict`."""
        if self._outputs:
            self._outputs.restore()
        if verdict["winner"] is None:
            failed = RuntimeError(f"every config of {self._launch.kernel} has failed")
            raise self._errors[0] if self._errors else failed
        winner, own = self.configs[verdict["winner"]], self.configs[verdict["own"]]
        timings = {
            self.configs[number]: self._timing(number, ms)
            for number, ms in enumerate(verdict["times"])
        }
        added = {} if winner is own else {self._launch.signature: winner}
        return Choice(own, added, timings, resets=self._own > 1)

    def _outcome(self, action: str, number: int) -> Fields:
        config = self.configs[number]
        if action == "time":
            self._timings[number] = self._launch.time(config)
            return {"ms": median_of(self._timings[number])}
        assert self._outputs
        if action == "adopt":
            return self._outputs.adopt(config)
        return self._outputs.compare(config, added=number >= self._own)

    def _timing(self, number: int, ms: float | None) -> Any:
        """In the form that the program's timer gives, with the median that the run went by."""
        timed = self._timings.get(number, as_timing(ms))
        median = as_timing(ms)[0]
        if not all(isinstance(timing, (list, tuple)) for timing in self._timings.values()):
            return median
        return [median, *timed[1:]]


def _device_works() -> bool:
    with suppress(Exception):
        card.synchronize()
        return True
    return False


def _describe(launch: Launch, configs: list[Any]) -> Fields:
    source = autotuner.source_of(launch.tuner)
    files = {*own_files(), *source.files, *_settings_files()}
    return {
        "origin": {
            "timing": "interpreted" if card.interpreting() else "measured",
            "device": card.device_name(),
            "triton": sys.modules["triton"].__version__,
        },
        "setup": card.driver_and_power(),
        "kernel": launch.kernel,
        "module": launch.module,
        "file": python_function(launch.tuner).__code__.co_filename,
        "files": sorted(file for file in files if Path(file).is_file()),
        "source": source.digest,
        "printed_key": str(launch.key),
        "key": launch.named_key,
        "elements": sum(tensor.numel() for tensor in launch.tensors.values()),
        "signature": launch.signature,
        "conditions": _conditions(launch),
        "configs": list(map(fields_of, configs)),
        "opaque": [_opaque(config) for config in configs],
    }


def _settings_files() -> list[str]:
    """Those that the program has read so far, such as a model's, which may set its shapes."""
    caches = (Path(os.environ[name]).absolute() for name in _CACHES if os.environ.get(name))
    folders = tuple(f"{folder}{os.sep}" for folder in (_FOLDER, *caches))
    files = _read.files.copy()  # other threads may add to it
    return [
        file for file in files if file.endswith(_SETTINGS_FILES) and not file.startswith(folders)
    ]


def _opaque(config: Any) -> list[str]:
    values = autotuner.values_of(config)
    return [name for name, value in values.items() if not autotuner.is_plain(value)]


def _conditions(launch: Launch) -> str:
    """What else sets a time. An earlier one stands in for a new one only if these are the same."""
    tuner, triton = launch.tuner, sys.modules["triton"]
    code = getattr(vars(tuner).get("_do_bench", vars(tuner).get("do_bench")), "__code__", None)
    timer = code and (code.co_code, [c for c in code.co_consts if not inspect.iscode(c)])
    options = [vars(tuner).get(name) for name in ("num_warmups", "num_reps", "use_cuda_graph")]
    # A config is known by its fields, which only name its hook, its functions and its file of IR.
    values = [value for config in tuner.configs for value in vars(config).values()]
    values += [value for config in tuner.configs for value in config.kwargs.values()]
    functions = [value for value in (*values, launch.kwargs.get("grid")) if callable(value)]
    if getattr(tuner, "user_defined_pre_hook", False):
        functions.append(tuner.pre_hook)
    overrides = {getattr(config, "ir_override", None) for config in tuner.configs} - {None}
    return digest_of(
        (
            launch.signature,
            sorted(triton._C.libtriton.get_cache_invalidating_env_vars().items()),
            (timer, options, launch.zeroed, vars(tuner).get("restore_value")),
            Reading(*functions, state=False).digest,
            sorted({repr(settings_read_by(function)) for function in functions}),
            sorted(file_digest(str(file)) for file in overrides),
        )
    )


def _observing(run: Callable[..., Any]) -> Callable[..., Any]:
    """For a subclass's `run`, which may tune in its own way and never reach Triton's."""

    @functools.wraps(run)
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        launch, seen = Launch(self, args, kwargs), vars(self).setdefault("_keys_seen", set())
        if len(self.configs) < 2 or launch.key in seen or not (_FOLDER / "socket").exists():
            return run(self, *args, **kwargs)
        seen.add(launch.key)
        bench, timings, _thread.reached = self._bench, [], False

        def noting(*args: Any, config: Any, **kwargs: Any) -> Any:
            timings.append((config, bench(*args, config=config, **kwargs)))
            return timings[-1][1]

        with autotuner.swapped(self, "_bench", noting):
            result = run(self, *args, **kwargs)
        if not (_thread.reached or getattr(_thread, "steering", False)):
            message = _describe(launch, [config for config, _ in timings])
            times = [ms if (ms := median_of(t)) < float("inf") else None for _, t in timings]
            with _conversation() as ask:
                ask({**message, "observed_in": type(self).__name__, "times": times})
        return result

    return observed


def _patch(module: Any) -> None:
    def on_subclass(cls: Any) -> None:
        if "run" in vars(cls):
            cls.run = _observing(cls.run)

    if autotuner.install(module, _steer, lambda _kernel: _settings()["candidates"]):
        module.Autotuner.__init_subclass__ = classmethod(on_subclass)


PATCHES = {autotuner.MODULE: _patch, autotuner.INTERPRETER: autotuner.mend_interpreter}
