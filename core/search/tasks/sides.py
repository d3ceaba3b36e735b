"""The checkpoint's side and the original's, each run only if it is not known already."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.devices.jobs import Job
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.files.reading import file_digest
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.measure.models import index_digest, local_revision
from mpconsole.core.runs.inputs import command_files
from mpconsole.core.runs.run import Run
from mpconsole.core.search import facts
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks.harness import Harness
from mpconsole.core.search.tasks.installation import Installation
from mpconsole.core.search.tasks.judging import check_same_documents, judge
from mpconsole.core.search.tasks.options import read_options
from mpconsole.core.search.tasks.results import TaskResults
from mpconsole.core.search.tasks.samples import Samples
from mpconsole.core.search.tasks.selection import read_selection

_SECTION = "tasks"
_FORMAT = 1  # of `Samples`; raise it when they would be read differently
# Inherited variables that may change a model's answers. All of `--env` counts anyway.
_VARIABLES = ("VLLM_", "SGLANG_", "LMEVAL_", "LM_HARNESS_", "TORCH_", "NVIDIA_TF32_", "PYTHONPATH")


class _Kept(msgspec.Struct, frozen=True):
    """The checkpoint's side, which stays in the run's folder for a resume."""

    key: str
    samples: Samples
    hardware: str


async def compare_sides(spec: EvalSpec, run: Run) -> TaskResults:
    """The checkpoint goes first. It is the likelier not to load, and its samples tell what the
    tasks ask today, so that the original's are never taken from the cache for other documents.
    """
    stored, described = facts.PLAN.of(run.state), facts.GIVEN_CHECKPOINT.of(run.state)
    assert stored and described
    options = read_options(spec)
    harness = Harness(spec, options, read_selection(spec, options.include_path), stored.inventory)
    installation = await asyncio.to_thread(Installation.find, spec)
    setting = await asyncio.to_thread(_setting, harness, installation)

    job = harness.checkpoint_job(described)
    file, key = run.folder.path / "tasks.json", _key(job, setting, described.digest)
    if not (kept := _read_kept(file, key)):
        kept = _Kept(key, *await harness.run(run, job))
        write_atomically(file, msgspec.json.encode(kept))

    job, model = harness.original_job(), stored.inventory.model
    depends_on = setting, local_revision(model), index_digest(model), kept.samples.questions()
    original = cache.load(_SECTION, _key(job, *depends_on, kept.hardware), Samples)
    is_cached = original is not None
    if original is None:
        original, hardware = await harness.run(run, job)
        try:
            check_same_documents(original, kept.samples)
        except RunError:
            file.unlink()  # the task may have changed since, so a resume must run both anew
            raise
        cache.store(_SECTION, _key(job, *depends_on, hardware), original)

    tolerances = harness.selection.tolerances
    return TaskResults(
        lm_eval=installation.version,
        backend=options.backend_name,
        dtype=harness.dtype,
        original_cached=is_cached,
        scores=await asyncio.to_thread(judge, original, kept.samples, tolerances),
    )


def _setting(harness: Harness, installation: Installation) -> str:
    """A digest of all that both sides depend on, beside their commands and their weights."""
    spec = harness.spec
    files = [
        *harness.selection.dependencies(spec.workdir),
        *command_files(spec, spec.task_options or ""),
    ]
    # An adapter, say, which --model_args names by its folder.
    for value in harness.options.model_arguments.values():
        if isinstance(value, str) and value and os.path.isdir(spec.path(value)):  # noqa: PTH112
            files += filter(Path.is_file, spec.path(value).iterdir())
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    contents = {str(file): file_digest(file) for file in files}
    return cache.digest(_FORMAT, installation.digest(), contents, inherited | spec.env)


def _key(job: Job, *depends_on: str) -> str:
    return cache.digest(job.argv, job.env, depends_on)


def _read_kept(file: Path, key: str) -> _Kept | None:
    with suppress(OSError, msgspec.DecodeError):
        kept = msgspec.json.decode(file.read_bytes(), type=_Kept)
        return kept if kept.key == key else None
    return None
