"""Figures: the named numbers that a trial gives, and how finely they tell configs apart."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.measure.protocol import Measurement
from mpconsole.core.quantities import byte_size
from mpconsole.core.streams.accuracy import STATISTICS, Accuracy

PRINTED_STEP = 0.01  # devices print percentages with two decimals

SIZE = "model_bytes"
SHARE = "lowered_share"
SPEED = "tokens_per_second"
PATTERN = "accuracy"  # the name of what `--pattern` reads

TOP_FIGURES = tuple(f"top{rank}_{name}" for rank in (1, 5) for name in STATISTICS)
PLAN_FIGURES = (SIZE, SHARE)  # known without a trial
EMULATED_FIGURES = (*TOP_FIGURES, "kl", "pcc", SPEED)
PRINTED_FIGURES = (*TOP_FIGURES, "pcc", "prefill_pcc", "decode_pcc", SPEED, "ttft_ms")


class Figure(msgspec.Struct, frozen=True):
    """See configs/figures.yaml."""

    name: str = ""
    higher: bool = True
    cost: bool = False
    top: float | None = None
    percent: bool = False

    @property
    def sign(self) -> int:
        return 1 if self.higher else -1

    @property
    def label(self) -> str:
        if self.name in TOP_FIGURES:
            return self.name[:4].upper() + self.name[4:].replace("_", " ")
        return self.name.upper() if self.name in ("kl", "pcc") else self.name

    def text(self, value: float) -> str:
        if self.name == SIZE:
            return byte_size(value)
        if self.name == SHARE:
            return f"{100 * value:.1f} %"
        return figure_text(value) if self.percent or self.name == PATTERN else f"{value:.6g}"


class _Entry(Figure, frozen=True, forbid_unknown_fields=True):
    names: tuple[str, ...] = ()


@cache
def known_figure(name: str) -> Figure | None:
    """What its name says of a figure, if anything."""
    for entry in _entries():
        if any(fnmatchcase(name.lower(), glob) for glob in entry.names):
            return Figure(name, entry.higher, entry.cost, entry.top, entry.percent)
    return None


def figure_named(name: str) -> Figure:
    return known_figure(name) or Figure(name)


@cache
def _entries() -> list[_Entry]:
    path = CONFIGS / "figures.yaml"
    return convert(read_yaml(path), list[_Entry], path)


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """A measured trial's result. This is a stored format."""

    accuracy: float  # the goal's figure
    figures: dict[str, float]  # all that the device printed, by name
    kl: float | None = None  # only the emulator knows it
    lowered_weights: int
    lowered_share: float
    saving: float
    config: str  # a digest of every weight's precision
    applied: bool = False  # whether the log proves that the device loaded that config
    model_bytes: int | None = None
    rejected: str = ""  # how the test failed the config, after it had printed the figures
    unrounded: dict[str, float] = {}  # the emulator's percentages, which are judged as printed

    @property
    def values(self) -> dict[str, float]:
        """Every figure that a goal can name."""
        sized = {} if self.model_bytes is None else {SIZE: self.model_bytes}
        return {SHARE: self.lowered_share, **sized, **self.figures}


def passes(accuracy: float, threshold: float | None) -> bool:
    """As printed. A percentage of 90.62 may be 90.625, so it meets that threshold too."""
    if threshold is None:
        return True
    return accuracy >= round(threshold, 12) or 1 < accuracy == round(threshold, 2)


def figure_text(value: float) -> str:
    """With all the decimals that it was printed or typed with, and at least two."""
    digits = f"{value:.10f}".rstrip("0")
    return f"{value:.2f}" if len(digits.partition(".")[2]) <= 2 else digits


def top_figures(top1: Accuracy | None, top5: Accuracy | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    for rank, line in (("top1", top1), ("top5", top5)):
        for name in STATISTICS if line else ():
            value = line.mean if line and line.users == 1 else getattr(line, name)
            if value is not None:
                figures[f"{rank}_{name}"] = value
    return figures


def percentages(measurement: Measurement) -> dict[str, float]:
    ranks = {"top1": measurement.top1, "top5": measurement.top5}
    return {
        f"{rank}_{n}": getattr(summary, n) for rank, summary in ranks.items() for n in STATISTICS
    }


def emulated_figures(measurement: Measurement) -> dict[str, float]:
    """With the percentages as a device would print them."""
    printed = {name: round(value, 2) for name, value in percentages(measurement).items()}
    pcc = {} if measurement.pcc is None else {"pcc": measurement.pcc}
    return {**printed, "kl": measurement.kl, **pcc}


@dataclass(frozen=True)
class Scale:
    """Between a figure and points of TOP1, in which the forecast and the checks reason."""

    top: float = 100.0
    factor: float = 1.0

    @staticmethod
    def of_fraction(kept: float) -> "Scale":
        """PCC moves far less than TOP1, so the loss that it is allowed counts as ten points."""
        return Scale(1.0, 10 / min(max(1 - kept, 0.01), 0.1))

    def points(self, figure: float) -> float:
        return figure if self.factor == 1 else 100 - (self.top - figure) * self.factor

    def figure(self, points: float) -> float:
        return round(self.top - (100 - points) / self.factor, 2 if self.factor == 1 else 6)


def metric_step(accuracies: Iterable[float], tokens: int) -> float:
    """One token's worth, if all answers are whole numbers of `tokens` or of twice as many."""
    seen = list(accuracies)
    for step in (100 / tokens, 50 / tokens):
        if all(abs(value - step * round(value / step)) < 0.6 * PRINTED_STEP for value in seen):
            return max(step, PRINTED_STEP)
    return PRINTED_STEP
