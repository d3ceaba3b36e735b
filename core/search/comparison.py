"""Searches or evals side by side: their figures, the weights that changed, and their curves."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mpconsole.core.measure.figures import SHARE, SIZE, SPEED, TOP_FIGURES, figure_named
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import Ranges, byte_size, plural
from mpconsole.core.runs.comparison import Curves, Line, Quantity
from mpconsole.core.search.results import Results, SearchResults

_PERCENT = "{:.1f} %".format
_FORMATS = {"kl": "{:.4f}".format, SPEED: "{:.4g} tokens/s".format, "ttft_ms": "{:.4g} ms".format}
_NAMES = {SPEED: "speed", "ttft_ms": "time to first token"}
_LAYER_NUMBER = re.compile(r"(?:^|.*?[._/])\d+[._/]")


def config_outcome(results: Results) -> Iterator[Quantity]:
    """Of the many TOP figures, only the usual two and those that the goal names."""
    if (best := results.best) is None:
        return
    plan, named = results.plan(best.point), [figure.name for figure in results.shown]
    if not results.goal.needed:
        named += ["top1_mean", "kl"]
    if size := plan.model_bytes:
        yield Quantity("whole model", size, byte_size, heading="size")
    yield Quantity("lowered", 100 * plan.lowered_share, _PERCENT, heading="lowered")
    for name, value in best.figures.items():
        if name in TOP_FIGURES and name not in (*named, "top1_p5", "top1_mean"):
            continue
        figure = figure_named(name, results.spec.figure)
        label = _NAMES.get(name, figure.label)
        if results.spec.emulated:
            label += ", estimated" if name == SPEED else ", emulated"
        usual = "{:.2f} %".format if figure.percent else "{:.6g}".format
        interval = results.confidence.intervals.get(name)
        margin = (interval[1] - interval[0]) / 2 if interval else None
        heading = label if name in (*named, SPEED) else ""
        yield Quantity(label, figure.printed(value), _FORMATS.get(name, usual), margin, heading)


def changed_weights(plans: Sequence[Plan | None]) -> list[Line]:
    """A line for each projection and change, with its layers. None if the models differ."""
    known = [plan for plan in plans if plan]
    if len({tuple(weight.name for weight in plan.inventory.weights) for plan in known}) != 1:
        return []
    weights = known[0].inventory.weights
    used = tuple({plan.precisions[weight.name] for plan in known for weight in weights})
    names = dict(zip(used, level_names(used), strict=True))
    layers: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for weight in weights:
        texts = tuple(names[plan.precisions[weight.name]] if plan else "" for plan in plans)
        if len(set(filter(None, texts))) > 1:
            if weight.layer is None:
                layers[weight.module, texts] = []
            else:
                within = _LAYER_NUMBER.sub("", weight.module, count=1)
                layers[within, texts].append(weight.layer)
    return [
        Line(f"{name}, {plural('layer', len(found))} {Ranges.of(found)}" if found else name, texts)
        for (name, texts), found in sorted(layers.items())
    ]


def search_curves(searches: Sequence[SearchResults]) -> Curves | None:
    """What each measured, by size, in a figure that they all have."""
    configs = [config for each in searches for config in each.study.measured]
    wanted = (*(each.goal.figure.name for each in searches), "top1_p5")
    shared = [name for name in wanted if all(name in config.figures for config in configs)]
    if not (configs and shared):
        return None
    sized = all(each.start and each.costs[-1:] == [figure_named(SIZE)] for each in searches)
    across, scale = (SIZE, 1e-6) if sized else (SHARE, 100)
    figure = figure_named(shared[0], searches[0].spec.figure)
    points = [
        sorted(
            (scale * values[across], figure.printed(values[figure.name]))
            for values in (config.values for config in each.study.measured)
        )
        for each in searches
    ]
    emulated = [each.state.id for each in searches if each.spec.emulated]
    which = "" if len(emulated) == len(searches) else f" in {', '.join(emulated)}"
    y = f"{figure.label}, emulated{which}" if emulated else figure.label
    return Curves("whole model, MB" if sized else "lowered, %", y, points)
