"""How fast llama.cpp is with each type, on the device at hand.

Fewer bytes need not be faster there: a CPU has tuned kernels for some types, and unpacks others so
slowly that they lose to q8_0. So a search for speed times each type before it orders its moves.
"""

import statistics

from mpconsole.core.errors import RunError
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import TTFT
from mpconsole.core.measure.llama_cpp import BENCH
from mpconsole.core.measure.protocol import TimeTypes
from mpconsole.core.measure.runtime import recognisers
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.search.ladder import TypeTimes
from mpconsole.core.search.schedule import TIMING_TYPES
from mpconsole.core.search.space import SearchSpace
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.streams.llama_cpp import Benched


async def time_types(
    spec: SearchSpec, run: Run, space: SearchSpace, emulator: EmulatorClient
) -> TypeTimes | None:
    if not spec.times_types:
        return None
    start, inventory = space.start, space.start.inventory
    idle = (inventory.embedding.name,) if inventory.embedding and not inventory.tied_head else ()
    times_prompt, by_dtype = spec.goal.timed[0].name == TTFT, {}
    await emulator.ready()
    for number, level in enumerate(start.levels[1:], 1):
        run.progress(TIMING_TYPES, number - 1, len(start.levels) - 1)
        groups = [group for group in space.free if number in start.moves(group)]
        elements = sum(w.elements for group in groups for w in group.weights if w.name not in idle)
        if not elements:
            continue
        files = _dtypes(start), _dtypes(start.at_level(number, groups))
        request = TimeTypes(emulator.setup, spec.programs(), *files, times_prompt)
        job = emulator.job(f"timing {level.short}", request)
        ended = await run.check(job, _time_over_the_starts, Watch(recognisers))
        if not (ended.measured and isinstance(ended.result, float)):
            raise RunError(f"{BENCH} could not time {level.short} ({ended.detail}): see the log")
        by_dtype[level.weights] = (ended.result - 1) / elements
    run.progress(TIMING_TYPES, 1, 1)
    return TypeTimes(by_dtype, idle)


def _dtypes(plan: Plan) -> dict[str, str]:
    return {name: precision.weights for name, precision in plan.precisions.items()}


def _time_over_the_starts(report: Report) -> float | Failure | None:
    """None leaves the cause to the engine."""
    if not report.ok:
        return None
    speeds = [each.tokens_per_second for each in report.all(Benched)]
    if not speeds or len(speeds) % 2:
        return Failure(f"{BENCH} printed {len(speeds)} speeds")
    turns = zip(speeds[::2], speeds[1::2], strict=True)
    return statistics.median(of_start / of_other for of_start, of_other in turns)
