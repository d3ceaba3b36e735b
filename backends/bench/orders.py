"""What the worker asks of one rank."""

import msgspec

from mpconsole.core.bench.families import Problem


class Survey(msgspec.Struct, frozen=True, tag=True):
    """Answered with the number of GPUs, and the free bytes of the first."""


class Order(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    problem: Problem
    runs: int
    warmups: int
    trace: str | None = None
    rank: int = 0
    meeting_file: str = ""
    allowance: int = 0  # bytes of host memory
    neighbours: int = 1  # ranks that share this one's cores, itself among them
