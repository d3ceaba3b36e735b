"""What a trial measured, and how finely its metric can tell two configs apart."""

from collections.abc import Iterable

import msgspec

from mpconsole.core.streams.top1 import Accuracy

PRINTED_STEP = 0.01  # devices print two decimals


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """A measured trial's result. This is a stored format."""

    accuracy: float  # the search's metric
    figures: dict[str, float]  # all that the device printed, by metric name
    kl: float | None = None  # only the emulator knows it
    lowered_weights: int
    lowered_share: float
    saving: float
    config: str  # a digest of every weight's precision


def passes(accuracy: float, threshold: float | None) -> bool:
    """To two decimals, as devices print: 84.375 meets a threshold of 84.38, and the reverse."""
    return threshold is None or round(accuracy, 2) >= round(threshold, 2)


def figures_of(top1: Accuracy | None, top5: Accuracy | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    for prefix, line in (("", top1), ("top5_", top5)):
        named = msgspec.structs.asdict(line) if line else {}
        figures |= {prefix + name: value for name, value in named.items() if value is not None}
    return figures


def metric_step(accuracies: Iterable[float], tokens: int) -> float:
    """One token's worth, if all answers are whole numbers of `tokens` or of twice as many."""
    seen = list(accuracies)
    for step in (100 / tokens, 50 / tokens):
        if all(abs(value - step * round(value / step)) < 0.6 * PRINTED_STEP for value in seen):
            return max(step, PRINTED_STEP)
    return PRINTED_STEP
