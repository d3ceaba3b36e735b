"""Keeps a test's reference the original model's, while its device gets rounded weights by name.

A test that compared rounded weights with themselves would pass any config. So it first runs on the
original, which leaves any reference file in place. Then it gets a decoy, and must notice. From then
on, only the loads that it made in that run get our checkpoint.
"""

import math

from mpconsole.core.errors import RunError
from mpconsole.core.measure.figures import Figure
from mpconsole.core.measure.spec import CHECKPOINT
from mpconsole.core.measure.trial_checkpoint import CONFIG_SITES, SITES
from mpconsole.core.measure.user_test import CommandDevice
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.run import Run
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec

# Of an accuracy. Noise for weights takes nearly all, and a device's own far less.
_LOST_SHARE = 0.25


async def check_reference(
    run: Run, spec: SearchSpec, device: CommandDevice, start: Plan, plan: Plan
) -> None:
    """Before each trial. Only the first that needs a checkpoint has anything to wait for."""
    checkpoint, figure = device.checkpoint, spec.goal.figure
    if not (checkpoint and checkpoint.by_name) or checkpoint.is_original(plan):
        return
    if run.state.fact(SITES, list[str]):
        return
    results = SearchResults(run.state)
    own = (row for row in results.rows if not (row.point.rungs or row.trial.reused))
    before = next((row.reading.figures.get(figure.name) for row in own if row.measured), None)
    if before is None or not checkpoint.is_original(start):
        loading = checkpoint.original()
        before, loads, failure = await device.figure("original", start, loading, figure.name)
        if before is None:
            raise RunError(f"the test gave no {figure.label} for the original model: {failure}")
        loading.check(loads)

    loading = await checkpoint.write_decoy()
    after, loads, failure = await device.figure("decoy", start, loading, figure.name)
    if after is None and not loads:
        raise RunError(f"the test failed before it loaded the model: {failure}")
    loading.check(loads)
    if after is None:
        run.warn(
            f"given noise for weights, the test printed no {figure.label} ({failure}): "
            "check for yourself that its reference comes from the original model"
        )
    elif not (_is_ruined(figure, before, after) or "reference" in spec.trust):
        raise RunError(
            f"given noise for weights, the test still has {figure.label} {figure.text(after)}, so "
            "it makes its reference from the weights that it loads, or never uses them: have it "
            f"keep its reference in a file, use a --command with {CHECKPOINT}, or --trust reference"
        )
    redirected = [load for load in loads if load.redirected]
    run.note(CONFIG_SITES, sorted({load.site for load in redirected if not load.weights}))
    run.note(SITES, sorted({load.site for load in redirected if load.weights}))


def _is_ruined(figure: Figure, before: float, after: float) -> bool:
    if not math.isfinite(after):
        return True
    if figure.higher:
        return after < before - _LOST_SHARE * abs(before)
    return after > before + abs(before)
