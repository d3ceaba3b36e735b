"""The checks that come before any emulated trial."""

import socket

from msgspec.structs import replace

from mpconsole.core import cache
from mpconsole.core.emulation.corpus import corpus_digest, read_corpus
from mpconsole.core.emulation.memory import check_fits, host_bytes
from mpconsole.core.emulation.protocol import Setup
from mpconsole.core.errors import InputError
from mpconsole.core.models.inspection import Findings, Question, ask_inspector, software_key
from mpconsole.core.models.inventory import Inventory
from mpconsole.core.models.source import local_revision, model_source

_SECTION = "preflights"


def preflight(setup: Setup, *, runs_here: bool = True) -> Inventory:
    """The model's inventory, or an InputError if the emulator could not run this setup.

    Blocks for some seconds the first time. Memory is checked only if the worker `runs_here`;
    a worker elsewhere checks its own.
    """
    setup = replace(setup, model=model_source(setup.model))
    if setup.scored_tokens > setup.window_tokens:
        raise InputError(
            f"cannot score {setup.scored_tokens} tokens of a window of {setup.window_tokens}: "
            "score fewer, or make the windows longer"
        )
    findings = cache.load(_SECTION, _key(setup), Findings)
    if findings is None:
        read_corpus(setup.corpus)  # a malformed one need not wait for the subprocess
        findings = ask_inspector(Question(setup, emulate=True))
        cache.store(_SECTION, _key(replace(setup, revision=findings.inventory.revision)), findings)
    if runs_here:
        on_gpu = findings.gpu_bytes > host_bytes()
        check_fits(findings.inventory, max(findings.gpu_bytes, host_bytes()), on_gpu=on_gpu)
    return findings.inventory


def setup_key(setup: Setup) -> str:
    """A cache key for all that a result depends on: the model's revision, the text's content,
    the settings and the libraries."""
    revision = setup.revision or local_revision(setup.model)
    content = replace(setup, revision=revision, corpus=corpus_digest(setup.corpus))
    return cache.digest(content, software_key())


def _key(setup: Setup) -> str:
    # Hosts that share a home do not share their GPUs; and scoring reads no more text than is cut.
    checked = replace(setup, block_axis="output", score_windows=1)
    return cache.digest(setup_key(checked), socket.gethostname())
