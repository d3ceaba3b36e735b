"""The work that a case counts, and the reasons for which it cannot run."""

import msgspec

from mpconsole.core.errors import InputError


class Unfit(Exception):
    """A case that is well written but cannot run here. It is skipped, with this reason."""


class Step(msgspec.Struct, frozen=True):
    """A part of a case that has columns of its own."""

    position: int  # among the workload's timed steps
    moved: float


class Work(msgspec.Struct, frozen=True, kw_only=True):
    dtype: str
    memory: float  # bytes that each rank needs at its peak, temporaries included
    flops: int = 0  # of one run, over all ranks
    moved: float = 0  # bytes of one run: read and written, or sent over the bus
    ranks: int = 1
    host_memory: float = 0  # bytes needed beside the device's own
    operations: float = 0  # of work that is rated by its bytes, and so counts no flops
    device: int = 0  # the GPU of its first rank
    steps: dict[str, Step] = {}
    by_slowest_step: bool = False  # which then stands for the case, in place of the first
    labels: dict[str, str | float] = {}  # further columns of the row


def require_split(size: int, name: str, parts: int, what: str) -> None:
    if size % parts:
        raise Unfit(f"{name} {size} does not split evenly into {parts} {what}")


def require_packable(size: int, name: str, dtype: str) -> None:
    if dtype == "float4" and size % 2:
        raise Unfit(f"float4 packs two values a byte, so {name} must be even, not {size}")


def require_float(dtype: str, what: str) -> None:
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f"{what} takes float32, bfloat16 or float16, not {dtype}")
