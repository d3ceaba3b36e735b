"""The settings of a run that follows from another: the eval of a result, and a model's scores."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpconsole.core.errors import InputError
from mpconsole.core.measure.spec import ModelSpec, TrialSpec
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.kind import kind_named, read_spec
from mpconsole.core.runs.outputs import changed_outputs
from mpconsole.core.runs.spec import RunSpec, build_spec, revised, spec_values
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.scores import ScoreSpec
from mpconsole.core.search.spec import EvalSpec, SearchSpec

_FOR_CONFIGS = ("target", "levels", "kv_cache", "output", "gguf", "shards", "protocol", "products")


def eval_of(state: RunState) -> EvalSpec:
    """The eval, on the emulator, of what a search or a packed export wrote.

    That is its checkpoint if it has one, since a config says nothing of how values were rounded.
    """
    folder = find_folder(state.values["run"]) if state.kind == "pack" else state.folder
    source = read_spec(folder.spec)
    assert isinstance(source, SearchSpec | EvalSpec)
    if source.modules:
        raise InputError(f"run {folder.id} knew only its modules' names, and this needs a model")
    files = kind_named(state.kind).files(state)
    name = "checkpoint" if "checkpoint" in files else "config"
    values = _emulator_settings(source) | {name: _as_written(state, files[name], source)}
    if name == "config":
        values["target"] = source.target
    if source.emulated:
        values["long_tokens"] = source.long_tokens
        # A checkpoint's baseline is the original, and not the one that the goal was relative to.
        bounds = (each for each in source.goal.accuracy if name == "config" or not each.relative)
        values["require"] = list(map(str, bounds))
    spec = build_spec(EvalSpec, values)
    return for_checkpoint(spec) if spec.checkpoint else spec


def for_checkpoint(spec: EvalSpec) -> EvalSpec:
    """Without the settings that were for a config, since a checkpoint says how it is run."""
    return revised(spec, dict.fromkeys(_FOR_CONFIGS))


def score_like(spec: EvalSpec) -> ScoreSpec:
    """Of the same model, on its first text."""
    if spec.modules:
        raise InputError("scores need a model, and --modules has no weights")
    own = {"target": spec.target, "corpus": next(iter(spec.corpora), None)}
    return build_spec(ScoreSpec, _emulator_settings(spec) | own)


def _emulator_settings(spec: TrialSpec) -> dict[str, Any]:
    """The devices and hosts of a user's own test are no place for the emulator."""
    names: Iterable[str] = ModelSpec.__struct_fields__
    if not spec.emulated:
        names = (set(names) - set(RunSpec.__struct_fields__)) | {"workdir"}
    values = spec_values(spec)
    return {name: values[name] for name in names}


def _as_written(state: RunState, path: Path, source: RunSpec) -> str:
    """The run's own copy, if the file has changed since."""
    for output in changed_outputs(state):
        if output.path == path:
            if output.copy is None:
                raise InputError(output.warning)
            return output.copy
    return str(path.relative_to(source.workdir) if path.is_relative_to(source.workdir) else path)
