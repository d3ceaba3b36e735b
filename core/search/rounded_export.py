"""A rounded search's config is of no use without its weights, so an export brings them along."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import ExportFile, ExportFolder, is_stream
from mpconsole.core.measure.checkpoint_folder import CheckpointFolder, copy_checkpoint
from mpconsole.core.measure.preflight import check_checkpoint_folder
from mpconsole.core.precision.exports.convert import noted
from mpconsole.core.runs.outputs import copy_of
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.paths import check_clear_of_checkpoint, checkpoint_beside
from mpconsole.core.search.results import SearchResults


def measured_weights(state: RunState) -> Path | None:
    """The folder that has the weights of the run's result: the one that it wrote, or its copy."""
    if not (written := facts.CHECKPOINT.of(state)):
        return None
    places = Path(written.folder), copy_of(state.folder, Path(written.folder))
    return next((place for place in places if CheckpointFolder(place).holds(written.digest)), None)


def with_weights(results: SearchResults, files: list[ExportFile]) -> list[ExportFile]:
    """The export of the result, with its checkpoint beside it. Refused if that is not to be had."""
    state, paths, written = results.state, results.written, facts.CHECKPOINT.of(results.state)
    if not (paths and written and results.start):
        raise InputError(f"this config needs the checkpoint that run {state.id} writes at its end")
    first, *others = files
    is_own = first.path == Path(paths.config)
    beside = checkpoint_beside(first.path, results.spec, results.start.target)
    folder = Path(written.folder) if is_own else beside
    check_clear_of_checkpoint([file.path for file in files], Path(written.folder))
    if CheckpointFolder(folder).holds(written.digest):
        return [replace(first, checkpoint=ExportFolder(folder, list)), *others]
    if not (source := measured_weights(state)):
        raise InputError(
            f"this config needs the weights that run {state.id} measured, which {written.folder} "
            f"no longer holds: `mpconsole rerun {state.id}` makes both again"
        )
    if is_stream(first.path):
        return noted(files, [f"this config needs the weights in {source}"])
    check_checkpoint_folder(folder)
    write = partial(copy_checkpoint, source, folder, written.digest)
    return [replace(first, checkpoint=ExportFolder(folder, write)), *others]
