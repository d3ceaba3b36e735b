"""A checkpoint's model card: what was done to it, and what it lost.

Cards get published, so one names no path of this host, no command of the user's and no secret.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mpconsole.core.measure.blame_report import blame_tables
from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.corpus import corpus_source
from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.models import is_folder
from mpconsole.core.measure.protocol import Checkpoint
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import run_command
from mpconsole.core.precision.loaders import loader_warnings, serve_command
from mpconsole.core.precision.plan import Plan
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.exhibits import (
    Block,
    Code,
    Items,
    Line,
    Paragraph,
    Section,
    Table,
    Verbatim,
)
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.report.contents import secrets_mask, sentence
from mpconsole.core.runs.report.page import Page
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.paths import PACKED
from mpconsole.core.search.report.chart import bf16_bytes, sizes_chart
from mpconsole.core.search.report.description import (
    EMULATED,
    agreement,
    evidence_of,
    held_out_figures,
    in_plain_words,
    loading_with_config,
    meaning,
)
from mpconsole.core.search.report.text import with_interval
from mpconsole.core.search.results import Results
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.tasks import task_tables

_PIPELINES = {"causal": "text-generation", "masked": "fill-mask", "image": "image-classification"}
_PACKAGES = ("mpconsole", "torch", "transformers")  # on which the figures depend
_FOLDERS = re.compile(r"(?<![\w.:/~-])~?/(?:[^\s/]+/)+")  # those of an absolute path


@dataclass(frozen=True)
class Subject:
    """A checkpoint, with the runs that know of it."""

    state: RunState  # the run that wrote it, or was given it
    results: Results  # of that run, or of the one whose config it packed
    point: LadderPoint
    checkpoint: Checkpoint | Described

    @cached_property
    def plan(self) -> Plan:
        return self.results.plan(self.point)

    @property
    def path(self) -> Path:
        held = self.checkpoint
        return Path(held.path if isinstance(held, Described) else held.folder)

    @property
    def is_gguf(self) -> bool:
        held = self.checkpoint
        return held.is_gguf if isinstance(held, Described) else self.plan.target.writes_gguf

    @property
    def is_follow_up(self) -> bool:
        return self.state.id != self.results.state.id

    @property
    def needs_config(self) -> bool:
        """Whether it holds only rounded values, which the toolchain has yet to cast."""
        if isinstance(self.checkpoint, Described) or self.is_gguf or self.is_follow_up:
            return False
        return not self.plan.target.packs_rounded(self.plan.levels[-1].weights)

    @property
    def form(self) -> str:
        if isinstance(self.checkpoint, Described):
            return self.checkpoint.method
        if self.needs_config:
            return self.plan.target.name
        return "GGUF" if self.is_gguf else PACKED

    @property
    def size(self) -> int:
        return (self.plan.model_bytes or 0) if self.needs_config else self.checkpoint.bytes

    @property
    def base_model(self) -> str:
        inventory = self.plan.inventory
        return inventory.name if is_folder(inventory.model) else inventory.model


def card_page(subject: Subject, licence: Mapping[str, object]) -> Page:
    inventory, results = subject.plan.inventory, subject.results
    parts: list[Section | Table] = [
        Section("What was done to it", [Items(list(_method(subject)))]),
        _formats(subject),
        _loss(subject),
        *evidence_of(results, subject.point),
        *task_tables(results.state),
        *_worst_parts(results),
        Section("How to run it", list(_serving(subject))),
        Section("How it was measured", [Items(list(_measurement(subject)))]),
        Section("Licence", [Paragraph(_licence(subject, licence))]),
    ]
    return Page(
        f"{inventory.name}, quantised ({subject.form})",
        [Paragraph(" ".join(_opening(subject)))],
        sizes_chart(inventory, subject.size),
        parts,
        _public(subject),
        _front_matter(subject, licence),
    )


def _worst_parts(results: Results) -> list[Table]:
    """As a command prints them. The report has the whole blame."""
    printed = (table for table in blame_tables(results.blame) if table.brief)
    return [replace(table, rows=table.rows[: table.brief]) for table in printed]


def _front_matter(subject: Subject, licence: Mapping[str, object]) -> dict[str, object]:
    """The hub refuses a `base_model` that is not one of its own."""
    inventory, fields = subject.plan.inventory, dict[str, object]()
    if not is_folder(inventory.model):
        fields |= {"base_model": inventory.model, "base_model_relation": "quantized"}
    if inventory.task in _PIPELINES:
        fields["pipeline_tag"] = _PIPELINES[inventory.task]
    form = re.match(r"[\w. -]*", subject.form.lower())
    tags = ("quantized", form and "-".join(form[0].split()), "mpconsole")
    return {**fields, **licence, "tags": list(filter(None, tags))}


def _opening(subject: Subject) -> Iterator[str]:
    state, results = subject.state, subject.results
    before = bf16_bytes(subject.plan.inventory)
    once = " once its config is applied" if subject.needs_config else ""
    yield (
        f"This is {subject.base_model}, quantised. It takes {byte_size(subject.size)}{once}, "
        f"where the original takes {byte_size(before)} in bf16."
    )
    if subject.is_follow_up and (held_out := facts.VALIDATION.of(state)):
        yield f"{agreement(subject.plan.inventory, held_out.top1_mean.value)} {EMULATED}"
    elif results.best:
        yield in_plain_words(results, results.best)
    config = results.study.config(subject.point)
    misses = results.misses(config) if config and config.measured else []
    if results.state.kind == "eval" and results.state.status == "unmet":
        misses = [results.state.reason]  # which has the misses of its tasks too
    if misses:
        yield f"It does not meet what was asked of it: {'; '.join(misses)}."
    if (blame := results.blame) and blame.broken:
        yield f"More than rounding is wrong with {len(blame.broken)} of its parts."


def _method(subject: Subject) -> Iterator[Line]:
    results, plan, held = subject.results, subject.plan, subject.checkpoint
    spec, inventory = results.spec, plan.inventory
    revision = () if is_folder(inventory.model) else (", revision ", Code(inventory.revision))
    yield "Base model: ", Code(subject.base_model), *revision
    if isinstance(held, Described):
        yield f"Format: {held.method}, as its own files declare it"
        yield "mpconsole only measured it, and does not know what text its maker fitted it to"
        if held.kv_cache:
            yield f"KV cache: {held.kv_cache}"
        yield from map(sentence, held.notes)
        return
    if isinstance(spec, SearchSpec):
        yield (
            f"Method: mpconsole searched for each matrix's format for {plan.target.name}, "
            f"with the goal to {spec.goal_text}"
        )
    else:
        yield f"Method: each matrix has the format that a config gave it, for {plan.target.name}"
    if isinstance(spec, SearchSpec) and spec.round:
        tokens = facts.FITTED_TOKENS.of(results.state)
        amount = f"{tokens:,} tokens" if tokens else "text"
        own = "" if spec.effort == "quick" else ", and of the model's own writing if that ran short"
        yield (
            "Rounding: compensated, so that later columns make up for each one's error. "
            f"It was fitted to {amount} of {_text_name(results.state)}{own}"
        )
    else:
        yield "Rounding: plain, with no compensation for errors"
    if subject.needs_config:
        yield f"Its files take {byte_size(held.bytes)}, as they keep the original's dtypes"


def _formats(subject: Subject) -> Table:
    held, plan = subject.checkpoint, subject.plan
    if isinstance(held, Described):
        counts = Counter(map(str, held.formats.values()))
    else:
        counts = Counter(_format_name(plan, weight.name) for weight in plan.weights)
    rows = [(Code(name), str(count)) for name, count in counts.most_common()]
    casts_inputs = any("/" in name for name in counts)
    note = "The format after a slash is that of a matrix's inputs." if casts_inputs else ""
    return Table("Formats", ("format", "matrices"), rows, note)


def _format_name(plan: Plan, weight: str) -> str:
    precision = plan.precisions[weight]
    weights, inputs = number_format(precision.weights), number_format(precision.activations)
    if inputs.bits >= 16 or plan.target.writes_gguf:  # llama.cpp casts inputs as it sees fit
        return weights.short
    return f"{weights.short}/{inputs.short}"


def _loss(subject: Subject) -> Table:
    """A packed checkpoint is measured as it is written, and always on the emulator."""
    results, best = subject.results, subject.results.best
    held_out = facts.VALIDATION.of(subject.state)
    figures = held_out_figures(held_out) if held_out else {}
    source = f"{held_out.windows} windows" if held_out else ""
    if best and not subject.is_follow_up:
        source = best.basis
        for figure in results.shown:
            if figure.name in best.figures and figure.name not in figures:
                figures[figure.name] = with_interval(results, figure)
    own = () if subject.is_follow_up else results.spec.figure
    rows = [
        (figure_named(name).label, text, "" if name in own else meaning(name))
        for name, text in figures.items()
    ]
    if held_out and held_out.general_kl is not None:
        rows.append(("KL on general text", f"{held_out.general_kl:.4f}", "text of other kinds"))
    is_emulated = subject.is_follow_up or results.spec.emulated
    return Table(
        "What it lost (emulated)" if is_emulated else "What it lost",
        ("figure", "value", "meaning"),
        rows,
        f"From {source}. A range in brackets is a 95 % confidence interval.",
    )


def _serving(subject: Subject) -> Iterator[Block]:
    plan, held, results = subject.plan, subject.checkpoint, subject.results
    if subject.is_gguf:
        yield Verbatim(run_command(subject.path.name))
        return
    if isinstance(held, Described):
        yield Paragraph(
            f"It needs a runtime that loads its format, {held.method}. This line, for vLLM in its "
            "folder, was not tried."
        )
        yield Verbatim("vllm serve .")
        return
    yield Paragraph("What follows is to be run in this folder.")
    if subject.needs_config and (paths := facts.PATHS.of(results.state)):
        config, cache = Path(paths.config).name, f"cache-{held.digest}"
        folder = f"../{subject.path.name}" if plan.target.model_variable else "."
        yield from loading_with_config(plan, subject.base_model, folder, config, cache)
    else:
        yield Verbatim(serve_command(plan, ".", results.spec.shards))
        yield Items([sentence(warning) for warning in loader_warnings(plan)])


def _measurement(subject: Subject) -> Iterator[Line]:
    state, spec = subject.state, subject.results.spec
    if (intake := Intake.of(state)) and (subject.is_follow_up or not spec.has_own_test):
        window = f"windows of {spec.window_tokens} tokens" if intake.tokens else "a sample"
        yield f"Text: {window} from {_text_name(state)}, with the digest ", Code(intake.digest)
    if confirmation := facts.CONFIRMATION.of(state):
        yield str(confirmation)
    if digest := subject.checkpoint.digest:
        yield "mpconsole's digest of these weights: ", Code(digest)
    versions = [f"{name} {state.toolchain[name]}" for name in _PACKAGES if name in state.toolchain]
    if versions:
        yield f"Versions: {', '.join(versions)}"


def _text_name(state: RunState) -> str:
    intake = Intake.of(state)
    if intake is None:
        return "the corpus"
    if Path(intake.name).is_absolute():
        return Path(intake.name).name
    return intake.name.replace("the default text", "mpconsole's default text")


def _licence(subject: Subject, licence: Mapping[str, object]) -> str:
    if name := licence.get("license_name") or licence.get("license"):
        names = ", ".join(map(str, name)) if isinstance(name, list) else name
        return f"That of {subject.base_model}: {names}."
    return f"That of {subject.base_model}. Its name was not found, so look it up there."


def _public(subject: Subject) -> Callable[[str], str]:
    """Masks the secrets of both runs, and leaves only the last part of each path."""
    states = (subject.state, subject.results.state)
    masks = [secrets_mask(state) for state in states]
    spec = subject.results.spec
    # By their names too, since these may be relative, or have spaces in them.
    local = [each for each in spec.corpora if Path(corpus_source(each, spec.workdir)).is_absolute()]
    if is_folder(subject.plan.inventory.model):
        local.append(spec.model)
    paths = {*local, *(str(spec.path(each)) for each in local), str(subject.path)}

    def public(text: str) -> str:
        for mask in masks:
            text = mask(text)
        for path in sorted(paths, key=len, reverse=True):
            if "/" in path.strip("/"):
                text = text.replace(path, spec.path(path).name)
        return _FOLDERS.sub("", text)

    return public
