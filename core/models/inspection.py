"""A model's inventory, asked of a subprocess so that this one never imports torch."""

import subprocess
import sys
from functools import cache as remembered

import msgspec

from mpconsole.core import cache
from mpconsole.core.emulation.protocol import Setup
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.home import CONFIGS
from mpconsole.core.models.inventory import Inventory
from mpconsole.core.models.source import local_revision, model_source

_INSPECTOR = "mpconsole.backends.emulator.inspector"
_TIMEOUT_SECONDS = 600
_SECTION = "inventories"


class Question(msgspec.Struct, frozen=True):
    setup: Setup
    emulate: bool  # also check that the emulator can run this model on this corpus


class Findings(msgspec.Struct, frozen=True):
    inventory: Inventory
    gpu_bytes: int = 0  # the memory of this host's largest GPU


def inspect_model(model: str, trust_remote_code: bool = False, workdir: str = "") -> Inventory:
    """Blocks for some seconds on a model's first use. No weights are downloaded or loaded."""
    source = model_source(model, workdir)
    key = _key(source, local_revision(source), trust_remote_code)
    if known := cache.load(_SECTION, key, Inventory):
        return known
    setup = Setup(model=source, trust_remote_code=trust_remote_code)
    return ask_inspector(Question(setup, emulate=False)).inventory


def ask_inspector(question: Question) -> Findings:
    model = question.setup.model
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", _INSPECTOR],
            input=msgspec.json.encode(question),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"inspecting {model} took over {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"inspecting {model} failed: {last or f'exit code {done.returncode}'}")
    # Only the last line: a model's own code may print.
    answer: Findings | str = msgspec.json.decode(done.stdout.splitlines()[-1], type=Findings | str)
    if isinstance(answer, str):
        raise InputError(answer)
    key = _key(model, answer.inventory.revision, question.setup.trust_remote_code)
    cache.store(_SECTION, key, answer.inventory)
    return answer


@remembered
def software_key() -> str:
    """Changes with anything installed that could change an inventory or a measurement."""
    from importlib import metadata  # too slow for the console's first frame

    versions = [metadata.version(name) for name in ("mpconsole", "torch", "transformers")]
    return cache.digest(versions, (CONFIGS / "models.yaml").read_text(encoding="utf-8"))


def _key(source: str, revision: str, trust_remote_code: bool) -> str:
    return cache.digest(source, revision, trust_remote_code, software_key())
