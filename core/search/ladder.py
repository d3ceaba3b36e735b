"""The moves open to a search, in the order that it makes them, and the points that it can try."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import msgspec

from mpconsole.core.measure.figures import SHARE, SIZE
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.levels import Levels, noise, seconds, work
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Group

CACHE_GROUP = "kv_cache"

_LEAST_STEP = 1e-3  # of a level that saves only time, where others save bytes
_LEAST_NOISE = 1e-7  # that a level adds


class LadderPoint(msgspec.Struct, frozen=True):
    """A config: the ladder's first `step` rungs, and perhaps some `extra` ones further up."""

    step: int
    extra: tuple[int, ...] = ()
    role: Literal["search", "baseline", "mlp", "all"] = "search"

    @staticmethod
    def of(rungs: Iterable[int]) -> "LadderPoint":
        ordered = sorted(rungs)
        step = sum(place == rung for place, rung in enumerate(ordered))
        return LadderPoint(step, tuple(ordered[step:])) if ordered else BASELINE

    @property
    def rungs(self) -> tuple[int, ...]:
        return (*range(self.step), *self.extra)


BASELINE = LadderPoint(0, role="baseline")


class Rung(msgspec.Struct, frozen=True):
    """A move: one group, or the KV cache, goes down to its next level."""

    group: str
    weights: tuple[str, ...]
    share: float  # of all that the levels can save; with two, of the elements
    damage: float  # score x elements, summed over its weights
    level: int = 1  # the one that it goes to
    bytes: float = 0.0  # that it takes off the model
    seconds: float = 0.0  # that it takes off a step, as estimated
    cache: str = ""  # the KV cache's new format


class Ladder(msgspec.Struct, frozen=True):
    """Least damage for the saving first. A group's rungs are in the order of its levels."""

    rungs: tuple[Rung, ...]
    start_share: float = 0.0  # what the starting policy has lowered already
    in_nats: bool = False  # whether damage predicts the added KL
    scored: bool = True  # if not, damage follows from the formats alone
    whole: float = 2.0  # what the weights cost at the first level, in shares
    bytes: int | None = None  # the whole model's, at the start
    timed: bool = False  # if so, the rungs' seconds were measured, in shares of the start's time

    def __len__(self) -> int:
        return len(self.rungs)

    @property
    def has_two_levels(self) -> bool:
        return all(rung.level == 1 and not rung.cache for rung in self.rungs)

    def shares(self) -> list[float]:
        """The lowered share at each step, from 0 to the top."""
        return list(accumulate((rung.share for rung in self.rungs), initial=self.start_share))

    def share(self, point: LadderPoint) -> float:
        return self.start_share + sum(self.rungs[index].share for index in point.rungs)

    def sizes(self, point: LadderPoint) -> dict[str, float]:
        """The figures that are known without a trial."""
        sizes = {SHARE: self.share(point)}
        if self.bytes is not None:
            sizes[SIZE] = round(self.bytes - sum(self.rungs[index].bytes for index in point.rungs))
        return sizes

    def weights(self, point: LadderPoint) -> list[str]:
        return [name for index in point.rungs for name in self.rungs[index].weights]

    def plan(self, start: Plan, point: LadderPoint) -> Plan:
        rungs = [self.rungs[index] for index in point.rungs]
        plan = start.setting({name: start.levels[r.level] for r in rungs for name in r.weights})
        caches = [rung.cache for rung in rungs if rung.cache]
        return plan.caching(caches[-1]) if caches else plan


class TypeTimes(msgspec.Struct, frozen=True):
    """The time that one element adds when it moves from its starting type to each other type.

    It is a share of the starting config's time, and is below zero for a faster type.
    """

    by_dtype: dict[str, float]
    idle: tuple[str, ...] = ()  # weights that are only looked up, whose type costs no time

    @property
    def has_a_gain(self) -> bool:
        return any(time < 0 for time in self.by_dtype.values())

    def of(self, group: Group, level: Precision) -> float:
        elements = sum(each.elements for each in group.weights if each.name not in self.idle)
        return elements * self.by_dtype.get(level.weights, 0.0)


def build_ladder(
    start: Plan,
    groups: Iterable[Group],
    scores: Mapping[str, float] | None,
    in_nats: bool = False,
    *,
    middle: Sequence[Mapping[str, float]] = (),
    caches: Mapping[str, float | None] | None = None,
    kv_tokens: int = 0,
    beaten_by: float | None = None,
    times: TypeTimes | None = None,
    only_faster: bool = False,
) -> Ladder:
    """`scores` are of the last level, and `caches` has the damage of each of the KV cache's.

    Equal scores keep the order that `scores` has them in. With `beaten_by`, a group passes over a
    level that does more than so many times the damage of one that is no larger. With
    `only_faster`, it passes over those that gain nothing by the `times`.
    """
    levels, places = start.levels, {name: place for place, name in enumerate(scores or ())}
    costs, bits = _costs(levels), [number_format(level.weights).bits for level in levels]
    saved = [(costs[0] - cost) / (costs[0] - costs[-1]) / start.elements for cost in costs]
    chains = []
    for group in groups:
        by_level, moves = _damages(levels, group, scores, middle), start.moves(group)
        step_times = _step_times(start, group, times)
        if only_faster:
            moves = _ever_faster(start.level_of(group.weights[0]), moves, step_times, by_level)
        elif beaten_by:
            moves = _unbeaten(moves, bits, by_level, beaten_by)
        chains.append(list(_chain(start, group, moves, by_level, saved, step_times)))
    if caches:
        # Without a score, the cache is taken for as sensitive as the mean group of each layer.
        usual = sum(rung.damage for chain in chains for rung in chain) / len(chains)
        usual *= max(start.inventory.layers, 1) / noise(levels[-1])
        damages = {
            dtype: usual * number_format(dtype).error ** 2 if damage is None else damage
            for dtype, damage in caches.items()
        }
        per_bit = saved[-1] / (costs[0] - costs[-1])
        chains.append(list(_cache_chain(damages, start.inventory.kv_elements * kv_tokens, per_bit)))

    def ordered(chain: list[Rung]) -> Iterator[tuple[tuple[float, int], Rung]]:
        place = -min((places.get(name, 0) for name in chain[0].weights), default=0)
        slopes = hull_slopes([rung.damage for rung in chain], [rung.share for rung in chain])
        for slope, rung in zip(slopes, chain, strict=True):
            yield (float(f"{slope:.12g}"), place), rung

    pairs = sorted(
        (pair for chain in chains if chain for pair in ordered(chain)), key=lambda p: p[0]
    )
    return Ladder(
        rungs=tuple(rung for _, rung in pairs),
        start_share=sum(saved[start.level_of(w)] * w.elements for w in start.weights),
        in_nats=in_nats,
        scored=scores is not None,
        whole=costs[0] / (costs[0] - costs[-1]),
        bytes=start.model_bytes,
        timed=times is not None,
    )


def hull_slopes(damages: Sequence[float], savings: Sequence[float]) -> list[float]:
    """Damage per saving of one group's moves, along their convex hull, so that it never falls.

    A move that is only worth making for the sake of the next shares its slope.
    """
    pools: list[tuple[float, float, int]] = []
    for damage, saving in zip(damages, savings, strict=True):
        moves = 1
        while pools and _slope(*pools[-1][:2]) > _slope(damage, saving):
            before = pools.pop()
            damage, saving, moves = damage + before[0], saving + before[1], moves + before[2]
        pools.append((damage, saving, moves))
    return [_slope(damage, saving) for damage, saving, moves in pools for _ in range(moves)]


def _slope(damage: float, saving: float) -> float:
    return damage / saving if saving > 0 else float("inf")


def _costs(levels: Levels) -> list[float]:
    """An element's at each level: its bits or, where those are all alike, the multiplier's work."""
    bits = [number_format(level.weights).bits for level in levels]
    costs = bits if bits[0] > bits[-1] else [work(level) for level in levels]
    return list(accumulate(costs, lambda above, own: min(own, above * (1 - _LEAST_STEP))))


def _damages(
    levels: Levels,
    group: Group,
    scores: Mapping[str, float] | None,
    middle: Sequence[Mapping[str, float]],
) -> list[float]:
    """From the first level to each. What is not scored goes by the levels' noise."""

    def summed(scored: Mapping[str, float]) -> float:
        return sum(scored[weight.name] * weight.elements for weight in group.weights)

    last = 1.0 if scores is None else summed(scores)
    if middle:
        between = [summed(scored) for scored in middle]
    else:
        added = [max(noise(level) - noise(levels[0]), _LEAST_NOISE) for level in levels[1:]]
        between = [last * min(each / added[-1], 1) for each in added[:-1]]
    return [0.0, *between, last]


def _step_times(start: Plan, group: Group, times: TypeTimes | None) -> list[float]:
    """At each level. A policy may start the group in a precision that is none of them."""
    first, levels = group.weights[0], list(start.levels)
    levels[start.level_of(first)] = start.precisions[first.name]
    if times:
        return [times.of(group, level) for level in levels]
    return [seconds(level, group.elements) for level in levels]


def _unbeaten(
    moves: list[int], costs: list[float], damages: list[float], factor: float
) -> list[int]:
    return [
        move
        for move in moves
        if damages[move] <= factor * min(damages[m] for m in moves if costs[m] <= costs[move])
    ]


def _ever_faster(own: int, moves: list[int], times: list[float], damages: list[float]) -> list[int]:
    kept = [own]
    for move in _unbeaten(moves, times, damages, 1.0):
        if times[move] < times[kept[-1]]:
            kept.append(move)
    return kept[1:]


def _chain(
    start: Plan,
    group: Group,
    moves: list[int],
    damages: list[float],
    saved: list[float],
    times: list[float],
) -> Iterator[Rung]:
    first, elements = group.weights[0], group.elements
    above, own = start.precisions[first.name], start.level_of(first)
    reached = max(damages[: own + 1])  # a move never lessens the damage
    for before, level in pairwise([own, *moves]):
        below, added = start.levels[level], max(damages[level] - reached, 0.0)
        sizes = [sum(start.bytes_at(w, each) for w in group.weights) for each in (above, below)]
        yield Rung(
            group=group.name,
            weights=tuple(group.names),
            share=(saved[level] - saved[before]) * elements,
            damage=added,
            level=level,
            bytes=sizes[0] - sizes[1],
            seconds=times[before] - times[level],
        )
        above, reached = below, max(reached, damages[level])


def _cache_chain(damages: Mapping[str, float], elements: int, per_bit: float) -> Iterator[Rung]:
    for level, (above, below) in enumerate(pairwise(damages), 1):
        share = per_bit * elements * (number_format(above).bits - number_format(below).bits)
        damage = max(damages[below] - damages[above], 0.0)
        yield Rung(CACHE_GROUP, (), share, damage, level, cache=below)
