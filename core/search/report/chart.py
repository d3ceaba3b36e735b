"""The charts of a search, an eval and a checkpoint."""

from mpconsole.core.measure.blame_report import blame_chart
from mpconsole.core.measure.figures import SHARE, SIZE
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.runs.exhibits import Bars, Scatter
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.study import Config

_MB = 1e6
_SETS = ("the result", "passes", "misses", "not judged")


def trials_chart(results: SearchResults) -> Scatter | None:
    """Each config that was measured: its accuracy, by what the goal weighs against that."""
    if results.ladder is None:
        return None
    figure, cost = results.goal.figure, results.costs[0]
    across, scale = {SIZE: ("whole model, MB", 1 / _MB), SHARE: ("lowered, %", 100)}.get(
        cost.name, (results.label(cost), 1)
    )
    points: dict[str, list[tuple[float, float]]] = {name: [] for name in _SETS}
    for config in results.study.measured:
        values = config.values
        if cost.name in values and figure.name in values:
            point = scale * values[cost.name], figure.printed(values[figure.name])
            points[_set_of(results, config)].append(point)
    up = f"{figure.label}, %" if figure.percent else figure.label
    better = "higher" if figure.higher else "lower"
    emulated = ", emulated" if results.spec.emulated else ""
    return Scatter(
        across,
        f"{up} ({better} is better{emulated})",
        list(points.values()),
        names=_SETS if results.written else ("the best so far", *_SETS[1:]),
        bound=results.threshold,
    )


def _set_of(results: SearchResults, config: Config) -> str:
    if config is results.best:
        return "the result"
    if results.passed(config.row) is None:
        return "not judged"
    return "misses" if results.misses(config) else "passes"


def eval_chart(results: EvalResults) -> Bars | None:
    """The blame. Without that, its figure beside the baseline's, or else its size."""
    if blame := blame_chart(results.blame):
        return blame
    if (best := results.best) is None:
        return None
    figure, baseline = results.study.figure, results.study.baseline_values or {}
    if figure.name in best.figures and figure.name in baseline:
        title = f"{figure.label}, emulated" if results.spec.emulated else figure.label
        values = [("baseline", baseline[figure.name]), ("config", best.figures[figure.name])]
        return Bars(title, "%" if figure.percent else "", values)
    size = results.extent(best.point).model_bytes
    return sizes_chart(results.plan(best.point).inventory, size) if size else None


def bf16_bytes(inventory: Inventory) -> float:
    """Of the whole model, with nothing quantised."""
    return number_format("bf16").bytes_of(inventory.parameters)


def sizes_chart(inventory: Inventory, size: float) -> Bars:
    sizes = [("the original in bf16", bf16_bytes(inventory) / _MB), ("quantised", size / _MB)]
    return Bars("size", "MB", sizes)
