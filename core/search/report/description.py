"""What the report of a search, an eval or a follow-up says beyond its summary."""

import json
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator

from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.llama_cpp import BENCH, PERPLEXITY
from mpconsole.core.measure.models import AUTO_CLASSES
from mpconsole.core.measure.protocol import Estimate
from mpconsole.core.measure.provenance import model_version
from mpconsole.core.measure.validation import Validation
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import LLAMA_CPP, run_command
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.loaders import serve_command
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.runs.against import Judgement
from mpconsole.core.runs.exhibits import (
    Block,
    Code,
    Description,
    Items,
    Line,
    Paragraph,
    Section,
    Table,
    Verbatim,
)
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.follow_up import measured_by
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.report.chart import bf16_bytes
from mpconsole.core.search.report.tables import evidence_tables
from mpconsole.core.search.report.text import model_size, smaller
from mpconsole.core.search.results import Results, SearchResults, texts
from mpconsole.core.search.rounded_export import measured_weights
from mpconsole.core.search.study import Config, Row

EMULATED = "That is emulated: it was worked out in PyTorch, and not in the target's own runtime."

_PICKS = {"causal": "next token", "image": "class"}
_MEANINGS = {
    "top1_mean": "how often it picks what the original picks, in percent",
    "top1_p5": "how often it picks what the original picks, in the worst twentieth of the text",
    "kl": "how far its probabilities are from the original's, in nats a token; 0 is identical",
}


def describe_search(results: SearchResults) -> Description:
    best, start = results.best, results.start
    if start is None:
        return Description()
    baselines = [row for row in results.rows if row.point.role != "search"]
    others = [row for row in results.rows if row not in baselines]
    details: list[Section | Table] = []
    result: list[Line] = []
    plan = results.plan(best.point) if best else start
    if best:
        result += _result(results, plan)
        deployment = Section("To deploy it", list(_deployment(results, plan)))
        details += [deployment, _other_figures(results), _levels(plan), _dtypes(plan)]
    details += [
        _frontier(results),
        _trials("Baselines", results, baselines),
        _trials("Trials", results, others),
        _unlowerable(plan),
    ]
    verdict = ""
    if best and results.state.status == "done":
        found = f"The search found a config that meets its goal, to {results.spec.goal_text}."
        if not best.point.rungs:
            found = f"The best config for the goal, to {results.spec.goal_text}, lowers nothing."
        elif size := model_size(results, plan.model_bytes):
            found += (
                f" The model is {smaller(results, plan.model_bytes)} than the baseline that the "
                f"search began from: {size}. "
                f"In bf16 it takes {byte_size(bf16_bytes(plan.inventory))}."
            )
        verdict = f"{found} {in_plain_words(results, best)}"
    return Description(
        verdict,
        result,
        details=details,
        setting=[*_test(results, plan), *_search_setting(results, plan), *_terms(results)],
        versions=list(_versions(results.state, results, plan.inventory)),
    )


def describe_eval(results: EvalResults) -> Description:
    state, best = results.state, results.best
    if results.gate is None:
        return Description()
    plan, given = results.gate.plan, facts.GIVEN_CHECKPOINT.of(state)
    setting = [*_test(results, plan)]
    details: list[Section | Table] = [_other_figures(results)]
    inputs: list[Line] = []
    if given:
        inputs.append(_checkpoint_read(given))
    elif not results.spec.checkpoint:
        setting += [f"Target: {plan.target.name}", *_assumptions(plan)]
        details.append(_dtypes(plan))
    details.append(_trials("Trials", results, results.rows))
    return Description(
        " ".join(_eval_verdict(results, best)) if best else "",
        details=details,
        setting=[*setting, *_terms(results)],
        versions=list(_versions(state, results, plan.inventory)),
        inputs=inputs,
    )


def describe_follow_up(state: RunState) -> Description:
    """What `sample` and the export of a checkpoint have in common."""
    source = state.values["run"]
    if (found := measured_by(state)) is None:
        return Description(setting=[f"The config is that of run {source}, which has been deleted"])
    results, point = found
    plan = results.plan(point)
    versions = list(_versions(state, results, plan.inventory))
    if given := facts.GIVEN_CHECKPOINT.of(results.state):
        return Description(versions=versions, inputs=[_checkpoint_read(given)], source=source)
    setting = [f"The config is that of run {source}, for {plan.target.name}"]
    return Description(details=[_dtypes(plan)], setting=setting, versions=versions, source=source)


def _checkpoint_read(given: Described) -> Line:
    kind = f" ({given.method}, {byte_size(given.bytes)}), with the digest "
    return "Checkpoint: ", Code(given.path), kind, Code(given.digest)


def evidence_of(results: Results, point: LadderPoint) -> list[Table]:
    """A run has it only for its result, and not for its other trials."""
    is_result = results.best is not None and results.study.config(point) is results.best
    return evidence_tables(results, brief=False) if is_result else []


def _eval_verdict(results: EvalResults, best: Config) -> Iterator[str]:
    spec = results.spec
    asked = [f"it keeps {', '.join(spec.require)}"] if spec.require else []
    if spec.tasks:
        asked.append(f"it is not clearly worse than the original on {spec.tasks}")
    if (judgement := Judgement.of(results.state)) and judgement.run:
        asked.append(f"it is not clearly worse than run {judgement.run}")
    if results.state.status == "done" and asked:
        yield f"Good enough by what was asked: {'; '.join(asked)}."
    elif results.state.status == "done":
        yield "Nothing was required of it, so this is a measurement and not a pass."
    if (blame := results.blame) and blame.broken:
        yield f"More than rounding is wrong with {some_of([part.label for part in blame.broken])}."
    elif blame and blame.parts and blame.total and results.state.status == "unmet":
        worst = blame.parts[0]
        yield f"Most to blame is {worst.label}, with {blame.share_text(worst.kl)} of the loss."
    yield in_plain_words(results, best)


def in_plain_words(results: Results, config: Config) -> str:
    """How near the original it is, and who says so."""
    said, spec = [], results.spec
    if "top1_mean" in config.figures and "top1_mean" not in spec.figure:
        said.append(agreement(results.plan(config.point).inventory, config.figures["top1_mean"]))
    if spec.emulated:
        said.append(EMULATED)
    elif spec.runtime:
        said.append(f"That was measured in {LLAMA_CPP}.")
    else:
        said.append("The figures are those that the user's own test printed.")
    return " ".join(said)


def agreement(inventory: Inventory, top1_mean: float) -> str:
    pick = _PICKS.get(inventory.task, "token")
    return f"It picks the same {pick} as the original {top1_mean:.1f} % of the time."


def meaning(name: str) -> str:
    return _MEANINGS.get(name, "")


def _terms(results: Results) -> Iterator[Line]:
    for figure in results.shown:
        if meaning(figure.name) and figure.name not in results.spec.figure:
            yield f"{figure.label} is {meaning(figure.name)}"
    if results.confidence.intervals:
        yield "A range in brackets is a 95 % confidence interval"


def _versions(state: RunState, results: Results, inventory: Inventory) -> Iterator[Line]:
    if modules := results.spec.modules:
        yield "Modules: ", Code(modules)
    else:
        yield model_version(inventory)
    if estimate := state.fact("estimate", Estimate):
        yield f"The emulator ran on: {estimate.device}"


def dtype_name(dtype: str) -> str:
    """As tt-xla spells it, where it does."""
    number = number_format(dtype)
    return number.tt_xla or number.short


def toolchain_level_names(plan: Plan) -> list[str]:
    dtypes = [dtype_name(level.weights) for level in plan.levels]
    return dtypes if len(set(dtypes)) == len(dtypes) else level_names(plan.levels)


def _test(results: Results, plan: Plan) -> Iterator[Line]:
    spec = results.spec
    text = Code(spec.corpora[0]) if spec.corpora else "the default text"
    if spec.emulated and spec.protocol == "tt-xla":
        yield "Test: the emulator, on the one window of tt-xla's own test"
    elif spec.emulated and plan.inventory.task == "image":
        yield "Test: the emulator, on the images in ", text
    elif spec.emulated:
        yield (
            "Test: the emulator, on windows of ",
            text,
            ". Each has its own text, so TOP1 p5 is harsher than that of a device test with one "
            "prompt: do not compare them",
        )
    elif spec.runtime:
        yield f"Test: {PERPLEXITY} on windows of ", text, f", and {BENCH}"
    else:
        yield "Test: ", Code(spec.device_name)
    for corpus in spec.corpora[1:] if spec.emulated else ():
        yield "The result is also measured on ", Code(corpus)


def _search_setting(results: SearchResults, plan: Plan) -> Iterator[Line]:
    spec = results.spec
    yield f"Goal: {spec.goal_text}"
    if (threshold := results.threshold) is not None:
        side = "at least" if results.goal.figure.higher else "at most"
        yield f"Threshold: {spec.metric_name} {side} {_figure(results, threshold)}"
    formats = " to ".join(toolchain_level_names(plan))
    rounding = "compensated" if spec.round else "plain"
    yield f"Target: {plan.target.name}, {formats}, {rounding} rounding"
    if tokens := facts.FITTED_TOKENS.of(results.state):
        yield f"The rounding was fitted to {tokens:,} tokens"
    if spec.shards > 1:
        yield f"Tensor-parallel shards: {spec.shards}"
    yield from _assumptions(plan)
    yield f"Weights: {len(plan.weights)}, in {len(plan.groups)} groups"
    scored_by = facts.SCORED_BY.of(results.state)
    scores = f"with scores from {scored_by}" if scored_by else "without scores"
    yield f"Strategy: {spec.strategy}, {scores}"


def _assumptions(plan: Plan) -> Iterator[Line]:
    for name, value in plan.target.assumes.items():
        yield "The config assumes the option ", Code(f"{name}={json.dumps(value)}")


def _result(results: SearchResults, plan: Plan) -> Iterator[Line]:
    """What the summary does not say."""
    counted = "elements" if plan.inventory.sized else "modules"
    yield f"Best k: {len(plan.lowered)} weights, {100 * plan.lowered_share:.1f} % of the {counted}"
    if real := results.as_device:
        yield f"The device's products: {real.math}"
    if plan.chosen_levels and plan.target.kv_cache and plan.inventory.kv_elements:
        yield f"KV cache: {plan.target.kv_cache}"
    if model_size(results, plan.model_bytes):
        yield (
            f"Of the weights that can be lowered: {100 * plan.saving:.1f} % less than "
            f"all-{toolchain_level_names(plan)[0]}, from {byte_size(plan.high_bytes)} "
            f"to {byte_size(plan.bytes)}"
        )


def _deployment(results: SearchResults, plan: Plan) -> Iterator[Block]:
    state, target = results.state, plan.target
    paths, written = facts.PATHS.of(state), facts.CHECKPOINT.of(state)
    if not (paths and written):
        return
    config = Code(paths.config)
    if target.writes_gguf:
        whole = "The GGUF file holds all that was measured. "
        yield Paragraph((whole, config, " has only its types, for llama-quantize."))
        yield Verbatim(run_command(written.folder))
    elif not (weights := measured_weights(state)):
        gone = " no longer holds the weights that were measured. "
        rerun = Code(f"mpconsole rerun {state.id}")
        yield Paragraph((Code(written.folder), gone, rerun, " makes them again."))
    elif target.packs_rounded(plan.levels[-1].weights):
        yield Paragraph(
            "The checkpoint holds all that was measured. The recipe alone would round plainly."
        )
        yield Verbatim(serve_command(plan, str(weights), results.spec.shards))
    else:
        cache = f"{written.folder}-cache-{written.digest}"
        yield from loading_with_config(plan, results.spec.model, str(weights), config, cache)


def loading_with_config(
    plan: Plan, model: str, folder: str, config: str, cache: str
) -> Iterator[Block]:
    """How to deploy rounded weights that the toolchain has yet to cast."""
    target = plan.target
    both = ". The gain needs both. Make any reference outputs from the original model."
    load = "Load the checkpoint in place of "
    yield Paragraph((load, Code(model), ", and apply ", Code(config), both))
    if target.model_variable:
        yield Verbatim(f"export {target.model_variable}={shlex.quote(folder)}")
    else:
        auto = AUTO_CLASSES[plan.inventory.task]
        yield Verbatim(f"{auto}.from_pretrained({json.dumps(folder, ensure_ascii=False)})")
    if target.weight_cache_variable:
        yield Verbatim(f"export {target.weight_cache_variable}={shlex.quote(cache)}")
        yield Paragraph(
            "That cache never notices other weights, so its name here follows the checkpoint's."
        )


def _figure(results: SearchResults, value: float) -> str:
    figure = results.goal.figure
    return f"{figure.text(value)} %" if figure.percent else figure.text(value)


def _titled(title: str, results: Results) -> str:
    return f"{title} (emulated)" if results.spec.emulated else title


def held_out_figures(found: Validation) -> dict[str, str]:
    return {"top1_mean": str(found.top1_mean), "top1_p5": str(found.top1_p5), "kl": found.kl_text}


def held_out_lines(found: Validation, told: Collection[str] = ()) -> list[Line]:
    lines: list[Line] = [
        f"{figure_named(name).label}: {text}. That is {meaning(name)}"
        for name, text in held_out_figures(found).items()
        if name not in told
    ]
    if found.general_kl is not None:
        lines.append(f"KL on the general text: {found.general_kl:.4f}")
    return lines


def _other_figures(results: Results) -> Section:
    blocks: list[Block] = []
    found, shown = results.validation, {figure.name for figure in results.shown}
    if found and (lines := held_out_lines(found, shown & results.confidence.intervals.keys())):
        basis = f"On {found.windows} windows that no score has seen, with 95 % confidence intervals"
        blocks = [Paragraph(f"{basis}:"), Items(lines)]
    return Section(_titled("Other figures", results), blocks)


def _levels(plan: Plan) -> Table:
    is_told = plan.chosen_levels and not plan.target.writes_gguf  # whose levels are its dtypes
    levels = zip(plan.levels, plan.by_level().values(), strict=True) if is_told else ()
    rows = [(Code(level.short), str(len(own))) for level, own in levels]
    return Table("Weights by level", ("level", "weights"), rows)


def _frontier(results: SearchResults) -> Table:
    frontier = results.frontier if len(results.frontier) > 1 else []
    figures = list(dict.fromkeys([*results.shown, *results.costs]))
    export = f"mpconsole export {results.state.id} --trial N"
    return Table(
        _titled("Frontier", results),
        ("N", *map(results.label, figures), "verdict"),
        [
            (str(config.row.number), *texts(config.values, figures), _verdict(results, config))
            for config in frontier
        ],
        f"No other measured config beats these. `{export}` writes one.",
    )


def _verdict(results: SearchResults, config: Config) -> str:
    """Of all its trials."""
    verdict = results.verdict(config.row)
    if verdict not in ("PASS", "FAIL"):
        return verdict
    if results.is_unproven(config):
        return "unproven"
    return "FAIL" if results.misses(config) else "PASS"


def _dtypes(plan: Plan) -> Table:
    rows = [
        (
            dtype_name(dtype),
            str(len(weights)),
            f"{100 * sum(weight.elements for weight in weights) / plan.elements:.1f} %",
            byte_size(sum(map(plan.bytes_of, weights))),
        )
        for dtype, weights in plan.by_dtype().items()
        if plan.inventory.sized
    ]
    return Table("Weights by dtype", ("dtype", "weights", "share of elements", "bytes"), rows)


def _trials(title: str, results: Results, rows: list[Row]) -> Table:
    on_windows = any(row.reading.windows for row in rows)
    return Table(
        _titled(title, results),
        (
            "N",
            "trial",
            "weights lowered",
            "share",
            *map(results.label, results.shown),
            *(["windows"] if on_windows else []),
            "verdict",
            "time",
        ),
        [
            (
                str(row.number),
                row.trial.label,
                str(extent.lowered_weights),
                f"{100 * extent.lowered_share:.1f} %",
                *texts(row.reading.figures, results.shown),
                *([str(len(row.reading.windows or ()) or "")] if on_windows else []),
                results.verdict(row),
                "reused" if row.trial.reused else clock(row.trial.seconds),
            )
            for row, extent in ((row, results.extent(row.point)) for row in rows)
        ],
    )


def _unlowerable(plan: Plan) -> Table:
    by_reason: dict[str, dict[str, float]] = defaultdict(dict)
    for other in plan.inventory.unlowerable:
        by_reason[other.reason][other.name] = other.bytes
    for weight in plan.unreachable:
        by_reason[f"out of {plan.target.name}'s reach"][weight.name] = plan.bytes_of(weight)
    rows = [
        (Code(some_of(list(sizes))), reason, byte_size(sum(sizes.values())))
        for reason, sizes in by_reason.items()
    ]
    return Table("What cannot be lowered", ("parameters", "reason", "bytes"), rows)
