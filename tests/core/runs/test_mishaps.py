"""A full disk, a corrupt cache, a contested file and a run from the future cost nothing."""

import json
import subprocess

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.runs import control
from mpconsole.core.runs.recovery import recover_all
from support.commands import document, mpconsole, refusal
from support.engine import HANG, finished, kill_runner, lines, spec_file, start, until, values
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


def test_runs_from_a_newer_version_are_named_and_left_alone():
    ours, *others = (finished(start("echo result 1")) for _ in range(4))
    changes = ({"version": 2}, {"spec": {"kind": "distil"}}, {"spec": {"kind": "jobs"}})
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
