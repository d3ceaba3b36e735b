"""A run's blame as the map and the table both show it: shares of the KL, and words for a part."""

from dataclasses import dataclass
from functools import cached_property

from mpconsole.core.measure.blame import Blame, Part
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.quantities import three_digits
from mpconsole.tui.console import look

BROKEN = "✗"


@dataclass(frozen=True)
class Shares:
    blame: Blame
    inventory: Inventory | None  # None for a run that noted no plan

    @cached_property
    def _total(self) -> float:
        return self.blame.whole

    def of(self, kl: float) -> float:
        return kl / self._total if self._total > 0 else 0.0

    def figure(self, kl: float) -> str:
        return f"{percent(self.of(kl))} of the KL ({three_digits(kl)})"


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def short_name(name: str) -> str:
    return Part(members={name: 0}).label


def style_of(part: Part) -> str:
    return f"bold {look.BAD}" if part.broken else ""


def findings(part: Part) -> list[str]:
    """What is known of it besides its figure, most important first."""
    found = []
    if part.broken:
        found.append(f"{BROKEN} broken: {part.broken}")
    if part.restored is not None:
        what = "the group" if len(part.members) > 1 else "it"
        moved = "lowered" if part.restored >= 0 else "raised"
        found.append(f"restoring {what} {moved} the KL by {three_digits(abs(part.restored))}")
    return found


def sharing(part: Part, name: str) -> str:
    """The others of its group, each by as little as tells it from the rest."""
    others = [short_name(other) for other in part.members if other != name]
    ends = [other.rpartition(".")[2] for other in others]
    return f"shares scales with {', '.join(ends if len(set(ends)) == len(ends) else others)}"
