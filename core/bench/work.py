"""What one case of a built-in counts and needs, known without running it."""

import msgspec


class Unfit(Exception):
    """A case that is well written but cannot run here. It is skipped, with this reason."""


class Work(msgspec.Struct, frozen=True, kw_only=True):
    dtype: str
    memory: float  # bytes that each rank needs at its peak, temporaries included
    flops: int = 0  # of one run, over all ranks
    moved: float = 0  # bytes of one run: read and written, or sent over the bus
    ranks: int = 1
    host_memory: float = 0  # bytes needed beside the device's own
    labels: dict[str, str | int] = {}  # further columns of the row


def require_split(size: int, name: str, parts: int, what: str) -> None:
    if size % parts:
        raise Unfit(f"{name} {size} does not split evenly into {parts} {what}")


def require_packable(size: int, name: str, dtype: str) -> None:
    if dtype == "float4" and size % 2:
        raise Unfit(f"float4 packs two values a byte, so {name} must be even, not {size}")
