"""SIGKILL to the runner, a worker or the console, at seeded moments in every kind of run.

`MPCONSOLE_TEST_FAULTS=100` runs all the moments. The default is a quick subset.
"""

import json
import os
import pty
import random
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext, suppress

import msgspec
import pytest

from mpconsole.core.devices import locks
from mpconsole.core.runs import control, results
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.ladder import BASELINE
from support import fault_scenes as scenes
from support.commands import MPCONSOLE, wait_for
from support.engine import alive, finished, lines, processes_of

CHEAP = (scenes.search_in_place, scenes.tune, scenes.bench, scenes.search_in_parallel)
OUTSIDE = (scenes.search_over_ssh, scenes.steered)
EMULATED = (scenes.streamed, scenes.score, scenes.streamed, scenes.evaluate)
SCENES = (*CHEAP, *OUTSIDE) * 2 + EMULATED  # 16, so victims rotate too
VICTIMS = ("runner", "worker", "runner", "runner", "worker", "runner", "console")
MOMENTS = int(os.environ.get("MPCONSOLE_TEST_FAULTS", "7"))

_undisturbed = {}


def moment(seed):
    return SCENES[seed % len(SCENES)], VICTIMS[seed % len(VICTIMS)]


@pytest.mark.parametrize(
    "seed", range(MOMENTS), ids=lambda seed: f"{seed}-{moment(seed)[0].__name__}-{moment(seed)[1]}"
)
def test_nothing_is_lost_repeated_or_left_behind(seed, tmp_path, private_home, request):
    make_scene, victim = moment(seed)
    if make_scene is scenes.search_over_ssh:
        request.getfixturevalue("ssh_config")

    def fresh_scene():
        shutil.rmtree(private_home / "cache" / "emulated", ignore_errors=True)
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        return folder, make_scene(folder)

    if make_scene not in _undisturbed:
        _, scene = fresh_scene()
        state = finished(control.start(scene.spec))
        _undisturbed[make_scene] = scene.outcome(results.document(state)), records(state)
    expected, length = _undisturbed[make_scene]

    # A moment is a place in the journal and a short delay, so load does not shift it far.
    draw = random.Random(seed)
    for place in range(draw.randrange(2, length), 0, -1):  # earlier, if the run outran the kill
        folder, scene = fresh_scene()
        with console() if victim == "console" else nullcontext() as console_pid:
            state = control.start(scene.spec)
            while records(state) < place and state.owner.alive():
                time.sleep(0.002)
            time.sleep(draw.uniform(0, 0.05))
            if strike(victim, state, console_pid):
                break
        finished(state)
    else:
        pytest.fail("no kill landed")

    if victim == "runner":
        wait_for(lambda: not state.owner.alive())
    at_kill = RunState.load(state.folder)
    for name, check in scene.whole.items():
        if (folder / name).exists():
            check((folder / name).read_text())
    state = finished(state)
    if victim == "runner" and state.status != "done":
        assert (state.status, processes_of(state.folder)) == ("interrupted", [])
        if scene.borrowed:
            assert (folder / scene.borrowed).read_text() == scenes.USERS_OWN
        state = finished(control.resume(state))

    assert (state.status, state.reason) == ("done", "")
    assert scene.outcome(results.document(state)) == expected
    assert state.trials[: len(at_kill.trials)] == at_kill.trials
    assert all(trial.measured for trial in state.trials)
    # A search measures its winner again, and after a resume its baseline too.
    confirmed = [state.fact("best", dict), json.loads(msgspec.json.encode(BASELINE))]
    points = [trial.point for trial in state.trials]
    assert all(points.count(point) <= (3 if point in confirmed else 1) for point in points)
    in_flight = {"runner": len(at_kill.abandoned), "worker": 1, "console": 0}[victim]
    assert len(lines(folder / "calls")) <= len(state.trials) + in_flight
    assert processes_of(state.folder) == []
    wait_for(lambda: locks.holder_of("cpu") is None)


def records(state):
    return state.folder.journal.read_bytes().count(b"\n")


def strike(victim, state, console_pid):
    """Whether the kill fell on a run that was still going."""
    while state.refresh() is None or state.active:
        workers = [child.pid for child in state.children[-2:] if child.alive()]
        targets = {"runner": [state.owner.pid], "console": [console_pid], "worker": workers}
        for pid in targets[victim]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                return True
        time.sleep(0.002)
    return False


@contextmanager
def console():
    """The real console on a terminal of its own, once it has drawn."""
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(
        [MPCONSOLE], env=os.environ | {"TERM": "xterm"}, start_new_session=True, **streams
    )
    os.close(terminal)
    drawn = bytearray()

    def watch():
        with suppress(OSError):
            while chunk := os.read(screen, 1 << 16):
                drawn.extend(chunk)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        wait_for(lambda: b"Runs" in drawn or not alive(process.pid))
        assert alive(process.pid), drawn.decode(errors="replace")
        yield process.pid
    finally:
        process.kill()
        process.wait()
        watcher.join()
        os.close(screen)
