"""A result in a few lines for a person."""

import shlex
from collections.abc import Iterator

from mpconsole.core.measure.blame_report import blame_lines
from mpconsole.core.measure.figures import SIZE, SPEED, TOP_FIGURES, Figure, figure_named
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import LLAMA_CPP, run_command
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search import facts
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.goal import Values
from mpconsole.core.search.paths import PACKED
from mpconsole.core.search.report.reasons import why_not_the_best_looking
from mpconsole.core.search.report.tables import evidence_lines
from mpconsole.core.search.results import Results, SearchResults, texts
from mpconsole.core.search.study import Config

_PICKS = {"causal": "next token", "image": "class"}
_WHERE = {"top1_p5": "in the worst twentieth of the text", "top1_mean": "on average"}


def search_lines(results: SearchResults) -> Iterator[str]:
    if (best := results.best) is None:
        return
    plan = results.plan(best.point)
    yield _headline(results, best)
    if size := model_size(results, results.extent(best.point).model_bytes):
        yield f"the whole model is {size}"
    yield from filter(None, (_meaning(results, plan), assurance(results)))
    yield from filter(None, [why_not_the_best_looking(results)])
    yield from _speed(results, best)
    if plan.target.writes_gguf:
        yield from _gguf_lines(results, plan)
    elif plan.chosen_levels:
        counts = [f"{len(weights)} at {name}" for name, weights in plan.by_level().items()]
        moved = any(rung.cache for rung in results.study.ladder.rungs)
        cache = f"; the KV cache at {plan.target.kv_cache}" if moved else ""
        yield f"weights are {', '.join(counts)}{cache}"
    yield from evidence_lines(results.breakdown)
    if results.validation and results.validation.general_kl is not None:
        own, general = results.validation.kl, results.validation.general_kl
        yield f"KL is {own:.4f} on your text, and {general:.4f} on the general text, emulated"


def eval_lines(results: EvalResults) -> Iterator[str]:
    if not ((best := results.best) and results.gate):
        return
    plan, baseline = results.plan(best.point), results.study.baseline
    yield _verdict(results) + _headline(results, best)
    if size := model_size(results, results.extent(best.point).model_bytes):
        yield f"the whole model is {size}"
    yield from filter(None, [assurance(results)])
    if checkpoint := results.gate.checkpoint:
        yield f"weights are {checkpoint.formats_text}"
    yield from blame_lines(results.blame)
    yield from evidence_lines(results.breakdown)
    if plan.target.writes_gguf:
        yield from _gguf_lines(results, plan)
    shown = {figure.name for figure in results.shown}
    others = _brief({name: y for name, y in best.figures.items() if name not in shown})
    if others and not results.breakdown:
        yield f"its other figures are {others}"
    if baseline:
        borrowed, level = results.gate.borrowed, results.gate.baseline.commonest().short
        which = f"that of search {borrowed.run}" if borrowed else f"at {level}"
        yield f"the baseline, {which}, has {_brief(baseline.figures)}"


def _verdict(results: EvalResults) -> str:
    """Before a checkpoint's headline, in the words of a trial's line."""
    if not results.spec.checkpoint:
        return ""
    if results.blame and results.blame.broken:
        return "BROKEN: "
    if results.state.status == "unmet":
        return "FAIL: "
    return "PASS: " if results.state.status == "done" and results.spec.is_judged else ""


def _gguf_lines(results: Results, plan: Plan) -> Iterator[str]:
    counts = (
        f"{len(own)} at {number_format(dtype).short}" for dtype, own in plan.by_dtype().items()
    )
    yield f"weights are {', '.join(counts)}"
    if confirmation := facts.CONFIRMATION.of(results.state):
        yield str(confirmation)


def model_size(results: Results, after: int | None) -> str:
    """`203 MB before, 198 MB after`. Empty if the model's size is unknown."""
    before = results.start and results.start.model_bytes
    return f"{byte_size(before)} before, {byte_size(after)} after" if before and after else ""


def smaller(results: Results, after: int | None) -> str:
    """Of the whole model."""
    before = results.start and results.start.model_bytes
    if not (before and after):
        return ""
    return f"{100 * abs(1 - after / before):.1f} % {'larger' if after > before else 'smaller'}"


def with_interval(results: Results, figure: Figure) -> str:
    """The result's figure: `84.38 (83.10 to 85.52)`."""
    assert results.best
    text = figure.text(results.best.figures[figure.name])
    if interval := results.confidence.intervals.get(figure.name):
        return f"{text} ({' to '.join(map(figure.text, interval))})"
    return text


def assurance(results: Results) -> str:
    """What the result rests on, and so how far it holds. Empty for one that has no verdict."""
    best, spec, confidence = results.best, results.spec, results.confidence
    if best is None or results.state.status == "unmet" or not results.is_settled:
        return ""
    baseline = results.study.baseline_values
    names = best.figures.keys() - results.estimated
    measured = [each for each in results.goal.requirements if each.figure.name in names]
    # A paired bound is tighter than the figure's own interval, so its number would mislead.
    is_paired = best.windows is not None and any(each.relative for each in measured)
    bounds = ", ".join(str(each) if is_paired else each.text(baseline) for each in measured)
    source = best.basis
    if not spec.has_own_test:
        source += " paired with the baseline's" if is_paired else ""
        source += ", with exact products" if spec.emulated and spec.products == "exact" else ""
    elif len(best.measured) == 1:
        source += ", unconfirmed"
    elif results.study.figure.name not in confidence.intervals:
        source += " that agree exactly"
    if not bounds:
        return f"that is from {source}"
    sure = " with 95 % confidence" if confidence.intervals or best.measured[1:] else ""
    return f"it keeps {bounds}{sure}, from {source}"


def next_step(results: SearchResults) -> str:
    spec, written, start, id = results.spec, results.written, results.start, results.state.id
    if not (written and start):
        return ""
    if written.checkpoint and start.target.writes_gguf:
        return f"`{run_command(written.checkpoint)}` runs it"
    if written.checkpoint:
        return "load the checkpoint in place of the model, as the report says"
    if start.target.serves_packed and spec.model:
        return f"`mpconsole export {id} --format {PACKED}` writes a checkpoint for vLLM"
    if spec.emulated:
        words = ["mpconsole", "eval", "--model", spec.model, "--config", written.config]
        return f"`{shlex.join(words)} --test YOUR_TEST` checks it on your device"
    return f"commit the config, or write it for another toolchain with `mpconsole export {id}`"


def trial_line(results: Results, trial: Trial) -> str:
    row = next(row for row in results.rows if row.trial == trial)
    spec, values = results.spec, results.values(row)
    several = not results.study.ladder.has_two_levels
    marks = ["emulated"] if spec.emulated else []
    if windows := row.reading.windows:
        marks.insert(0, windows.text)
    marks.append("reused" if trial.reused else f"{trial.seconds:.0f} s")
    if row.fault:
        marks.append(str(row.fault))
    is_sized = SIZE in values and (
        several or any(r.figure.name == SIZE for r in results.goal.costs)
    )
    width = 11 if spec.emulated and not several else 16
    figures = zip(results.shown, texts(values, results.shown), strict=True)
    return "  ".join(
        [
            f"{row.number:>2} {trial.label:<{width}} "
            f"{100 * results.extent(row.point).lowered_share:5.1f} %",
            *([byte_size(values[SIZE])] if is_sized else []),
            *(f"{results.label(figure)} {text:>6}" for figure, text in figures if text),
            f"{results.verdict(row):<4}",
            ", ".join(marks),
        ]
    )


def _headline(results: Results, best: Config) -> str:
    extent = results.extent(best.point)
    parts = [extent.text, smaller(results, extent.model_bytes)]
    for figure in results.shown:
        if figure.name in best.figures:
            parts.append(f"{results.label(figure)} {with_interval(results, figure)}")
    if results.spec.emulated:
        parts.append("emulated")
    elif results.spec.runtime:
        parts.append(f"in {LLAMA_CPP}")
    line = ", ".join(filter(None, parts))
    return line if results.state.status in ("done", "unmet") else f"{line} (so far)"


def _meaning(results: Results, plan: Plan) -> str:
    """The goal's figure in plain words."""
    figure, task = results.goal.figure, plan.inventory.task
    if not (figure.percent and figure.name in _WHERE):
        return ""
    where = _WHERE["top1_mean" if task == "image" else figure.name]
    pick = _PICKS.get(task, "token")
    return f"that is how often it picks the same {pick} as the original, {where}"


def _speed(results: SearchResults, best: Config) -> Iterator[str]:
    names = dict.fromkeys([*(figure.name for figure in results.goal.timed), SPEED, "ttft_ms"])
    timed = [figure_named(name) for name in names if name in best.figures]
    for figure in timed:
        now, was = best.figures[figure.name], (results.study.baseline_values or {}).get(figure.name)
        times = f", {now / was:.2f} times the baseline's" if was else ""
        yield f"{results.label(figure)} is {figure.text(now)}{times}"
    if not timed:
        cause = "that takes your own test" if results.spec.emulated else "your test printed none"
        if results.spec.emulated and results.plan(best.point).target.writes_gguf:
            cause = f"that takes --runtime {LLAMA_CPP}"
        yield f"its speed was not measured: {cause}"


def _brief(figures: Values) -> str:
    """Of the many TOP figures, only the usual two."""
    unusual = set(TOP_FIGURES) - {"top1_p5", "top1_mean"}
    named = ((figure_named(name), y) for name, y in figures.items() if name not in unusual)
    return ", ".join(f"{figure.label} {figure.text(value)}" for figure, value in named)
