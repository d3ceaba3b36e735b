"""What the emulator's worker is asked, what it answers, and what its answers leave out."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Inventory

WORKER = "mpconsole.backends.model"

Count = Annotated[int, msgspec.Meta(ge=1)]
BlockAxis = Literal["output", "input"]

# "general" is the default text's hold-out, whatever the corpus.
Split = Literal["search", "holdout", "general"]

_MODELLED_FLAGS = ("fp32",)


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """The model and the text. A worker stays warm for as long as the model is the same."""

    model: str  # Inventory.model
    revision: str = ""  # Inventory.revision; empty takes what is there
    corpus: str = ""  # an absolute path; empty is the default text
    windows: Count = 32  # in the search split, and as many again in the hold-out
    window_tokens: Count = 128
    scored_tokens: Count = 64  # a window's last; for a masked model, that many masked positions
    calibration_windows: Count = 256  # at most: calibration gets what the other splits leave
    score_windows: Count = 16  # how many of the calibration windows scoring reads, at most
    block_axis: BlockAxis = "output"
    trust_remote_code: bool = False
    seed: int = 0


class Inspect(msgspec.Struct, frozen=True, tag=True):
    """Take the model's inventory, without its weights. Replies with Findings."""

    setup: Setup
    emulate: bool  # also check that the emulator can run this model on this corpus


class Findings(msgspec.Struct, frozen=True):
    inventory: Inventory
    gpu_bytes: int = 0  # the memory of this host's largest GPU


class Download(msgspec.Struct, frozen=True, tag=True):
    """Fetch the files that the model needs. Other requests do so too, within their own timeout."""

    setup: Setup


class Downloaded(msgspec.Struct, frozen=True):
    folder: str
    bytes: int


class Measure(msgspec.Struct, frozen=True, tag=True):
    """Compare the model at these precisions with the unrounded one. Replies with Measurement."""

    setup: Setup
    # Parameter name to Precision label. It may name Inventory.tied_head. Others stay unrounded.
    precisions: dict[str, str]
    split: Split = "search"
    rounded: str | None = None  # Rounding.folder, used for the weights that are at its format


class Summary(msgspec.Struct, frozen=True):
    """Percentages over windows."""

    min: float
    p5: float
    median: float
    mean: float
    max: float


class Measurement(msgspec.Struct, frozen=True):
    top1: Summary
    top5: Summary
    kl: float  # nats per scored token, KL(unrounded || rounded)
    window_top1: tuple[float, ...]


class Score(msgspec.Struct, frozen=True, tag=True):
    """Rate the harm of moving each weight from `high` to `low`. Replies with Scores."""

    setup: Setup
    high: str  # Precision labels
    low: str
    rounded: str | None = None  # Rounding.folder: score the error left after that rounding


class Scores(msgspec.Struct, frozen=True):
    """Per element, by parameter name, most sensitive first.

    With g the gradient of the sampled labels' log-likelihood at a weight's output, and d the
    change in that output from `high` to `low`, a score is

        sum of (sum of g x d)^2 / (2 x scored tokens x the weight's elements)

    The inner sum runs over a window's tokens, for each output. With rounded activations or
    compensated rounding, it runs over a token's outputs instead.

    Some of the windows are picked for being unusual. They count in the weights' proportions, but
    the total is scaled to what the others give.

    So the sum of score x elements over the lowered weights predicts the nats that lowering
    them adds to Measurement.kl.
    """

    scores: dict[str, float]


class Round(msgspec.Struct, frozen=True, tag=True):
    """Round these weights onto `low`'s grid with error compensation. Replies with Rounding."""

    setup: Setup
    high: str
    low: str
    weights: tuple[str, ...]
    reorders_heads: bool = False  # as in Target


class Rounding(msgspec.Struct, frozen=True):
    folder: str
    scores: dict[str, float]  # as in Scores, of the error that is left


class WriteCheckpoint(msgspec.Struct, frozen=True, tag=True):
    """Write the model with `lowered` weights taken from `rounded`. Replies with Checkpoint."""

    setup: Setup
    rounded: str
    lowered: tuple[str, ...]
    folder: str


class Checkpoint(msgspec.Struct, frozen=True):
    folder: str


Request = Inspect | Download | Measure | Score | Round | WriteCheckpoint


def has_exact_products(precision: Precision) -> bool:
    """Whether the multiplier and the sums lose nothing, so that only the dtypes matter."""
    return precision.fidelity == "HiFi4" and precision.fp32


def unmodelled_flags(precisions: Iterable[Precision]) -> list[str]:
    """The flags in use that make no difference to an emulated figure."""
    used = {flag for precision in set(precisions) for flag in precision.flags}
    return sorted(used.difference(_MODELLED_FLAGS))


def emulation_notes(precisions: Iterable[Precision]) -> list[str]:
    """Sentences to show beside a figure that was emulated at these precisions."""
    used = set(precisions)
    notes = []
    if not all(map(has_exact_products, used)):
        notes.append("Math fidelity and bf16 accumulation are emulated approximately.")
    if flags := unmodelled_flags(used):
        notes.append(f"The emulator does not model {', '.join(flags)}.")
    return notes
