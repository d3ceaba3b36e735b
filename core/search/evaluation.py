"""`eval`, as the engine and the commands see it: a search over one given config."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpconsole.core.errors import InputError
from mpconsole.core.files.walking import EXPERIMENTS
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.blame_report import blame_tables
from mpconsole.core.measure.checkpoints import checkpoint_source
from mpconsole.core.measure.figures import SPEED
from mpconsole.core.measure.models import model_source
from mpconsole.core.measure.protocol import has_exact_products, runs_at
from mpconsole.core.measure.spec import CHECKPOINT
from mpconsole.core.precision.exports.convert import export_formats, misfit, not_emulated, render
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.gguf import LLAMA_CPP, run_command
from mpconsole.core.precision.loaders import loader_warnings
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.against import against_document, against_tables
from mpconsole.core.runs.comparison import Comparison, Quantity
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import CARD, Kind, kind_named
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.card_files import card_export, card_files, card_formats, write_card
from mpconsole.core.search.comparison import config_outcome, eval_comparison
from mpconsole.core.search.culprits import raising_search
from mpconsole.core.search.gate import EvalResults, Gate
from mpconsole.core.search.goal import check_figures, check_percentages
from mpconsole.core.search.packing import pack_spec
from mpconsole.core.search.paths import (
    check_gguf_file,
    eval_config,
    eval_files,
    gguf_file,
    packed_format,
)
from mpconsole.core.search.regression import check_against
from mpconsole.core.search.report.chart import eval_chart
from mpconsole.core.search.report.description import describe_eval
from mpconsole.core.search.report.document import eval_document
from mpconsole.core.search.report.tables import evidence_tables
from mpconsole.core.search.report.text import eval_lines, trial_line
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks import check_tasks, task_document, task_tables

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

# The algorithms of a recipe that was emulated without them.
NOT_EMULATED = facts.Fact("not_emulated", list[str])


class EvalKind(Kind[EvalSpec]):
    spec_type = EvalSpec

    def check(self, spec: EvalSpec) -> EvalSpec:
        given = [f"--{name}" for name in spec.alternatives[0] if getattr(spec, name) is not None]
        if given[1:]:
            raise InputError(f"{given[0]} and {given[1]} both say what to measure: give one")
        if spec.checkpoint is not None:
            _check_checkpoint(spec)
        elif spec.config and _is_checkpoint(spec.path(spec.config)):
            raise InputError(
                f"{spec.config} is a checkpoint, and no config: give it as --checkpoint"
            )
        spec.check_model()
        check_tasks(spec)
        check_against(spec)
        check_percentages(spec.require, spec.figure)
        check_figures(spec, spec.goal.requirements)
        gate = Gate.of(spec)
        if spec.checkpoint:
            return spec
        if gate.plan.target.writes_gguf:
            _check_gguf(spec, gate.plan)
        elif CHECKPOINT in (spec.command or ""):
            raise InputError(
                f"eval writes no checkpoint: put your checkpoint's folder in place of {CHECKPOINT}"
            )
        spec.check_device(gate.plan.target)
        spec.check_shards(gate.plan)
        _check_can_fail(spec, gate)
        if spec.has_own_test:
            eval_files(spec, gate.plan, eval_config(spec, gate.plan.target), verbatim=True)
        return spec

    async def drive(self, spec: EvalSpec, run: "Run") -> Ended:
        from mpconsole.core.search.driver import drive_eval  # only the runner pays for NumPy

        config = spec.config if facts.PLAN.of(run.state) is None else None  # a resume has its plan
        if spec.emulated and config and (left_out := not_emulated(spec.path(config))):
            NOT_EMULATED.note(run, left_out)
        ended = await drive_eval(spec, run)
        stored = facts.PLAN.of(run.state)
        if spec.emulated and not spec.checkpoint and stored and stored.target.serves_packed:
            for warning in loader_warnings(stored.plan()):
                run.warn(warning)
        await write_card(run, ended)
        return ended

    def title(self, spec: EvalSpec) -> str:
        file = spec.checkpoint or spec.config
        measured = spec.path(file).name if file else spec.rules or "nothing lowered"
        return f"{spec.model_name}, {measured[:60]}"

    def document(self, state: RunState) -> dict[str, Any]:
        return {
            **eval_document(EvalResults(state)),
            "not_emulated": NOT_EMULATED.of(state) or [],
            **task_document(state),
            **against_document(state),
        }

    def tables(self, state: RunState) -> list[Table]:
        results = EvalResults(state)
        own = [*evidence_tables(results, brief=False), *blame_tables(results.blame)]
        return [*own, *task_tables(state), *against_tables(state)]

    def chart(self, state: RunState) -> Bars | None:
        return eval_chart(EvalResults(state))

    def describe(self, state: RunState) -> Description:
        return describe_eval(EvalResults(state))

    def summary(self, state: RunState) -> list[str]:
        lines = list(eval_lines(EvalResults(state)))
        if lines and (left_out := NOT_EMULATED.of(state)):
            without = " or ".join(left_out)
            lines.insert(1, f"that is the recipe's formats with plain rounding, without {without}")
        return lines

    def files(self, state: RunState) -> dict[str, Path]:
        written = facts.CHECKPOINT.of(state)
        return {"checkpoint": Path(written.folder), **card_files(state)} if written else {}

    def next_step(self, state: RunState) -> str:
        written = facts.CHECKPOINT.of(state)
        if written and state.status == "done":
            return f"`{run_command(written.folder)}` runs it"
        results = EvalResults(state)
        if state.status == "done" and results.goal.requirements:
            return ""
        search = raising_search(results)
        return f"`{kind_named('search').command(search)}` raises the culprits" if search else ""

    def trial_line(self, state: RunState, trial: Trial) -> str:
        return trial_line(EvalResults(state), trial)

    def outcome(self, state: RunState) -> list[Quantity]:
        return list(config_outcome(EvalResults(state)))

    def compare(self, states: Sequence[RunState]) -> Comparison:
        return eval_comparison([EvalResults(state) for state in states])

    def export_formats(self, state: RunState) -> dict[str, Path]:
        if not (stored := facts.PLAN.of(state)) or state.values.get("checkpoint"):
            return card_formats(state)
        spec, formats = state.spec(EvalSpec), export_formats()
        folder = spec.path(EXPERIMENTS / "configs")
        others = stored.target.exports if stored.target.writes_gguf else formats
        names = dict.fromkeys([stored.target.export, *others])
        files = {name: folder / f"{spec.model_name}.{name}{formats[name].suffix}" for name in names}
        return files | packed_format(spec, stored.target) | card_formats(state)

    def export_spec(
        self, state: RunState, format: str, to: str, trial: int | None
    ) -> RunSpec | None:
        return pack_spec(state, format, to, trial)

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        if format == CARD:
            return card_export(state, to)
        stored = facts.PLAN.of(state)
        assert stored is not None
        return render(stored.plan(), format, to)


def _check_checkpoint(spec: EvalSpec) -> None:
    if not spec.emulated:
        raise InputError(
            "only the emulator measures a --checkpoint: leave out --test, --command and --runtime"
        )
    if not spec.model.strip():
        raise InputError("--checkpoint is measured against its original: give that as --model")
    for name in ("target", "levels", "output", "gguf", "shards", "protocol"):
        if getattr(spec, name) != (setting := settings_of(EvalSpec)[name]).default:
            raise InputError(f"a --checkpoint itself says how it is run: leave out {setting.flag}")
    if SPEED in spec.goal.needed:
        raise InputError(f"the emulator cannot time a --checkpoint: leave out {SPEED}")
    source = checkpoint_source(spec.checkpoint or "", spec.workdir)
    original = model_source(spec.model, spec.workdir)
    if Path(source).resolve() == Path(original).resolve():
        raise InputError(
            "--checkpoint is the --model itself: give as --model what it was made from"
        )


def _is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" or any(path.glob("*.safetensors"))


def _check_gguf(spec: EvalSpec, plan: Plan) -> None:
    if reason := misfit(plan):
        raise InputError(reason.removeprefix(f"cannot export for {LLAMA_CPP}: "))
    if spec.output:
        check_gguf_file(gguf_file(spec))


def _check_can_fail(spec: EvalSpec, gate: Gate) -> None:
    """A gate that would pass whatever the config's worth is a slip."""
    plan, goal = gate.plan, spec.goal
    if spec.require and plan.matches_nothing:
        cause = f": {plan.warnings[0]}" if plan.warnings else ""
        raise InputError(f"the config matches none of {plan.inventory.name}'s weights{cause}")
    relative = next((each for each in goal.requirements if each.relative), None)
    if relative and gate.changes_nothing:
        raise InputError(
            f"{relative} would compare the baseline with itself, as nothing is below "
            f"{gate.baseline.commonest().short}: give a --config that lowers something, "
            "or --levels that start higher"
        )
    if goal.accuracy and spec.emulated and _is_the_original(spec, plan):
        raise InputError(
            f"{goal.accuracy[0]} would compare {plan.inventory.name} with itself, as nothing is "
            "rounded: give a --config or --rules that lower something"
        )


def _is_the_original(spec: EvalSpec, plan: Plan) -> bool:
    """Whether the emulator would round nothing below the 16 bits that models come in."""
    used = set(map(Precision.parse, plan.labels.values()))
    math = runs_at(plan.target) if spec.products == "device" else None
    dtypes = [*(dtype for each in used for dtype in each.dtypes), plan.target.kv_cache or "bf16"]
    is_wide = all(number_format(dtype).bits >= 16 for dtype in dtypes)
    return is_wide and all(map(has_exact_products, [math] if math else used))


KIND = EvalKind()
