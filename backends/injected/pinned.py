"""Gives Triton's autotuner the winners in `winners.json`, so that it times nothing."""

from __future__ import annotations

import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from . import autotuner, card
from .autotuner import Choice, Fields, Launch, as_timing, fields_of, say_once

_WINNERS = Path(__file__).parent.parent / "winners.json"


@functools.cache
def _tuned(kernel: str) -> list[Any]:
    kernels = json.loads(_WINNERS.read_text(encoding="utf-8-sig"))["kernels"]
    return [tuned for tuned in kernels if tuned["kernel"] == kernel]


def _candidates(kernel: str) -> list[Fields]:
    return [candidate for tuned in _tuned(kernel) for candidate in tuned["candidates"]]


def _pinned(launch: Launch) -> Choice | None:
    if not (tuned := _match(launch)):
        return None
    own, added = launch.allowed(tuned["candidates"])
    winners = _nearest_first(launch, tuned)
    config, ms = _own_winner(launch, own, winners)
    if config is None:
        say_once(f"no pinned winner suits some keys of {launch.kernel}, so Triton tunes those")
        return None
    timings = {each: as_timing(ms if each is config else None) for each in own}
    # A config that we added goes only to the very launches on which it was checked.
    checked = {}
    for winner in winners if tuned["module"] == launch.module else ():
        better = winner["key"] == launch.named_key and _among(launch, added, winner["config"])
        if better and winner["checked"] and winner["signature"] not in checked:
            checked[winner["signature"]] = better
            if winner["signature"] == launch.signature:
                timings[better] = as_timing(winner["ms"])
    return Choice(config, checked, timings, resets=len(own) > 1)


def _match(launch: Launch) -> Any:
    """What was tuned of this kernel, as it is now, on this device."""
    named, device = _tuned(launch.kernel), card.device_name()
    known = [tuned for tuned in named if tuned["module"] in ("", launch.module)]
    # A kernel that has moved to another module is known by its source alone.
    here = [tuned for tuned in known or named if tuned["device"] == device]
    source = here and autotuner.source_of(launch.tuner).digest
    matches = [tuned for tuned in here if tuned["source"] == source]
    if known and not here:
        say_once(f"{_WINNERS} has no winners for {device or 'this device'}, so Triton tunes")
    elif known and not matches:
        say_once(f"{launch.kernel} has changed since it was pinned, so Triton tunes it")
    return max(matches, key=lambda tuned: tuned["module"] == launch.module, default=None)


def _nearest_first(launch: Launch, tuned: Any) -> list[Any]:
    """Where a kernel's own configs have disagreed, no winner says anything of another key."""
    key = launch.named_key
    if tuned["disputed"]:
        return [winner for winner in tuned["winners"] if winner["signature"] == launch.signature]
    winners = [winner for winner in tuned["winners"] if _distance(key, winner["key"]) < math.inf]
    return sorted(winners, key=lambda winner: _distance(key, winner["key"]))


def _own_winner(launch: Launch, own: list[Any], winners: list[Any]) -> tuple[Any, float | None]:
    """The first of the program's own configs that won and can run here, and its time."""
    for winner in winners:
        best = winner["own"] or winner
        config = _among(launch, own, best["config"])
        if config and (winner["signature"] == launch.signature or _fits(launch, config)):
            return config, best["ms"]
    return (own[0], None) if len(own) == 1 else (None, None)


def _among(launch: Launch, configs: list[Any], fields: Fields) -> Any:
    """Versions of Triton differ in the options that a config has, but not in its keywords."""
    keywords = fields.keys() & {name for each in launch.tuner.configs for name in each.kwargs}

    def agrees(config: Any) -> bool:
        own = fields_of(config)
        shared = own.keys() & fields.keys()
        whole = shared >= config.kwargs.keys() | keywords
        return whole and all(own[name] == fields[name] for name in shared)

    def has_its_hook(config: Any) -> bool:
        return bool(config.pre_hook) == (autotuner.HOOK in fields)

    return max(filter(agrees, configs), key=has_its_hook, default=None)


def _fits(launch: Launch, config: Any) -> bool:
    """With another launch's constants, a config may need more shared memory than there is."""
    return card.interpreting() or bool(launch.compile(config))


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
