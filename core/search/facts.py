"""What a search or an eval keeps in its journal beside its trials. These are stored formats."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec

from mpconsole.core.measure.blame import Blame
from mpconsole.core.measure.breakdown import Slice
from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.protocol import Checkpoint
from mpconsole.core.measure.validation import AsDevice, Confirmation, Validation
from mpconsole.core.precision.plan import StoredPlan
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.ladder import Ladder, LadderPoint, TypeTimes

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Fact(Generic[T]):
    name: str
    type: type[T]

    def of(self, state: RunState) -> T | None:
        return state.fact(self.name, self.type)

    def note(self, run: "Run", value: T) -> None:
        if value != self.of(run.state):
            run.note(self.name, value)


class Paths(msgspec.Struct, frozen=True):
    """All absolute."""

    config: str
    report: str
    logs: str | None = None
    checkpoint: str | None = None


class Predicted(msgspec.Struct, frozen=True, array_like=True):
    """A point of the forecast. `rerun --set share=...` measures and exports it."""

    share: float
    accuracy: float
    spread: float  # one standard deviation


class Confidence(msgspec.Struct, frozen=True):
    """How sure the result is. Readers take it from here, so that they need no statistics."""

    intervals: dict[str, tuple[float, float]]  # 95 %, of the result's figures that vary
    # Each a config that passes at face value, and the place of a requirement that it may yet miss.
    unproven: list[tuple[LadderPoint, int]]


class Borrowed(msgspec.Struct, frozen=True):
    """The baseline of the search that an eval's config came from."""

    run: str
    plan: StoredPlan


# Before a search's first trial. A resume keeps them, since its trials are steps of that ladder.
PATHS = Fact("paths", Paths)
START = Fact("start", StoredPlan)  # every weight's precision before any is lowered
LADDER = Fact("ladder", Ladder)
SCORED_BY = Fact("scored_by", str)
ROUNDING = Fact("rounding", str)  # a digest of the rounded weights
ROUNDED_LEVELS = Fact("rounded_levels", dict[str, tuple[str, ...]])  # for llama.cpp, by weight
TYPE_TIMES = Fact("type_times", TypeTimes)
FITTED_TOKENS = Fact("fitted_tokens", int)
INHERITED = Fact("inherited", int)  # how many of the trials are its parent's

# Before an eval's.
PLAN = Fact("plan", StoredPlan)
BORROWED = Fact("borrowed", Borrowed)
GIVEN_CHECKPOINT = Fact("given_checkpoint", Described)

# As the trials come in.
VOID = Fact("void", set[float])  # trials, by their times
BEST = Fact("best", LadderPoint)
CURVE = Fact("curve", list[Predicted])

# At the end.
CONFIDENCE = Fact("confidence", Confidence)
VALIDATION = Fact("validation", Validation)
AS_DEVICE = Fact("as_device", AsDevice)
CONFIRMATION = Fact("confirmation", Confirmation)
BLAME = Fact("blame", Blame)
BREAKDOWN = Fact("breakdown", list[Slice])
CHECKPOINT = Fact("checkpoint", Checkpoint)  # for llama.cpp, its `folder` is the GGUF file
