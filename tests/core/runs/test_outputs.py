"""An old run points only at files that are still its own."""

import os
import shutil
import time
from pathlib import Path

import pytest

from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import kind_named
from support.commands import document, mpconsole
from support.console import console
from support.quick_search import ended, stand_in_search
from support.sweeps import entry, write_sweep


@pytest.fixture
def first(tmp_path):
    return ended(control.start(stand_in_search(tmp_path, layers=2, share=0.3)))


async def test_files_that_a_later_run_replaced(first):
    before = results.document(first)
    texts = {name: Path(before[name]).read_text() for name in ("config", "report")}
    second = ended(control.rerun(first, {"share": 0.9}))
    assert results.document(second)["config"] == before["config"]

    shown = document("show", 1)
    assert {name: Path(shown[name]).read_text() for name in texts} == texts
    assert f"{before['config']} has changed since run 1 wrote it" in " ".join(shown["warnings"])
    assert f"config: {shown['config']}" in mpconsole("show", 1).stdout.splitlines()
    async with console("runs", size=(200, 60)) as driven:
        await driven.press("j")
        await driven.shows("has changed since run 1")

    mpconsole("export", 1)
    assert results.document(first)["config"] == before["config"]
    assert results.document(second)["config"] != before["config"]


def test_files_come_from_the_kind_and_not_from_its_prose(first, monkeypatch):
    shown = results.document(first)
    listed = [f"{name}: {shown[name]}" for name in ("config", "report")]
    monkeypatch.setattr(kind_named("search"), "summary", lambda state: ["device: device.py"])
    os.utime(Path(shown["workdir"], "device.py"), (time.time() + 60,) * 2)
    assert results.summary(first) == (["device: device.py", *listed], first.warnings)


def test_a_file_is_known_however_its_path_was_typed(tmp_path):
    (tmp_path / "k.sh").write_text(
        'echo "Triton autotuning for function k, best config selected: BLOCK: 16;"'
    )
    tune = ("tune", "--command", "sh k.sh {m}", "--grid", "m=1", "--table", "./table.json")
    document(*tune, cwd=tmp_path)
    written = (tmp_path / "table.json").read_text()
    (tmp_path / "table.json").write_text("{}")
    copy = document("show", 1)["table_path"]
    assert Path(copy).read_text() == written
    assert f"table: {copy}" in mpconsole("show", 1).stdout.splitlines()


def test_several_files_of_one_name_are_each_listed_and_kept(tmp_path):
    (tmp_path / "own.py").write_text("def step(m, trace_dir):\n    return {'rows': m}\n")
    entries = [entry("own.step", {"m": m}, csv_path="out") for m in (1, 2)]
    run = document("bench", "--config", write_sweep(tmp_path, *entries), cwd=tmp_path)
    kept, lost = (benchmark["table"] for benchmark in run["benchmarks"])
    Path(lost).unlink()
    copy = document("show", 1)["benchmarks"][1]["table"]
    assert copy != lost and Path(copy).is_file()
    lines, _ = results.summary(control.open_run("1"))
    assert lines[1:] == [f"table: {kept}", f"table: {copy}"]


def test_an_edit_counts_and_a_touch_does_not(first):
    before = results.document(first)
    os.utime(before["config"], (0, 0))
    assert results.document(first) == before
    Path(before["report"]).unlink()
    Path(before["config"]).write_text("{}")
    after = results.document(first)
    assert all(Path(after[name]).is_relative_to(first.folder.path) for name in ("config", "report"))
    assert "is gone since" in after["warnings"][-1]


def test_a_run_without_copies_names_the_command(first):
    config = results.document(first)["config"]
    shutil.rmtree(first.folder.outputs)
    assert results.document(first)["config"] == config
    os.utime(config, (time.time() + 60,) * 2)
    shown = results.document(first)
    assert shown["config"] is None
    assert "`mpconsole export 1 --format tt-xla --to FILE`" in shown["warnings"][-1]


def test_an_export_says_that_its_run_is_unfinished(tmp_path):
    (tmp_path / "k.sh").write_text(
        '[ $1 = 1 ] && echo "Triton autotuning for function k, best config selected: BLOCK: 16;"'
    )
    document("tune", "--command", "sh k.sh {m}", "--grid", "m=1,2", code=1)
    exported = document("export", 1)
    assert exported["status"] == "failed"
    assert exported["warnings"][0].startswith("run 1 is unfinished (failed)")
    assert "warning: run 1 is unfinished" in mpconsole("export", 1).stderr
