"""What the runner and the warm worker, `python -m mpconsole.backends.autotune`, tell each other."""

from collections.abc import Mapping

import msgspec

from mpconsole.core.autotune.plan import Origin, Revision
from mpconsole.core.points import Point

WORKER = "mpconsole.backends.autotune"
INTERPRET = "TRITON_INTERPRET"


class Architecture(msgspec.Struct, frozen=True):
    """What to compile for, and the most shared memory that a block may take there, in bytes."""

    backend: str
    arch: int | str
    warp_size: int
    shared_memory: int


class Describe(msgspec.Struct, frozen=True, tag=True):
    kernel: str  # FILE.py or a module, then :NAME if it holds several
    shape: Point | None = None  # its case is made for this one, to see which files that reads


class Description(msgspec.Struct, frozen=True):
    name: str
    candidates: list[Point]
    origin: Origin
    module: str = ""
    digest: str = ""  # of all that the kernel and its case read
    revision: Revision | None = None
    setup: str = ""  # as a plan's
    opaque: tuple[str, ...] = ()  # likewise


class TimeKernel(msgspec.Struct, frozen=True, tag=True):
    kernel: str
    shape: Point
    config: Point
    seconds: float  # that the candidate may take, before the worker ends itself
    likely_next: tuple[Point, ...] = ()  # compiled alongside, if this config needs compiling
    baselines: bool = False
    architecture: Architecture | None = None  # with no GPU, the one to drop configs for


class KernelTiming(msgspec.Struct, frozen=True):
    origin: Origin
    ms: float | None = None
    baselines: dict[str, float] = {}
    failure: str = ""
    whole_shape: bool = False  # the failure is not this config's: no other would fare better
    registers: int | None = None
    spills: int | None = None
    dropped: bool = False  # it never reached the device
    revision: Revision | None = None  # a worker that starts later may find other code,
    setup: str = ""  # or another driver


def interprets(env: Mapping[str, str]) -> bool:
    return env.get(INTERPRET, "").lower() in ("1", "true", "on", "yes", "y")
