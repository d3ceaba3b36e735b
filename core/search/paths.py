"""Where a search writes. The defaults are those of tt-xla's scripts."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import read_bytes, read_text
from mpconsole.core.files.walking import EXPERIMENTS
from mpconsole.core.files.writing import ExportFile, check_writable, is_stream
from mpconsole.core.measure.models import describes_model, holds_weights
from mpconsole.core.measure.spec import CHECKPOINT, TrialSpec
from mpconsole.core.precision.exports.convert import export_formats, is_toolchains, render
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target
from mpconsole.core.search.facts import Paths
from mpconsole.core.search.spec import EvalSpec, SearchSpec

PACKED = "compressed-tensors"
GGUF = "gguf"

_MODEL_ZOO = "third_party/tt_forge_models"
_CONFIGS = "mixed_precision_configs"


def search_paths(spec: SearchSpec, target: Target) -> Paths:
    name, checkpoint = spec.model_name, None
    if target.writes_gguf:
        checkpoint = gguf_file(spec)
        config = checkpoint.with_name(f"{checkpoint.name.removesuffix('.gguf')}.tensor-types.txt")
    else:
        config = spec.file(spec.output) if spec.output else default_config(spec, target)
        if spec.round:
            checkpoint = spec.path(spec.checkpoint or _default_checkpoint(spec, target, config))
    mark = "" if target.name == DEFAULT_TARGET else f".{target.name}"
    report = spec.file(spec.results or EXPERIMENTS / "results" / f"lowering_{name}{mark}.md")
    logs = spec.path(EXPERIMENTS / "search_logs" / name)
    if report in (config, checkpoint if target.writes_gguf else None):
        raise InputError(f"--output and --results are both {report}: give each its own file")
    return Paths(
        str(config),
        str(report),
        str(logs) if spec.save_logs else None,
        str(checkpoint) if checkpoint else None,
    )


def gguf_file(spec: SearchSpec | EvalSpec) -> Path:
    return spec.file(spec.output) if spec.output else _default_gguf(spec)


def _default_gguf(spec: TrialSpec) -> Path:
    return spec.path(EXPERIMENTS / "checkpoints" / f"{spec.model_name}.gguf")


def check_gguf_file(file: Path) -> None:
    check_writable(file)
    if is_stream(file):
        raise InputError(f"cannot write {file}: a GGUF file needs a place on a disk")
    check_writable(card_beside(file))


def card_beside(gguf: Path) -> Path:
    """Not NAME.md, which is a likely name for the report, or for the user's own notes."""
    return gguf.with_name(f"{gguf.name.removesuffix('.gguf')}.card.md")


def trial_folder(checkpoint: Path) -> Path:
    """Apart from the exported checkpoint, which a search that fails must leave as it was."""
    checkpoint = checkpoint.resolve() if checkpoint.is_file() else checkpoint  # on the same disk
    return checkpoint.with_name(f".{checkpoint.name}.trial")


def _default_checkpoint(spec: SearchSpec, target: Target, config: Path) -> Path:
    """Beside the config, unless that is in the user's checkout of models."""
    by_name = CHECKPOINT not in (spec.command or "")
    is_theirs = by_name and not spec.output and config.is_relative_to(spec.path(_MODEL_ZOO))
    beside = experiment_config(spec, target.export) if is_theirs else config
    return checkpoint_beside(beside.with_name(config.name), spec, target)


def checkpoint_beside(config: Path, spec: SearchSpec, target: Target) -> Path:
    folder = config.with_name(f"{config.stem}-checkpoint")
    return folder / spec.model_name if target.model_variable else folder


def check_clear_of_checkpoint(files: Iterable[Path], checkpoint: Path) -> None:
    """A file may go in a checkpoint's folder, but not in the place of one that a loader reads."""
    for file in (file for file in files if file.resolve().parent == checkpoint.resolve()):
        name = file.resolve().name
        if describes_model(name) or holds_weights(name):
            raise InputError(f"cannot write {file}: it is part of the checkpoint; name another")


def experiment_config(spec: TrialSpec, export: str) -> Path:
    """A config's default place, outside the user's checkout of models."""
    mark = "" if export == DEFAULT_TARGET else f".{export}"
    suffix = export_formats()[export].suffix
    return spec.path(EXPERIMENTS / "configs" / f"{spec.model_name}{mark}{suffix}")


def packed_format(spec: TrialSpec, target: Target) -> dict[str, Path]:
    """With its default place, if the target's plans can be packed."""
    if target.writes_gguf:
        return {GGUF: _default_gguf(spec)}
    folder = spec.path(EXPERIMENTS / "checkpoints" / f"{spec.model_name}-{target.name}")
    return {PACKED: folder} if target.serves_packed and spec.model else {}


def default_config(spec: TrialSpec, target: Target) -> Path:
    own = experiment_config(spec, target.export)
    if target.config_variable:  # its keys may differ from those of the model zoo's files
        return own.with_name(f"{spec.model_name}.{target.name}{own.suffix}")
    if spec.emulated or target.export != DEFAULT_TARGET:
        return own
    name = f"{spec.model_name}.json"
    matches = sorted(spec.path(_MODEL_ZOO).glob(f"**/{_CONFIGS}/{glob.escape(name)}"))
    if not (matches or spec.has_private_config(target)):
        matches = [loader.parent / _CONFIGS / name for loader in _loaders(spec)]
    if len(matches) > 1:
        names = ", ".join(str(match.relative_to(spec.workdir)) for match in matches)
        raise InputError(f"{len(matches)} config files match, so name one with --output: {names}")
    return matches[0] if matches else own


def _loaders(spec: TrialSpec) -> list[Path]:
    """The model zoo's loaders that name the model. A test looks for its config beside its own."""
    zoo = spec.path(_MODEL_ZOO)
    named = re.compile(rb"[\"'/]%b[\"']" % re.escape(spec.model_name.encode()))
    loaders = [
        path for path in sorted(zoo.glob("**/pytorch/loader.py")) if named.search(read_bytes(path))
    ]
    file = spec.path((spec.test or "").partition("::")[0])
    test = read_bytes(file) if file.is_file() else b""
    imported = [p for p in loaders if ".".join(p.parent.relative_to(zoo).parts).encode() in test]
    loaders = imported or loaders
    return [path for path in loaders if "causal_lm" in path.relative_to(zoo).parts] or loaders


def config_files(
    spec: SearchSpec, plan: Plan, to: Path, export: str | None = None
) -> list[ExportFile]:
    """A search's own config names each weight; an `export` or a policy is shortened with globs."""
    options = ExportOptions(
        globs=export is not None or plan.target.export == "ttnn",
        may_be_empty=export is None,
        env_prefix=spec.env_prefix or "",
        stats_prefix=spec.stats_prefix or ExportOptions().stats_prefix,
        stats_config=str(spec.path(spec.stats_config)) if spec.stats_config else "",
    )
    return render(plan, export or plan.target.export, to, options)


def eval_config(spec: EvalSpec, target: Target) -> Path:
    """Where the user's test reads an eval's config."""
    if target.writes_gguf:  # its --output is the GGUF file
        return default_config(spec, target)
    return spec.file(spec.output) if spec.output else default_config(spec, target)


def eval_files(spec: EvalSpec, plan: Plan, to: Path, *, verbatim: bool) -> list[ExportFile]:
    """With `verbatim`, a config in the toolchain's own format reaches the test as it is."""
    export = plan.target.export
    if verbatim and spec.config and export != "ttnn" and is_toolchains(spec.path(spec.config)):
        return [ExportFile(to, read_text(spec.path(spec.config)))]
    return render(
        plan, export, to, ExportOptions(env_prefix=spec.env_prefix or "", may_be_empty=True)
    )
