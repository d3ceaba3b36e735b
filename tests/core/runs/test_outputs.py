"""An old run points only at files that are still its own."""

import os
import shutil
import time
from pathlib import Path

import pytest

from mpconsole.core.runs import control, results
from support.commands import document, mpconsole
from support.console import console
from support.quick_search import ended, stand_in_search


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
