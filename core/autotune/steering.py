"""Chooses which configs a program's own autotuner times, one key after another."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from mpconsole.core.autotune.grid import distinct
from mpconsole.core.autotune.method import Method
from mpconsole.core.autotune.plan import (
    ConfigTiming,
    KernelKey,
    KeyTuning,
    Origin,
    TableRow,
    fastest_of,
)
from mpconsole.core.autotune.strategies import TuningSpace, TuningStrategy, closest
from mpconsole.core.autotune.timing_cache import Asker, TimingCache, offer_name
from mpconsole.core.points import Point, PointKey, distance, key_of

_TEACHERS, _LESSONS = 16, 48  # the nearest other keys, and the fastest configs of each
_MOST_HINTS = 4
_ELEMENTS = "(elements)"  # a key may leave out the sizes that matter
_ENDED = "ended its program"

# Times a config. If outputs are checked, they are held to those of the second config.
Timer = Callable[[int, int], ConfigTiming]


class SteeringRequest(msgspec.Struct, frozen=True):
    asker: Asker
    method: Method
    seconds: float  # that a candidate may take
    candidates: list[Point]
    check: bool
    hints: list[TableRow]  # winners on another device


class NewKey(msgspec.Struct, frozen=True):
    """What `backends.injected.steering` says first."""

    origin: Origin
    kernel: str
    file: str
    source: str
    printed_key: str
    key: Point
    elements: int  # in all its tensors
    conditions: str
    configs: list[Point]  # those that the kernel's pruning leaves
    observed_in: str = ""  # the class that has tuned it already, in its own way
    times: list[float | None] = []  # that it got

    @property
    def shape(self) -> Point:
        return {**self.key, _ELEMENTS: self.elements}


class ProgramLost(Exception):
    """The process that was timing a config has aborted, hung, or lost its device."""


class Steering:
    def __init__(self, request: SteeringRequest) -> None:
        self.tunings: list[KeyTuning] = []
        self.origin: Origin | None = None
        self.observed: list[str] = []  # autotuners that could not be steered
        self.relaunch = ""  # the cause, once a candidate has ended the program
        self._request = request
        self._caches: dict[tuple[str, str], TimingCache] = {}
        self._winners: dict[tuple[str, str, str], Point] = {}

    def winner(self, key: NewKey, time: Timer) -> int | None:
        """The position of the key's fastest config. Ranks that come later get the same."""
        self.origin = self.origin or key.origin
        if key.observed_in:
            self._observe(key)
            return None
        name = key.kernel, key.source, key.printed_key
        if self._winners.get(name) not in key.configs:
            timings = self._tune(key, time)
            own = KernelKey(key.source, key.origin.device, key.key)
            self.tunings.append(KeyTuning(key.kernel, key.printed_key, own, key.file, timings))
            if (best := fastest_of(timings)) is None:
                return None
            self._winners[name] = best.config
        return key.configs.index(self._winners[name])

    def _observe(self, key: NewKey) -> None:
        self.observed = sorted({*self.observed, key.observed_in})
        timings = tuple(
            ConfigTiming(config, ms, "" if ms else "failed")
            for config, ms in zip(key.configs, key.times, strict=True)
        )
        seen = {(tuning.kernel, tuning.printed_key) for tuning in self.tunings}
        if timings and (key.kernel, key.printed_key) not in seen:
            self.tunings.append(KeyTuning(key.kernel, key.printed_key, None, key.file, timings))

    def _tune(self, key: NewKey, time: Timer) -> tuple[ConfigTiming, ...]:
        cache, configs = self._cache(key), key.configs
        recalled = cache.recall(key.shape, key.conditions, configs)
        timings, offered, deadly = recalled.timings, "", self._deadly(cache)
        wanted = recalled.added if recalled.same_method else None
        new = [
            number
            for number in (range(len(configs)) if wanted is None else wanted)
            if key_of(configs[number]) not in deadly
        ]
        strategy = self._strategy(key, timings, new)

        def measure(number: int) -> None:
            known = timings.get(number)
            try:
                timing = time(number, min((n for n in timings if timings[n].ms), default=number))
            except ProgramLost as cause:
                if not (known and known.times):  # one that has just run is not to blame
                    timings[number] = ConfigTiming(configs[number], None, f"{_ENDED}: {cause}")
                    self.relaunch = f"a config of {key.kernel} {timings[number].failure}"
                raise
            timings[number] = known.again(timing) if known else timing
            strategy.record(0, number, timing.ms)

        before = dict(timings)
        try:
            best = fastest_of(timings.values())
            if best and deadly and recalled.added is None:
                # If the card has hung, this shows it before any other candidate is blamed.
                measure(configs.index(best.config))
            while (step := strategy.ask()) and step.config is not None:
                measure(step.config)
            offered = offer_name(configs) if fastest_of(timings.values()) else ""
        finally:
            if timings != before or (offered and wanted != ()):
                cache.keep(key.shape, key.conditions, list(timings.values()), offered)
        return tuple(timings.values())

    def _strategy(
        self, key: NewKey, timings: dict[int, ConfigTiming], new: Sequence[int]
    ) -> TuningStrategy:
        """The key is shape 0, and the kernel's other keys teach."""
        others = (
            cached
            for cached in self._cache(key).shapes
            if (cached.shape, cached.conditions) != (key.shape, key.conditions)
        )
        teachers = heapq.nsmallest(_TEACHERS, others, lambda c: distance(c.shape, key.shape))
        lessons = [
            heapq.nsmallest(_LESSONS, teacher.timings, lambda tried: tried.ms or math.inf)
            for teacher in teachers
        ]
        taught = distinct([tried.config for lesson in lessons for tried in lesson])
        configs = [*key.configs, *(config for config in taught if config not in key.configs)]
        numbers = {key_of(config): number for number, config in reversed([*enumerate(configs)])}
        reused = {
            shape: {numbers[key_of(tried.config)]: tried.ms for tried in lesson}
            for shape, lesson in enumerate(lessons, 1)
        }
        space = TuningSpace(
            [key.shape, *(teacher.shape for teacher in teachers)],
            configs,
            [list(dict.fromkeys([*timings, *new])), *[()] * len(teachers)],
            tasks=[0],
            reused={0: {n: tried.ms for n, tried in timings.items() if tried.reused}, **reused},
            hints={0: self._hints(key)},
            noisy=True,
        )
        strategy = self._request.method.strategy(space)
        for number, tried in timings.items():  # an earlier launch's, of this run
            for ms in tried.times or ([] if tried.reused else [tried.ms]):
                strategy.record(0, number, ms)
        return strategy

    def _hints(self, key: NewKey) -> list[int]:
        """The first config comes first where the others' outputs are held to its."""
        rows = [row for row in self._request.hints if row.kernel in ("", key.kernel)]
        rows = [row for row in rows if row.key == key.printed_key] or rows
        winners = Counter(closest(row.config or {}, key.configs) for row in rows)
        return [0] * self._request.check + [n for n, _ in winners.most_common(_MOST_HINTS)]

    def _deadly(self, cache: TimingCache) -> set[PointKey]:
        """Each would cost a launch for every other key too."""
        return {
            key_of(tried.config)
            for cached in cache.shapes
            if cached.asker.runner == self._request.asker.runner
            for tried in filter(_is_deadly, cached.timings)
        }

    def _cache(self, key: NewKey) -> TimingCache:
        if (name := (key.kernel, key.source)) not in self._caches:
            request = self._request
            self._caches[name] = TimingCache(request.asker, key.origin, *name, request.check)
        return self._caches[name]


def _is_deadly(tried: ConfigTiming) -> bool:
    return tried.failure.startswith(_ENDED)
