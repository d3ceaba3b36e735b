"""Lets mpconsole choose which configs the program's autotuner times.

Each new key is a conversation, in lines of JSON, over the socket beside this package. The other
end is `core.autotune.steered_program`, which attends to one process at a time.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import autotuner
from .autotuner import Fields, Launch, fields_of, median_of, one_line, plain, synchronize

_FOLDER = Path(__file__).parent.parent
_TOLERANCE = 1e-2

_thread = threading.local()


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


def _steer(launch: Launch) -> Any:
    _thread.reached = True
    # A hook may launch another kernel, which must not queue behind its caller.
    if getattr(_thread, "steering", False) or not (_FOLDER / "socket").exists():
        return None
    configs = launch.allowed(_settings()["candidates"])
    synchronize()  # now, and not while the ranks that it waits for are in the queue
    with _conversation() as ask, autotuner.swapped(_thread, "steering", True):
        check, errors = _OutputCheck(launch) if _settings()["check"] else None, []
        answer = ask(_describe(launch, configs))
        while "time" in answer:
            config = configs[answer["time"]]
            ask(launch.compile(config), answered=False)
            try:
                if check:
                    check.run(config, configs[answer["reference"]])
                outcome: Fields = {"ms": launch.time_ms(config)}
            except Exception as error:
                errors.append(error)
                outcome = {"failure": str(error) if type(error) is _Wrong else one_line(error)}
            answer = ask({**outcome, "fatal": not _device_works()})
    if check:
        check.restore()
    if answer["winner"] is None:
        raise errors[0] if errors else RuntimeError(f"every config of {launch.kernel} has failed")
    return configs[answer["winner"]]


def _device_works() -> bool:
    with suppress(Exception):
        synchronize()
        return True
    return False


def _describe(launch: Launch, configs: list[Any]) -> Fields:
    function, triton = autotuner.python_function(launch.tuner), sys.modules["triton"]
    tensors = _tensors(launch).values()
    timer = vars(launch.tuner).get("_do_bench", vars(launch.tuner).get("do_bench"))
    code = getattr(timer, "__code__", None)
    # What else sets a time. An earlier one stands in for a new one only if these are the same.
    conditions = (
        [(tuple(tensor.shape), tensor.stride()) for tensor in tensors],
        [plain(a) for a in launch.arguments.values() if isinstance(a, (int, str))],
        sorted(triton._C.libtriton.get_cache_invalidating_env_vars().items()),
        code and (code.co_code, [c for c in code.co_consts if not inspect.iscode(c)]),
    )
    return {
        "origin": {
            "timing": "interpreted" if autotuner.interpreting() else "measured",
            "device": autotuner.device_name(),
            "triton": triton.__version__,
        },
        "kernel": launch.kernel,
        "file": function.__code__.co_filename,
        "source": autotuner.source_digest(function),
        "printed_key": str(launch.key),
        "key": launch.named_key,
        "elements": sum(tensor.numel() for tensor in tensors),
        "conditions": hashlib.sha256(repr(conditions).encode()).hexdigest()[:16],
        "configs": list(map(fields_of, configs)),
    }


def _tensors(launch: Launch) -> dict[str, Any]:
    """Also those behind tensor descriptors."""
    bases = {name: getattr(value, "base", value) for name, value in launch.arguments.items()}
    return {name: base.data for name, base in bases.items() if hasattr(base, "stride")}


class _Wrong(Exception):
    pass


class _OutputCheck:
    """Runs a config on the launch's first values, and holds it to the first config that works."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._tensors = launch, _tensors(launch)
        self._before = self._copies()
        self._expected: dict[str, Any] = {}

    def run(self, config: Any, reference: Any) -> None:
        self._expected = self._expected or self._written_by(reference)
        written = self._expected if config is reference else self._written_by(config)
        for name, expected in self._expected.items():
            if wrong := _differing(written[name], expected):
                raise _Wrong(
                    f"wrong result: {wrong:,} of the {expected.numel():,} values of {name} differ "
                    "from the first config's"
                )

    def restore(self) -> None:
        for name, tensor in self._tensors.items():
            # An expanded tensor repeats its values, and takes no copy of the whole.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[once].copy_(self._before[name][once])

    def _written_by(self, config: Any) -> dict[str, Any]:
        self.restore()
        written: dict[str, Any] = {}
        self._launch.run_once(config, lambda: written.update(self._copies()))
        return written

    def _copies(self) -> dict[str, Any]:
        """On the host, since the program may have filled its card."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._tensors.items()}


def _differing(got: Any, expected: Any) -> int:
    if not expected.is_floating_point():
        return int((got != expected).sum())
    got, expected = got.float(), expected.float()
    typical = float(expected.abs().nan_to_num(posinf=0).mean()) if expected.numel() else 0
    close = got.isclose(expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)
    return int((~close).sum())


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
