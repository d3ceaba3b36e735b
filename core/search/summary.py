"""A search in a few lines for a person, and as a document for a script."""

import shlex
from collections.abc import Iterator
from typing import Any

from mpconsole.core.measure.figures import PATTERN, SIZE, SPEED, Reading, figure_named
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import byte_size
from mpconsole.core.search.paths import PACKED, Paths
from mpconsole.core.search.results import SearchResults, TrialRow

_PICKS = {"causal": "next token", "image": "class"}


def model_size(results: SearchResults, plan: Plan) -> str:
    """`203 MB before, 198 MB after`. Empty if the model's size is unknown."""
    before, after = results.start and results.start.model_bytes, plan.model_bytes
    return f"{byte_size(before)} before, {byte_size(after)} after" if before and after else ""


def smaller(results: SearchResults, plan: Plan) -> str:
    """Of the whole model."""
    before, after = results.start and results.start.model_bytes, plan.model_bytes
    return f"{100 * (1 - after / before):.1f} % smaller" if before and after else ""


def summary_lines(results: SearchResults) -> Iterator[str]:
    if not ((row := results.best) and (best := row.reading)):
        return
    plan, figure = results.plan(row.point), results.goal.figure
    parts = [plan.lowered_text, smaller(results, plan)]
    parts += [*_named(results, row), "emulated" * results.spec.emulated]
    yield ", ".join(filter(None, parts)) + " (so far)" * (results.state.status != "done")
    if size := model_size(results, plan):
        yield f"the whole model is {size}"
    yield from _agreement(results, row, best)
    yield from _speed(results, best)
    if plan.chosen_levels:
        counts = [f"{len(weights)} at {name}" for name, weights in plan.by_level().items()]
        moved = results.ladder and any(rung.cache for rung in results.ladder.rungs)
        cache = f"; the KV cache at {plan.target.kv_cache}" if moved else ""
        yield f"weights are {', '.join(counts)}{cache}"
    if real := results.as_device:
        yield (
            f"with the device's products ({real.math}), emulated: "
            f"{figure.label} {figure.text(real.accuracy)}"
            + f", KL {real.kl:.4f}"
            * (figure.name != "kl")
        )
    if held_out := results.validation:
        own = f", {figure.label} {figure.text(held_out.accuracy)}" * (figure.name == "pcc")
        yield (
            f"hold-out, emulated: TOP1 mean {held_out.top1_mean}, p5 {held_out.top1_p5}, "
            f"KL {held_out.kl_text}{own}"
        )
        if held_out.general_kl is not None:
            yield f"general text, emulated: KL {held_out.general_kl:.4f}"


def _agreement(results: SearchResults, row: TrialRow, best: Reading) -> Iterator[str]:
    task = results.start.inventory.task if results.start else ""
    same = f"picks the same {_PICKS.get(task, 'token')} as the original"
    if held_out := results.validation:
        mean, unseen = held_out.top1_mean, "images" if task == "image" else "text"
        yield (
            f"on unseen {unseen} it {same} {mean.value:.1f} % of the time "
            f"(95 % sure: {mean.low:.1f} to {mean.high:.1f}), emulated"
        )
    elif not results.spec.emulated and "top1_mean" in best.figures:
        own = (r for r in results.rows if r.point.rungs == row.point.rungs and not r.void)
        means = [r.reading.figures.get("top1_mean", 0) for r in own if r.reading]
        spread = f"{len(means)} readings: {min(means):.1f} to {max(means):.1f}"
        sure = spread if means[1:] else "one reading; --confirm takes another"
        yield f"in your test it {same} {best.figures['top1_mean']:.1f} % of the time ({sure})"


def _speed(results: SearchResults, best: Reading) -> Iterator[str]:
    names = dict.fromkeys([*(figure.name for figure in results.goal.timed), SPEED, "ttft_ms"])
    timed = [figure_named(name) for name in names if name in best.figures]
    for figure in timed:
        now, was = best.figures[figure.name], _figures(results.reference).get(figure.name)
        times = f", {now / was:.2f} times the baseline's" if was else ""
        yield f"{results.label(figure)} is {figure.text(now)}{times}"
    if not timed:
        cause = "that takes your own test" if results.spec.emulated else "your test printed none"
        yield f"its speed was not measured: {cause}"


def next_step(results: SearchResults) -> str:
    spec, written, start, id = results.spec, results.written, results.start, results.state.id
    if not (written and start):
        return ""
    if written.checkpoint:
        return "load the checkpoint in place of the model, as the report says"
    if start.target.serves_packed and spec.model:
        return f"`mpconsole export {id} --format {PACKED}` writes a checkpoint for vLLM"
    if spec.emulated:
        words = ["mpconsole", "eval", "--model", spec.model, "--config", written.config]
        return f"`{shlex.join(words)} --test YOUR_TEST` checks it on your device"
    return f"commit the config, or write it for another toolchain with `mpconsole export {id}`"


def trial_line(results: SearchResults, row: TrialRow) -> str:
    assert row.reading is not None
    trial, emulated, ladder = row.trial, results.spec.emulated, results.ladder
    several = bool(ladder and not ladder.has_two_levels)
    marks = ["emulated"] * emulated + ["reused" if trial.reused else f"{trial.seconds:.0f} s"]
    marks += ["the test's own check failed"] * bool(row.reading.rejected)
    size = figure_named(SIZE)
    sized = size in results.costs and (several or results.spec.fit)
    return "  ".join(
        [
            f"{row.number:>2} {trial.label:<{12 + 5 * (not emulated or several)}} "
            f"{100 * row.reading.lowered_share:5.1f} % lowered",
            *(results.texts(row, [size]) if sized else []),
            *_named(results, row, width=6),
            f"{row.verdict:<4}",
            ", ".join(marks),
        ]
    )


def _named(results: SearchResults, row: TrialRow, width: int = 0) -> list[str]:
    texts = zip(results.shown, results.texts(row, results.shown), strict=True)
    return [f"{results.label(figure)} {text:>{width}}" for figure, text in texts if text]


def search_document(results: SearchResults) -> dict[str, Any]:
    spec, state, start, best = results.spec, results.state, results.start, results.best
    plan = results.plan(best.point) if best else None
    return {
        "model": spec.model or None,
        "modules": spec.modules,
        "target": spec.target,
        "emulated": spec.emulated,
        "estimated": results.estimated,
        "metric": spec.metric,
        "figure": results.goal.figure.name,
        "objective": results.goal.objective.name,
        "requirements": [str(each) for each in results.goal.requirements],
        "threshold": results.shown_threshold,
        "baseline": results.baseline,
        "baseline_figures": _figures(results.reference),
        "baseline_bytes": start.model_bytes if start else None,
        "trials": sum(trial.measured for trial in state.trials),
        "reused_trials": sum(trial.reused for trial in state.trials),
        **_headline(best.reading if best else None),
        "figures": _figures(best.reading if best else None),
        "model_bytes": plan.model_bytes if plan else None,
        "levels": _levels(plan) if plan else None,
        "kv_cache": plan.target.kv_cache if plan else None,
        "holdout": results.validation,
        "as_device": results.as_device,
        **{name: getattr(results.written, name, None) for name in Paths.__struct_fields__},
        "frontier": [_frontier_entry(results, row) for row in results.frontier],
        "history": [_history(row) for row in results.rows],
    }


def _figures(reading: Reading | None) -> dict[str, float]:
    return reading.figures | reading.unrounded if reading else {}


def _headline(reading: Reading | None) -> dict[str, float | None]:
    figures = reading.figures if reading else {}
    fields = ("accuracy", "kl", "lowered_weights", "lowered_share", "saving")
    return {
        "top1_p5": figures.get("top1_p5", figures.get(PATTERN)),
        "top1_mean": figures.get("top1_mean"),
        **{name: getattr(reading, name, None) for name in fields},
    }


def _levels(plan: Plan) -> list[dict[str, Any]]:
    return [
        {"name": name, "precision": level.short, "weights": len(weights)}
        for level, (name, weights) in zip(plan.levels, plan.by_level().items(), strict=True)
    ]


def _frontier_entry(results: SearchResults, row: TrialRow) -> dict[str, Any]:
    return {
        "trial": row.number,
        "passed": row.passed,
        **_headline(row.reading),
        "figures": _figures(row.reading),
        "model_bytes": results.value(row, figure_named(SIZE)),
    }


def _history(row: TrialRow) -> dict[str, Any]:
    trial, reading = row.trial, row.reading
    detail = reading.rejected if reading else trial.detail
    # The history of a run in format 1 stays as its release gave it.
    named = reading and SIZE in trial.result
    return {
        "label": trial.label,
        "outcome": trial.outcome,
        "passed": row.passed,
        **_headline(reading),
        **({"figures": _figures(reading), SIZE: reading.model_bytes} if reading and named else {}),
        "seconds": trial.seconds,
        "reused": trial.reused,
        **({"void": True} if row.void else {}),
        **({"detail": detail} if detail else {}),
    }
