"""`eval`: a run that measures one config or policy, and may hold it to requirements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from mpconsole.core.errors import InputError, RunError, located
from mpconsole.core.files.reading import read_text
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.devices import Candidate
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import PLAN_FIGURES, SPEED, TOP_FIGURES, Reading, figure_named
from mpconsole.core.measure.protocol import (
    Measurement,
    Summary,
    cast_warnings,
    emulation_notes,
    math_label,
    runs_at,
)
from mpconsole.core.measure.spec import KV_CACHE, TrialSpec
from mpconsole.core.measure.trial_output import TrialOutput
from mpconsole.core.measure.user_test import CommandDevice
from mpconsole.core.precision.exports.convert import (
    export_formats,
    is_toolchains,
    plan_from_file,
    plan_from_policy,
    render,
)
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.levels import cache_formats, parse_levels, rank
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import DEFAULT_TARGET, load_target
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.comparison import Comparison, Quantity
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import settle_files
from mpconsole.core.search.comparison import changed_weights, config_outcome
from mpconsole.core.search.goal import (
    Requirement,
    Requirements,
    check_figures,
    check_percentages,
    misses,
)
from mpconsole.core.search.packing import pack_spec
from mpconsole.core.search.paths import default_config, packed_format
from mpconsole.core.search.scores import EXPERIMENTS
from mpconsole.core.search.space import starting_plan
from mpconsole.core.search.spec import LevelList

_CONFIG, _BASELINE = "config", "baseline"  # the points of its trials


class EvalSpec(TrialSpec, frozen=True, kw_only=True, tag="eval"):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("config", "rules"),
        ("test", "command"),
        ("model", "modules"),
    )

    config: Annotated[
        str | None, About("A tt-xla config, a policy file or any export of ours.", "PATH")
    ] = None
    rules: Annotated[
        str | None, About("In place of --config: a policy's rules or name.", "TEXT")
    ] = None
    require: Requirements = ()
    target: Annotated[
        str | None, About("The toolchain: see `mpconsole targets`.", "NAME", "the config's")
    ] = None
    levels: LevelList = None
    kv_cache: Annotated[
        str | None, About("The KV cache's format, which few configs say.", "DTYPE", "the target's")
    ] = None
    output: Annotated[
        str | None,
        About("Where your test reads its config; it is put back.", "PATH", "tt-xla's path"),
    ] = None

    @property
    def requirements(self) -> list[Requirement]:
        return [Requirement.parse(text, self.figure) for text in self.require]

    @property
    def needed(self) -> tuple[str, ...]:
        names = dict.fromkeys(each.figure.name for each in self.requirements)
        return tuple(name for name in names if name not in PLAN_FIGURES)

    @property
    def needs_baseline(self) -> bool:
        return any(each.relative for each in self.requirements)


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
        spec.check_model()
        check_percentages(spec.require, spec.figure)
        check_figures(spec, spec.requirements)
        plan = _plan(spec)
        spec.check_device(plan.target)
        spec.check_shards(plan)
        if spec.require and plan.matches_nothing:
            cause = f": {plan.warnings[0]}" if plan.warnings else ""
            raise InputError(f"the config matches none of {plan.inventory.name}'s weights{cause}")
        if not spec.emulated:
            _files(spec, plan, _config_path(spec, plan))
        return spec

    async def drive(self, spec: EvalSpec, run: Run) -> Ended:
        stored = run.state.fact("plan", StoredPlan)  # a resume keeps its plan and its target
        plan = stored.plan() if stored else _plan(spec)
        run.note("plan", StoredPlan.of(plan))
        used = set(map(Precision.parse, plan.labels.values()))
        for warning in (*plan.warnings, *cast_warnings(plan.target, used)):
            run.warn(warning)
        candidates = [Candidate(_CONFIG, _CONFIG, plan)]
        if spec.needs_baseline:
            baseline = _baseline(spec, plan)
            candidates.append(Candidate(_BASELINE, _BASELINE, baseline))
            if not (spec.levels or _is_below(plan, baseline)):
                run.warn(
                    f"the baseline is all {plan.levels[0].short}, and the config is not below "
                    "that: --levels names another baseline"
                )
        await (_on_the_emulator if spec.emulated else _on_a_device)(spec, run, candidates)
        misses = list(_misses(run.state))
        return Ended(status="unmet", reason="; ".join(misses)) if misses else Ended(status="done")

    def title(self, spec: EvalSpec) -> str:
        measured = Path(spec.config).name if spec.config else spec.rules or "nothing lowered"
        return f"{spec.model_name}, {measured[:60]}"

    def document(self, state: RunState) -> dict[str, Any]:
        spec, stored = state.spec(EvalSpec), state.fact("plan", StoredPlan)
        plan, reading = stored.plan() if stored else None, _reading(state, _CONFIG)
        baseline, figures = _reading(state, _BASELINE), reading.figures if reading else {}
        document: dict[str, Any] = {
            "model": spec.model or None,
            "emulated": spec.emulated,
            "estimated": [SPEED] * (spec.emulated and SPEED in spec.needed),
            **dict.fromkeys(("top1_p5", "top1_mean", "kl", "as_device")),
            **{name: value for name, value in figures.items() if name in (*TOP_FIGURES, "kl")},
            "figures": figures | (reading.unrounded if reading else {}),
            "baseline_figures": baseline.figures | baseline.unrounded if baseline else {},
            "model_bytes": plan.model_bytes if plan else None,
            "baseline_bytes": _baseline(spec, plan).model_bytes if plan else None,
            "requirements": [str(each) for each in spec.requirements],
            "misses": list(_misses(state)) if state.status == "unmet" else [],
        }
        if plan and reading:
            document |= {"lowered_share": reading.lowered_share, "saving": reading.saving}
            document["bytes"] = plan.bytes if plan.inventory.sized else None
        if real := state.fact("as_device", _RealProducts):
            top1 = real.measurement.top1
            document["as_device"] = {
                "math": real.math,
                "top1_p5": round(top1.p5, 2),
                "top1_mean": round(top1.mean, 2),
                "kl": real.measurement.kl,
            }
        return document

    def summary(self, state: RunState) -> list[str]:
        spec, stored = state.spec(EvalSpec), state.fact("plan", StoredPlan)
        if not (stored and (reading := _reading(state, _CONFIG))):
            return []
        plan, real = stored.plan(), state.fact("as_device", _RealProducts)
        if found := state.fact("evaluation", Evaluation):
            measured = found.measurement
            window = " on tt-xla's one window" if spec.protocol == "tt-xla" else ""
            pcc = "" if measured.pcc is None else f", PCC {measured.pcc:.6g}"
            lines = [
                f"TOP1 mean {measured.top1.mean:.2f}, KL {measured.kl:.4f}{pcc}, emulated{window}",
                _line("TOP1", measured.top1),
                _line("TOP5", measured.top5),
                *([_as_device_line(real)] if real else []),
            ]
            if speed := reading.figures.get(SPEED):
                lines.append(f"{SPEED} {speed:.6g}, estimated")
        else:
            lines = [_figures_line(reading)]
        size = ""
        if (after := plan.model_bytes) and (before := _baseline(spec, plan).model_bytes):
            size = f"; the whole model is {byte_size(after)}, the baseline {byte_size(before)}"
        met = [f"met {', '.join(spec.require)}"] if spec.require and state.status == "done" else []
        if spec.needs_baseline and (baseline := _reading(state, _BASELINE)):
            lines.append(f"the baseline, all {plan.levels[0].short}: {_figures_line(baseline)}")
        return [*lines, f"{plan.lowered_text}{size}", *met]

    def trial_line(self, state: RunState, trial: Trial) -> str:
        return f"{trial.label}: {_figures_line(msgspec.convert(trial.result, Reading))}"

    def outcome(self, state: RunState) -> list[Quantity]:
        spec, stored = state.spec(EvalSpec), state.fact("plan", StoredPlan)
        if not (stored and (reading := _reading(state, _CONFIG))):
            return []
        named = spec.needed or ("top1_p5", "top1_mean", "kl")
        return list(config_outcome(stored.plan(), reading, named, emulated=spec.emulated))

    def compare(self, states: Sequence[RunState]) -> Comparison:
        stored = [state.fact("plan", StoredPlan) for state in states]
        plans = [each.plan() if each else None for each in stored]
        return Comparison({"weights": changed_weights(plans)})

    def export_formats(self, state: RunState) -> dict[str, Path]:
        if not (stored := state.fact("plan", StoredPlan)):
            return {}
        spec, formats = state.spec(EvalSpec), export_formats()
        folder = spec.path(EXPERIMENTS / "configs")
        names = dict.fromkeys([stored.target.export, *formats])
        files = {name: folder / f"{spec.model_name}.{name}{formats[name].suffix}" for name in names}
        return files | packed_format(spec, stored.target)

    def export_spec(
        self, state: RunState, format: str, to: str, trial: int | None
    ) -> RunSpec | None:
        return pack_spec(state, format, to, trial)

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        stored = state.fact("plan", StoredPlan)
        assert stored is not None
        return render(stored.plan(), format, to)


async def _on_the_emulator(spec: EvalSpec, run: Run, candidates: list[Candidate]) -> None:
    plan = candidates[0].plan
    math, used = runs_at(plan.target), map(Precision.parse, plan.labels.values())
    for note in emulation_notes([math] if math else used):
        run.warn(note)
    emulator = EmulatorClient(run, spec.setup(plan.target, plan.inventory.revision))
    requests = [emulator.measure_request(candidate.plan) for candidate in candidates]
    measured = await emulator.measure("search", *requests, emulator.as_device_request(plan))
    run.note("evaluation", Evaluation(measured[0], plan.lowered_share, plan.saving, plan.bytes))
    for baseline in candidates[1:]:
        run.note(_BASELINE, baseline.emulated(measured[1], ("kl", *spec.needed)))
    if math:
        run.note("as_device", _RealProducts(math_label(math), measured[-1]))


async def _on_a_device(spec: EvalSpec, run: Run, candidates: list[Candidate]) -> None:
    own = candidates[0].plan
    path, output = _config_path(spec, own), TrialOutput(run, spec, spec.needed, strict=True)

    def files(plan: Plan, to: Path) -> list[ExportFile]:
        return _files(spec, plan, to, verbatim=plan is own)

    device = CommandDevice(run, spec, own.target, output, path, files)
    if not device.private:
        await run.lock_file(path)
    for candidate in candidates:
        if _reading(run.state, str(candidate.point)) is None:
            trial = await device.measure(candidate)
            if not trial.measured:
                raise RunError(f"the {candidate.label} gave no result: {trial.detail}")
    settle_files(run.folder, keep=False)
    reading = _reading(run.state, _CONFIG)
    in_place = spec.config is not None and spec.path(spec.config) == path
    told = device.private or spec.env_prefix or spec.output or in_place
    if reading and not (told or reading.applied):
        run.warn(f"nothing shows that the test loaded the config. {device.why_ignored}")


def _reading(state: RunState, point: str) -> Reading | None:
    spec, stored = state.spec(EvalSpec), state.fact("plan", StoredPlan)
    if not spec.emulated:
        trials = (trial for trial in state.trials if trial.measured and trial.point == point)
        return next((msgspec.convert(trial.result, Reading) for trial in trials), None)
    if point == _BASELINE:
        return state.fact(_BASELINE, Reading)
    if not (stored and (found := state.fact("evaluation", Evaluation))):
        return None
    return Candidate(point, point, stored.plan()).emulated(found.measurement, ("kl", *spec.needed))


def _misses(state: RunState) -> Iterator[str]:
    reading, baseline = _reading(state, _CONFIG), _reading(state, _BASELINE)
    assert reading is not None
    yield from misses(state.spec(EvalSpec).requirements, reading, baseline)


def _plan(spec: EvalSpec) -> Plan:
    name = spec.target or ("ttnn" if spec.modules else None)
    named = load_target(name, spec.workdir) if name else None
    target = named or load_target(DEFAULT_TARGET)
    policy = None if spec.rules is None else load_policy(spec.rules, base=spec.workdir)
    if spec.config is not None:
        read_text(spec.path(spec.config))  # a missing file need not wait for the inspection
    inventory = spec.emulable_inventory(target) if spec.emulated else spec.inventory()
    if spec.config is not None:
        plan = plan_from_file(spec.path(spec.config), inventory, named)
    else:
        plan = (
            plan_from_policy(policy, inventory, named)
            if policy
            else Plan.all_high(inventory, target)
        )
    if spec.levels is not None:
        plan = replace(plan, chosen_levels=parse_levels(spec.levels, plan.target))
    if spec.kv_cache is None:
        return plan
    if not spec.can_set_cache(plan.target):
        raise InputError(
            f"nothing would tell your test the --kv-cache: use {KV_CACHE} in --command"
        )
    with located("--kv-cache"):
        return plan.caching(spec.kv_cache)


def _baseline(spec: EvalSpec, plan: Plan) -> Plan:
    """As a search among the same levels has it."""
    if not plan.chosen_levels:
        return Plan.all_high(plan.inventory, plan.target)
    start = starting_plan(plan.target, plan.inventory, levels=plan.chosen_levels).plan
    caches = cache_formats(plan.levels, plan.target) if spec.can_set_cache(plan.target) else []
    return start.caching(caches[0]) if caches else start


def _is_below(plan: Plan, baseline: Plan) -> bool:
    ranks = [(rank(own), rank(baseline.precisions[name])) for name, own in plan.precisions.items()]
    return all(own <= its for own, its in ranks) and any(own < its for own, its in ranks)


def _config_path(spec: EvalSpec, plan: Plan) -> Path:
    return spec.file(spec.output) if spec.output else default_config(spec, plan.target)


def _files(spec: EvalSpec, plan: Plan, to: Path, *, verbatim: bool = True) -> list[ExportFile]:
    """A config in the toolchain's own format reaches the test as it is."""
    export = plan.target.export
    if verbatim and spec.config and export != "ttnn" and is_toolchains(spec.path(spec.config)):
        return [ExportFile(to, read_text(spec.path(spec.config)))]
    return render(
        plan, export, to, ExportOptions(env_prefix=spec.env_prefix or "", may_be_empty=True)
    )


def _figures_line(reading: Reading) -> str:
    named = ((figure_named(name), value) for name, value in reading.figures.items())
    brief = (
        pair for pair in named if pair[0].name not in set(TOP_FIGURES) - {"top1_p5", "top1_mean"}
    )
    return ", ".join(f"{figure.label} {figure.text(value)}" for figure, value in brief)


def _line(name: str, summary: Summary) -> str:
    figures = msgspec.structs.asdict(summary).items()
    return "  ".join([name, *(f"{statistic} {value:.2f}" for statistic, value in figures)])


def _as_device_line(real: _RealProducts) -> str:
    top1 = real.measurement.top1
    return (
        f"at the device's {real.math}: TOP1 p5 {top1.p5:.2f}, mean {top1.mean:.2f}, "
        f"KL {real.measurement.kl:.4f}, emulated"
    )


KIND = EvalKind()
