"""What a tuning run writes to its journal: its plan, and each trial's point and result."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec

from mpconsole.core.points import Point, label
from mpconsole.core.streams.autotuning import NoWinner, Winner

PLAN = "plan"
HINDSIGHT = "hindsight"
HOOK = "pre_hook"  # the field of a config that names its hook

Timing = Literal["measured", "interpreted", "replayed"]
Timings = list[tuple[int, float | None]]  # by config; None for one that failed
Cause = Literal["", "wrong", "deadly"]  # its outputs differ; it ended its program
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
    dropped: bool = False  # it never reached the device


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
    cause: Cause = ""  # of the failure, where that decides anything

    def again(self, later: "ConfigTiming") -> "ConfigTiming":
        """A time from this run replaces an earlier run's, and a failure replaces any."""
        times = (*self.times, *later.times)
        ms = statistics.median(times) if later.times else later.ms
        return msgspec.structs.replace(later, ms=ms, times=times, reused=self.reused)


def fastest_of(timings: Iterable[ConfigTiming]) -> ConfigTiming | None:
    ran = (tried for tried in timings if tried.ms is not None)
    return min(ran, key=lambda tried: tried.ms or 0, default=None)


class KernelKey(msgspec.Struct, frozen=True, omit_defaults=True):
    """A key of Triton's autotuner, as a pinned export needs it."""

    source: str  # a digest of the kernel's
    device: str  # as the program names it
    values: Point  # by the arguments' names, and `dtypes`
    signature: str = ""  # a digest of the arguments of the launch that was tuned
    checked: bool = False  # the winner's outputs were
    own: ConfigTiming | None = None  # the program's own best config, where one of ours beat it
    disputed: bool = False  # the program's own configs disagree


class Inputs(msgspec.Struct, frozen=True):
    """What a command read. While these stay the same, so do its kernels and their candidates."""

    files: tuple[str, ...]
    contents: str  # a digest of theirs
    settings: str = ""  # a digest of the command's; empty if it failed, and must be run again


class TableRow(msgspec.Struct, kw_only=True):
    """A line of the table: one kernel on one shape."""

    kernel: str
    module: str = ""  # that defines the kernel, if that is known
    shape: Point
    key: str = ""  # Triton's own, which tells apart the tunings that one command makes
    status: RowStatus = "waiting"
    config: Point | None = None
    ms: float | None = None
    speedups: dict[str, float] = {}  # over each baseline, by name
    detail: str = ""
    kernel_key: KernelKey | None = None  # if it was tuned from inside a command
    digest: str = ""  # of all that its time depends on; empty if that is unknown
    inputs: Inputs | None = None  # of its command
    opaque: tuple[str, ...] = ()  # fields of its config that hold only a name for their value

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.kernel}" if self.module else self.kernel

    @property
    def has_winner(self) -> bool:
        """A server's table may hold a shape in order to say that no config suits it."""
        return self.status in ("done", "kept") and self.config is not None


def kernel_names(rows: Iterable[TableRow]) -> dict[tuple[str, str], str]:
    """By module and kernel: its name, after its module's where another has that name too."""
    kernels = dict.fromkeys((row.module, row.kernel) for row in rows)
    modules = Counter(kernel for module, kernel in kernels if module)
    return {
        (module, kernel): f"{module}.{kernel}" if module and modules[kernel] > 1 else kernel
        for module, kernel in kernels
    }


class Task(msgspec.Struct, frozen=True, omit_defaults=True):
    kernel: str  # empty for a command, whose kernels are known once it has run
    shape: Point
    kept: tuple[TableRow, ...] = ()  # from the table or the earlier run; then it is not tuned
    reused: tuple[ConfigTiming, ...] = ()  # from earlier runs
    baselines: dict[str, float] = {}  # that go with those
    added: tuple[int, ...] | None = None  # configs that are new, if an earlier run finished it
    hints: tuple[int, ...] = ()  # configs that won on another device
    module: str = ""

    @property
    def label(self) -> str:
        return label(self.shape) or "the command"

    @property
    def row(self) -> TableRow:
        """With no winner yet."""
        return TableRow(kernel=self.kernel, module=self.module, shape=self.shape)


class Revision(msgspec.Struct, frozen=True):
    """Of a kernel's code, as two digests."""

    reading: str  # of what it reads
    files: str

    def was_edited(self, now: "Revision") -> bool:
        """A comment changes only the files, and a random constant only the reading."""
        return self.reading != now.reading and self.files != now.files


class TuningPlan(msgspec.Struct, frozen=True):
    """Trials name tasks and configs by their positions here."""

    origin: Origin
    tasks: tuple[Task, ...]
    configs: tuple[Point, ...] = ()
    table: str | None = None  # the path that is extended as shapes finish
    digest: str = ""  # of the kernel and its case, or of the replayed timings
    reopened: bool = False  # some shapes that the table holds are tuned again
    revision: Revision | None = None  # of the code in the warm worker
    setup: str = ""  # the driver, the power limit, and whatever else sets every time
    opaque: tuple[str, ...] = ()  # as a row's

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
    module: str = ""
    source: str = ""  # a digest of the kernel's
    opaque: tuple[str, ...] = ()  # of its winner, as a row's
    dispute: str = ""  # how the program's own configs disagree


class CommandResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one shape: all that the command tuned."""

    tunings: tuple[Winner | NoWinner, ...]  # as it printed them, but for those in `keys`
    keys: tuple[KeyTuning, ...] = ()
    origin: Origin | None = None  # as it found itself
    inputs: Inputs | None = None


class Hindsight(msgspec.Struct, frozen=True):
    """What the whole file of timings says of a replay that has ended."""

    recorded: int  # measurements
    over_best: float | None  # the winners' time over the best recorded, as a geometric mean
