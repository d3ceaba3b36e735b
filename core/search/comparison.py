"""Searches or evals side by side: their figures, the weights that changed, and their curves."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mpconsole.core.measure.figures import SHARE, SIZE, SPEED, TOP_FIGURES, Reading, figure_named
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import Ranges, byte_size, plural
from mpconsole.core.runs.comparison import Curves, Line, Quantity
from mpconsole.core.search.results import SearchResults

_PERCENT = "{:.1f} %".format
_FORMATS = {"kl": "{:.4f}".format, SPEED: "{:.4g} tokens/s".format, "ttft_ms": "{:.4g} ms".format}
_NAMES = {SPEED: "speed", "ttft_ms": "time to first token"}
_LAYER_NUMBER = re.compile(r"(?:^|.*?[._/])\d+[._/]")


def config_outcome(
    plan: Plan, reading: Reading, named: Sequence[str], *, emulated: bool
) -> Iterator[Quantity]:
    """Of the many TOP figures, only the usual two and those `named` by a goal."""
    if size := plan.model_bytes:
        yield Quantity("whole model", size, byte_size, heading="size")
    yield Quantity("lowered", 100 * plan.lowered_share, _PERCENT, heading="lowered")
    emulators = {} if reading.kl is None else {"kl": reading.kl}
    for name, value in (reading.figures | emulators).items():
        if name in (*named, "top1_p5", "top1_mean") or name not in TOP_FIGURES:
            figure = figure_named(name)
            usual = "{:.2f} %".format if figure.percent else "{:.6g}".format
            source = (", estimated" if name == SPEED else ", emulated") * emulated
            label = _NAMES.get(name, figure.label) + source
            heading = label if name in (*named, SPEED) else ""
            yield Quantity(label, value, _FORMATS.get(name, usual), heading=heading)


def search_outcome(results: SearchResults) -> Iterator[Quantity]:
    if (row := results.best) and row.reading:
        named = [figure.name for figure in results.shown]
        plan = results.plan(row.point)
        yield from config_outcome(plan, row.reading, named, emulated=results.spec.emulated)
    if held_out := results.validation:
        same, kl = held_out.top1_mean, held_out.kl_interval
        label = "hold-out TOP1, emulated"
        yield Quantity(label, same.value, _PERCENT, (same.high - same.low) / 2, heading=label)
        margin = (kl[1] - kl[0]) / 2 if kl else None
        yield Quantity("hold-out KL, emulated", held_out.kl, _FORMATS["kl"], margin)
    yield Quantity("trials", len(results.rows))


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
    readings = [row.reading for each in searches for row in each.counted if row.reading]
    wanted = (*(each.goal.figure.name for each in searches), "top1_p5")
    shared = [name for name in wanted if all(name in reading.figures for reading in readings)]
    if not (readings and shared):
        return None
    sized = all(each.start and each.costs[-1:] == [figure_named(SIZE)] for each in searches)
    across, scale = (figure_named(SIZE), 1e-6) if sized else (figure_named(SHARE), 100)
    points = [
        sorted(
            (scale * x, row.reading.figures[shared[0]])
            for row in each.counted
            if row.reading and (x := each.value(row, across)) is not None
        )
        for each in searches
    ]
    emulated = [each.state.id for each in searches if each.spec.emulated]
    which = "" if len(emulated) == len(searches) else f" in {', '.join(emulated)}"
    y = figure_named(shared[0]).label + f", emulated{which}" * bool(emulated)
    return Curves("whole model, MB" if sized else "lowered, %", y, points)
