import shutil

import pytest

from mpconsole.core.runs import control
from support.tmux import Tmux


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """The folder that the console is opened in. No run outlives the test."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for state in control.list_runs()[0]:
        control.cancel(state)


@pytest.fixture
def tmux():
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    server = Tmux()
    yield server
    server.close()
