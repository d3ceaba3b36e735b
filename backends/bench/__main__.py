"""The worker for built-in benchmarks, and its rank processes.

It never loads PyTorch itself: its ranks do, so it can outlive one that crashes, and end the others
that would wait for it for ever.
"""

import math
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.backends.bench.cores import BINDING, cores_of_rank, cores_to_bind
from mpconsole.backends.serving import own_log, serve_typed
from mpconsole.core.bench.builtin import builtins
from mpconsole.core.bench.plan import Capacity, refuse_idle_tpu
from mpconsole.core.bench.protocol import (
    BuiltinRequest,
    CountGpus,
    LeaveGroup,
    Raised,
    RankRequest,
    Reply,
    Skipped,
    Timed,
)
from mpconsole.core.bench.work import Unfit
from mpconsole.core.devices.host import torch_gpus
from mpconsole.core.devices.memory import usable_host_memory
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.devices.workers import Worker
from mpconsole.core.errors import InputError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# glibc moves these limits as a process frees memory. Unless they are fixed, whether each run of a
# case pays for page faults depends on the cases before it. These are the highest that it reaches.
_STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_ROUND_RUNS, _ROUND_WARMUPS = 2, 1  # at least


class RankDied(RuntimeError):
    pass


class RankPool:
    def __init__(self, folder: Path) -> None:
        self.cores = [] if torch_gpus(os.environ) else cores_to_bind(os.environ)
        self._folder = folder
        self._ranks: list[Worker] = []
        self._meetings = 0
        self._group_size = 0

    def meeting_file(self, ranks: int) -> str:
        """Where `ranks` ranks find each other; the same file for as long as their group lasts."""
        if ranks > 1 and ranks != self._group_size:
            self.ask([LeaveGroup()] * self._group_size, Raised | None)
            self._meetings, self._group_size = self._meetings + 1, ranks
        return str(self._folder / str(self._meetings))

    def ask(self, requests: Sequence[object], reply_type: Any) -> list[Any]:
        """One request for each rank. If one gives up, its reply comes last, and all are ended."""
        while len(self._ranks) < len(requests):
            self._ranks.append(Worker("mpconsole.backends.bench.rank", self._env(len(self._ranks))))
        asked = {
            self._ranks[rank].ask(request, own_log()): rank
            for rank, request in enumerate(msgspec.to_builtins(requests))
        }
        replies = []
        for future in as_completed(asked):
            answer = future.result()
            if answer.code is not None:
                raise RankDied(f"rank {asked[future]}: {describe_exit(answer.code)}")
            raised = Raised(answer.error.strip().partition("\n")[0])
            replies.append(raised if answer.error else msgspec.convert(answer.reply, reply_type))
            if isinstance(replies[-1], Raised | Skipped):
                self.close()
                break
        return replies

    def _env(self, rank: int) -> dict[str, str]:
        # The ranks share a host, so they listen on nothing but loopback.
        loopback = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        binding = BINDING if self.cores and rank == 0 else {}  # it runs the cases of one rank
        return {**_STEADY_MALLOC, **os.environ, **loopback, **binding}

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._ranks, self._group_size = [], 0


def run_case(pool: RankPool, request: BuiltinRequest) -> Reply:
    (gpus,) = pool.ask([CountGpus()], tuple[int, int] | Raised)
    if isinstance(gpus, Raised):
        return gpus
    capacity = Capacity(usable_host_memory() / request.sharers, *gpus)
    if not (capacity.gpus or request.on_cpu):
        refuse_idle_tpu(os.environ)
    builtin, devices = builtins(request.dialect)[request.name], capacity.all_devices(request.ranks)
    try:
        problem = builtin.problem(request.parameters, devices)
        capacity.require(work := problem.work())
    except Unfit as reason:
        print(f"skipped: {reason}")
        return Skipped(str(reason))
    except InputError as error:  # values that are each valid, but not together
        return Raised(str(error))
    arguments = builtin.arguments(request.parameters)
    shared = RankRequest(
        problem=problem,
        runs=builtin.runs(request.parameters),
        warmups=arguments["warmup_tries"],
        seconds=arguments.get("min_duration_s", 0),
        trace=request.trace,
        meeting_file=pool.meeting_file(work.ranks),
        allowance=int(capacity.host_memory / work.ranks),
        neighbours=math.ceil(work.ranks / request.slots),
    )
    if request.round_seconds:
        shared = msgspec.structs.replace(
            shared,
            runs=_ROUND_RUNS,
            warmups=_ROUND_WARMUPS,
            seconds=request.round_seconds / max(1, len(work.steps)),
            further_round=True,
        )
    requests = [
        msgspec.structs.replace(shared, rank=r, cores=cores_of_rank(r, work.ranks, pool.cores))
        for r in range(work.ranks)
    ]
    replies = pool.ask(requests, Reply)
    timed = [reply for reply in replies if isinstance(reply, Timed)]
    return _slowest(timed, devices) if len(timed) == work.ranks else replies[-1]


def _slowest(ranks: list[Timed], devices: int) -> Timed:
    """A run is over when its last rank is."""
    steps = zip(*(rank.times_ms for rank in ranks), strict=True)
    times = [[max(run) for run in zip(*step, strict=True)] for step in steps]
    return msgspec.structs.replace(
        ranks[0],
        times_ms=times,
        waited=max(rank.waited for rank in ranks),
        error=max(rank.error for rank in ranks),
        devices=devices,
    )


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="mpconsole-ranks-") as folder:
        pool = RankPool(Path(folder))
        try:
            serve_typed(partial(run_case, pool), BuiltinRequest, InputError)
        finally:
            pool.close()


if __name__ == "__main__":
    main()
