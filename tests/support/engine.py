"""Real runs of the `jobs` kind, whose steps are shell scripts and worker requests."""

import json
import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from mpconsole.core.devices.processes import RUN_MARKER
from mpconsole.core.runs import control, kind
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.runs.state import RunState
from support.commands import wait_for
from support.vendor_tools import hide_real_cards

JOBS_KIND = Path(__file__).with_name("scripted_jobs")
HANG = "exec sleep 600"


@contextmanager
def jobs_kind():
    """Inside, this process and the mpconsole processes that it starts know the kind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(JOBS_KIND)
        patch.setenv("PYTHONPATH", str(JOBS_KIND), prepend=os.pathsep)
        patch.setitem(kind._MODULES, "jobs", "jobs_kind")
        try:
            yield
        finally:
            for folder in all_folders():
                with suppress(ValueError, OSError):
                    state = RunState.load(folder)
                    if state.owner.local:
                        control.cancel(state)


@pytest.fixture(autouse=True)
def engine(private_home, tmp_path, monkeypatch):
    """For a conftest to import."""
    monkeypatch.chdir(tmp_path)
    hide_real_cards(monkeypatch, private_home / "path")
    with jobs_kind():
        yield


def spec_values(*steps, **settings):
    steps = [{"script": step} if isinstance(step, str) else step for step in steps]
    return {"steps": steps, "retries": 0, **settings}


def spec_file(path, *steps, **settings):
    path.write_text(json.dumps({"kind": "jobs", **spec_values(*steps, **settings)}))
    return path


def start(*steps, **settings):
    values = spec_values(*steps, **settings)
    return control.start(build_spec(kind.kind_named("jobs").spec_type, values))


def until(state, condition):
    wait_for(lambda: control.refresh(state) is None or condition())
    return state


def finished(state):
    until(state, lambda: not state.active)
    *_, state = control.follow(state)
    return state


def by_point(state):
    return sorted(state.trials, key=lambda trial: trial.point)


def values(state):
    return [trial.result and trial.result["value"] for trial in by_point(state)]


def gate(path):
    """A script's wait for a file that the test makes."""
    return f"until [ -e {path} ]; do sleep 0.05; done"


def lines(path, at_least=0):
    """The lines that scripts have written to a file, once there are enough."""

    def read():
        return path.read_text().splitlines() if path.exists() else []

    wait_for(lambda: len(read()) >= at_least)
    return read()


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_runner(state):
    os.kill(state.owner.pid, signal.SIGKILL)
    wait_for(lambda: not state.owner.alive())


def processes_of(folder):
    """The living processes that a run has started."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(RUN_MARKER) == folder.mark and alive(process.pid):
                found.append(process)
    return found
