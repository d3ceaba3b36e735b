"""llama.cpp has ten levels: what each would cost a weight, and which are worth rounding to.

One type is scored, and the others follow from the types' errors. That tells roughly where a search
will end, so each weight is rounded only to the levels near there, and those are scored in turn.
"""

import math
from bisect import bisect_left
from itertools import accumulate, pairwise

from msgspec.structs import replace

from mpconsole.core.measure.figures import SHARE, SIZE
from mpconsole.core.measure.protocol import ByBlock, ByLevel
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.plan import Plan
from mpconsole.core.search.goal import Goal, Requirement
from mpconsole.core.search.ladder import Ladder, Rung, hull_slopes
from mpconsole.core.search.model import priors
from mpconsole.core.search.samplers.fixed import point_that_fits
from mpconsole.core.search.scores import Sensitivity

# The factor by which rounding may help one matrix more or less than the rest. A bit less makes four
# times the damage, so this is two thirds of a bit each way.
_UNEVEN_GAIN = 2.5
_LEAST_GAIN, _MOST_GAIN = 1.5, 4.0  # of a whole model's KL, from rounding
# The true KL over what a bound on TOP1 suggests. A low percentile allows far less than a mean does.
_LEAST_FROM_TOP1, _MOST_FROM_TOP1 = 0.3, 1.5
_WORTH_TIMING = 2.0  # times the damage: the types of one size differ by less
_NOT_WORTH_ROUNDING = 8  # bits, at which a weight loses less than the casts of its inputs do

Prices = tuple[float, float]  # the least and the greatest damage for a saving


def at_every_level(
    scored: Sensitivity, start: Plan, inputs: ByBlock, rounded: ByLevel
) -> Sensitivity:
    """From the scores of the target's `low`, of casting inputs, and of the rounded levels."""
    scored_error = number_format(start.target.low.weights).error

    def plain(name: str, dtype: str) -> float:
        return scored.scores[name] * (number_format(dtype).error / scored_error) ** 2

    # Rounding does no harm. Where it seems to, the first scores have underrated that weight.
    raised: dict[str, float] = {}
    for dtype, scores in rounded.items():
        for name in scores.keys() & scored.scores.keys():
            raised[name] = max(
                raised.get(name, 1.0), scores[name] / (plain(name, dtype) or math.inf)
            )

    def score(name: str, level: Precision) -> float:
        dtype = level.weights
        own = rounded.get(dtype, {}).get(name, plain(name, dtype) * raised.get(name, 1.0))
        return own + inputs.get(str(number_format(dtype).block), {}).get(name, 0.0)

    names = [name for name in scored.scores if name in start.precisions]
    *middle, last = (
        {name: max(score(name, level) - score(name, start.precisions[name]), 0) for name in names}
        for level in start.levels[1:]
    )
    return replace(scored, scores=last, middle=tuple(middle))


def beaten_by(goal: Goal) -> float:
    """As in `build_ladder`. A type that loses somewhat more than another may yet be faster."""
    return _WORTH_TIMING if goal.timed else 1.0


def levels_to_round(ladder: Ladder, start: Plan, goal: Goal) -> dict[str, tuple[str, ...]]:
    """By weight. `ladder` is that of plain rounding."""
    chains: dict[str, list[Rung]] = {}
    for rung in ladder.rungs:
        chains.setdefault(rung.group, []).append(rung)
    slopes = {
        group: hull_slopes([rung.damage for rung in chain], [rung.share for rung in chain])
        for group, chain in chains.items()
    }
    prices = _prices(ladder, goal, sorted(slope for own in slopes.values() for slope in own))
    wanted: dict[str, tuple[str, ...]] = {}
    for group in start.groups:
        chain = chains.get(group.name, [])
        levels = [start.precisions[group.names[0]], *(start.levels[rung.level] for rung in chain)]
        # A level is the best one at prices between those of the move to it and of the move from it.
        edges = pairwise([-math.inf, *slopes.get(group.name, ()), math.inf])
        dtypes = [
            level.weights
            for level, (low, high) in zip(levels, edges, strict=True)
            if prices is None or (low < high and low <= prices[1] and prices[0] <= high)
        ]
        if narrow := [each for each in dtypes if number_format(each).bits < _NOT_WORTH_ROUNDING]:
            wanted |= dict.fromkeys(group.names, tuple(narrow))
    return wanted


def _prices(ladder: Ladder, goal: Goal, slopes: list[float]) -> Prices | None:
    """At which the search may end. None if the scores cannot tell."""
    requirements = goal.accuracy if goal.objective.cost else goal.costs
    steps = [_steps(ladder, each) for each in requirements]
    if goal.timed or not all(steps):
        return None
    # Accuracy stops a search at the first bound that it meets, and sizes must all be met.
    decides = min if goal.objective.cost else max
    first, last = (
        min(decides(ends), len(ladder) - 1) for ends in zip(*filter(None, steps), strict=True)
    )
    low, high = slopes[first] / _UNEVEN_GAIN, slopes[last] * _UNEVEN_GAIN
    # One large move near there, as an embedding's is, may be made or not. The rest make up for it.
    near = (
        rung.share for rung, slope in zip(ladder.rungs, slopes, strict=True) if low <= slope <= high
    )
    shares, largest = ladder.shares(), max(near)
    first = min(bisect_left(shares, shares[first] - largest), first)
    last = min(bisect_left(shares, shares[last] + largest), len(ladder) - 1)
    return min(low, slopes[first]), max(high, slopes[last])


def _steps(ladder: Ladder, requirement: Requirement) -> tuple[int, int] | None:
    """Those of the ladder between which its bound may lie."""
    figure = requirement.figure
    if figure.name in (SIZE, SHARE) and not requirement.relative:
        step = len(point_that_fits(ladder, requirement).rungs)
        return step, step
    if figure.name == "kl" and not requirement.relative:
        least = most = requirement.value
    elif figure.name.startswith("top1"):
        missed = 100 - requirement.value * (100 if requirement.relative else 1)
        nats = (missed / priors.POINTS_PER_ROOT_NAT) ** 2
        least, most = nats * _LEAST_FROM_TOP1, nats * _MOST_FROM_TOP1
    else:
        return None
    damages = list(accumulate(rung.damage for rung in ladder.rungs))
    first = sum(damage <= least * _LEAST_GAIN for damage in damages)
    last = sum(damage <= most * _MOST_GAIN for damage in damages)
    return (first, last) if ladder.in_nats else None
