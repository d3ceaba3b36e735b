"""Chooses which configs a program's own autotuner times, one key after another."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec

from mpconsole.core.autotune.agreement import Agreement, Dispute, Runner
from mpconsole.core.autotune.grid import distinct
from mpconsole.core.autotune.method import Method
from mpconsole.core.autotune.plan import ConfigTiming, KernelKey, KeyTuning, Origin, TableRow
from mpconsole.core.autotune.strategies import TuningSpace, TuningStrategy, closest
from mpconsole.core.autotune.timing_cache import Asker, TimingCache, offer_name
from mpconsole.core.points import Point, distance, key_of

_TEACHERS, _LESSONS = 16, 48  # the nearest other keys, and the fastest configs of each
_MOST_HINTS = 4
_ELEMENTS = "(elements)"  # a key may leave out the sizes that matter


class Program(Runner, Protocol):
    """Runs a key's configs, by their positions. Any call may raise ProgramLost."""

    def time(self, config: int) -> ConfigTiming: ...


class SteeringRequest(msgspec.Struct, frozen=True):
    asker: Asker
    method: Method
    seconds: float  # that a candidate may take
    candidates: list[Point]
    check: bool
    hints: list[TableRow]  # winners on another device
    scratch: tuple[str, ...] = ()


class NewKey(msgspec.Struct, frozen=True):
    """What `backends.injected.steering` says first."""

    origin: Origin
    setup: str
    kernel: str
    module: str
    file: str
    files: list[str]  # of the user's own code and settings
    source: str
    printed_key: str
    key: Point
    elements: int  # in all its tensors
    signature: str
    conditions: str
    configs: list[Point]  # those that the kernel's pruning leaves
    opaque: list[tuple[str, ...]]  # for each config, its fields that are not plain data
    own: int = 0  # the first so many configs are the program's, and we added the rest
    observed_in: str = ""  # the class that has tuned it already, in its own way
    times: list[float | None] = []  # that it got

    @property
    def shape(self) -> Point:
        return {**self.key, _ELEMENTS: self.elements}


class Verdict(msgspec.Struct, frozen=True):
    """What the program goes on with. Configs are known by their positions."""

    winner: int | None = None
    own: int | None = None  # for launches with this key and other arguments
    times: list[float | None] = []


class ProgramLost(Exception):
    """The process that was running a config has aborted, hung, or lost its device."""

    config: int | None = None


class Steering:
    def __init__(self, request: SteeringRequest) -> None:
        self.tunings: list[KeyTuning] = []
        self.origin: Origin | None = None
        self.files: set[str] = set()
        self.observed: list[str] = []  # autotuners that could not be steered
        self.relaunch = ""  # the cause, once a candidate has ended the program
        self._request = request
        self._caches: dict[object, TimingCache] = {}
        self._verdicts: dict[object, tuple[str, Verdict]] = {}  # each with its launch's signature

    def verdict(self, key: NewKey, program: Program) -> Verdict:
        """Ranks that come later get the same."""
        self.origin = self.origin or key.origin
        self.files.update(key.files)
        if key.observed_in:
            self._observe(key)
            return Verdict()
        name = key.module, key.kernel, key.source, key.printed_key, *map(key_of, key.configs)
        if name not in self._verdicts:
            self._verdicts[name] = key.signature, self._tune(key, program)
        signature, verdict = self._verdicts[name]
        if signature == key.signature:
            return verdict
        times = [ms if number < key.own else None for number, ms in enumerate(verdict.times)]
        return Verdict(verdict.own, verdict.own, times)

    def _observe(self, key: NewKey) -> None:
        self.observed = sorted({*self.observed, key.observed_in})
        timings = {
            number: ConfigTiming(config, ms, "" if ms else "failed")
            for number, (config, ms) in enumerate(zip(key.configs, key.times, strict=True))
        }
        seen = {(tuning.module, tuning.kernel, tuning.printed_key) for tuning in self.tunings}
        if timings and (key.module, key.kernel, key.printed_key) not in seen:
            self._record(key, None, tuple(timings.values()), [_fastest(timings)])

    def _tune(self, key: NewKey, program: Program) -> Verdict:
        request = self._request
        name = key.module, key.kernel, key.source, key.setup, request.check, request.scratch
        if name not in self._caches:
            self._caches[name] = TimingCache(request.asker, key.origin, *name)
        tuner = _KeyTuner(key, program, request, self._caches[name])
        place = KernelKey(key.source, key.origin.device, key.key, key.signature)
        try:
            timings = tuner.tune()
        except ProgramLost:
            self.relaunch = tuner.relaunch
            raise
        except Dispute as dispute:
            place = msgspec.structs.replace(place, disputed=True)
            self._record(key, place, dispute.timings, (), str(dispute))
            # The program goes on, so that its other keys are tuned too.
            return Verdict(dispute.majority, dispute.majority, [None] * len(key.configs))

        place = msgspec.structs.replace(place, checked=tuner.compared_outputs)
        winner, own = _fastest(timings), _fastest(timings, below=key.own)
        if own is None:
            own = winner
        elif own != winner:
            place = msgspec.structs.replace(place, own=timings[own])
        self._record(key, place, tuple(timings.values()), {winner, own})
        times = [timings[n].ms if n in timings else None for n in range(len(key.configs))]
        return Verdict(winner, own, times)

    def _record(
        self,
        key: NewKey,
        place: KernelKey | None,
        timings: tuple[ConfigTiming, ...],
        chosen: Iterable[int | None],
        dispute: str = "",
    ) -> None:
        opaque = {name for number in chosen if number is not None for name in key.opaque[number]}
        tuning = KeyTuning(
            key.kernel,
            key.printed_key,
            place,
            key.file,
            timings,
            module=key.module,
            source=key.source,
            opaque=tuple(sorted(opaque)),
            dispute=dispute,
        )
        self.tunings.append(tuning)


class _KeyTuner:
    """Checks and times the configs of one key."""

    def __init__(
        self, key: NewKey, program: Program, request: SteeringRequest, cache: TimingCache
    ) -> None:
        self.relaunch = ""
        self._key, self._program, self._request, self._cache = key, program, request, cache
        self._agreement = Agreement(key.configs, key.own, program) if request.check else None
        recalled = cache.recall(key.shape, key.conditions, key.configs)
        # One of ours that was wrong may since have become the program's own.
        adopted = [n for n, t in recalled.timings.items() if t.cause == "wrong" and n < key.own]
        self._timings = {n: tried for n, tried in recalled.timings.items() if n not in adopted}
        self._finished = recalled.added is not None  # by an earlier launch or run
        self._wanted = [*range(len(key.configs))]
        if recalled.added is not None and recalled.same_method:
            self._wanted = [*recalled.added, *adopted]
        # Each config that has ended this run's program would cost a launch for every other key too.
        deadly = {
            key_of(tried.config)
            for cached in cache.shapes
            if cached.asker.runner == request.asker.runner
            for tried in cached.timings
            if tried.cause == "deadly"
        }
        self._deadly = {n for n, config in enumerate(key.configs) if key_of(config) in deadly}

    @property
    def compared_outputs(self) -> bool:
        return self._agreement is not None and self._agreement.written > 0

    def tune(self) -> dict[int, ConfigTiming]:
        """Raises Dispute, and then keeps no timing."""
        before = dict(self._timings)
        try:
            self._search()
        except ProgramLost as lost:
            self._blame(lost)
            if self._timings != before:
                self._keep("")
            raise
        offered = "" if _fastest(self._timings) is None else offer_name(self._key.configs)
        if self._timings != before or (offered and self._wanted):
            self._keep(offered)
        return self._timings

    def _search(self) -> None:
        best = _fastest(self._timings, below=self._key.own)
        if best is not None and self._deadly and not self._finished:
            # If the card has hung, this shows it before any other candidate is blamed.
            self._measure(best)
        self._hear_witnesses()
        strategy = self._strategy()
        while (step := strategy.ask()) and step.config is not None:
            strategy.record(0, step.config, self._measure(step.config))
        self._confirm_winners()

    def _hear_witnesses(self) -> None:
        while self._agreement:
            if (witness := self._agreement.next_witness(self._working())) is None:
                break
            self._passes(witness)

    def _confirm_winners(self) -> None:
        """Those of earlier runs were checked on other values, and beside other configs."""
        timings, own = self._timings, self._key.own
        # Launches on which a config of ours was not checked need one of the program's own.
        for number in self._working():
            if number < own and _fastest(timings, below=own) is None:
                self._measure(number)
        for below in (own, math.inf):
            while (best := _fastest(timings, below)) is not None:
                if self._passes(best):
                    break

    def _working(self) -> list[int]:
        failed = self._deadly | {n for n, tried in self._timings.items() if tried.ms is None}
        return [number for number in range(len(self._key.configs)) if number not in failed]

    def _passes(self, number: int) -> bool:
        objection = self._agreement.objection(number) if self._agreement else None
        if objection:
            self._add(number, objection)
        return objection is None

    def _measure(self, number: int) -> float | None:
        if not self._passes(number):
            return None
        self._add(number, timing := self._program.time(number))
        return timing.ms

    def _add(self, number: int, timing: ConfigTiming) -> None:
        known = self._timings.get(number)
        self._timings[number] = known.again(timing) if known else timing

    def _blame(self, lost: ProgramLost) -> None:
        """A config that has been timed in this run is not to blame."""
        if (number := lost.config) is None:
            return
        if not (number in self._timings and self._timings[number].times):
            failure = f"ended its program: {lost}"
            config = self._key.configs[number]
            self._timings[number] = ConfigTiming(config, None, failure, cause="deadly")
            self.relaunch = f"a config of {self._key.kernel} {failure}"

    def _keep(self, offered: str) -> None:
        key = self._key
        self._cache.keep(key.shape, key.conditions, list(self._timings.values()), offered)

    def _strategy(self) -> TuningStrategy:
        """The key is shape 0, and the kernel's other keys teach."""
        key, timings = self._key, self._timings
        others = (
            cached
            for cached in self._cache.shapes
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
        new = [number for number in self._wanted if number not in self._deadly]
        space = TuningSpace(
            [key.shape, *(teacher.shape for teacher in teachers)],
            configs,
            [list(dict.fromkeys([*timings, *new])), *[()] * len(teachers)],
            tasks=[0],
            reused={0: {n: tried.ms for n, tried in timings.items() if tried.reused}, **reused},
            hints={0: _hints(self._request.hints, key)},
            noisy=True,
        )
        strategy = self._request.method.strategy(space)
        for number, tried in timings.items():  # those of this run
            for ms in tried.times or ([] if tried.reused else [tried.ms]):
                strategy.record(0, number, ms)
        return strategy


def _hints(rows: Sequence[TableRow], key: NewKey) -> list[int]:
    rows = [
        row for row in rows if row.kernel in ("", key.kernel) and row.module in ("", key.module)
    ]
    rows = [row for row in rows if row.key == key.printed_key] or rows
    winners = Counter(closest(row.config or {}, key.configs) for row in rows)
    return [number for number, _ in winners.most_common(_MOST_HINTS)]


def _fastest(timings: dict[int, ConfigTiming], below: float = math.inf) -> int | None:
    """Of the configs whose positions are below this."""
    ran = {n: tried.ms for n, tried in timings.items() if tried.ms is not None and n < below}
    return min(ran, key=ran.__getitem__, default=None)
