"""The order in which a search lowers groups, and the points that it can try."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Literal

import msgspec

from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Group

SHARE_SLACK = 1e-9  # sums of shares are not exact


class LadderPoint(msgspec.Struct, frozen=True):
    """A config: the ladder's first `step` rungs, and perhaps some `extra` ones further up."""

    step: int
    extra: tuple[int, ...] = ()
    role: Literal["search", "baseline", "mlp", "all"] = "search"

    @property
    def rungs(self) -> tuple[int, ...]:
        return (*range(self.step), *self.extra)


BASELINE = LadderPoint(0, role="baseline")


class Rung(msgspec.Struct, frozen=True):
    group: str
    weights: tuple[str, ...]
    share: float  # of the elements that the target can lower
    damage: float  # score x elements, summed over its weights


class Ladder(msgspec.Struct, frozen=True):
    """The groups that may be lowered, least sensitive first."""

    rungs: tuple[Rung, ...]
    start_share: float = 0.0  # what the starting policy has lowered already
    in_nats: bool = False  # whether damage predicts the added KL

    def __len__(self) -> int:
        return len(self.rungs)

    def shares(self) -> list[float]:
        """The lowered share at each step, from 0 to the top."""
        return list(accumulate((rung.share for rung in self.rungs), initial=self.start_share))

    def share(self, point: LadderPoint) -> float:
        return self.start_share + sum(self.rungs[index].share for index in point.rungs)

    def weights(self, point: LadderPoint) -> list[str]:
        return [name for index in point.rungs for name in self.rungs[index].weights]


def build_ladder(
    start: Plan, groups: Iterable[Group], scores: Mapping[str, float], in_nats: bool = False
) -> Ladder:
    """Least damage per element first. Equal scores keep the order that `scores` has them in."""
    places = {name: place for place, name in enumerate(scores)}
    total = start.elements

    def damage(group: Group) -> float:
        return sum(scores[weight.name] * weight.elements for weight in group.weights)

    def order(group: Group) -> tuple[float, int]:
        return float(f"{damage(group) / group.elements:.12g}"), -min(places[n] for n in group.names)

    rungs = tuple(
        Rung(group.name, tuple(group.names), group.elements / total, damage(group))
        for group in sorted(groups, key=order)
    )
    return Ladder(rungs, start.lowered_share, in_nats)
