"""Figures: the named numbers that a trial gives, and how finely they tell configs apart."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache

import msgspec
from msgspec.structs import replace

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.quantities import byte_size
from mpconsole.core.streams.accuracy import STATISTICS, Accuracy

PRINTED_STEP = 0.01  # devices print percentages with two decimals

SIZE = "model_bytes"
SHARE = "lowered_share"
SPEED = "tokens_per_second"
TTFT = "ttft_ms"
PERPLEXITY = "perplexity"
KL_P99 = "kl_p99"  # of single tokens
GREEDY = "greedy_tokens"  # for how many a greedy answer stays the original's
PATTERN = "accuracy"  # the name of what `--pattern` reads

TOP_FIGURES = tuple(f"top{rank}_{name}" for rank in (1, 5) for name in STATISTICS)
PLAN_FIGURES = (SIZE, SHARE)  # known without a trial
EMULATED_FIGURES = (*TOP_FIGURES, "kl", KL_P99, "pcc", PERPLEXITY, GREEDY, SPEED)
RUNTIME_FIGURES = (*(name for name in TOP_FIGURES if name.startswith("top1")), "kl", SPEED, TTFT)
PRINTED_FIGURES = (*TOP_FIGURES, "pcc", "prefill_pcc", "decode_pcc", SPEED, TTFT)

_LABELS = {"kl": "KL", "pcc": "PCC", KL_P99: "KL p99", GREEDY: "greedy tokens"}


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
        return _LABELS.get(self.name, self.name)

    def printed(self, value: float) -> float:
        """A percentage is judged and shown as a device prints it, with two decimals."""
        return round(value, 2) if self.percent else value

    def text(self, value: float) -> str:
        if self.name == SIZE:
            return byte_size(value)
        if self.name == SHARE:
            return f"{100 * value:.1f} %"
        return f"{value:.2f}" if self.percent else f"{value:.6g}"


class _Entry(Figure, frozen=True, forbid_unknown_fields=True):
    names: tuple[str, ...] = ()


@cache
def known_figure(name: str) -> Figure | None:
    """What its name says of a figure, if anything."""
    for entry in _entries():
        if any(fnmatchcase(name.lower(), glob) for glob in entry.names):
            return Figure(name, entry.higher, entry.cost, entry.top, entry.percent)
    return None


def figure_named(name: str, own: Collection[str] = ()) -> Figure:
    """The user's `own` figures have the user's own units, whatever they are called."""
    figure = known_figure(name) or Figure(name)
    if name in own and figure.percent:
        return replace(figure, percent=False, top=None)
    return figure


@cache
def _entries() -> list[_Entry]:
    path = CONFIGS / "figures.yaml"
    return convert(read_yaml(path), list[_Entry], path)


def top_figures(top1: Accuracy | None, top5: Accuracy | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    for rank, line in (("top1", top1), ("top5", top5)):
        for name in STATISTICS if line else ():
            value = line.mean if line and line.users == 1 else getattr(line, name)
            if value is not None:
                figures[f"{rank}_{name}"] = value
    return figures


def metric_step(values: Iterable[float], tokens: int) -> float:
    """One token's worth in percent, if all values are whole numbers of `tokens` or of twice as
    many. Otherwise 0: the figure moves smoothly."""
    seen = list(values)
    for step in (100 / tokens, 50 / tokens):
        on_steps = all(
            abs(value - step * round(value / step)) < 0.6 * PRINTED_STEP for value in seen
        )
        if on_steps and step > PRINTED_STEP and max(seen, default=0) > 1:
            return step
    return 0.0
