"""A search's result for people to keep: the Markdown report."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator

from mpconsole.core.files.markdown import code, code_block, plain, table
from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.llama_cpp import BENCH, PERPLEXITY
from mpconsole.core.measure.models import AUTO_CLASSES
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import run_command
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.loaders import serve_command
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.results import repeat_command
from mpconsole.core.runs.secrets import masked
from mpconsole.core.search import facts
from mpconsole.core.search.report.reasons import why_not_the_best_looking
from mpconsole.core.search.report.text import assurance, model_size, smaller, with_interval
from mpconsole.core.search.results import SearchResults, texts
from mpconsole.core.search.rounded_export import measured_weights
from mpconsole.core.search.study import Config, Row


def report_text(results: SearchResults) -> str:
    assert results.best is not None
    plan = results.plan(results.best.point)
    emulated = " (emulated)" if results.spec.emulated else ""
    baselines = [row for row in results.rows if row.point.role != "search"]
    sections = {
        f"# Lowering search: {_text(results.spec.model_name)}": _setting(results, plan),
        f"## Result{emulated}": _result(results, results.best, plan),
        "## To deploy it": _deployment(results, plan),
        "## Warnings": (f"- {_text(warning)}" for warning in results.state.warnings),
        f"## Other figures{emulated}": _other_figures(results),
        "## Weights by level": _levels(plan),
        "## Weights by dtype": _dtypes(plan),
        f"## Frontier{emulated}": _frontier(results),
        f"## Baselines{emulated}": _trials(results, baselines),
        f"## Trials{emulated}": _trials(results, [r for r in results.rows if r not in baselines]),
        "## What cannot be lowered": _unlowerable(plan),
        "## To repeat it": [code_block(repeat_command(results.state))],
    }
    bodies = {heading: "\n".join(lines) for heading, lines in sections.items()}
    return masked("\n".join(f"{heading}\n\n{body}\n" for heading, body in bodies.items() if body))


def _text(words: str) -> str:
    """Masked first, since a secret is no longer known once it is escaped."""
    return plain(masked(words))


def dtype_name(dtype: str) -> str:
    """As tt-xla spells it, where it does."""
    number = number_format(dtype)
    return number.tt_xla or number.short


def _setting(results: SearchResults, plan: Plan) -> Iterator[str]:
    spec, target = results.spec, plan.target
    if spec.modules:
        yield f"- Modules: {code(spec.modules)}"
    else:
        yield f"- Model: {code(spec.model)}, revision {code(plan.inventory.revision[:12])}"
    if spec.emulated and spec.protocol == "tt-xla":
        yield "- Test: the emulator, on the one window of tt-xla's own test"
    elif spec.emulated and plan.inventory.task == "image":
        yield f"- Test: the emulator, on the images in {code(spec.corpus or '')}"
    elif spec.emulated:
        yield (
            "- Test: the emulator, on windows of "
            f"{code(spec.corpus) if spec.corpus else 'the default text'}. Each has its own text, "
            "so this p5 is harsher than that of a device test with one prompt: do not compare them"
        )
    elif spec.runtime:
        text = code(spec.corpus) if spec.corpus else "the default text"
        yield f"- Test: {PERPLEXITY} on windows of {text}, and {BENCH}"
    else:
        yield f"- Test: {code(masked(spec.device_name))}"
    if intake := Intake.of(results.state):
        yield f"- Corpus: {_text(str(intake))}"
    yield f"- Goal: {_text(spec.goal_text)}"
    if (threshold := results.threshold) is not None:
        side = "at least" if results.goal.figure.higher else "at most"
        yield f"- Threshold: {_text(spec.metric_name)} {side} {_figure(results, threshold)}"
    formats = " to ".join(toolchain_level_names(plan))
    rounding = "compensated" if spec.round else "plain"
    yield f"- Target: {_text(target.name)}, {formats}, {rounding} rounding"
    if tokens := facts.FITTED_TOKENS.of(results.state):
        yield f"- The rounding was fitted to {tokens:,} tokens"
    if spec.shards > 1:
        yield f"- Tensor-parallel shards: {spec.shards}"
    if options := [code(f"{name}={json.dumps(value)}") for name, value in target.assumes.items()]:
        yield f"- The config assumes these options: {', '.join(options)}"
    yield f"- Weights: {len(plan.weights)}, in {len(plan.groups)} groups"
    scored_by = facts.SCORED_BY.of(results.state)
    scores = f"with scores from {_text(scored_by)}" if scored_by else "without scores"
    yield f"- Strategy: {spec.strategy}, {scores}"


def toolchain_level_names(plan: Plan) -> list[str]:
    dtypes = [dtype_name(level.weights) for level in plan.levels]
    return dtypes if len(set(dtypes)) == len(dtypes) else level_names(plan.levels)


def _result(results: SearchResults, best: Config, plan: Plan) -> Iterator[str]:
    counted = "elements" if plan.inventory.sized else "modules"
    share = f"{100 * plan.lowered_share:.1f} % of the {counted}"
    yield f"- Best k: {len(plan.lowered)} weights, {share}"
    for figure in results.shown:
        if figure.name in best.figures:
            yield f"- {_text(results.label(figure))}: {with_interval(results, figure)}"
    for sentence in filter(None, (assurance(results), why_not_the_best_looking(results))):
        yield f"- {_text(sentence[0].upper() + sentence[1:])}"
    if confirmation := facts.CONFIRMATION.of(results.state):
        yield f"- {confirmation}"
    if real := results.as_device:
        yield f"- The device's products: {real.math}"
    if plan.chosen_levels and plan.target.kv_cache and plan.inventory.kv_elements:
        yield f"- KV cache: {plan.target.kv_cache}"
    if size := model_size(results, plan):
        yield f"- The whole model: {size}, {smaller(results, plan)}"
        yield (
            f"- Of the weights that can be lowered: {100 * plan.saving:.1f} % less than "
            f"all-{toolchain_level_names(plan)[0]}, from {byte_size(plan.high_bytes)} "
            f"to {byte_size(plan.bytes)}"
        )


def _deployment(results: SearchResults, plan: Plan) -> Iterator[str]:
    state, target = results.state, plan.target
    paths, written = facts.PATHS.of(state), facts.CHECKPOINT.of(state)
    if not (paths and written):
        return
    if target.writes_gguf:
        yield "The GGUF file holds all that was measured."
        yield f"{code(paths.config)} has only its types, for llama-quantize.\n"
        yield code_block(run_command(written.folder))
        return
    if not (weights := measured_weights(state)):
        yield f"{code(written.folder)} no longer holds the weights that were measured."
        yield f"`mpconsole rerun {state.id}` makes them again."
        return
    if target.packs_rounded(plan.levels[-1].weights):
        yield "The checkpoint holds all that was measured. The recipe alone would round plainly.\n"
        yield code_block(serve_command(plan, str(weights), results.spec.shards))
        return
    model, config = code(results.spec.model), code(paths.config)
    yield f"Load the checkpoint in place of {model}, and apply {config}."
    yield "The gain needs both. Make any reference outputs from the original model.\n"
    if target.model_variable:
        yield code_block(f"export {target.model_variable}={shlex.quote(str(weights))}")
    else:
        auto = AUTO_CLASSES[plan.inventory.task]
        yield code_block(f"{auto}.from_pretrained({json.dumps(str(weights), ensure_ascii=False)})")
    if target.weight_cache_variable:
        fresh = shlex.quote(f"{written.folder}-cache-{written.digest}")
        yield code_block(f"export {target.weight_cache_variable}={fresh}")
        yield "\nThat cache never notices other weights, so its name here follows the checkpoint's."


def _figure(results: SearchResults, value: float) -> str:
    figure = results.goal.figure
    return f"{figure.text(value)} %" if figure.percent else figure.text(value)


def _other_figures(results: SearchResults) -> Iterator[str]:
    if not (found := results.validation):
        return
    yield f"On {found.windows} windows that no score has seen, with 95 % confidence intervals:\n"
    lines = {"top1_mean": found.top1_mean, "top1_p5": found.top1_p5, "kl": found.kl_text}
    for name, text in lines.items():
        if name not in results.confidence.intervals:
            yield f"- {figure_named(name).label}: {text}"
    if found.general_kl is not None:
        yield f"- KL on the general text: {found.general_kl:.4f}"


def _levels(plan: Plan) -> Iterator[str]:
    is_told = plan.chosen_levels and not plan.target.writes_gguf  # whose levels are its dtypes
    levels = zip(plan.levels, plan.by_level().values(), strict=True) if is_told else ()
    return table(("level", "weights"), ((code(level.short), len(own)) for level, own in levels))


def _frontier(results: SearchResults) -> Iterator[str]:
    if not results.frontier[1:]:
        return
    figures = list(dict.fromkeys([*results.shown, *results.costs]))
    export = f"mpconsole export {results.state.id} --trial N"
    yield f"No other measured config beats these. `{export}` writes one.\n"
    yield from table(
        ("N", *map(_text, map(results.label, figures)), "verdict"),
        (
            (config.row.number, *texts(config.values, figures), _verdict(results, config))
            for config in results.frontier
        ),
    )


def _verdict(results: SearchResults, config: Config) -> str:
    """Of all its trials."""
    verdict = results.verdict(config.row)
    if verdict not in ("PASS", "FAIL"):
        return _text(verdict)
    if results.is_unproven(config):
        return "unproven"
    return "FAIL" if results.misses(config) else "PASS"


def _dtypes(plan: Plan) -> Iterator[str]:
    return table(
        ("dtype", "weights", "share of elements", "bytes"),
        (
            (
                dtype_name(dtype),
                len(weights),
                f"{100 * sum(weight.elements for weight in weights) / plan.elements:.1f} %",
                byte_size(sum(map(plan.bytes_of, weights))),
            )
            for dtype, weights in plan.by_dtype().items()
            if plan.inventory.sized
        ),
    )


def _trials(results: SearchResults, rows: list[Row]) -> Iterator[str]:
    on_windows = any(row.reading.windows for row in rows)
    return table(
        (
            "N",
            "trial",
            "weights lowered",
            "share",
            *map(_text, map(results.label, results.shown)),
            *(["windows"] if on_windows else []),
            "verdict",
            "time",
        ),
        (
            (
                row.number,
                row.trial.label,
                len(plan.lowered),
                f"{100 * plan.lowered_share:.1f} %",
                *texts(row.reading.figures, results.shown),
                *([len(row.reading.windows or ()) or ""] if on_windows else []),
                _text(results.verdict(row)),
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
    return table(
        ("parameters", "reason", "bytes"),
        (
            (some_of([code(name) for name in sizes]), _text(reason), byte_size(sum(sizes.values())))
            for reason, sizes in by_reason.items()
        ),
    )
