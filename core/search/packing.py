"""`export --format compressed-tensors` or `gguf`: a run that writes and measures one."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.preflight import check_checkpoint_folder, check_packer
from mpconsole.core.measure.protocol import Estimate
from mpconsole.core.measure.reading import Windows
from mpconsole.core.precision.exports.convert import render
from mpconsole.core.precision.exports.vllm import split_merges
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import LLAMA_CPP, run_command
from mpconsole.core.precision.loaders import loader_warnings, serve_command
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.inputs import Input, stored_inputs
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind, NeedsRerun
from mpconsole.core.runs.progress import Schedule
from mpconsole.core.runs.results import export_formats
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.card_files import card_export, card_files, card_formats, write_card
from mpconsole.core.search.follow_up import FollowUpSpec, Source, changes_for_target, measured_by
from mpconsole.core.search.gguf_result import check_in_llama_cpp, write_gguf
from mpconsole.core.search.paths import GGUF, PACKED, card_beside, check_gguf_file
from mpconsole.core.search.report.chart import sizes_chart
from mpconsole.core.search.report.description import (
    EMULATED,
    describe_follow_up,
    evidence_of,
    held_out_lines,
)

_PACKING = "packing"
_SERVE = "serve_command"  # a run's fact


def _schedule(estimate: Estimate) -> Schedule:
    """The file is written, and then measured beside the original."""
    return {_PACKING: estimate.saving_seconds + 2 * estimate.trial_seconds}


class PackSpec(FollowUpSpec, frozen=True, kw_only=True, tag="pack"):
    to: Annotated[str, About("The checkpoint's folder, or the GGUF file.", "PATH")]
    format: Annotated[Literal["compressed-tensors", "gguf"], About("What to write.")] = (
        "compressed-tensors"
    )


def pack_spec(state: RunState, format: str, to: str, trial: int | None) -> PackSpec | None:
    if not format and to.lower().endswith(f".{GGUF}"):
        format = GGUF
    if format not in (PACKED, GGUF):
        return None
    spec = build_spec(PackSpec, {"run": state.id, "trial": trial, "to": ".", "format": format})
    _packable(spec)
    place = export_formats(state)[format]
    if trial:
        stem, suffix = (place.stem, place.suffix) if format == GGUF else (place.name, "")
        place = place.with_name(f"{stem}.trial-{trial}{suffix}")
    if to and format == GGUF and (to.endswith("/") or user_path(to).is_dir()):
        place = user_path(to) / place.name
    elif to:
        place = user_path(to)
    return replace(spec, to=str(place), workdir=str(user_path("")))


class PackKind(Kind[PackSpec]):
    spec_type = PackSpec

    def check(self, spec: PackSpec) -> PackSpec:
        source = _packable(spec)
        if spec.format == GGUF:
            check_gguf_file(spec.path(spec.to))
        else:
            check_checkpoint_folder(spec.path(spec.to))
            if not source.spec.remote:
                check_packer()
        return source.settled(spec)

    def inputs(self, spec: PackSpec) -> list[Input]:
        """Its source's are its own, such as the file that the converter wrote."""
        return [*super().inputs(spec), *stored_inputs(find_folder(spec.run))]

    def destinations(self, spec: PackSpec) -> list[Path]:
        card = [card_beside(spec.path(spec.to))] if spec.format == GGUF else []
        return [*super().destinations(spec), *card]

    async def drive(self, spec: PackSpec, run: Run) -> Ended:
        from mpconsole.core.measure.resampling import validation  # only the runner pays for NumPy

        source, folder = Source.of(spec), spec.path(spec.to)
        await run.lock_file(folder)
        if source.state.status not in ("done", "unmet"):
            run.warn(f"run {spec.run} is unfinished, so it may yet find a better config")
        plan, (emulator, rounding) = source.plan, await source.emulator(run, _schedule)
        run.progress(_PACKING, 0, 1)
        if spec.format == GGUF:
            if source.spec.emulated and source.spec.confirm:
                await check_in_llama_cpp(run, emulator, plan, rounding)
            await write_gguf(run, emulator, plan, rounding, folder)
            run.note(_SERVE, run_command(str(folder)))
        else:
            for warning in loader_warnings(plan):
                run.warn(warning)
            facts.CHECKPOINT.note(run, await emulator.pack(plan, rounding, folder))
            run.note(_SERVE, serve_command(plan, str(folder), source.spec.shards))
        measured = await emulator.measure("measuring", emulator.measure_request(plan, rounding))
        windows = Windows.joined(measured, source.spec.scored_tokens)
        facts.VALIDATION.note(run, validation(windows, figure_named("kl")))
        await write_card(run, done := Ended(status="done"))
        return done

    def title(self, spec: PackSpec) -> str:
        return f"run {spec.run} as {spec.format}"

    def document(self, state: RunState) -> dict[str, Any]:
        written = facts.CHECKPOINT.of(state)
        return {
            "source": state.values["run"],
            "files": [written.folder] if written else [],
            "checkpoint": written and written.folder,
            "serve": state.fact(_SERVE, str),
            "emulated": True,
            "holdout": facts.VALIDATION.of(state),
            "confirmation": facts.CONFIRMATION.of(state),
        }

    def summary(self, state: RunState) -> list[str]:
        written, held_out = (
            facts.CHECKPOINT.of(state),
            facts.VALIDATION.of(state),
        )
        if not (written and held_out):
            return []
        lines = [f"{byte_size(written.bytes)} packed; KL {held_out.kl_text}, emulated"]
        if confirmation := facts.CONFIRMATION.of(state):
            lines.append(str(confirmation))
        if command := state.fact(_SERVE, str):
            lines.append(f"`{command}` runs it as measured")
        return lines

    def tables(self, state: RunState) -> list[Table]:
        """Its source's, which the command that packs need not print again."""
        source = measured_by(state)
        tables = evidence_of(*source) if source else []
        return [dataclasses.replace(table, brief=0) for table in tables]

    def chart(self, state: RunState) -> Bars | None:
        written, source = facts.CHECKPOINT.of(state), measured_by(state)
        if not (written and source):
            return None
        results, point = source
        return sizes_chart(results.plan(point).inventory, written.bytes)

    def describe(self, state: RunState) -> Description:
        written, held_out = facts.CHECKPOINT.of(state), facts.VALIDATION.of(state)
        described = describe_follow_up(state)
        if not (written and held_out):
            return described
        verdict = (
            f"The checkpoint is written, and takes {byte_size(written.bytes)}. It picks the same "
            f"token as the original {held_out.top1_mean.value:.1f} % of the time. {EMULATED}"
        )
        figures = held_out_lines(held_out, told={"kl"})
        return dataclasses.replace(described, verdict=verdict, result=figures)

    def files(self, state: RunState) -> dict[str, Path]:
        written = facts.CHECKPOINT.of(state)
        return {"checkpoint": Path(written.folder), **card_files(state)} if written else {}

    def export_formats(self, state: RunState) -> dict[str, Path]:
        return card_formats(state)

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        return card_export(state, to)

    def command(self, spec: PackSpec) -> str:
        trial = ["--trial", str(spec.trial)] if spec.trial else []
        words = ["mpconsole", "export", spec.run, *trial, "--format", spec.format, "--to", spec.to]
        return shlex.join(words)


def _packable(spec: PackSpec) -> Source:
    if given := facts.GIVEN_CHECKPOINT.of(RunState.load(find_folder(spec.run))):
        raise InputError(
            f"run {spec.run} measured {given.path}, which is a checkpoint already: "
            "only a config can be packed"
        )
    source = Source.of(spec)
    plan = source.plan
    if spec.format == GGUF:
        if plan.target.writes_gguf:
            return source
        cause = f"run {source.state.id} is for {plan.target.name}, and a GGUF file is {LLAMA_CPP}'s"
        raise NeedsRerun(cause, source.state, changes_for_target(source.spec, LLAMA_CPP))
    if not plan.target.serves_packed:
        cause = f"run {source.state.id} is for {plan.target.name}, and {PACKED} is vLLM's"
        raise NeedsRerun(cause, source.state, changes_for_target(source.spec, "vllm"))
    render(plan, "vllm", Path("recipe"))  # what has no recipe has no checkpoint either
    if split := split_merges(plan):
        raise InputError(split[0])
    if number_format(plan.target.kv_cache or "bf16").bits < 16:
        raise InputError(
            f"run {source.state.id} quantised the KV cache, and a packed checkpoint has no scales "
            "for that: export the recipe, or measure again with a bf16 cache"
        )
    return source


KIND = PackKind()
