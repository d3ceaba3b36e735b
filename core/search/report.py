"""A search's result for people: the Markdown report, and the logs of `--save-logs`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from mpconsole.core.measure.figures import figure_text
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.runs.results import repeat_command
from mpconsole.core.runs.secrets import masked
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search.results import SearchResults, TrialRow


def report_text(results: SearchResults) -> str:
    assert results.best is not None
    plan = results.plan(results.best.point)
    emulated = " (emulated)" if results.spec.emulated else ""
    baselines = [row for row in results.rows if row.point.role != "search"]
    sections = {
        f"# Lowering search: {results.spec.model_name}": _setting(results, plan),
        f"## Result{emulated}": _result(results, results.best, plan),
        "## Warnings": (f"- {warning}" for warning in results.state.warnings),
        f"## Hold-out{emulated}": _holdout(results),
        "## Weights by dtype": _dtypes(plan),
        f"## Baselines{emulated}": _trials(results, baselines),
        f"## Trials{emulated}": _trials(results, [r for r in results.rows if r not in baselines]),
        "## What cannot be lowered": _unlowerable(plan),
        "## To repeat it": [f"    {repeat_command(results.state)}"],
    }
    bodies = {heading: "\n".join(lines) for heading, lines in sections.items()}
    return masked("\n".join(f"{heading}\n\n{body}\n" for heading, body in bodies.items() if body))


def dtype_name(dtype: str) -> str:
    """As tt-xla spells it, where it does."""
    number = number_format(dtype)
    return number.tt_xla or number.short


def _setting(results: SearchResults, plan: Plan) -> Iterator[str]:
    spec, target = results.spec, plan.target
    yield f"- Model: `{spec.model}`, revision `{plan.inventory.revision[:12]}`"
    if spec.emulated and spec.protocol == "tt-xla":
        yield "- Test: the emulator, on the one window of tt-xla's own test"
    elif spec.emulated:
        yield (
            f"- Test: the emulator, on {spec.windows} windows of "
            f"{f'`{spec.corpus}`' if spec.corpus else 'the default text'}. Each has its own text, "
            "so this p5 is harsher than that of a device test with one prompt: do not compare them"
        )
    else:
        yield f"- Test: `{spec.device_name}`"
    if results.shown_threshold is None:
        yield f"- Goal: {spec.goal_text}"
    else:
        origin = "" if spec.threshold is not None else f" ({spec.goal_text})"
        least = _figure(results, results.shown_threshold)
        yield f"- Threshold: {spec.metric_name} at least {least}{origin}"
    formats = " to ".join(dtype_name(side.weights) for side in (target.high, target.low))
    rounding = "compensated" if spec.round else "plain"
    yield f"- Target: {target.name}, {formats}, {rounding} rounding"
    if options := [f"`{name}={json.dumps(value)}`" for name, value in target.assumes.items()]:
        yield f"- The config assumes these options: {', '.join(options)}"
    yield f"- Weights: {len(plan.weights)}, in {len(plan.groups)} groups"
    yield f"- Strategy: {spec.strategy}, with scores from {results.state.fact('scored_by', str)}"


def _result(results: SearchResults, best: TrialRow, plan: Plan) -> Iterator[str]:
    assert best.reading is not None
    yield f"- Best k: {len(plan.lowered)} weights, {100 * plan.lowered_share:.1f} % of the elements"
    yield f"- {results.spec.metric_name}: {_figure(results, best.reading.accuracy)}"
    if best.reading.kl is not None:
        yield f"- KL: {best.reading.kl:.4f}"
    if real := results.as_device:
        baseline = "" if real.baseline is None else f" (baseline {real.baseline:.2f} %)"
        yield (
            f"- With the device's products, {real.math}, in place of exact ones: "
            f"{results.spec.metric_name} {real.accuracy:.2f} %{baseline}, KL {real.kl:.4f}"
        )
    high = number_format(plan.target.high.weights)
    yield (
        f"- Memory saved against all-{dtype_name(high.name)}: {100 * plan.saving:.1f} %, from "
        f"{byte_size(plan.high_bytes)} to {byte_size(plan.bytes)} of lowerable weights"
    )


def _figure(results: SearchResults, value: float) -> str:
    """The user's own figure need not be a percentage."""
    return figure_text(value) + ("" if results.spec.pattern else " %")


def _holdout(results: SearchResults) -> Iterator[str]:
    if held_out := results.validation:
        yield f"On {held_out.windows} unseen windows, with 95 % confidence intervals:\n"
        yield f"- TOP1 mean: {held_out.top1_mean}"
        yield f"- TOP1 p5: {held_out.top1_p5}"
        yield f"- KL: {held_out.kl:.4f}"
        if held_out.general_kl is not None:
            yield f"- KL on the general text: {held_out.general_kl:.4f}"


def _dtypes(plan: Plan) -> Iterator[str]:
    return _table(
        ("dtype", "weights", "share of elements", "bytes"),
        (
            (
                dtype_name(dtype),
                len(weights),
                f"{100 * sum(weight.elements for weight in weights) / plan.elements:.1f} %",
                byte_size(sum(map(plan.bytes_of, weights))),
            )
            for dtype, weights in plan.by_dtype().items()
        ),
    )


def _trials(results: SearchResults, rows: list[TrialRow]) -> Iterator[str]:
    return _table(
        ("trial", "weights lowered", "share", results.spec.metric_name, "verdict", "time"),
        (
            (
                row.trial.label,
                len(plan.lowered),
                f"{100 * plan.lowered_share:.1f} %",
                figure_text(row.reading.accuracy) if row.reading else "",
                row.verdict,
                "reused" if row.trial.reused else clock(row.trial.seconds),
            )
            for row, plan in ((row, results.plan(row.point)) for row in rows)
        ),
    )


def _unlowerable(plan: Plan) -> Iterator[str]:
    by_reason: dict[str, dict[str, float]] = defaultdict(dict)
    for other in plan.inventory.unlowerable:
        by_reason[other.reason][other.name] = other.bytes
    for weight in plan.unreachable:
        by_reason[f"out of {plan.target.name}'s reach"][weight.name] = plan.bytes_of(weight)
    return _table(
        ("parameters", "reason", "bytes"),
        (
            (some_of([f"`{name}`" for name in sizes]), reason, byte_size(sum(sizes.values())))
            for reason, sizes in by_reason.items()
        ),
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    if body := list(rows):
        for row in (header, ["---"] * len(header), *body):
            yield f"| {' | '.join(map(str, row))} |"


def save_logs(results: SearchResults, folder: Path) -> None:
    assert results.start is not None
    target, run_folder = results.start.target, results.state.folder
    high, low = (dtype_name(precision.weights) for precision in (target.high, target.low))
    baselines = {"baseline": f"all_{high}", "mlp": f"mlp_{low}", "all": f"all_{low}"}
    iterations, times = count(1), Counter[str]()
    for row in results.rows:
        if row.point.role in baselines:
            times[role := row.point.role] += 1
            name = f"baseline_{baselines[role]}{f'_{times[role]}' * (times[role] > 1)}.log"
        else:
            name = f"iter_{next(iterations):03d}_k{len(results.plan(row.point).lowered)}.log"
        if row.trial.job is not None:
            log = run_folder.log(row.trial.job).read_bytes()
            replace_file(run_folder, folder / name, masked(log.decode(errors="replace")))
