"""Where a search writes. The defaults are those of tt-xla's scripts."""

import glob
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.convert import export_formats, render
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target
from mpconsole.core.search.scores import EXPERIMENTS
from mpconsole.core.search.spec import SearchSpec

_MODEL_ZOO = "third_party/tt_forge_models"


class Paths(msgspec.Struct, frozen=True):
    """All absolute."""

    config: str
    report: str
    logs: str | None = None
    checkpoint: str | None = None


def search_paths(spec: SearchSpec, target: Target) -> Paths:
    name = spec.model_name
    config = spec.file(spec.output) if spec.output else _default_config(spec, target)
    mark = "" if target.name == DEFAULT_TARGET else f".{target.name}"
    report = spec.file(spec.results or EXPERIMENTS / "results" / f"lowering_{name}{mark}.md")
    logs = spec.path(EXPERIMENTS / "search_logs" / name)
    checkpoint = spec.path(spec.checkpoint or config.with_name(f"{config.stem}-checkpoint"))
    if config == report:
        raise InputError(f"--output and --results are both {config}: give each its own file")
    return Paths(
        str(config),
        str(report),
        str(logs) if spec.save_logs else None,
        str(checkpoint) if spec.round else None,
    )


def experiment_config(spec: SearchSpec, export: str) -> Path:
    """A config's default place, outside the user's checkout of models."""
    mark = "" if export == DEFAULT_TARGET else f".{export}"
    suffix = export_formats()[export].suffix
    return spec.path(EXPERIMENTS / "configs" / f"{spec.model_name}{mark}{suffix}")


def _default_config(spec: SearchSpec, target: Target) -> Path:
    matches = []
    if not spec.emulated and target.export == DEFAULT_TARGET:
        pattern = f"**/mixed_precision_configs/{glob.escape(spec.model_name)}.json"
        matches = sorted(spec.path(_MODEL_ZOO).glob(pattern))
    if len(matches) > 1:
        names = ", ".join(str(match.relative_to(spec.workdir)) for match in matches)
        raise InputError(f"{len(matches)} config files match, so name one with --output: {names}")
    return matches[0] if matches else experiment_config(spec, target.export)


def config_files(
    spec: SearchSpec, plan: Plan, to: Path, export: str | None = None
) -> list[ExportFile]:
    """A search's own config names each weight; an `export` is shortened with globs."""
    options = ExportOptions(
        globs=export is not None,
        env_prefix=spec.env_prefix or "",
        stats_prefix=spec.stats_prefix or ExportOptions().stats_prefix,
        stats_config=str(spec.path(spec.stats_config)) if spec.stats_config else "",
    )
    return render(plan, export or plan.target.export, to, options)
