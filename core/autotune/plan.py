"""What a tuning run writes to its journal: its plan, and each trial's point and result."""

from typing import Literal

import msgspec

from mpconsole.core.points import Point, label
from mpconsole.core.streams.autotuning import NoWinner, Winner

PLAN = "plan"
HINDSIGHT = "hindsight"

Timing = Literal["measured", "interpreted", "replayed"]
Timings = list[tuple[int, float | None]]  # by config; None for one that failed
RowStatus = Literal["waiting", "tuning", "done", "kept", "failed"]


class Origin(msgspec.Struct, frozen=True):
    """Where timings come from. Those of two origins do not belong in one table."""

    timing: Timing = "measured"
    device: str = ""  # the product's name, if it is known
    triton: str = ""

    @property
    def label(self) -> str:
        if self.timing == "interpreted":
            return "interpreted on a CPU, which says nothing of a GPU"
        if self.timing == "replayed":
            return f"replayed from {self.device}"
        return f"measured on {self.device or 'an unknown device'}"

    def clashes_with(self, other: "Origin") -> bool:
        devices = {origin.device.replace("_", " ") for origin in (self, other)} - {""}
        return len(devices) > 1 or self.timing != other.timing


class TableRow(msgspec.Struct, kw_only=True):
    """A line of the table: one kernel on one shape."""

    kernel: str
    shape: Point
    key: str = ""  # Triton's own, which tells apart the tunings that one command makes
    status: RowStatus = "waiting"
    config: Point | None = None
    ms: float | None = None
    speedups: dict[str, float] = {}  # over each baseline, by name
    detail: str = ""

    @property
    def has_winner(self) -> bool:
        return self.status in ("done", "kept")


class Task(msgspec.Struct, frozen=True, omit_defaults=True):
    kernel: str  # empty for a command, whose kernels are known once it has run
    shape: Point
    kept: tuple[TableRow, ...] = ()  # from the table or the earlier run; then it is not tuned

    @property
    def label(self) -> str:
        return label(self.shape) or "the command"


class TuningPlan(msgspec.Struct, frozen=True):
    """Trials name tasks and configs by their positions here."""

    origin: Origin
    tasks: tuple[Task, ...]
    configs: tuple[Point, ...] = ()
    table: str | None = None  # the path that is extended as shapes finish

    @property
    def to_tune(self) -> list[int]:
        return [number for number, task in enumerate(self.tasks) if not task.kept]


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """A trial's point: one config of a task or, with none, the end of that task."""

    task: int
    config: int | None = None


class KernelResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one config on one shape."""

    ms: float | None = None
    baselines: dict[str, float] = {}  # in ms
    whole_shape: bool = False  # its failure is not the config's


class ReplayResult(msgspec.Struct, frozen=True):
    """Of one shape: each config that was tried, with its time."""

    timings: Timings = []


class CommandResult(msgspec.Struct, frozen=True):
    """Of one shape: all that the command tuned."""

    tunings: tuple[Winner | NoWinner, ...]


class Hindsight(msgspec.Struct, frozen=True):
    """What the whole file of timings says of a replay that has ended."""

    recorded: int  # measurements
    over_best: float | None  # the winners' time over the best recorded, as a geometric mean
