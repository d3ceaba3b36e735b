"""Runs that are killed, cancelled, resumed and queued, with real runners and children."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpconsole.core.devices import locks
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.core.runs.recovery import recover_all
from mpconsole.core.runs.state import RunState
from support.commands import document, wait_for
from support.engine import (
    HANG,
    alive,
    finished,
    gate,
    kill_runner,
    lines,
    start,
    until,
    values,
)

COUNTED = "echo $0 >> ran; echo result $0"
STUCK_ONCE = f"echo $0 >> ran; [ -e go ] || {{ echo $$ > pid; {HANG}; }}; echo result $0"


def test_a_killed_runner_is_interrupted_and_resumes_from_another_folder(tmp_path):
    state = start(COUNTED, COUNTED, STUCK_ONCE, COUNTED, reset_command="touch was-reset")
    (orphan,) = lines(tmp_path / "pid", 1)
    kill_runner(state)
    assert alive(orphan)
    assert locks.holder_of("cpu").run == state.id  # the orphan keeps its device

    shown = document("show", state.id)
    assert (shown["status"], "pid" in shown) == ("interrupted", False)
    assert not alive(orphan)
    assert locks.holder_of("cpu") is None
    assert not (tmp_path / "was-reset").exists()

    (tmp_path / "go").touch()
    with state.folder.journal.open("ab") as journal:
        journal.write(b'{"record":"trial","label":"torn')
    assert document("resume", state.id, cwd="/")["status"] == "done"
    assert lines(tmp_path / "ran") == ["0", "1", "2", "2", "3"]
    assert (tmp_path / "was-reset").exists()
    state = RunState.load(state.folder)
    assert (values(state), state.warnings) == (["0", "1", "2", "3"], [])


def test_a_result_that_an_orphan_printed_is_kept(tmp_path):
    state = start(f"echo $0 >> ran; {gate('go')}; echo result late; touch printed")
    lines(tmp_path / "ran", 1)
    kill_runner(state)
    (tmp_path / "go").touch()
    wait_for((tmp_path / "printed").exists)
    assert values(finished(control.resume(state))) == ["late"]
    assert lines(tmp_path / "ran") == ["0"]


def test_a_log_that_stopped_the_run_is_shown_and_does_not_stop_its_resume(tmp_path):
    state = finished(start("[ -e mended ] && echo result fine || echo result fatal"))
    assert (state.status, state.reason) == ("failed", "the device is set up wrongly")
    assert state.failure_log.read_text() == "result fatal\n"
    (tmp_path / "mended").touch()
    assert values(finished(control.resume(state))) == ["fine"]


def test_a_log_that_is_ahead_of_the_journal_is_not_taken_for_a_result(tmp_path):
    state = start(f"[ -e go ] || {{ echo result stale; echo > pid; {HANG}; }}")
    lines(tmp_path / "pid", 1)
    kill_runner(state)
    recover_all()
    kept = state.folder.journal.read_text().splitlines(keepends=True)[:2]
    state.folder.journal.write_text("".join(kept))
    (tmp_path / "go").touch()
    (trial,) = finished(control.resume(RunState.load(state.folder))).trials
    assert trial.outcome == "no_result"


def test_sigterm_cancels_and_resume_warns_of_another_toolchain(tmp_path):
    site = tmp_path / "env" / "lib" / "python3.11" / "site-packages"
    (site / "ttnn-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "env" / "bin").mkdir()
    (tmp_path / "env" / "bin" / "python").symlink_to(sys.executable)
    state = start(COUNTED, STUCK_ONCE, python="env/bin/python")
    (child,) = lines(tmp_path / "pid", 1)
    with pytest.raises(InputError, match="still running"):
        control.resume(state)
    os.kill(state.owner.pid, signal.SIGTERM)
    assert finished(state).status == "cancelled"
    assert not alive(child)

    (site / "ttnn-0.1.dist-info").rename(site / "ttnn-0.2.dist-info")
    (tmp_path / "go").touch()
    state = finished(control.resume(state))
    assert values(state) == ["0", "1"]
    assert state.warnings == ["the toolchain has changed since the earlier trials: ttnn 0.1 -> 0.2"]


def test_two_resumes_at_once_make_one_runner(tmp_path):
    state = start(STUCK_ONCE)
    lines(tmp_path / "pid", 1)
    control.cancel(state)
    (tmp_path / "go").touch()
    with ThreadPoolExecutor() as pool:
        resumes = [pool.submit(control.resume, RunState.load(state.folder)) for _ in range(2)]
    assert any(resume.exception() is None for resume in resumes)
    assert values(finished(RunState.load(state.folder))) == ["0"]
    assert lines(tmp_path / "ran") == ["0", "0"]


def test_another_hosts_runner_is_not_taken_for_dead(tmp_path):
    config = tmp_path / "config.json"
    config.write_text("mine")
    state = start(STUCK_ONCE, config=str(config))
    lines(tmp_path / "pid", 1)
    kill_runner(state)
    for path in (state.folder.journal, state.folder.unsettled_mark):
        here = f'"host":{json.dumps(state.owner.host)}'
        path.write_text(path.read_text().replace(here, '"host":"elsewhere"'))

    recover_all()
    state = control.open_run(state.id)
    assert (state.status, config.read_text()) == ("running", f"run {state.id} step 0")
    with pytest.raises(InputError, match=r"on elsewhere: .* --force"):
        control.resume(state)
    with pytest.raises(InputError, match="cancel it first"):
        control.delete(state)
    (tmp_path / "go").touch()
    assert values(finished(control.resume(state, force=True))) == ["0"]


def test_runs_get_a_device_in_the_order_they_came(tmp_path):
    def queued(name, devices):
        state = start(f"echo {name} >> order; echo result", devices=devices)
        return until(state, lambda: state.reason)

    first = start(f"echo first >> order; {gate('go')}; echo result 1", devices="0")
    lines(tmp_path / "order", 1)
    # The third's own device is free, but the second asked for it earlier.
    second, third, dead, last = map(queued, "bcde", ("0,1", "1", "0,1", "0,1"))
    assert (second.status, third.status) == ("queued", "queued")
    assert second.reason == f"waiting for stand-in:0, held by {locks.holder_of('stand-in:0')}"
    assert third.reason == "waiting for stand-in:1, behind an earlier run"
    kill_runner(dead)
    (tmp_path / "go").touch()
    assert [finished(state).status for state in (first, second, third, last)] == ["done"] * 4
    assert lines(tmp_path / "order") == ["first", "b", "c", "e"]


@pytest.mark.parametrize("home", ["the same", "another", "a deleted one"])
def test_a_queued_run_clears_a_dead_runs_orphan_off_its_device(home, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if home != "the same":
            patch.setenv("MPCONSOLE_HOME", str(tmp_path / "other"))
        dead = start(f"echo $$ > pid; {HANG}")
    (orphan,) = lines(tmp_path / "pid", 1)
    waiting = start("echo result mine")
    until(waiting, lambda: waiting.reason)
    if home == "a deleted one":
        shutil.rmtree(tmp_path / "other")
    kill_runner(dead)
    assert values(finished(waiting)) == ["mine"]
    assert not alive(orphan)


def test_a_failed_trial_is_retried_with_a_reset_that_has_its_own_timeout(tmp_path):
    flaky = "echo try >> ran; [ $(wc -l < ran) -ge 3 ] || exit 1; echo result third"
    reset = f"sh -c 'echo reset {{device}} >> ran; {HANG}'"
    state = finished(start(flaky, retries=1, reset_command=reset, reset_timeout=2, devices="5"))
    (trial,) = state.trials
    assert (trial.result["value"], trial.attempts) == ("third", 2)
    assert lines(tmp_path / "ran") == ["try", "reset 5", "try"]
    assert "the reset command failed: timed out" in state.warnings[-1]


def test_a_program_that_cannot_start_is_a_cause_and_no_crash(tmp_path):
    (tmp_path / "garbage").write_bytes(b"\x00\x01")
    (tmp_path / "garbage").chmod(0o755)
    state = finished(start("echo \0", reset_command="./garbage"))
    assert state.trials[0].detail == "cannot start sh: embedded null byte"
    assert state.warnings == ["the reset command failed: cannot start ./garbage: Exec format error"]


def test_secrets_stay_out_of_the_journal(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", 'wJal/rXUtn"FEMI+K7')
    monkeypatch.setenv("PLAIN_SETTING", "never-recorded")
    token = "hf_" + "a1" * 16
    state = finished(start('echo "Error: $MY_API_KEY"; exit 1', f"echo result {token}"))
    journal = state.folder.journal.read_text()
    assert not any(secret in journal for secret in ("wJal", token, "never-recorded"))
    assert state.trials[0].detail == "exit code 1: Error: ***"
    assert values(state)[1] == "***"
    with pytest.raises(InputError, match="export HF_TOKEN"):
        start("true", env={"HF_TOKEN": token})


def test_a_rerun_is_a_new_run_and_a_deleted_id_is_not_used_again(tmp_path):
    first = finished(start("echo result $WORD", env={"WORD": "one"}))
    second = finished(control.rerun(first, {"env": {"WORD": "two"}}))
    assert (values(first), values(second), second.parent) == (["one"], ["two"], first.id)
    control.delete(second)
    assert int(finished(control.rerun(first)).id) == int(second.id) + 1


def test_ctrl_c_while_the_runner_starts_cancels_the_run(monkeypatch):
    launch = control.subprocess.run

    def interrupted(*arguments, **options):
        launch(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(control.subprocess, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            start(HANG)
    assert finished(control.open_run("last")).status == "cancelled"
