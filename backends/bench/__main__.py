"""The worker for built-in benchmarks, and its rank processes.

It never loads PyTorch itself: its ranks do, so it can outlive one that crashes, and end the others
that would wait for it for ever.
"""

import json
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from mpconsole.backends.serving import serve
from mpconsole.core.bench.plan import Capacity
from mpconsole.core.bench.problems import Unfit
from mpconsole.core.bench.protocol import (
    BuiltinRequest,
    CountGpus,
    Raised,
    RankRequest,
    Reply,
    Skipped,
    Timed,
)
from mpconsole.core.bench.sweep import builtins
from mpconsole.core.devices.host import usable_host_memory
from mpconsole.core.devices.jobs import module_command
from mpconsole.core.devices.processes import describe_exit

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankDied(RuntimeError):
    pass


class _Rank:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        # The ranks share a host, so they listen on nothing but loopback.
        env = os.environ | {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        with theirs:
            self.process = subprocess.Popen(
                module_command("mpconsole.backends.bench.rank"),
                stdin=theirs.fileno(),
                env=env,
                close_fds=False,  # it holds the device's lock too
            )


class RankPool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ranks: list[_Rank] = []
        self._meetings = 0
        self._group_size = 0

    def meeting_file(self, ranks: int) -> str:
        """Where `ranks` ranks find each other; the same file for as long as their group lasts."""
        if ranks > 1 and ranks != self._group_size:
            self._meetings, self._group_size = self._meetings + 1, ranks
        return str(self._folder / str(self._meetings))

    def ask(self, requests: Sequence[object], reply_type: Any) -> list[Any]:
        """One request for each rank. If one gives up, its reply comes last, and all are ended."""
        while len(self._ranks) < len(requests):
            self._ranks.append(_Rank())
        log = _own_log()
        replies: list[Any] = []
        with selectors.DefaultSelector() as waiting:
            for number, request in enumerate(requests):
                channel = self._ranks[number].channel
                channel.sendall(msgspec.json.encode({"log": log, "request": request}) + b"\n")
                waiting.register(channel, selectors.EVENT_READ, number)
            while len(replies) < len(requests):
                ready, _ = waiting.select()[0]
                waiting.unregister(ready.fileobj)
                replies.append(self._reply(ready.data, reply_type))
                if isinstance(replies[-1], Raised | Skipped):
                    self.dismiss()
                    break
        return replies

    def dismiss(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.wait()
            rank.channel.close()
        self._ranks, self._group_size = [], 0

    def _reply(self, number: int, reply_type: Any) -> Any:
        rank = self._ranks[number]
        try:
            with rank.channel.makefile("rb") as replies:
                answer = json.loads(replies.readline())
        except (ConnectionError, ValueError):
            raise RankDied(f"rank {number}: {describe_exit(rank.process.wait())}") from None
        if "error" in answer:
            return Raised(answer["error"].strip().partition("\n")[0])
        return msgspec.convert(answer["reply"], reply_type)


def _own_log() -> str:
    files = psutil.Process().open_files()
    return next((file.path for file in files if file.fd == sys.stdout.fileno()), os.devnull)


def run_case(crew: RankPool, request: BuiltinRequest) -> Reply:
    (gpus,) = crew.ask([CountGpus()], tuple[int, int] | Raised)
    if isinstance(gpus, Raised):
        return gpus
    capacity = Capacity(usable_host_memory() / request.sharers, *gpus)
    builtin = builtins()[request.name]
    try:
        problem = builtin.problem(request.parameters, capacity.all_devices(request.ranks))
        capacity.require(work := problem.work())
    except Unfit as reason:
        print(f"skipped: {reason}")
        return Skipped(str(reason))
    arguments = builtin.arguments(request.parameters)
    order = RankRequest(
        problem=problem,
        runs=arguments.get("n_repeats", arguments["num_runs"]),
        warmups=arguments["warmup_tries"],
        trace=request.trace,
        meeting_file=crew.meeting_file(work.ranks),
        allowance=int(capacity.host_memory / work.ranks),
        neighbours=math.ceil(work.ranks / request.slots),
    )
    replies = crew.ask([msgspec.structs.replace(order, rank=r) for r in range(work.ranks)], Reply)
    timed = [reply for reply in replies if isinstance(reply, Timed)]
    return _slowest(timed) if len(timed) == work.ranks else replies[-1]


def _slowest(ranks: list[Timed]) -> Timed:
    """A run is over when its last rank is."""
    steps = zip(*(rank.times_ms for rank in ranks), strict=True)
    times = [[max(run) for run in zip(*step, strict=True)] for step in steps]
    return msgspec.structs.replace(ranks[0], times_ms=times, error=max(r.error for r in ranks))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="mpconsole-ranks-") as folder:
        crew = RankPool(Path(folder))
        try:
            serve(lambda r: msgspec.to_builtins(run_case(crew, msgspec.convert(r, BuiltinRequest))))
        finally:
            crew.dismiss()


if __name__ == "__main__":
    main()
