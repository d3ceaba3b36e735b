"""The worker for built-in benchmarks. It never loads PyTorch itself: its ranks do, so it can
outlive one that crashes, and end the others that would wait for it for ever."""

import math
import signal
import sys
import tempfile
from pathlib import Path

import msgspec

from mpconsole.backends.bench.crew import Crew
from mpconsole.backends.bench.orders import Order, Survey
from mpconsole.backends.serving import serve
from mpconsole.core.bench.capacity import Capacity, usable_host_memory
from mpconsole.core.bench.catalog import builtins
from mpconsole.core.bench.protocol import BuiltinRequest, Raised, Reply, Skipped, Timed
from mpconsole.core.bench.work import Unfit


def run_case(crew: Crew, request: BuiltinRequest) -> Reply:
    (gpus,) = crew.ask([Survey()], tuple[int, int] | Raised)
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
    order = Order(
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
        crew = Crew(Path(folder))
        try:
            serve(lambda r: msgspec.to_builtins(run_case(crew, msgspec.convert(r, BuiltinRequest))))
        finally:
            crew.dismiss()


if __name__ == "__main__":
    main()
