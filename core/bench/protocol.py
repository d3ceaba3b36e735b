"""Requests to the benchmark workers and to their ranks, and the replies."""

from typing import Any

import msgspec

from mpconsole.core.bench.builtin import Dialect
from mpconsole.core.bench.problems import Problem
from mpconsole.core.bench.timings import Probes

BUILTIN_WORKER = "mpconsole.backends.bench"


class BuiltinRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Only the worker knows how many GPUs it sees, so it is the one to make the problem."""

    name: str
    dialect: Dialect
    on_cpu: bool  # as the user has asked
    parameters: dict[str, Any]
    ranks: int | None = None  # for a benchmark over all devices
    trace: str | None = None  # where to write it, less the rank and the suffix
    slots: int = 1
    sharers: int = 1  # cases that may use this host's memory at the same time
    round_seconds: float = 0  # of a further round, which is timed and nothing else


class Peaks(msgspec.Struct, frozen=True):
    bytes_per_second: float  # for a working set of the case's size
    flops_per_second: float  # in the case's dtype; 0 if the case counts none


class Timed(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    times_ms: list[list[float]]  # each step's runs
    waited: float = 0  # the share of the time in which its threads waited for a core
    probes: Probes | None = None  # the faster of just before and just after
    implementation: str
    emulated: bool
    device: str
    devices: int = 1  # what "all devices" meant
    error: float  # against the reference; 0 in a further round
    peaks: Peaks | None = None


class Reported(msgspec.Struct, frozen=True, tag=True):
    """What a user's own `_calculate_metrics` gave."""

    metadata: dict[str, Any]
    metrics: dict[str, Any]
    folders: dict[str, str | None] = {}  # `trace` and `dump`, as the function saw them


class Skipped(msgspec.Struct, frozen=True, tag=True):
    reason: str


class Raised(msgspec.Struct, frozen=True, tag=True):
    """An exception, which another try would only repeat."""

    reason: str


Reply = Timed | Reported | Skipped | Raised


class CountGpus(msgspec.Struct, frozen=True, tag=True):
    """Answered with the number of GPUs, and the free bytes of the first."""


class LeaveGroup(msgspec.Struct, frozen=True, tag=True):
    """To all of a group's ranks at once: under NCCL, one that leaves waits for the others."""


class RankRequest(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    problem: Problem
    runs: int
    warmups: int
    seconds: float = 0  # further runs fill at least this time
    trace: str | None = None
    rank: int = 0
    meeting_file: str = ""
    allowance: int = 0  # bytes of host memory
    neighbours: int = 1  # ranks that share this one's cores, itself among them
    cores: list[int] = []  # to run on, if not those that it has
    further_round: bool = False
