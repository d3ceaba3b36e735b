import functools

import pytest

from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Setup
from support import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small setup for the tiny model of this kind, which is saved on first use."""

    @functools.cache
    def setup(kind, **config):
        folder = getattr(tiny_models, f"save_{kind}")(tmp_path_factory.mktemp(kind), **config)
        corpus = tmp_path_factory.mktemp("corpus") / "corpus"
        reads = {"esm": "fasta", "vit": "images", "resnet": "images"}.get(kind, "text")
        getattr(tiny_models, f"save_{reads}")(corpus)
        return Setup(
            model=str(folder),
            corpus=str(corpus),
            windows=8,
            window_tokens=32,
            scored_tokens=16,
            calibration_windows=32,
        )

    return setup


@pytest.fixture
def emulator():
    return Emulator()
