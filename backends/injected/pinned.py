"""Gives Triton's autotuner the winners in `winners.json`, so that it times nothing."""

from __future__ import annotations

import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from . import autotuner
from .autotuner import Fields, Launch, fields_of, say_once

_WINNERS = Path(__file__).parent.parent / "winners.json"


@functools.cache
def _tuned(kernel: str) -> list[Any]:
    kernels = json.loads(_WINNERS.read_text(encoding="utf-8-sig"))["kernels"]
    return [tuned for tuned in kernels if tuned["kernel"] == kernel]


def _candidates(kernel: str) -> list[Fields]:
    return [candidate for tuned in _tuned(kernel) for candidate in tuned["candidates"]]


def _pinned(launch: Launch) -> Any:
    if not (tuned := _match(launch)):
        return None
    allowed, key = launch.allowed(tuned["candidates"]), launch.named_key
    distances = [(_distance(key, winner["key"]), winner["config"]) for winner in tuned["winners"]]
    for distance, fields in sorted(distances, key=lambda pair: pair[0]):
        config = next((config for config in allowed if _is(config, fields)), None)
        if config and distance < math.inf and (not distance or _fits(launch, config)):
            return config
    say_once(f"no pinned winner suits some keys of {launch.kernel}, so Triton tunes those")
    return None


def _match(launch: Launch) -> Any:
    """What was tuned of this kernel, as it is now, on this device."""
    known, device = _tuned(launch.kernel), autotuner.device_name()
    here = [tuned for tuned in known if tuned["device"] == device]
    source = here and autotuner.source_digest(launch.tuner)
    match = next((tuned for tuned in here if tuned["source"] == source), None)
    if known and not here:
        say_once(f"{_WINNERS} has no winners for {device or 'this device'}, so Triton tunes")
    elif known and not match:
        say_once(f"{launch.kernel} has changed since it was pinned, so Triton tunes it")
    return match


def _is(config: Any, fields: Fields) -> bool:
    """Versions of Triton differ in the options that a config has."""
    own = fields_of(config)
    shared = own.keys() & fields.keys()
    return shared >= config.kwargs.keys() and all(own[name] == fields[name] for name in shared)


def _fits(launch: Launch, config: Any) -> bool:
    """With another key's constants, a config may need more shared memory than there is."""
    return autotuner.interpreting() or bool(launch.compile(config))


def _distance(key: Fields, other: Fields) -> float:
    """Sizes compare by ratio, and other values must match."""

    def apart(one: Any, two: Any) -> float:
        if not all(type(value) in (int, float) for value in (one, two)):
            return 0 if one == two else math.inf
        return float(math.log(one / two) if min(one, two) > 0 else one - two) ** 2

    if key.keys() != other.keys():
        return math.inf
    return sum(apart(value, other[name]) for name, value in key.items())


def _patch(module: Any) -> None:
    if "mpconsole_steering" not in sys.modules:  # or the program is being tuned again
        autotuner.install(module, _pinned, _candidates)


PATCHES = {autotuner.MODULE: _patch, autotuner.INTERPRETER: autotuner.mend_interpreter}
