"""When glibc gives freed memory back to the system. Other C libraries are left as they are."""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
# The second holds a wide model's activations. Before 2.35, glibc refuses it, and the first stands.
_LARGEST_ON_THE_HEAP = 32 << 20, 128 << 20
_KEPT_BYTES = (1 << 31) - 1  # the most that it can be told


def keep_freed_memory() -> None:
    """Fresh pages cost more than most steps that fill them, and a pass frees what it next needs."""
    with suppress(AttributeError):
        for size in _LARGEST_ON_THE_HEAP:
            ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, size)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Call it between two kinds of work, since what glibc keeps counts against a limit."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
