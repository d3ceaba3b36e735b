"""What a tuning run writes to its journal: its plan, and each trial's point and result."""

import statistics
from collections.abc import Iterable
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


class KernelResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one config on one shape."""

    ms: float | None = None
    baselines: dict[str, float] = {}  # in ms
    whole_shape: bool = False  # its failure is not the config's
    registers: int | None = None  # of one thread
    spills: int | None = None  # registers' worth that it keeps in memory instead


class ConfigTiming(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is known of one config on one shape."""

    config: Point
    ms: float | None  # the median of `times`, if it has them
    failure: str = ""
    job: int | None = None
    times: tuple[float, ...] = ()  # those of this run
    reused: bool = False  # an earlier run measured it first
    registers: int | None = None
    spills: int | None = None

    def again(self, later: "ConfigTiming") -> "ConfigTiming":
        """A time from this run replaces an earlier run's, and a failure replaces any."""
        times = (*self.times, *later.times)
        ms = statistics.median(times) if later.times else later.ms
        return msgspec.structs.replace(later, ms=ms, times=times, reused=self.reused)


def fastest_of(timings: Iterable[ConfigTiming]) -> ConfigTiming | None:
    ran = (tried for tried in timings if tried.ms is not None)
    return min(ran, key=lambda tried: tried.ms or 0, default=None)


class KernelKey(msgspec.Struct, frozen=True):
    """A key of Triton's autotuner, as a pinned export needs it."""

    source: str  # a digest of the kernel's
    device: str  # as the program names it
    values: Point  # by the arguments' names, and `dtypes`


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
    kernel_key: KernelKey | None = None  # if it was tuned from inside a command

    @property
    def has_winner(self) -> bool:
        return self.status in ("done", "kept")


class Task(msgspec.Struct, frozen=True, omit_defaults=True):
    kernel: str  # empty for a command, whose kernels are known once it has run
    shape: Point
    kept: tuple[TableRow, ...] = ()  # from the table or the earlier run; then it is not tuned
    reused: tuple[ConfigTiming, ...] = ()  # from earlier runs
    baselines: dict[str, float] = {}  # that go with those
    added: tuple[int, ...] | None = None  # configs that are new, if an earlier run finished it
    hints: tuple[int, ...] = ()  # configs that won on another device

    @property
    def label(self) -> str:
        return label(self.shape) or "the command"


class TuningPlan(msgspec.Struct, frozen=True):
    """Trials name tasks and configs by their positions here."""

    origin: Origin
    tasks: tuple[Task, ...]
    configs: tuple[Point, ...] = ()
    table: str | None = None  # the path that is extended as shapes finish
    source: str = ""  # a digest of the kernel's, in the warm worker
    reopened: bool = False  # some shapes that the table holds have new candidates

    @property
    def to_tune(self) -> list[int]:
        return [number for number, task in enumerate(self.tasks) if not task.kept]


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """A trial's point: one config of a task or, with none, the end of that task."""

    task: int
    config: int | None = None


class ReplayResult(msgspec.Struct, frozen=True):
    """Of one shape: each config that was tried, with its time."""

    timings: Timings = []


class KeyTuning(msgspec.Struct, frozen=True):
    """What became of one key inside a command."""

    kernel: str
    printed_key: str
    key: KernelKey | None  # None if it was only observed
    file: str  # that defines the kernel
    timings: tuple[ConfigTiming, ...]


class CommandResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one shape: all that the command tuned."""

    tunings: tuple[Winner | NoWinner, ...]  # as it printed them, but for those in `keys`
    keys: tuple[KeyTuning, ...] = ()
    origin: Origin | None = None  # as it found itself


class Hindsight(msgspec.Struct, frozen=True):
    """What the whole file of timings says of a replay that has ended."""

    recorded: int  # measurements
    over_best: float | None  # the winners' time over the best recorded, as a geometric mean
