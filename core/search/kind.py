"""`search`, as the engine and the commands see it, with the checks that come before it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.files.reading import read_bytes
from mpconsole.core.files.writing import ExportFile, check_writable
from mpconsole.core.measure.figures import Reading, figure_text
from mpconsole.core.measure.preflight import check_checkpoint_folder, check_roundable
from mpconsole.core.measure.user_test import CHECKPOINT, CONFIG
from mpconsole.core.precision.exports.convert import export_formats
from mpconsole.core.precision.policy import environment_variable
from mpconsole.core.precision.targets import Target, load_target
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.ladder import SHARE_SLACK
from mpconsole.core.search.paths import (
    Paths,
    config_files,
    experiment_config,
    has_private_config,
    search_paths,
)
from mpconsole.core.search.report import report_text
from mpconsole.core.search.results import SearchResults, TrialRow
from mpconsole.core.search.space import SearchSpace, scores_file, search_space
from mpconsole.core.search.spec import GOALS, SearchSpec
from mpconsole.core.streams.accuracy import PatternRecogniser

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

_REPORT = "report"


class SearchKind(Kind[SearchSpec]):
    spec_type = SearchSpec

    def check(self, spec: SearchSpec) -> SearchSpec:
        check_search(spec)
        return spec

    async def drive(self, spec: SearchSpec, run: "Run") -> Ended:
        from mpconsole.core.search.driver import drive_search  # only the runner pays for NumPy

        return await drive_search(spec, run)

    def title(self, spec: SearchSpec) -> str:
        return f"{spec.model_name}, {spec.goal_text}"

    def document(self, state: RunState) -> dict[str, Any]:
        results = SearchResults(state)
        best, written = results.best.reading if results.best else None, results.written
        return {
            "model": results.spec.model,
            "target": results.spec.target,
            "emulated": results.spec.emulated,
            "metric": results.spec.metric,
            "threshold": results.shown_threshold,
            "baseline": results.baseline,
            "trials": sum(trial.measured for trial in state.trials),
            "reused_trials": sum(trial.reused for trial in state.trials),
            **_figures(best),
            "holdout": results.validation,
            "as_device": results.as_device,
            **{name: getattr(written, name, None) for name in Paths.__struct_fields__},
            "history": [_history(row) for row in results.rows],
        }

    def summary(self, state: RunState) -> list[str]:
        results = SearchResults(state)
        if not (results.best and (best := results.best.reading)):
            return []
        emulated = ", emulated" if results.spec.emulated else ""
        lines = [
            f"{100 * best.lowered_share:.1f} % lowered, {100 * best.saving:.1f} % smaller, "
            f"{results.spec.metric_name} {figure_text(best.accuracy)}{emulated}"
            + ("" if state.status == "done" else " (so far)")
        ]
        if real := results.as_device:
            lines.append(
                f"with the device's products ({real.math}), emulated: "
                f"{results.spec.metric_name} {real.accuracy:.2f}, KL {real.kl:.4f}"
            )
        if held_out := results.validation:
            lines.append(
                f"hold-out, emulated: TOP1 mean {held_out.top1_mean}, p5 {held_out.top1_p5}, "
                f"KL {held_out.kl:.4f}"
            )
            if held_out.general_kl is not None:
                lines.append(f"general text, emulated: KL {held_out.general_kl:.4f}")
        written = msgspec.structs.asdict(results.written) if results.written else {}
        return lines + [f"{name}: {path}" for name, path in written.items() if path]

    def trial_line(self, state: RunState, trial: Trial) -> str:
        results = SearchResults(state)
        row = results.row(trial)
        assert row.reading is not None
        marks = ["emulated"] * results.spec.emulated + ["reused"] * trial.reused
        return (
            f"{trial.label:<{12 if results.spec.emulated else 17}} "
            f"{100 * row.reading.lowered_share:5.1f} % lowered  "
            f"{results.spec.metric_name} {figure_text(row.reading.accuracy):>6}  {row.verdict:<4}  "
            f"{', '.join(marks if trial.reused else [*marks, f'{trial.seconds:.0f} s'])}"
        )

    def export_formats(self, state: RunState) -> dict[str, Path]:
        results, paths = SearchResults(state), state.fact("paths", Paths)
        if not (results.best and results.start and paths):
            return {}
        own = {results.start.target.export: Path(paths.config)}
        others = {name: experiment_config(results.spec, name) for name in export_formats()}
        return own | others | own | {_REPORT: Path(paths.report)}

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        results, paths = SearchResults(state), state.fact("paths", Paths)
        assert results.best and paths
        if state.active and to == Path(paths.config):
            raise InputError(f"run {state.id} is still using {to}: export to another file")
        if format == _REPORT:
            return [ExportFile(to, report_text(results))]
        if results.spec.round and not (results.written or force):
            raise InputError(
                f"this config needs the checkpoint that run {state.id} writes at its end"
            )
        return config_files(results.spec, results.plan(results.best.point), to, format)


def _figures(reading: Reading | None) -> dict[str, float | None]:
    figures = reading.figures if reading else {}
    fields = ("accuracy", "kl", "lowered_weights", "lowered_share", "saving")
    return {
        "top1_p5": figures.get("p5"),
        "top1_mean": figures.get("mean"),
        **{name: getattr(reading, name, None) for name in fields},
    }


def _history(row: TrialRow) -> dict[str, Any]:
    trial = row.trial
    return {
        "label": trial.label,
        "outcome": trial.outcome,
        "passed": row.passed,
        **_figures(row.reading),
        "seconds": trial.seconds,
        "reused": trial.reused,
        **({"void": True} if row.void else {}),
        **({"detail": trial.detail} if trial.detail else {}),
    }


KIND = SearchKind()


def check_search(spec: SearchSpec) -> None:
    if len(goals := [f"--{name}" for name in GOALS if getattr(spec, name) is not None]) > 1:
        raise InputError(f"{' and '.join(goals)} are different goals: give one")
    target = load_target(spec.target, spec.workdir)
    _check_device(spec, target)
    _check_rounding(spec)
    if spec.round:
        check_roundable(target.low.weights)
    paths = search_paths(spec, target)
    _check_paths(paths)
    if scores := scores_file(spec, target):
        read_json(scores)  # a malformed file need not wait for the model's inspection
        if str(scores) in (paths.config, paths.report):
            raise InputError(f"{scores} holds the scores: name another file to write")
    space = search_space(spec, target)
    _check_share(spec, space)
    everything = space.start.lowering(name for group in space.free for name in group.names)
    for file in config_files(spec, everything, Path(paths.config)):
        check_writable(file.path)


def _check_device(spec: SearchSpec, target: Target) -> None:
    if spec.test is not None and spec.command is not None:
        raise InputError("--test and --command both name the device's trial: give one")
    if spec.test is not None:
        _check_test(spec, spec.test)
    if spec.command is not None:
        words = spec.words(spec.command)
        script = words[1] if len(words) > 1 and Path(words[0]).name.startswith("python") else ""
        if script.endswith(".py") and not spec.remote and not spec.path(script).is_file():
            raise InputError(f"the command's script {spec.path(script)} does not exist")
    if spec.pattern is not None:
        PatternRecogniser(spec.pattern)
        if spec.emulated:
            raise InputError("--pattern reads your own test's output: add --test or --command")
    if spec.env_prefix:
        environment_variable(spec.env_prefix)
    if spec.devices_per_trial > 1 and spec.emulated:
        raise InputError("the emulator takes one device: --devices-per-trial is for your own test")
    if spec.devices_per_trial > 1 and spec.devices is None and not spec.remote:
        raise InputError("--devices-per-trial needs --devices: without, a trial has every card")
    if spec.remote and not (spec.emulated or has_private_config(spec, target)):
        raise InputError(
            f"a cluster's hosts do not share your config file: use {CONFIG} in --command"
        )


def _check_test(spec: SearchSpec, test: str) -> None:
    """Without pytest: collecting a device's tests may open the device."""
    file, *names = test.partition("[")[0].split("::")
    path = spec.path(file)
    if not file or not path.exists():
        raise InputError(f"no such test: {path} does not exist")
    source = read_bytes(path) if path.is_file() else b""
    named = not names or re.search(rb"\b%b\b" % re.escape(names[-1].encode()), source)
    made_on_import = re.search(rb"import \*|globals\(\)|setattr\(", source)
    if not (named or made_on_import):
        raise InputError(f"no such test: {path} has no {names[-1]}")


def _check_rounding(spec: SearchSpec) -> None:
    loads_checkpoint = CHECKPOINT in (spec.command or "")
    if spec.round and not (spec.emulated or loads_checkpoint):
        raise InputError(
            "--round changes the weights, which this test would not load: "
            f"use a --command that loads the model from {CHECKPOINT}"
        )
    if not spec.round and (loads_checkpoint or spec.checkpoint):
        raise InputError("only --round writes a checkpoint: add it")


def _check_paths(paths: Paths) -> None:
    check_writable(Path(paths.config))
    check_writable(Path(paths.report))
    if paths.logs:
        check_writable(Path(paths.logs), folder=True)
    if paths.checkpoint:
        check_checkpoint_folder(Path(paths.checkpoint))


def _check_share(spec: SearchSpec, space: SearchSpace) -> None:
    start = space.start
    most = start.lowered_share + sum(group.elements for group in space.free) / start.elements
    if spec.share is not None and spec.share > most + SHARE_SLACK:
        raise InputError(f"--share {spec.share:g} is out of reach: pins leave at most {most:.3f}")
