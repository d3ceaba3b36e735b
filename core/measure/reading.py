"""A reading: all that one trial found out about one config. This is a stored format."""

import math
import statistics
from collections.abc import Sequence
from itertools import chain
from typing import Literal

import msgspec

from mpconsole.core.measure.figures import GREEDY, KL_P99, PERPLEXITY
from mpconsole.core.measure.protocol import Measurement
from mpconsole.core.quantities import plural
from mpconsole.core.runs.journal import Trial

Cause = Literal[
    "rejected",  # the test printed its figures, and then failed the config itself
    "signal",  # it printed them, and then died by a signal
    "crashed",  # it printed them, and then exited with an error
    "hung",  # it printed them, and then had to be stopped
    "out_of_memory",
    "no_result",
    "missed_elsewhere",  # it passed, and then missed on a long window or on a further corpus
    "not_finite",  # a checkpoint gave such logits
]
EMULATED_CAUSES = ("missed_elsewhere", "not_finite")

KL_LEVEL = 0.99  # of KL_P99
# The share of the tokens whose KL is kept: far more than a resample's highest hundredth takes.
_TAIL = 0.1
LARGEST_NLL = 100.0  # a broken model's perplexity would overflow


class Fault(msgspec.Struct, frozen=True):
    """Why a trial did not end well."""

    cause: Cause
    detail: str = ""  # for people
    exit_code: int | None = None

    def __str__(self) -> str:
        return self.detail if self.cause in EMULATED_CAUSES else f"the test failed: {self.detail}"

    def is_like(self, other: "Fault | None") -> bool:
        return other is not None and (self.cause, self.exit_code) == (other.cause, other.exit_code)


class Windows(msgspec.Struct, frozen=True):
    """The figures on each window, from which their uncertainty follows.

    Those that were not measured are empty: llama.cpp's programs give only `top1` and `kl`.
    """

    top1: tuple[float, ...]
    top5: tuple[float, ...]
    kl: tuple[float, ...]
    pcc: tuple[float, ...]
    available: int  # how many the text has, measured or not
    step: float  # what one token, or one image, is worth in `top1` and `top5`
    pooled: bool = False  # an image agrees or it does not, so only means of images say anything
    nll: tuple[float, ...] = ()  # the logarithm of perplexity
    greedy: tuple[float, ...] = ()
    kl_tails: tuple[tuple[float, ...], ...] = ()  # its tokens that are among the worst of all

    @staticmethod
    def joined(parts: Sequence["Measurement | Windows"], scored_tokens: int) -> "Windows":
        """From measurements of consecutive ranges of windows."""
        last = parts[-1]
        by_token = [own for part in parts if isinstance(part, Measurement) for own in part.token_kl]
        return Windows(
            top1=tuple(value for part in parts for value in part.top1),
            top5=tuple(value for part in parts for value in part.top5),
            kl=tuple(value for part in parts for value in part.kl),
            pcc=tuple(value for part in parts for value in part.pcc),
            available=last.available,
            step=100 if last.pooled else 100 / scored_tokens,
            pooled=last.pooled,
            nll=tuple(value for part in parts for value in part.nll),
            greedy=tuple(value for part in parts for value in part.greedy),
            kl_tails=_tails(by_token),
        )

    def __len__(self) -> int:
        return len(self.top1)

    @property
    def text(self) -> str:
        """`96 windows`, or `96 images`."""
        return f"{len(self)} {plural('image' if self.pooled else 'window', len(self))}"

    def column(self, figure: str) -> tuple[Sequence[float], str] | None:
        """The values behind a figure, and which statistic of them it is.

        Perplexity and KL's p99 are no window's own value, and so vary as a mean does.
        """
        derived = {
            PERPLEXITY: self.nll,
            GREEDY: self.greedy,
            KL_P99: self.kl if self.kl_tails else (),
        }
        if figure in derived:
            return (derived[figure], "mean") if derived[figure] else None
        name, _, statistic = figure.partition("_")
        if name not in ("top1", "top5", "kl", "pcc"):
            return None
        return getattr(self, name), "mean" if self.pooled else statistic or "mean"

    def is_percentile(self, figure: str) -> bool:
        column = self.column(figure)
        return column is not None and column[1] != "mean"

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, values in (("top1", self.top1), ("top5", self.top5)):
            if not values:
                continue
            ordered = [statistics.fmean(values)] if self.pooled else sorted(values)
            figures |= {
                f"{name}_min": ordered[0],
                f"{name}_p5": _fifth_percentile(ordered),
                f"{name}_median": statistics.median(ordered),
                f"{name}_mean": statistics.fmean(ordered),
                f"{name}_max": ordered[-1],
            }
        means = {"kl": self.kl, "pcc": self.pcc, GREEDY: self.greedy}
        figures |= {name: statistics.fmean(own) for name, own in means.items() if own}
        if self.nll:
            figures[PERPLEXITY] = math.exp(min(statistics.fmean(self.nll), LARGEST_NLL))
        if self.kl_tails:
            tail = sorted(chain.from_iterable(self.kl_tails), reverse=True)
            figures[KL_P99] = tail[min(self.rank_of_p99(len(self)), len(tail) - 1)]
        return figures

    def rank_of_p99(self, count: int) -> int:
        """How many tokens of so many windows have a higher KL."""
        return int(round(count * 100 / self.step) * (1 - KL_LEVEL))


class Reading(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    figures: dict[str, float] = {}  # by name; none if the trial gave no result
    windows: Windows | None = None  # a device's uncertainty follows from its repeats instead
    config: str = ""  # a digest of every weight's precision
    source: str = ""  # a digest of the text, weights and arithmetic that we supplied
    applied: bool = False  # whether the log proves that the device loaded that config
    fault: Fault | None = None

    @staticmethod
    def of(trial: Trial) -> "Reading":
        if trial.result is None:
            return Reading(fault=Fault("no_result", trial.detail))
        return msgspec.convert(trial.result, Reading)


def _fifth_percentile(values: Sequence[float]) -> float:
    """Interpolated, as NumPy and tt-xla have it."""
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=20, method="inclusive")[0]


def _tails(by_token: Sequence[Sequence[float]]) -> tuple[tuple[float, ...], ...]:
    ordered = sorted(chain.from_iterable(by_token), reverse=True)
    if not ordered:
        return ()
    least = ordered[int(_TAIL * len(ordered))]
    # Where most are equal, as for an unchanged model, one stands for them all.
    tails = [[kl for kl in own if kl > least] for own in by_token]
    next(tail for tail, own in zip(tails, by_token, strict=True) if least in own).append(least)
    return tuple(tuple(float(f"{kl:.4g}") for kl in tail) for tail in tails)
