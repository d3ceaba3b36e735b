"""Searches or evals side by side: their figures, the weights that changed, and their curves."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mpconsole.core.measure.breakdown import SLICE_FIGURES
from mpconsole.core.measure.figures import (
    GREEDY,
    KL_P99,
    PERPLEXITY,
    SHARE,
    SIZE,
    SPEED,
    TOP_FIGURES,
    figure_named,
)
from mpconsole.core.measure.validation import Interval
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import Ranges, byte_size, plural
from mpconsole.core.runs import results as runs
from mpconsole.core.runs.against import Change
from mpconsole.core.runs.comparison import Comparison, Curves, Line, Quantity, quantity_lines
from mpconsole.core.search import facts
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.regression import (
    basis_between,
    changes_between,
    usual_figures,
    why_incomparable,
)
from mpconsole.core.search.results import Results, SearchResults

_PERCENT = "{:.1f} %".format
_FORMATS = {
    "kl": "{:.4f}".format,
    KL_P99: "{:.3f}".format,
    PERPLEXITY: "{:.2f}".format,
    GREEDY: "{:.1f}".format,
    SPEED: "{:.4g} tokens/s".format,
    "ttft_ms": "{:.4g} ms".format,
}
_NAMES = {SPEED: "speed", "ttft_ms": "time to first token"}
_VERDICTS = {"done": "passed", "unmet": "FAILED"}
_LAYER_NUMBER = re.compile(r"(?:^|.*?[._/])\d+[._/]")


def config_outcome(results: Results) -> Iterator[Quantity]:
    """Of the many TOP figures, only the usual two and those that the goal names."""
    if (best := results.best) is None:
        return
    named = [figure.name for figure in results.shown]
    if not results.goal.needed:
        named += ["top1_mean", "kl"]
    if size := _size(results):
        yield Quantity("whole model", size, byte_size, heading="size")
    if facts.GIVEN_CHECKPOINT.of(results.state) is None:
        share = results.plan(best.point).lowered_share
        yield Quantity("lowered", 100 * share, _PERCENT, heading="lowered")
    evidence = _evidence(results)
    for name in dict.fromkeys([*evidence, *best.figures]):
        if name in TOP_FIGURES and name not in (*named, "top1_p5", "top1_mean"):
            continue
        figure = figure_named(name, results.spec.figure)
        label = _NAMES.get(name, figure.label)
        if results.spec.emulated:
            label += ", estimated" if name == SPEED else ", emulated"
        usual = "{:.2f} %".format if figure.percent else "{:.6g}".format
        value = best.figures[name] if name in best.figures else evidence[name].value
        interval = results.confidence.intervals.get(name)
        if interval is None and name in evidence:
            interval = evidence[name].low, evidence[name].high
        margin = (interval[1] - interval[0]) / 2 if interval else None
        heading = label if name in (*named, SPEED) else ""
        yield Quantity(label, figure.printed(value), _FORMATS.get(name, usual), margin, heading)


def eval_comparison(results: Sequence[EvalResults]) -> Comparison:
    """Of configs, of checkpoints, or of both."""
    parts: dict[str, Sequence[Line]] = {}
    if any(facts.GIVEN_CHECKPOINT.of(each.state) for each in results):
        # Which checkpoint each run had is the first thing to know, so it heads their figures.
        outcomes = quantity_lines([runs.outcome(each.state) for each in results])
        parts["results"] = [*_identities(results), *outcomes]
        weights = _changed_formats(results)
    else:
        weights = changed_weights([each.gate.plan if each.gate else None for each in results])
    parts["against the first"] = _differences(results)
    parts["blame"] = _worst_parts(results)
    parts["weights"] = weights
    return Comparison(parts, _kl_by_size(results))


def changed_weights(plans: Sequence[Plan | None]) -> list[Line]:
    """A line for each projection and change, with its layers. None if the models differ."""
    known = [plan for plan in plans if plan]
    if len({tuple(weight.name for weight in plan.inventory.weights) for plan in known}) != 1:
        return []
    weights = known[0].inventory.weights
    used = tuple({plan.precisions[weight.name] for plan in known for weight in weights})
    names = dict(zip(used, level_names(used), strict=True))
    formats = [
        {w.name: names[plan.precisions[w.name]] for w in weights} if plan else {} for plan in plans
    ]
    return _format_lines(weights, formats)


def _format_lines(weights: Sequence[Weight], formats: Sequence[Mapping[str, str]]) -> list[Line]:
    """`formats` has each run's, by parameter."""
    by_name = {weight.name: weight for weight in weights}
    layers: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for name in dict.fromkeys(name for own in formats for name in own):
        texts, weight = tuple(own.get(name, "") for own in formats), by_name.get(name)
        if len(set(filter(None, texts))) < 2:
            continue
        if weight is None or weight.layer is None:
            layers[weight.module if weight else name.removesuffix(".weight"), texts] = []
        else:
            layers[_LAYER_NUMBER.sub("", weight.module, count=1), texts].append(weight.layer)
    return [
        Line(f"{name}, {plural('layer', len(found))} {Ranges.of(found)}" if found else name, texts)
        for (name, texts), found in sorted(layers.items())
    ]


def _changed_formats(results: Sequence[EvalResults]) -> list[Line]:
    """As `changed_weights`, where some runs have a checkpoint in place of a plan."""
    inventories = [each.gate.plan.inventory for each in results if each.gate]
    if len({inventory.layers for inventory in inventories}) != 1:
        return []
    formats: list[dict[str, str]] = []
    caches = []
    for each in results:
        if given := facts.GIVEN_CHECKPOINT.of(each.state):
            formats.append({name: str(stored) for name, stored in given.formats.items()})
            caches.append(given.kv_cache or "unquantised")
        elif each.gate:
            plan = each.gate.plan
            formats.append({name: own.short for name, own in plan.precisions.items()})
            caches.append(plan.target.kv_cache or "unquantised")
        else:
            formats.append({})
            caches.append("")
    lines = _format_lines([w for inventory in inventories for w in inventory.weights], formats)
    return [*lines, Line("KV cache", caches)] if len(set(filter(None, caches))) > 1 else lines


def _identities(results: Sequence[EvalResults]) -> list[Line]:
    given = [facts.GIVEN_CHECKPOINT.of(each.state) for each in results]
    typed = [each.spec.checkpoint or each.spec.config or each.spec.rules or "" for each in results]
    return [
        Line("checkpoint", _short_names(typed), values=[each and each.path for each in given]),
        Line("method", [each.method if each else "" for each in given]),
        Line("verdict", list(map(_verdict, results)), values=[r.state.status for r in results]),
    ]


def _short_names(paths: Sequence[str]) -> list[str]:
    """As few of each one's last parts as tell them apart."""
    parts = [Path(path).parts for path in paths]
    count = 1
    while len({own[-count:] for own in parts}) < len(set(parts)):
        count += 1
    return [str(Path(*own[-count:])) if own else "" for own in parts]


def _verdict(results: EvalResults) -> str:
    spec, status = results.spec, results.state.status
    if status == "done" and not spec.is_judged:
        return "nothing required"
    return _VERDICTS.get(status, status)


def _differences(results: Sequence[EvalResults]) -> list[Line]:
    """Whether each run differs from the first beyond noise, as `--against` would judge it."""
    first, *later = results
    if first.best is None:
        return []
    usual = usual_figures(first.spec)
    bases = [""]
    by_run: list[dict[str, Change]] = []
    for each in later:
        if each.best is None or why_incomparable(first, each):
            bases.append("another model, text or test" if each.best else "no result")
            by_run.append({})
            continue
        shared = [
            name for name in usual if name in first.best.figures and name in each.best.figures
        ]
        changes = changes_between(first, each, [figure_named(name) for name in shared])
        bases.append(basis_between(first, each))
        by_run.append({change.name: change for change in changes})
    lines = []
    for name in dict.fromkeys(name for changes in by_run for name in changes):
        found = [None, *(changes.get(name) for changes in by_run)]
        verdicts = [change.verdict if change else "" for change in found]
        sizes = [change.change_text if change else "" for change in found]
        values = [change.document() if change else None for change in found]
        lines.append(Line(_NAMES.get(name, figure_named(name).label), verdicts, sizes, values))
    return [*lines, Line("judged", bases)]


def _worst_parts(results: Sequence[EvalResults]) -> list[Line]:
    blames = [each.blame for each in results]
    worst = [blame.parts[0] if blame and blame.parts else None for blame in blames]
    if not any(worst):
        return []
    names = [part.label if part else "" for part in worst]
    shares = [
        part.kl / blame.whole if blame and part and blame.total > 0 else None
        for blame, part in zip(blames, worst, strict=True)
    ]
    texts = ["" if share is None else _PERCENT(100 * share) for share in shares]
    lines = [
        Line("worst part", names, values=[part.name if part else None for part in worst]),
        Line("its share of the KL", texts, values=shares),
    ]
    if any(blame and blame.broken for blame in blames):
        counts = [len(blame.broken) if blame else None for blame in blames]
        texts = ["" if count is None else str(count) for count in counts]
        lines.append(Line("broken parts", texts, values=counts))
    return lines


def _kl_by_size(results: Sequence[EvalResults]) -> Curves | None:
    points = []
    for each in results:
        size, kl = _size(each), each.best.figures.get("kl") if each.best else None
        points.append([(size / 1e6, kl)] if size and kl is not None else [])
    kls = [kl for own in points for _, kl in own]
    if len(kls) < 2:
        return None
    emulated = [each.state.id for each in results if each.spec.emulated]
    which = "" if len(emulated) == len(results) else f" in {', '.join(emulated)}"
    y = f"KL, emulated{which}" if emulated else "KL"
    # A logarithmic axis has no place for a lossless checkpoint.
    return Curves("whole model, MB", y, points, logarithmic=min(kls) > 0)


def _size(results: Results) -> int | None:
    return results.extent(results.best.point).model_bytes if results.best else None


def _evidence(results: Results) -> Mapping[str, Interval]:
    """The figures of its first text, with their intervals."""
    slices = results.breakdown
    figures = slices[0].figures if slices and results.spec.emulated else {}
    return {name: figures[name] for name in SLICE_FIGURES if name in figures}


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
