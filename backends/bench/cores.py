"""Which cores a case's threads run on, and how long they wait for them.

Left to itself, Linux can keep two threads of one OpenMP team on the same core for seconds. Each
then spins through a whole time slice as it waits for the other, and 30 µs of work takes 14 ms.
"""

import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

BINDING = {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
_OTHER_BINDINGS = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def cores_to_bind(env: Mapping[str, str]) -> list[int]:
    """This process's cores, if a case will use them all and the user has placed no threads.

    Fewer threads stay free to move, or else every worker on the host would take the first cores.
    """
    if not hasattr(os, "sched_getaffinity") or env.keys() & {*BINDING, *_OTHER_BINDINGS}:
        return []
    cores = sorted(os.sched_getaffinity(0))
    return cores if env.get("OMP_NUM_THREADS") in (None, str(len(cores))) else []


def cores_of_rank(rank: int, ranks: int, cores: list[int]) -> list[int]:
    """For its main thread, and the threads that this starts. An empty list changes nothing."""
    if ranks == 1:
        return []
    return [cores[rank]] if ranks == len(cores) else cores


@contextmanager
def on_cores(cores: Collection[int]) -> Iterator[None]:
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def seconds_waited(ranks: int) -> float:
    """A clock of the time in which this process's threads were ready but had no core. Linux only.

    A rank also waits for its own transport's threads, so the time that it has run is taken off.
    """
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9 - (time.process_time() if ranks > 1 else 0)
