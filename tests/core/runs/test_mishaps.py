"""A full disk, a corrupt cache, a contested file and a run from the future cost nothing."""

import json
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.runs import control
from mpconsole.core.runs.recovery import recover_all
from support.commands import document, mpconsole, refusal, wait_for
from support.engine import (
    HANG,
    alive,
    finished,
    kill_runner,
    lines,
    spec_file,
    start,
    until,
    values,
)
from support.namespaces import namespace


def test_a_full_disk_stops_a_run_with_its_cause_and_loses_nothing(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    counted = "echo $0 >> ran; echo result $0"
    filling = f"[ -e filled ] || {{ touch filled; cat /dev/zero > disk/filler; }}; {counted}"
    steps = (counted, f"exec 2> /dev/null; {filling}", counted)
    spec = spec_file(tmp_path / "spec.yaml", *steps, config="disk/config", workdir=str(tmp_path))
    with (
        namespace("-m", f"mount -t tmpfs -o size=1m none {disk}") as entering,
        monkeypatch.context() as patch,
    ):
        patch.setenv("MPCONSOLE_HOME", str(disk / "home"))

        def shell(script):
            command = [*entering, "sh", "-c", f"cd {disk}; {script}"]
            return subprocess.run(command, capture_output=True, text=True).stdout

        shell("echo mine > config")
        stopped = document("run", spec, code=1, inside=entering)
        assert (stopped["status"], stopped["trials"]) == ("failed", 1)
        assert stopped["reason"].startswith("No space left on device")
        assert shell("cat config") == "mine\n"

        shell("cat /dev/zero >> filler")
        for command in (("run", spec), ("resume", 1)):
            (line,) = mpconsole(*command, code=1, inside=entering).stderr.splitlines()
            assert "No space left on device" in line
        assert shell("ls home/runs").split() == ["1", "last-id"]

        shell("rm filler")
        resumed = document("resume", 1, inside=entering)
        assert (resumed["status"], resumed["trials"]) == ("done", 3)
        assert lines(tmp_path / "ran") == ["0", "1", "1", "2"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-2], lambda data: data.replace(b"68.75", b"98.75")],
)
def test_a_corrupt_cache_entry_is_never_believed(damage):
    cache.store("trials", "key", [68.75])
    entry = cache.entry("trials", "key")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load("trials", "key", list[float]) is None
    cache.store("trials", "key", [68.75])
    assert cache.load("trials", "key", list[float]) == [68.75]


def test_two_runs_after_one_config_file_take_turns_and_give_it_back(tmp_path):
    config = tmp_path / "config"
    config.write_text("mine")
    (tmp_path / "link").symlink_to(config)
    # The first one's child is slow to die, so its file is still being put back when the lock frees.
    script = f"trap '' TERM; (cat config; echo) >> seen; {HANG}"
    first = start(script, config="config", devices="0")
    lines(tmp_path / "seen", 1)
    second = start(f"(cat config; echo) >> seen; {HANG}", config="link", devices="1")
    until(second, lambda: second.reason)
    assert second.reason.startswith(f"waiting for {tmp_path}/link, held by run {first.id}")

    kill_runner(first)
    recover_all()
    assert lines(tmp_path / "seen", 2) == ["run 1 step 0", "run 2 step 0"]
    control.cancel(second)
    assert config.read_text() == "mine"


@pytest.mark.parametrize(("before", "edit", "after"), [(None, None, None), ("a", "b", "b")])
def test_a_borrowed_file_goes_if_there_was_none_and_stays_if_edited(before, edit, after, tmp_path):
    config = tmp_path / "config"
    if before:
        config.write_text(before)
    state = start(f"echo > began; {HANG}", config="config")
    lines(tmp_path / "began", 1)
    kill_runner(state)
    if edit:
        config.write_text(edit)
    recover_all()
    assert (config.read_text() if config.exists() else None) == after


@pytest.mark.parametrize("before", ["mine", None])
@pytest.mark.parametrize("victim", ["folder", "home", "folder and runner"])
def test_deleting_a_run_that_is_going_gives_the_file_back(victim, before, tmp_path, private_home):
    config = tmp_path / "config"
    if before:
        config.write_text(before)
    state = start("echo result 1", f"echo $$ > began; {HANG}", config="config")
    (child,) = lines(tmp_path / "began", 1)
    if "runner" in victim:
        kill_runner(state)
    shutil.rmtree(private_home if victim == "home" else state.folder.path)
    wait_for(lambda: not state.owner.alive())
    recover_all()
    assert (config.read_text() if config.exists() else None) == before
    assert not (alive(child) or state.folder.path.exists() or state.folder.ledger.exists())
    with pytest.raises(RunError, match="run 1 was deleted"):
        list(control.follow(state))


def test_a_deleted_runs_runner_leaves_the_next_run_of_its_id_alone(tmp_path, private_home):
    (config := tmp_path / "config").write_text("mine")
    old = start(f"echo > began; {HANG}", config="config")
    lines(tmp_path / "began", 1)
    os.kill(old.owner.pid, signal.SIGSTOP)
    shutil.rmtree(private_home)
    new = start(f"echo $$ > second; {HANG}", config="other")
    (child,) = lines(tmp_path / "second", 1)
    os.kill(old.owner.pid, signal.SIGCONT)
    wait_for(lambda: not old.owner.alive())
    assert (new.id, config.read_text()) == (old.id, "mine")
    assert alive(child) and new.folder.ledger.exists()


def test_a_loan_that_the_first_release_noted_is_given_back(tmp_path):
    (config := tmp_path / "config").write_text("mine")
    state = start(f"echo > began; {HANG}", config="config")
    lines(tmp_path / "began", 1)
    kill_runner(state)
    loans = json.loads(state.folder.ledger.read_text())
    del loans[str(config)]["content"]
    (state.folder.path / "borrowed.json").write_text(json.dumps(loans))
    state.folder.ledger.unlink()
    recover_all()
    assert config.read_text() == "mine"


@pytest.mark.parametrize("wakes", [True, False])
def test_cancel_ends_a_stopped_runner_and_its_stopped_child(wakes, tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text("mine")
    script = "trap 'echo > released; exit' TERM; echo $$ > began; while sleep 0.05; do :; done"
    state = start(script, config="config")
    (child,) = lines(tmp_path / "began", 1)
    for pid in (state.owner.pid, int(child)):
        os.kill(pid, signal.SIGSTOP)
    if not wakes:  # as under a debugger
        monkeypatch.setattr(control, "_CANCEL_SECONDS", 0.2)
        monkeypatch.setattr(control, "signal", SimpleNamespace(SIGCONT=0, SIGKILL=signal.SIGKILL))
    control.cancel(state)
    assert (state.status, control.open_run(state.id).status) == ("cancelled", "cancelled")
    assert (config.read_text(), alive(child)) == ("mine", False)
    assert (tmp_path / "released").exists()


def test_runs_from_a_newer_version_are_named_and_left_alone():
    ours, *others = (finished(start("echo result 1")) for _ in range(4))
    changes = ({"version": 99}, {"spec": {"kind": "distil"}}, {"spec": {"kind": "jobs"}})
    for state, change in zip(others, changes, strict=True):
        first, *rest = state.folder.journal.read_text().splitlines(keepends=True)
        state.folder.journal.write_text(
            json.dumps(json.loads(first) | change) + "\n" + "".join(rest)
        )
        with pytest.raises(InputError, match=f"run {state.id} .* from a newer mpconsole"):
            control.open_run(state.id)
    others[0].folder.unsettled_mark.touch()
    before = others[0].folder.journal.read_bytes()

    listed = mpconsole("runs", "--json")
    assert [run["run"] for run in json.loads(listed.stdout)] == [ours.id]
    assert listed.stderr.count("newer mpconsole") == 3
    assert "upgrade" in refusal("resume", others[0].id)
    assert others[0].folder.journal.read_bytes() == before
    assert values(control.open_run(ours.id)) == ["1"]
