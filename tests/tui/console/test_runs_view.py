import shutil

import pytest

from mpconsole.core.files import cache
from mpconsole.core.runs import control
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.upgrade import FORMAT
from mpconsole.tui.console import run_view
from support.console import console
from support.quick_search import ended, stand_in_search


@pytest.fixture
def stored(workdir):
    """Makes this many finished runs, by copying one."""

    def store(count):
        path = ended(control.start(stand_in_search(workdir, threshold=85))).folder.path
        for number in range(2, count + 1):
            shutil.copytree(path, path.with_name(str(number)), ignore=lambda *_: ["logs"])
        return all_folders()

    return store


async def test_name_filter_open_and_delete(stored):
    stored(60)
    async with console("runs") as driven:
        await driven.shows("1/60")
        await driven.press("j", "j", "m", *"keeper", "enter", "/", *"keeper", "enter")
        await driven.shows("/keeper · 1/1")
        assert control.open_run("keeper").id == "58"
        await driven.press("enter")
        assert (driven.app.main.tab, driven.view.state.id) == ("search", "58")
        await driven.press("4", "escape", "g", "space", "space", "D", "n")
        assert len(all_folders()) == 60
        await driven.press("D", "y")
        await driven.shows("/58")
        assert all_folders()[0].id == "58"


async def test_delete_names_its_runs_and_spares_those_that_the_filter_hides(stored):
    for folder, name in zip(stored(3), ("third", "second", "first"), strict=True):
        folder.rename(name)
    async with console("runs", size=(80, 24)) as driven:
        await driven.shows("first")
        await driven.press("space", "space", "/", *"first", "enter", "D")
        await driven.shows("Cannot delete: the filter hides every marked row.")
        await driven.press("y")
        await driven.press("/", *"second", "enter", "D")
        text = await driven.shows("Delete run 2,")
        assert "2  search  second · Tiny" in text
        await driven.press("y")
        await driven.shows("Deleted run 2.")
    assert [folder.name for folder in all_folders()] == ["third", "first"]


async def test_long_runs_are_listed_and_opened_from_a_thread(stored, monkeypatch):
    stored(3)
    monkeypatch.setattr(run_view, "LONG_JOURNAL_BYTES", 0)
    async with console("runs") as driven:
        await driven.until(lambda: [row.status for row in driven.view.table.rows] == ["done"] * 3)
        await driven.press("j", "j")
        await driven.shows("Run 1 ·")
        await driven.press("enter")
        await driven.shows("BEST")
        assert (driven.app.main.tab, driven.view.state.id) == ("search", "1")


async def test_a_rerun_queues_behind_a_busy_device_and_the_two_compare(stored, workdir):
    stored(1)
    (workdir / "hold").touch()
    control.start(stand_in_search(workdir, threshold=80))
    async with console("runs", size=(160, 48)) as driven:
        await driven.shows("run 2 of")
        await driven.press("G", "r")
        await driven.shows("1 running, 1 queued")
        await driven.press("K")
        await driven.shows("Cannot clean the cache: a run may be using it.")
        (workdir / "hold").unlink()
        await driven.until(lambda: [row.status for row in driven.view.table.rows] == ["done"] * 3)
        await driven.press("g", "space", "space", "C")
        rows = [line.strip("┃▸ ").split() for line in (await driven.shows("Compare")).splitlines()]
        assert ["--threshold", "80", "85"] in rows
        await driven.press("q", "K", "y")
        await driven.shows("Freed")
        assert cache.size() == 0


async def test_runs_that_cannot_be_read_or_vanish_cost_no_other(stored):
    newer, damaged, vanishing, _ = stored(4)
    text = newer.journal.read_text()
    newer.journal.write_text(text.replace(f'"version":{FORMAT}', '"version":99', 1))
    damaged.journal.write_bytes(b"\xff\xfe\n")
    async with console("runs", size=(160, 48)) as driven:
        text = await driven.shows("damaged journal")
        assert "newer mpconsole" in text
        assert text.count("✓ done") == 2
        await driven.press("j", "j")
        await driven.shows("Run 2 ·")
        shutil.rmtree(vanishing.path)
        await driven.until(lambda: [row.id for row in driven.view.table.rows] == [4, 3, 1])
