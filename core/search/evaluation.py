"""`eval`: a run that measures one config or policy."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import read_text
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.protocol import (
    Measurement,
    Summary,
    cast_warnings,
    emulation_notes,
    math_label,
    runs_at,
)
from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.exports.convert import (
    export_formats,
    plan_from_file,
    plan_from_policy,
    render,
)
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import DEFAULT_TARGET, load_target
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.scores import EXPERIMENTS


class EvalSpec(ModelSpec, frozen=True, kw_only=True, tag="eval"):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("config", "rules"),)

    config: Annotated[
        str | None, About("A tt-xla config, a policy file or any export of ours.", "PATH")
    ] = None
    rules: Annotated[str | None, About("Or a policy's rules or name.", "TEXT")] = None
    target: Annotated[str | None, About("One of `mpconsole targets`.", "NAME", "the config's")] = (
        None
    )


class Evaluation(msgspec.Struct, frozen=True):
    """An eval run's fact "evaluation"."""

    measurement: Measurement
    lowered_share: float
    saving: float
    bytes: int


class _RealProducts(msgspec.Struct, frozen=True):
    """An eval run's fact "as_device": emulated with the products that the toolchain really runs."""

    math: str
    measurement: Measurement


class EvalKind(Kind[EvalSpec]):
    spec_type = EvalSpec

    def check(self, spec: EvalSpec) -> EvalSpec:
        if spec.config is not None and spec.rules is not None:
            raise InputError("--config and --rules both say what to measure: give one")
        _plan(spec)
        return spec

    async def drive(self, spec: EvalSpec, run: Run) -> Ended:
        stored = run.state.fact("plan", StoredPlan)  # a resume keeps its plan and its target
        plan = stored.plan() if stored else _plan(spec)
        run.note("plan", StoredPlan.of(plan))
        math, used = runs_at(plan.target), set(map(Precision.parse, plan.labels.values()))
        notes = emulation_notes([math] if math else used)
        for warning in (*plan.warnings, *cast_warnings(plan.target, used), *notes):
            run.warn(warning)
        emulator = EmulatorClient(run, spec.setup(plan.target, plan.inventory.revision))
        await emulator.download()
        measurement = await emulator.measure(plan, None, "search")
        run.note("evaluation", Evaluation(measurement, plan.lowered_share, plan.saving, plan.bytes))
        if math:
            as_device = await emulator.measure_as_device(plan, None, "search")
            run.note("as_device", _RealProducts(math_label(math), as_device or measurement))
        return Ended(status="done")

    def title(self, spec: EvalSpec) -> str:
        measured = Path(spec.config).name if spec.config else spec.rules or "nothing lowered"
        return f"{spec.model_name}, {measured[:60]}"

    def document(self, state: RunState) -> dict[str, Any]:
        document: dict[str, Any] = {"model": state.values["model"], "emulated": True}
        if found := state.fact("evaluation", Evaluation):
            for rank in ("top1", "top5"):
                figures = msgspec.structs.asdict(getattr(found.measurement, rank))
                document |= {f"{rank}_{name}": round(value, 2) for name, value in figures.items()}
            document |= {"kl": found.measurement.kl, "lowered_share": found.lowered_share}
            document |= {"saving": found.saving, "bytes": found.bytes}
        if real := state.fact("as_device", _RealProducts):
            top1 = real.measurement.top1
            document["as_device"] = {
                "math": real.math,
                "top1_p5": round(top1.p5, 2),
                "top1_mean": round(top1.mean, 2),
                "kl": real.measurement.kl,
            }
        return dict.fromkeys(("top1_p5", "top1_mean", "kl", "as_device")) | document

    def summary(self, state: RunState) -> list[str]:
        if not (found := state.fact("evaluation", Evaluation)):
            return []
        measured, real = found.measurement, state.fact("as_device", _RealProducts)
        window = " on tt-xla's one window" if state.spec(EvalSpec).protocol == "tt-xla" else ""
        return [
            f"TOP1 mean {measured.top1.mean:.2f}, KL {measured.kl:.4f}, emulated{window}",
            _line("TOP1", measured.top1),
            _line("TOP5", measured.top5),
            *([_as_device_line(real)] if real else []),
            f"{100 * found.lowered_share:.1f} % lowered; {byte_size(found.bytes)} "
            "in the weights that can be lowered",
        ]

    def export_formats(self, state: RunState) -> dict[str, Path]:
        if not (stored := state.fact("plan", StoredPlan)):
            return {}
        spec, formats = state.spec(EvalSpec), export_formats()
        folder = spec.path(EXPERIMENTS / "configs")
        names = dict.fromkeys([stored.target.export, *formats])
        return {name: folder / f"{spec.model_name}.{name}{formats[name].suffix}" for name in names}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        stored = state.fact("plan", StoredPlan)
        assert stored is not None
        return render(stored.plan(), format, to)


def _plan(spec: EvalSpec) -> Plan:
    named = load_target(spec.target, spec.workdir) if spec.target else None
    target = named or load_target(DEFAULT_TARGET)
    policy = None if spec.rules is None else load_policy(spec.rules, base=spec.workdir)
    if spec.config is not None:
        read_text(spec.path(spec.config))  # a missing file need not wait for the inspection
    inventory = spec.emulable_inventory(target)
    if spec.config is not None:
        return plan_from_file(spec.path(spec.config), inventory, named)
    return (
        plan_from_policy(policy, inventory, named) if policy else Plan.all_high(inventory, target)
    )


def _line(rank: str, summary: Summary) -> str:
    figures = msgspec.structs.asdict(summary).items()
    return "  ".join([rank, *(f"{name} {value:.2f}" for name, value in figures)])


def _as_device_line(real: _RealProducts) -> str:
    top1 = real.measurement.top1
    return (
        f"at the device's {real.math}: TOP1 p5 {top1.p5:.2f}, mean {top1.mean:.2f}, "
        f"KL {real.measurement.kl:.4f}, emulated"
    )


KIND = EvalKind()
