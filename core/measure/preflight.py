"""What is learnt and checked before a model is loaded: its inventory, memory, disk and formats.

A subprocess inspects the model, so that this one never imports torch.
"""

import shutil
import socket
from contextlib import closing
from functools import cache as remembered
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
from msgspec.structs import replace

from mpconsole.core.devices.memory import host_bytes
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.devices.remote.transfer import fingerprint
from mpconsole.core.devices.workers import Worker
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.writing import check_writable
from mpconsole.core.measure.adapters import check_no_adapter
from mpconsole.core.measure.corpus import check_corpus, corpus_digest
from mpconsole.core.measure.memory import check_memory
from mpconsole.core.measure.models import (
    has_weights,
    index_digest,
    local_folder,
    local_revision,
    model_source,
)
from mpconsole.core.measure.protocol import WORKER, Findings, Inspect, Setup
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.targets import SURVIVE_A_CAST
from mpconsole.core.streams.lines import last_lines

_TIMEOUT_SECONDS = 600
_INVENTORIES = "inventories"

_PREFLIGHTS = "preflights"
# Not all of our code, so that a change to the console does not cost hours of rounding.
_EMULATOR_SOURCE = (
    "backends/model/**/*.py",
    "backends/formats/*.py",
    "core/measure/**/*.py",
    "core/precision/*.py",
    "core/runs/intake.py",
    "core/streams/accuracy.py",
    "configs/formats.yaml",
    "configs/gguf.yaml",
    "configs/models.yaml",
    "configs/openings.yaml",
    "configs/records.yaml",
    "configs/vllm-modules.yaml",
)

GIB = 1 << 30

# Its presence says that the weights in a folder are ours to replace.
CHECKPOINT_MARKER = ".mpconsole-checkpoint"


def inspect_model(model: str, trust_remote_code: bool = False, workdir: str = "") -> Inventory:
    """Of any model that transformers builds or that has safetensors, `emulable` or not.

    Blocks for some seconds on a model's first use. No weights are downloaded or loaded.
    """
    source = model_source(model, workdir)
    key = _inventory_key(source, local_revision(source), trust_remote_code)
    if known := cache.load(_INVENTORIES, key, Inventory):
        return known
    setup = Setup(model=source, trust_remote_code=trust_remote_code)
    return ask_inspector(Inspect(setup, emulate=False)).inventory


def ask_inspector(question: Inspect) -> Findings:
    model = question.setup.model
    with NamedTemporaryFile("ab") as log, closing(Worker(WORKER, output=log.file)) as worker:
        try:
            answer = worker.ask(msgspec.to_builtins(question), Path(log.name)).result(
                _TIMEOUT_SECONDS
            )
        except TimeoutError:
            raise RunError(f"inspecting {model} took over {_TIMEOUT_SECONDS} s") from None
        if answer.bad_input:
            raise InputError(answer.error)
        if not answer.ok:
            said = answer.error.partition("\n")[0] or "".join(last_lines(Path(log.name), 1))
            cause = said or describe_exit(answer.code or 0)
            raise RunError(f"inspecting {model} failed: {cause}")
    findings = msgspec.convert(answer.reply, Findings)
    key = _inventory_key(model, findings.inventory.revision, question.setup.trust_remote_code)
    cache.store(_INVENTORIES, key, replace(findings.inventory, gguf=None))
    return findings


@remembered
def software_key() -> str:
    """Changes with any code that could change an inventory or a measurement, ours or not."""
    from importlib import metadata  # too slow for the console's first frame

    versions = [metadata.version(name) for name in ("torch", "transformers", "tokenizers")]
    source = (path for glob in _EMULATOR_SOURCE for path in sorted(CONFIGS.parent.glob(glob)))
    return cache.digest(versions, [path.read_bytes() for path in source])


def _inventory_key(source: str, revision: str, trust_remote_code: bool) -> str:
    # Until the tensors are here to correct it, an inventory follows the config.
    is_here = has_weights(source, revision)
    model = source, revision, index_digest(source), is_here
    return cache.digest(model, trust_remote_code, software_key())


def preflight(setup: Setup, *, runs_here: bool = True, rounds: bool = False) -> Inventory:
    """The model's inventory, or an InputError if the emulator could not run this setup.

    Blocks for some seconds the first time. This host's memory counts only if the worker
    `runs_here`. The worker checks again, against what its own device has free.
    """
    setup = replace(setup, model=model_source(setup.model))
    if setup.scored_tokens > setup.window_tokens:
        raise InputError(
            f"cannot score {setup.scored_tokens} tokens of a window of {setup.window_tokens}: "
            "score fewer, or make the windows longer"
        )
    if folder := local_folder(setup.model, setup.revision):
        check_no_adapter(setup.model, folder)
    if setup.gguf is not None:
        check_gguf_package()
    findings = inspected(setup)
    if runs_here or setup.memory:
        most = setup.memory or max(findings.gpu_bytes, host_bytes())
        check_memory(findings.inventory, setup, most, rounds=rounds)
    return findings.inventory


def inspected(setup: Setup) -> Findings:
    """Of the model and the corpus. Blocks for some seconds the first time."""
    findings = cache.load(_PREFLIGHTS, _preflight_key(setup), Findings)
    if findings is None:
        # A malformed one need not wait for the subprocess.
        check_corpus(setup.corpus, setup.corpus_field, setup.memory)
        findings = ask_inspector(Inspect(setup, emulate=True))
        cache.store(
            _PREFLIGHTS,
            _preflight_key(replace(setup, revision=findings.inventory.revision)),
            findings,
        )
    return findings


def setup_key(setup: Setup) -> str:
    """A cache key for all that a result depends on: the model's revision, the text's content,
    the settings and the libraries."""
    revision = setup.revision or local_revision(setup.model)
    corpus = setup.corpus_revision or corpus_digest(setup.corpus)
    content = replace(setup.for_results(), revision=revision, corpus=corpus, corpus_revision="")
    return cache.digest(content, index_digest(setup.model), software_key())


def _preflight_key(setup: Setup) -> str:
    # Hosts that share a home do not share their GPUs; and scoring reads no more text than is cut.
    checked = replace(setup, block_axis="output", score_windows=1)
    is_here = has_weights(setup.model, setup.revision)
    converted = fingerprint(Path(setup.gguf)) if setup.gguf else None
    return cache.digest(setup_key(checked), is_here, socket.gethostname(), converted)


def check_roundable(dtype: str, *, packed: bool) -> None:
    """Refuse a format whose cast would move weights that we had put on its grid."""
    low = number_format(dtype)
    if low.bits >= 16:
        raise InputError(f"--round cannot round to {low.short}: a checkpoint already holds that")
    if not (packed or low.name in SURVIVE_A_CAST):
        choices = ", ".join(number_format(name).short for name in SURVIVE_A_CAST)
        raise InputError(
            f"--round cannot round to {low.short} for this target, whose own cast would work out "
            f"new scales and round the weights again: use a vllm target, or one of {choices}"
        )


def check_packer() -> None:
    if not find_spec("compressed_tensors"):
        raise InputError(
            "a packed checkpoint needs compressed-tensors: "
            "pip install 'mpconsole[compressed-tensors]'"
        )


def check_gguf_package() -> None:
    if not find_spec("gguf"):
        raise InputError("a GGUF file needs the gguf package: pip install 'mpconsole[gguf]'")


def check_checkpoint_folder(folder: Path) -> None:
    """Refuse a folder that cannot be written, or that holds someone else's files."""
    check_writable(folder, folder=True)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / CHECKPOINT_MARKER).exists():
        raise InputError(
            f"{folder} holds files that mpconsole did not write: "
            "move them, or name another folder for the checkpoint"
        )


def check_space(folder: Path, needed: int, what: str) -> None:
    """Refuse to start on `needed` bytes that the disk of `folder` has no room for."""
    folder = folder.resolve()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if needed > free:
        raise InputError(
            f"{what} needs {needed / 1e6:,.0f} MB in {folder}, which has {free / 1e6:,.0f} MB "
            "free: make room, or use another disk"
        )
