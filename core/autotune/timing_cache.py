"""Timings that outlive their run, so that a new candidate costs only its own.

One file holds one kernel's source on one model of device. Each line is all that is known of a
shape, and a later line replaces an earlier one.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.plan import ConfigTiming, Origin
from mpconsole.core.files import cache
from mpconsole.core.points import Point, PointKey, key_of

SECTION = "tuning"


class Asker(msgspec.Struct, frozen=True):
    runner: str  # one start of one run
    method: str  # the settings that decide when a shape is finished, and what counts as a failure
    fresh: bool = False  # other runners' timings are ignored
    task: str = ""


class CachedShape(msgspec.Struct, frozen=True):
    shape: Point
    conditions: str  # whatever else sets a time
    asker: Asker
    timings: tuple[ConfigTiming, ...]
    baselines: dict[str, float]
    offered: str  # names the configs that its winner was chosen from; empty if it has no winner


@dataclass(frozen=True)
class Recalled:
    """Configs are known by their positions in the list that was asked about."""

    timings: dict[int, ConfigTiming] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    added: tuple[int, ...] | None = None  # since its winner was chosen, if one was
    same_method: bool = False


class TimingCache:
    def __init__(self, asker: Asker, origin: Origin, *kernel: object) -> None:
        self._asker = asker
        self._path = cache.entry(SECTION, cache.digest(origin, kernel), ".jsonl")
        self._known = bool(origin.device)  # or two models of card could pass for one
        self._shapes: dict[tuple[PointKey, str], CachedShape] = {}
        self._path.touch()
        for line in self._path.read_bytes().splitlines():
            with suppress(msgspec.MsgspecError):  # torn by a kill
                self._add(msgspec.json.decode(line, type=CachedShape))

    @property
    def shapes(self) -> Iterable[CachedShape]:
        return self._shapes.values()

    def recall(self, shape: Point, conditions: str, configs: Sequence[Point]) -> Recalled:
        if (cached := self._shapes.get((key_of(shape), conditions))) is None:
            return Recalled()
        own, same_method = cached.asker == self._asker, cached.asker.method == self._asker.method
        # Where nothing ran, the device may have been to blame.
        trusts_failures = own or (same_method and cached.offered)
        timings = {
            key_of(tried.config): tried if own else replace(tried, times=(), job=None, reused=True)
            for tried in cached.timings
            if tried.ms or trusts_failures
        }
        keys, offered = list(map(key_of, configs)), _offered(cached.offered)
        return Recalled(
            {number: timings[key] for number, key in enumerate(keys) if key in timings},
            cached.baselines,
            tuple(n for n, key in enumerate(keys) if key not in offered) if offered else None,
            same_method,
        )

    def keep(
        self,
        shape: Point,
        conditions: str,
        timings: Sequence[ConfigTiming],
        offered: str,
        baselines: dict[str, float] | None = None,
    ) -> None:
        """Earlier times of other configs stay, in case those are offered again."""
        before = self._shapes.get((key_of(shape), conditions))
        earlier = [
            tried if before.asker == self._asker else replace(tried, times=(), reused=True)
            for tried in (before.timings if before else ())
            if before and tried.ms
        ]
        merged = {key_of(tried.config): tried for tried in (*earlier, *timings)}
        cached = CachedShape(
            shape, conditions, self._asker, tuple(merged.values()), baselines or {}, offered
        )
        self._add(cached)
        with self._path.open("ab", buffering=0) as file:
            file.write(b"\n" + msgspec.json.encode(cached))

    def _add(self, cached: CachedShape) -> None:
        if cached.asker.runner == self._asker.runner or (self._known and not self._asker.fresh):
            self._shapes[key_of(cached.shape), cached.conditions] = cached


def offer_name(configs: Sequence[Point]) -> str:
    """Many shapes choose from one long list, which is stored once."""
    name = cache.digest(configs)
    if not cache.entry(SECTION, name).exists():
        cache.store(SECTION, name, configs)
    return name


@lru_cache
def _offered(name: str) -> frozenset[PointKey]:
    configs = cache.load(SECTION, name, list[Point]) if name else None
    return frozenset(map(key_of, configs or ()))
