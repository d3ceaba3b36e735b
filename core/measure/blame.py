"""Which parts of a model its KL comes from. These are stored formats."""

from collections import Counter

import msgspec
from msgspec.structs import replace

_MOST_OFF = 1.5  # a factor between the sum and the KL. Sound dense models are within 1.2


class Part(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A matrix, another parameter, or a layer's KV cache; or a group that shares folded scales."""

    members: dict[str, float]  # each one's nats a token, worst first
    layer: int | None = None
    format: str = ""
    restored: float | None = None  # the nats that went when it was put back, if that was measured
    broken: str = ""  # why its error is more than a rounding's, in a few words

    @property
    def name(self) -> str:
        return " + ".join(self.members)

    @property
    def label(self) -> str:
        """For people: its worst member, as briefly as tells it from any other."""
        first, *others = (
            name.removeprefix("model.").removesuffix(".weight") for name in self.members
        )
        return f"{first} (group of {len(self.members)})" if others else first

    @property
    def kl(self) -> float:
        return sum(self.members.values())


class Blame(msgspec.Struct, frozen=True, kw_only=True):
    parts: tuple[Part, ...]  # worst first: those that are broken, and then by their KL
    measured: float | None = None  # the whole KL; None for a mere ranking
    windows: int = 0  # that the parts were found on
    notes: tuple[str, ...] = ()

    def for_all_windows(self, kl: float) -> "Blame":
        """`kl` is that on more windows than the blame had. Each part is taken to keep its share."""
        factor = kl / self.measured if self.measured else 1.0
        parts = (
            replace(
                part,
                members={name: factor * own for name, own in part.members.items()},
                restored=part.restored and factor * part.restored,
            )
            for part in self.parts
        )
        return replace(self, parts=tuple(parts), measured=kl)

    @property
    def total(self) -> float:
        return sum(part.kl for part in self.parts)

    @property
    def whole(self) -> float:
        """What a share is of. Where the parts fall short of the KL, their shares must too."""
        return max(self.total, self.measured or 0.0)

    def share_text(self, kl: float) -> str:
        return f"{100 * kl / self.whole:.1f} %"

    @property
    def title(self) -> str:
        """With nothing measured, the parts are what lowering each weight would cost."""
        return "Sensitivity" if self.measured is None else "Blame"

    @property
    def adds_up(self) -> bool:
        return not self.measured or 1 / _MOST_OFF < self.total / self.measured < _MOST_OFF

    @property
    def broken(self) -> list[Part]:
        return [part for part in self.parts if part.broken]

    @property
    def by_weight(self) -> dict[str, float]:
        return {name: kl for part in self.parts for name, kl in part.members.items()}

    @property
    def by_layer(self) -> dict[int | None, float]:
        """Worst first. None stands for all that is outside the layers."""
        sums: Counter[int | None] = Counter()
        for part in self.parts:
            sums[part.layer] += part.kl  # type: ignore[assignment]
        return dict(sums.most_common())


def cache_name(layer: int) -> str:
    """As a part."""
    return f"layers.{layer} KV cache"
