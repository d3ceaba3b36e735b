"""`export --format compressed-tensors`: a run that writes a packed checkpoint, and measures it."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.measure.figures import figure_named
from mpconsole.core.measure.preflight import check_checkpoint_folder, check_packer
from mpconsole.core.measure.reading import Windows
from mpconsole.core.precision.exports.convert import render
from mpconsole.core.precision.exports.vllm import split_merges
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.loaders import loader_warnings, serve_command
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind, NeedsRerun
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.follow_up import FollowUpSpec, Source, changes_for_target
from mpconsole.core.search.paths import PACKED, packed_format

_SERVE = "serve_command"  # a run's fact


class PackSpec(FollowUpSpec, frozen=True, kw_only=True, tag="pack"):
    to: Annotated[str, About("The checkpoint's folder.", "FOLDER")]


def pack_spec(state: RunState, format: str, to: str, trial: int | None) -> PackSpec | None:
    if format != PACKED:
        return None
    spec = build_spec(PackSpec, {"run": state.id, "trial": trial, "to": "."})
    source = _packable(spec)
    folder = user_path(to) if to else packed_format(source.spec, source.plan.target)[PACKED]
    folder = folder if to or not trial else folder.with_name(f"{folder.name}.trial-{trial}")
    return PackSpec(run=state.id, trial=trial, to=str(folder), workdir=str(user_path("")))


class PackKind(Kind[PackSpec]):
    spec_type = PackSpec

    def check(self, spec: PackSpec) -> PackSpec:
        source = _packable(spec)
        check_checkpoint_folder(spec.path(spec.to))
        if not source.spec.remote:
            check_packer()
        return source.settled(spec)

    async def drive(self, spec: PackSpec, run: Run) -> Ended:
        from mpconsole.core.measure.resampling import validation  # only the runner pays for NumPy

        source, folder = Source.of(spec), spec.path(spec.to)
        await run.lock_file(folder)
        if source.state.status not in ("done", "unmet"):
            run.warn(f"run {spec.run} is unfinished, so it may yet find a better config")
        for warning in loader_warnings(source.plan):
            run.warn(warning)
        emulator, rounding = await source.emulator(run)
        written = await emulator.pack(source.plan, rounding, folder)
        measured = await emulator.measure(
            "measuring", emulator.measure_request(source.plan, rounding)
        )
        windows = Windows.joined(measured, source.spec.scored_tokens)
        facts.VALIDATION.note(run, validation(windows, figure_named("kl")))
        facts.CHECKPOINT.note(run, written)
        run.note(_SERVE, serve_command(source.plan, written.folder, source.spec.shards))
        return Ended(status="done")

    def title(self, spec: PackSpec) -> str:
        return f"run {spec.run} as {PACKED}"

    def document(self, state: RunState) -> dict[str, Any]:
        written = facts.CHECKPOINT.of(state)
        return {
            "source": state.values["run"],
            "files": [written.folder] if written else [],
            "checkpoint": written and written.folder,
            "serve": state.fact(_SERVE, str),
            "emulated": True,
            "holdout": facts.VALIDATION.of(state),
        }

    def summary(self, state: RunState) -> list[str]:
        written, held_out = (
            facts.CHECKPOINT.of(state),
            facts.VALIDATION.of(state),
        )
        if not (written and held_out):
            return []
        lines = [f"{byte_size(written.bytes)} packed; KL {held_out.kl_text}, emulated"]
        if command := state.fact(_SERVE, str):
            lines.append(f"`{command}` runs it as measured")
        return lines

    def files(self, state: RunState) -> dict[str, Path]:
        written = facts.CHECKPOINT.of(state)
        return {"checkpoint": Path(written.folder)} if written else {}

    def command(self, spec: PackSpec) -> str:
        trial = ["--trial", str(spec.trial)] if spec.trial else []
        words = ["mpconsole", "export", spec.run, *trial, "--format", PACKED, "--to", spec.to]
        return shlex.join(words)


def _packable(spec: PackSpec) -> Source:
    source = Source.of(spec)
    plan = source.plan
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
